"""What the learner is doing for an agent, and how much of its feedback is not being learned from."""

from collections import Counter

from _pawl_control.status.engines import engines_are_loading
from _pawl_control.status.model import is_only_hosted
from _pawl_core import Json, Run
from _pawl_core.config import Config
from _pawl_store import HELD_OUT, Store, prompt_queue

_ONLY_HOSTED = "A hosted model answers, and no local one is trained. Lessons apply, and `pawl train` learns a prompt."
_NO_LEARNER = "No learner is running yet. One takes up to a minute to load, after `pawl up` or `pawl learn`."
_PRACTICE_RESUMES = (
    "It goes on after new ratings, a rollback, or a change to the config or an environment, or with `pawl train`."
)
# How many of the latest rated replies are counted.
WINDOW = 500
# A summary is given from this share and this count of unlearned ratings.
LARGE_SHARE, _MIN_COUNT = 0.25, 4
_REASONS = 3
# A run's outcome says so if the bound on KL kept less than this share of its change.
_NOTABLY_CUT = 0.5


def learner_state(config: Config, store: Store, agent: str) -> Json:
    learners, runs = store.learners.of(agent), store.runs.newest(agent, 3)
    under_way = {run.id: run for run in runs if run.status in ("queued", "running")}
    busy = next((each for each in learners if each.run in under_way), None)
    due = min((each.due for each in learners if each.due), default=None)
    backlog = store.training_queue.backlog(agent)
    if busy:
        state, summary = "working", f"The learner is {busy.activity}."
    elif made := next((run for run in under_way.values() if run.version), None):
        state, summary = "working", f"The learner has made {made.version}; {made.reason or 'the gate is deciding'}."
    elif store.registry.state(agent).paused:
        state, summary = "paused", "Learning is paused. Ratings are still taken, and `pawl resume` goes on."
        if not (learners or is_only_hosted(config, agent)):
            summary += " No learner is running either, so start one before you resume."
    elif not learners:
        state, summary = ("hosted", _ONLY_HOSTED) if is_only_hosted(config, agent) else ("absent", _NO_LEARNER)
    elif under_way:
        once = "the engine has loaded its model" if engines_are_loading(store) else "a learner is free"
        state, summary = "queued", f"A run is queued, and starts once {once}."
    else:
        state, summary = "waiting", _waiting(config, store, agent, backlog, due and due - store.now())
    summary += _about_prompts(store, agent)
    last = next((run for run in runs if run.id not in under_way), None)
    figures = {"progress": busy and busy.progress, "learners": len(learners), "backlog": backlog, "next_run": due}
    ended = {"last_outcome": last and outcome_of(last), "last_ended": last and (last.finished or last.created)}
    return {"state": state, "summary": summary, **figures, **ended}


def outcome_of(run: Run) -> str:
    if run.version is None:
        return f"{run.status}: {run.reason}"
    counts = [f"{run.metrics.get('new', 0)} new and {run.metrics.get('replayed', 0)} replayed ratings"]
    if unrated := run.metrics.get("unrated"):
        counts += [f"{unrated['new']} new and {unrated['replayed']} replayed unrated replies"]
    left_out: Counter[str] = Counter(run.metrics.get("left_out", {}))
    if held_out := left_out.pop(HELD_OUT, 0):
        counts += [f"{held_out} held out"]
    counts += [f"{left_out.total()} left out, most often as {why}" for why, _ in left_out.most_common(1)]
    if (kept := run.metrics.get("kept", 1)) < _NOTABLY_CUT:
        counts += [f"{kept:.0%} of the change kept, to stay within learner.max_kl"]
    if backlog := run.metrics.get("backlog"):
        counts += [f"{backlog} left for the next run"]
    if own_work := run.metrics.get("own_work"):
        counts += [f"{count} new tasks by {writer}" for writer, count in own_work.get("written", {}).items()]
        dropped: Counter[str] = Counter(own_work.get("left_out", {}))
        counts += [f"{dropped.total()} dropped, most often as {why}" for why, _ in dropped.most_common(1)]
        counts += own_work["problems"]
    if practice := run.metrics.get("practice"):
        counts += [f"{practice['episodes']} episodes of practice"]
        counts += [f"{count} not scored, as {reason}" for reason, count in practice["missing"].items()]
    if rewards := run.metrics.get("rewards"):
        counts += [f"{rewards['ranked']} groups ranked by {' and '.join(rewards['used'])}"] * bool(rewards["used"])
        counts += rewards["unused"]
    if stopped := _early_stopping(run).get("reason"):
        counts += [f"scheduled practice stops, since {stopped}"]
    notes = [*counts, *run.metrics.get("signal_problems", ()), *filter(None, [run.reason])]
    return f"made {run.version} from {'; '.join(notes)}"


def _early_stopping(run: Run) -> Json:
    """The learner's `rl/early_stopping.py` writes it."""
    record: Json = run.metrics.get("early_stopping", {})
    return record


def _about_prompts(store: Store, agent: str) -> str:
    """A run that makes no playbook leaves no other trace, and nobody waits for a scheduled one."""
    run = next(iter(store.runs.newest(prompt_queue(agent), 1)), None)
    if not run or run.version:
        return ""
    return f" The last run for a prompt ended as {outcome_of(run)}." if run.finished else " A prompt is being learned."


def _waiting(config: Config, store: Store, agent: str, backlog: int, seconds: float | None) -> str:
    when = "when you ask" if seconds is None else f"in {_roughly(seconds)}"
    if backlog:
        return f"{backlog:,} newly rated {'reply waits' if backlog == 1 else 'replies wait'} for the next run, {when}."
    if store.teacher_replies.new(agent, 1, at_once=True):
        return f"The teacher's unrated replies wait for the next run, {when}."
    if (practice := config.agents[agent].practice) and (practice.environments or practice.own_work):
        if reason := next(filter(None, map(_early_stopping, store.runs.newest(agent, 3))), {}).get("reason"):
            return f"Practice has stopped, since {reason}. {_PRACTICE_RESUMES}"
        return f"The learner practises again {when}."
    return f"The learner is waiting for new ratings. Its next run can start {when}."


def _roughly(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 1.5 * size:
            return f"{round(seconds / size)} {unit}"
    return f"{max(round(seconds), 2)} seconds"


def unlearned_feedback(store: Store, agent: str) -> Json:
    """`summary` is None unless the share is large. Ratings that are held out or still waiting count as learned."""
    skips = store.training_queue.latest_skips(agent, WINDOW)
    reasons = Counter(filter(None, skips))
    share, summary = reasons.total() / max(len(skips), 1), None
    if share >= LARGE_SHARE and reasons.total() >= _MIN_COUNT:
        causes = "; ".join(f"{count} because {reason}" for reason, count in reasons.most_common(_REASONS))
        summary = f"{reasons.total()} of the last {len(skips)} rated replies are not learned from: {causes}."
    return {"rated": len(skips), "share": share, "reasons": dict(reasons.most_common()), "summary": summary}
