"""Which rows have been imported. The marks outlive erasure and expiry, so that a file cannot bring a row back."""

from contextlib import AbstractContextManager

from pawl_core._records import Interaction, Json
from pawl_core._store.chains import Chains, NewLinks
from pawl_core._store.database import LOG, Database
from pawl_core._store.subjects import Subjects


class Imports:
    def __init__(self, db: Database, subjects: Subjects) -> None:
        self._db = db
        self._subjects = subjects

    def transaction(self) -> AbstractContextManager[None]:
        """No erasure or other import comes between a look at the marks and what is written."""
        return self._db.transaction(LOG)

    def name(self, *facts: str | None) -> str:
        return self._subjects.of("import", *facts)

    def find(self, name: str) -> str | None:
        """The id that was given to the row of this name."""
        rows = self._db.rows("select interaction from imports where hash = ?", [name])
        return next((row["interaction"] for row in rows), None)

    def mark(self, name: str, interaction_id: str) -> None:
        self._db.insert("imports", {"hash": name, "interaction": interaction_id})

    def stored(self, interaction_id: str) -> Json | None:
        """Its agent and revision, unless it is gone."""
        return next(
            iter(self._db.rows("select agent, revision from interactions where id = ?", [interaction_id])), None
        )

    def is_forgotten(self, user: str, since: float) -> bool:
        sql = "select 1 from forgotten where subject = ? and at >= ?"
        return bool(self._db.rows(sql, [self._subjects.user(user), since]))

    def restate(self, interaction: Interaction) -> None:
        """Gives the stored one these prompts and this revision. Its feedback is new to the learner again."""
        db, links = self._db, NewLinks()
        old = db.rows("select messages, tools from steps where interaction = ?", [interaction.id])
        steps = [
            (step.revision, links.objects(step.messages), links.objects(step.tools), interaction.id, number)
            for number, step in enumerate(interaction.steps)
        ]
        links.save(db)
        db.write_many(
            "update steps set revision = ?, messages = ?, tools = ? where interaction = ? and number = ?", steps
        )
        db.write("update interactions set revision = ? where id = ?", [interaction.revision, interaction.id])
        db.write("update feedback set run = null where interaction = ?", [interaction.id])
        Chains(db).release(tip for row in old for tip in row.values())
