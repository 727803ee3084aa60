"""How much of an agent's latest feedback is not being learned from, and why."""

from collections import Counter

from _pawl_core import Json
from _pawl_store import Store

# How many of the latest rated replies are counted.
WINDOW = 500
# A summary is given from this share and this count of unlearned ratings.
LARGE_SHARE, _MIN_COUNT = 0.25, 4
_REASONS = 3


def unlearned_feedback(store: Store, agent: str) -> Json:
    """`summary` is None unless the share is large. Ratings that are held out or still waiting count as learned."""
    skips = store.training_queue.latest_skips(agent, WINDOW)
    reasons = Counter(filter(None, skips))
    share, summary = reasons.total() / max(len(skips), 1), None
    if share >= LARGE_SHARE and reasons.total() >= _MIN_COUNT:
        causes = "; ".join(f"{count} because {reason}" for reason, count in reasons.most_common(_REASONS))
        summary = f"{reasons.total()} of the last {len(skips)} rated replies are not learned from: {causes}."
    return {"rated": len(skips), "share": share, "reasons": dict(reasons.most_common()), "summary": summary}
