"""How many tokens to allow for a thought, on top of those for the reply."""

from _pawl_core.records import Step

# For a prompt on which no thought has been logged.
DEFAULT_THOUGHT_TOKENS = 1024
MAX_THOUGHT_TOKENS = 8192
# Two thoughts on one prompt often differ in length by a factor of two. Tokens that are not sampled cost nothing.
_FACTOR, _SLACK = 3, 256


def room_for_thought(logged: int) -> int:
    """Takes the length in tokens of a thought on a like prompt, or 0 if none is known."""
    return min(_FACTOR * logged + _SLACK, MAX_THOUGHT_TOKENS) if logged else DEFAULT_THOUGHT_TOKENS


def estimated_thought_tokens(step: Step) -> int:
    """Without a tokenizer, at three characters a token."""
    return -(-len(step.reasoning.strip()) // 3)
