"""Features of text, for telling which requests are alike."""

MAX_NGRAM_CHARACTERS = 400


def character_ngrams(text: str) -> set[str]:
    """The 4-grams of the text's start. Unlike words, they work in any language and with any word ending."""
    text = f" {' '.join(text[:MAX_NGRAM_CHARACTERS].casefold().split())} "
    return {text[at : at + 4] for at in range(len(text) - 3)}
