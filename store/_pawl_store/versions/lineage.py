"""What versions inherit from their parents."""

from _pawl_store.db.base import Database


def ancestry(tip: str) -> str:
    """A table of the version that the parameter `tip` names, and all its ancestors."""
    return f"""{tip}_line (name) as (
        select cast(:{tip} as text)
        union select parent from versions join {tip}_line using (name) where agent = :agent
    )"""


class Lineage:
    def __init__(self, db: Database) -> None:
        self._db = db

    def ancestors(self, agent: str, name: str) -> set[str]:
        """Itself and `base` among them."""
        sql = f"with recursive {ancestry('tip')} select name from tip_line"
        return {row["name"] for row in self._db.rows(sql, {"agent": agent, "tip": name})}

    def trained_on(self, agent: str, name: str) -> list[str]:
        rows = self._db.rows("select interaction from trained_on where agent = ? and version = ?", [agent, name])
        return [row["interaction"] for row in rows]

    def taught_to(self, interaction: str) -> set[str]:
        rows = self._db.rows("select version from trained_on where interaction = ?", [interaction])
        return {row["version"] for row in rows}

    def taught_since(self, agent: str, name: str, earlier: str) -> set[str]:
        """The interactions that are in the weights of `name`, and not in those of `earlier`."""
        sql = f"""
            with recursive {ancestry("tip")}, {ancestry("root")}
            select interaction from trained_on where agent = :agent and version in (select name from tip_line)
            except select interaction from trained_on where agent = :agent and version in (select name from root_line)
        """
        return {row["interaction"] for row in self._db.rows(sql, {"agent": agent, "tip": name, "root": earlier})}

    def taint(self, interactions: set[str], deadline: float) -> None:
        """Every version that was trained on one of them, or descends from one that was, must go by the deadline."""
        rows = self._db.rows_in(
            "select distinct agent, version from trained_on where interaction in ({})", interactions
        )
        for agent in {row["agent"] for row in rows}:
            tainted = {row["version"] for row in rows if row["agent"] == agent}
            sql = "select name, parent from versions where agent = ? order by length(name), name"
            for version in self._db.rows(sql, [agent]):
                if version["parent"] in tainted:
                    tainted.add(version["name"])
            self._db.write_many(
                """update versions set erase_by = ?
                where agent = ? and name = ? and state != 'erased' and (erase_by is null or erase_by > ?)""",
                [(deadline, agent, name, deadline) for name in tainted],
            )
