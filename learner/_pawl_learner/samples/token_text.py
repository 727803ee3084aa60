"""Maps spans of a reply's text back to the tokens that were sampled for them."""

from bisect import bisect_left, bisect_right
from itertools import accumulate

from tokenizers.decoders import DecodeStream

from _pawl_core.formats import Edit
from _pawl_learner.model.vocabulary import Vocabulary

# Enough of the text before an edit for its tokens to come out as they would in place.
_CONTEXT_TOKENS = 8


class TokenText:
    def __init__(self, tokens: list[int], vocabulary: Vocabulary) -> None:
        self._tokens = tokens
        self._vocabulary = vocabulary
        stream = DecodeStream(skip_special_tokens=False)
        pieces = ["" if token in vocabulary.stops else stream.step(vocabulary.backend, token) or "" for token in tokens]
        self._ends = list(accumulate(map(len, pieces)))
        self.text = "".join(pieces)

    def token_at(self, offset: int) -> int:
        """The first token that contributes to the character at `offset`; a character may take several."""
        start = self._start_of(bisect_right(self._ends, offset))
        return bisect_left(self._ends, start) + 1 if start else 0

    def _start_of(self, position: int) -> int:
        return self._ends[position - 1] if position else 0

    def positions(self, start: int, end: int) -> range:
        return range(self.token_at(start), bisect_right(self._ends, end - 1) + 1)

    def fork(self, edit: Edit) -> tuple[int, int] | None:
        """The first position that the edit would change, and the token that it would put there."""
        # The character before it may share a token with what follows.
        first = self.token_at(edit.offset - 1)
        context = self._start_of(max(first - _CONTEXT_TOKENS, 0))
        encoded = self._vocabulary.backend.encode(
            self.text[context : edit.offset] + edit.text, add_special_tokens=False
        )
        skipped = self._start_of(first) - context
        # And the edited text may have one token where the sampled text has several.
        if spanning := [start for start, end in encoded.offsets if start < skipped < end]:
            first = self.token_at(context + spanning[0])
            skipped = self._start_of(first) - context
        other = [token for token, (_, end) in zip(encoded.ids, encoded.offsets, strict=True) if end > skipped]
        pairs = enumerate(zip(self._tokens[first:], other, strict=False), first)
        return next(((position, token) for position, (sampled, token) in pairs if sampled != token), None)
