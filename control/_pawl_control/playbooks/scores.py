"""How near a reply is to the wanted one, and the offline gate's verdict on a playbook. All are pure functions."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from _pawl_control.playbooks.cases import Case, Reply
from _pawl_control.release.offline_rules import check_ratings, offline_verdict, paired_mean
from _pawl_core import plain_words
from _pawl_core.chat import leaves, value_at
from _pawl_store import Check, GateReport


def likeness(reply: Reply, wanted: Reply) -> float:
    """Half of it is for being the same, and half the F1 of the calls' names and values, or else of the words."""
    given, right = _parts(reply), _parts(wanted)
    total = given.total() + right.total()
    return ((given == right) + 2 * (given & right).total() / total) / 2 if total else 1


def _parts(reply: Reply) -> Counter[Hashable]:
    parts = Counter[Hashable](plain_words(reply.text))
    for name, arguments in reply.calls:
        parts[name,] += 1
        parts.update((name, tuple(path), str(value_at(arguments, path))) for path in leaves(arguments))
    return parts


def helps(gains: Sequence[float], errors: float) -> bool:
    """Whether the mean gain is above that many standard errors."""
    mean, error = paired_mean(gains) if gains else (0, 0)
    return mean > errors * error


def gate_playbook(gains: Sequence[tuple[Case, float]], against: str, must_pass: Sequence[str]) -> GateReport:
    """`gains` has the playbook's gain over the live one on each held-out case, latest first."""
    checks = [_check(gains)]
    checks += [
        Check(name, "unmet", "must-pass cases are not run for a prompt, so try it yourself") for name in must_pass
    ]
    verdict, reason = offline_verdict(checks)
    by_user: defaultdict[Hashable, float] = defaultdict(float)
    for case, gain in gains:
        if case.rating.user and not case.is_trusted:
            by_user[case.rating.rater] += gain
    # A gain that rests on one user's ratings is no reason to skip the canary.
    keenest = max(by_user, key=by_user.__getitem__, default=None)
    others = _check([(case, gain) for case, gain in gains if case.rating.rater != keenest])
    favoured = verdict == "passed" and checks[0].result == others.result == "better"
    return GateReport(verdict, reason, favoured, against, checks=checks)


def _check(gains: Sequence[tuple[Case, float]]) -> Check:
    return check_ratings([gain for _, gain in gains], [1] * len(gains))
