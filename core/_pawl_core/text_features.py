"""Features of text, for telling which requests are alike."""

CHARACTERS = 400


def character_ngrams(text: str) -> set[str]:
    """Runs of characters serve for any language, and for any ending of a word."""
    text = f" {' '.join(text[:CHARACTERS].casefold().split())} "
    return {text[at : at + 4] for at in range(len(text) - 3)}
