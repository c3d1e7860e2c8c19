"""Paragraphs of unequal length from the help topics that come with Python."""

import collections
import re
from pydoc_data.topics import topics

import numpy as np

PADDING, START, RARE = range(3)
VOCABULARY = 1024


def paragraphs(length: int) -> np.ndarray:
    """One shuffled row per paragraph: `START`, up to `length` words, then `PADDING`."""
    texts = sorted({part for topic in topics.values() for part in topic.split("\n\n")})
    split = (re.findall(r"\w+|[^\w\s]+", text.lower()) for text in texts)
    sentences = [words for words in split if len(words) >= 4]
    counts = collections.Counter(word for words in sentences for word in words)
    common = counts.most_common(VOCABULARY - 3)
    ids = {word: index for index, (word, _) in enumerate(common, start=3)}
    rows = np.full((len(sentences), length + 1), PADDING, np.int32)
    for row, words in zip(rows, sentences):
        tokens = [START, *(ids.get(word, RARE) for word in words[:length])]
        row[: len(tokens)] = tokens
    return np.random.default_rng(0).permutation(rows)
