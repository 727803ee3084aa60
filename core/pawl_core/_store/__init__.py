"""The store, where the gateway and the learner meet."""

from pathlib import Path

from pawl_core._store.database import Database
from pawl_core._store.feedback import FeedbackLog
from pawl_core._store.interactions import InteractionLog
from pawl_core._store.ratings import Ratings
from pawl_core._store.registry import Registry
from pawl_core._store.runs import Runs


class Store:
    """Every method blocks, and may be called from any thread."""

    def __init__(self, data_dir: str | Path) -> None:
        database = Database(Path(data_dir))
        self.interactions = InteractionLog(database)
        self.feedback = FeedbackLog(database)
        self.ratings = Ratings(database)
        self.runs = Runs(database)
        self.registry = Registry(database)
        self.transaction = database.transaction
        self.close = database.close
        self.id_secret: bytes = database.rows("select value from settings where name = 'id_secret'")[0]["value"]
