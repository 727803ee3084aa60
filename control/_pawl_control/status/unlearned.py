"""How much of an agent's latest feedback is not being learned from, and why."""

from collections import Counter

from _pawl_core import Json
from _pawl_store import Store

# Among this many of the latest rated replies.
WINDOW = 500
# From this share, and this many, it is reported.
LARGE_SHARE, _LEAST = 0.25, 4
_REASONS = 3


def unlearned_feedback(store: Store, agent: str) -> Json:
    """`summary` is None unless the share is large. Ratings that are held out or still waiting count as learned."""
    fates = store.training_queue.latest_skips(agent, WINDOW)
    reasons = Counter(filter(None, fates))
    share, summary = reasons.total() / max(len(fates), 1), None
    if share >= LARGE_SHARE and reasons.total() >= _LEAST:
        causes = "; ".join(f"{count} because {reason}" for reason, count in reasons.most_common(_REASONS))
        summary = f"{reasons.total()} of the last {len(fates)} rated replies are not learned from: {causes}."
    return {"rated": len(fates), "share": share, "reasons": dict(reasons.most_common()), "summary": summary}
