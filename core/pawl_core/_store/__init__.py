"""The store, where gateways and learners meet."""

from contextlib import AbstractContextManager
from pathlib import Path

from pawl_core._config import Config
from pawl_core._files import state_folder
from pawl_core._store.audit import AuditLog
from pawl_core._store.browsing import Browsing
from pawl_core._store.claims import Claims
from pawl_core._store.conversations import Conversations
from pawl_core._store.database import CONTROL, Database
from pawl_core._store.decisions import Decisions
from pawl_core._store.erasure import Erasure
from pawl_core._store.exports import Exports
from pawl_core._store.feedback import FeedbackLog
from pawl_core._store.gateways import Gateways
from pawl_core._store.hearing import Hearing
from pawl_core._store.imports import Imports
from pawl_core._store.interactions import InteractionLog
from pawl_core._store.judgements import Judgements
from pawl_core._store.keys import Keys
from pawl_core._store.learners import Learners
from pawl_core._store.ledger import Ledger
from pawl_core._store.lessons import Lessons
from pawl_core._store.lineage import Lineage
from pawl_core._store.opinions import Opinions
from pawl_core._store.quarantines import Quarantines
from pawl_core._store.raters import Raters
from pawl_core._store.ratings import Ratings
from pawl_core._store.registry import Registry
from pawl_core._store.runs import Runs
from pawl_core._store.sqlite import Sqlite
from pawl_core._store.subjects import Subjects
from pawl_core._store.traffic import Traffic
from pawl_core._store.trends import Trends


def open_database(config: Config) -> Database:
    if not config.store.url:
        return Sqlite(Path(config.data_dir))
    from pawl_core._store.postgres import Postgres  # Slow to import.

    return Postgres(config.store.url)


class Store:
    """Every method blocks, and may be called from any thread."""

    def __init__(self, config: Config) -> None:
        self._db = open_database(config)
        self.id_secret: bytes = self._db.rows("select value from settings where name = 'id_secret'")[0]["value"]
        self.subjects = subjects = Subjects(self.id_secret)
        self.ledger = self.ledger_at(config.ledger_path)
        self.interactions = InteractionLog(self._db, subjects)
        self.browsing = Browsing(self._db, self.interactions)
        self.trends = Trends(self._db)
        self.conversations = Conversations(self._db, subjects)
        self.claims = Claims(self._db, self.interactions)
        self.feedback = FeedbackLog(self._db, subjects)
        self.ratings = Ratings(self._db)
        self.opinions = Opinions(self._db)
        self.hearing = Hearing(self._db)
        self.judgements = Judgements(self._db, config)
        self.lessons = Lessons(self._db, self.interactions, self.ledger)
        self.raters = Raters(self._db, config, subjects, self.judgements, self.ledger)
        self.quarantines = Quarantines(self._db)
        self.traffic = Traffic(self._db)
        self.runs = Runs(self._db)
        self.decisions = Decisions(self._db)
        self.registry = Registry(self._db, config.engine.model, self.decisions, self.ledger, self.quarantines)
        self.lineage = Lineage(self._db)
        self.erasure = Erasure(
            self._db, subjects, self.interactions, self.lineage, self.raters, self.claims, self.ledger
        )
        self.imports = Imports(self._db, subjects)
        self.exports = Exports(self._db)
        self.gateways = Gateways(self._db)
        self.learners = Learners(self._db)
        self.keys = Keys(self._db, self.ledger)
        self.audit = AuditLog(self._db, subjects, self.keys)
        self.now = self._db.now
        self.close = self._db.close

    def ledger_at(self, path: Path) -> Ledger:
        return Ledger(path, state_folder() / "ledgers" / f"{self.subjects.of('store')}.jsonl")

    def transaction(self) -> AbstractContextManager[None]:
        """No version or run changes elsewhere while it lasts."""
        return self._db.transaction(CONTROL)
