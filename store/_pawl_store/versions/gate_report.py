"""What the offline gate found about a version. It is stored as JSON, in `Version.evidence["gate"]`."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from pydantic import TypeAdapter

from _pawl_core import Version

# `unmet` is a failure that the live version shares. The candidate is then `held`: not served, but still built on.
# `skipped` could not be made, and is no evidence either way.
CheckResult: TypeAlias = Literal["better", "ok", "failed", "unmet", "skipped"]
GateVerdict: TypeAlias = Literal["passed", "held", "rejected", "unexamined"]


@dataclass(frozen=True)
class Check:
    name: str
    result: CheckResult
    text: str


@dataclass(frozen=True)
class GateReport:
    verdict: GateVerdict = "unexamined"
    reason: str = ""
    favoured: bool = False  # it passed, and a check found it better
    against: str | None = None  # the version that it was compared with
    revision: str | None = None
    checks: list[Check] = field(default_factory=list)
    best_pass_rates: dict[str, float] = field(default_factory=dict)  # by environment, of it or any earlier version


_SCHEMA = TypeAdapter(GateReport)


def gate_report(version: Version | None) -> GateReport | None:
    """Returns the version's report, or None if it did not go through the offline gate."""
    stored = version.evidence.get("gate") if version else None
    return _SCHEMA.validate_python(stored) if stored else None
