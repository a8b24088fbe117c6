"""Prompt text, from the documentation that comes with Python."""

import random
from pydoc_data.topics import topics

CORPUS_WORDS = " ".join(topics.values()).split()


def generate_text(rng: random.Random, num_words: int) -> str:
    words: list[str] = []
    while len(words) < num_words:
        start = rng.randrange(len(CORPUS_WORDS) - 1000)
        words += CORPUS_WORDS[start : start + min(1000, num_words - len(words))]
    return " ".join(words)
