"""Free text beside other columns: recognizing it, and encoding it by its common words."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

# Each word is an output column, and feature weights are learned on dense rows.
MAX_WORDS = 400
# Thai, kana and Han put no spaces between words, so each character counts as one.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(f"[{_UNSPACED}]|[^\\W\\d_{_UNSPACED}]+")
_MIN_DISTINCT_VALUES = 20
_SAMPLE_SIZE = 200
_MIN_MEAN_WORDS, _MIN_CAPITALIZED_MEAN_WORDS = 3, 8
_MIN_WORD_COUNT = 3


def is_free_text(column: Any) -> bool:
    """Tell if a column holds phrases that seldom repeat, rather than categories, names or codes."""
    if column.type.name != "categorical" or len(column.categories) < _MIN_DISTINCT_VALUES:
        return False
    codes = np.unique(present := column.values[~np.isnan(column.values)]).astype(np.intp)
    if len(codes) < _MIN_DISTINCT_VALUES or len(codes) <= 0.3 * len(present):
        return False
    sample = [column.categories[code] for code in codes[:: 1 + len(codes) // _SAMPLE_SIZE]]
    # Letters in a code, a path or an e-mail address are not words of their own.
    words = [
        word
        for text in sample
        for chunk in text.split()
        for word in _WORD.findall(chunk)[: 1 if chunk.isascii() else None]
    ]
    # Names and addresses are short, and capitalize nearly every word.
    is_capitalized = 2 * sum(word[0].isupper() for word in words) > len(words)
    min_mean = _MIN_CAPITALIZED_MEAN_WORDS if is_capitalized else _MIN_MEAN_WORDS
    return len(words) > min_mean * len(sample)


def select_words(column: Any) -> tuple[str, ...]:
    """Return the words that the most distinct texts of a column contain, in alphabetical order."""
    codes = np.unique(column.values[~np.isnan(column.values)]).astype(np.intp)
    counts = Counter(word for code in codes for word in _find_words(column.categories[code]))
    ranked = sorted(counts, key=lambda word: (-counts[word], word))[:MAX_WORDS]
    return tuple(sorted(word for word in ranked if counts[word] >= _MIN_WORD_COUNT))


def mark_words(column: Any, words: Sequence[str]) -> np.ndarray:
    """Return whether each row contains each of `words`, of shape (rows, words)."""
    indices = {word: index for index, word in enumerate(words)}
    codes, positions = np.unique(np.nan_to_num(column.values, nan=-1), return_inverse=True)
    indicators = np.zeros((len(codes), len(words)), bool)
    for row, code in enumerate(codes.astype(np.intp).tolist()):
        if code >= 0:
            row_words = _find_words(column.categories[code]) & indices.keys()
            indicators[row, [indices[word] for word in row_words]] = True
    return indicators[positions]


def _find_words(text: str) -> set[str]:
    return set(_WORD.findall(unicodedata.normalize("NFKC", text).casefold()))
