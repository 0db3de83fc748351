"""Tokenizing text in any script, and counting the terms that a model knows.

After NFKC and case folding, a term is one of:

- a word: a run of letters, marks and digits;
- in scripts that put no space between words, a character or a pair of adjacent ones;
- a symbol, such as an emoji or a currency sign;
- the shape of a number, "####" for 2024, since most numbers are seen only once;
- an emoticon such as ":-)", or a word with its trailing signs such as "c++" (from version 2);
- optionally, the first three and five letters of a word: "ref*" and "refun*" for "refunded".

A term is known by a 64-bit hash of its characters, so no Python string is made for it. Among a
million different terms, the chance that any two share a hash is about 1 in 40 million.
"""

import unicodedata
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from nearkin.search.neighbors import compute_offsets
from nearkin.search.threads import map_tasks
from nearkin.simd.compiling import inlined, kernel

# A vocabulary records the version of the rules that made it, and tokenizes queries by the same.
# A change to the rules takes the next version, and `tokenize` keeps the old rules for old models.
TOKENIZER_VERSION = 2
# Tokenizing takes tens of bytes for each character, so it works on about this many at a time.
_BATCH_CHARACTERS = 1 << 18

_SEPARATOR, _SYMBOL, _UNSPACED, _LETTER, _DIGIT = range(5)
_CHARACTER_TYPES = {"L": _LETTER, "M": _LETTER, "Nl": _LETTER, "No": _LETTER, "Nd": _DIGIT}
_CHARACTER_TYPES |= {"Sc": _SYMBOL, "So": _SYMBOL}
_UNSPACED_BLOCKS = (
    (0x0E00, 0x0FFF),  # Thai, Lao, Tibetan
    (0x1000, 0x109F),  # Myanmar
    (0x1780, 0x17FF),  # Khmer
    (0x3005, 0x31FF),  # kana, bopomofo
    (0x3400, 0x9FFF),  # Han
    (0xAC00, 0xD7AF),  # Hangul, whose endings are joined to their words
    (0xF900, 0xFAFF),  # Han variants
)
_VARIATION_SELECTORS = slice(0xFE00, 0xFE10)
_RARE_HAN = slice(0x20000, 0x40000)
_HASH_SIGN, _PLUS, _STAR, _SLASH = map(ord, "#+*/")
_EYES, _NOSE, _MOUTH = 1, 2, 3
_FACE_PARTS = np.zeros(128, np.uint8)  # by ASCII code
for _part, _characters in (_EYES, b":;="), (_NOSE, b"-'"), (_MOUTH, b")(][|/\\*dpo"):
    _FACE_PARTS[list(_characters)] = _part
_PREFIX_LENGTHS = 3, 5
_SEED, _MIXER = np.uint64(0x243F6A8885A308D3), np.uint64(0x9E3779B97F4A7C15)


class Tokens(NamedTuple):
    """Document i has the terms hashes[offsets[i]:offsets[i + 1]], repeats included."""

    offsets: np.ndarray
    hashes: np.ndarray  # uint64 hashes
    starts: np.ndarray  # positions in `text`, or -1 for the shape of a number
    lengths: np.ndarray  # negated for a prefix
    text: str

    def get_strings(self, positions: np.ndarray) -> list[str]:
        """Return the terms at these positions of `hashes`."""
        spans = zip(self.starts[positions].tolist(), self.lengths[positions].tolist(), strict=True)
        return [
            self.text[start : start + abs(n)] + "*" * (n < 0) if start >= 0 else "#" * n
            for start, n in spans
        ]


def tokenize(
    documents: Sequence[str], version: int = TOKENIZER_VERSION, has_prefixes: bool = False
) -> Tokens:
    """Return the terms of each document, by the rules of a tokenizer version."""
    if version not in (1, TOKENIZER_VERSION):
        raise ValueError(f"The model needs tokenizer version {version}. Upgrade nearkin.")
    folded = [unicodedata.normalize("NFKC", document).casefold() for document in documents]
    if version > 1:  # Turkish has a dotted and a dotless i, each in both cases
        folded = [text.replace("i\u0307", "i").replace("\u0131", "i") for text in folded]
    # The space after each document ends its last term, so the kernel never looks past the end.
    bounds = compute_offsets(np.fromiter(map(len, folded), np.int64, len(folded)) + 1)
    text = " ".join([*folded, ""])
    characters = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
    capacity = 2 * len(text)  # no character starts more than two terms
    offsets, hashes = np.zeros(len(bounds), np.int64), np.empty(capacity, np.uint64)
    starts, lengths = np.empty((2, capacity), np.int64)
    _tokenize(
        characters,
        bounds,
        _build_type_table(),
        version > 1,
        bool(has_prefixes),
        offsets,
        hashes,
        starts,
        lengths,
    )
    used = slice(offsets[-1])
    return Tokens(offsets, hashes[used], starts[used], lengths[used], text)


@cache
def _build_type_table() -> np.ndarray:
    categories = list(map(unicodedata.category, map(chr, range(_RARE_HAN.start))))
    type_by_category = {
        name: _CHARACTER_TYPES.get(name, _CHARACTER_TYPES.get(name[0], _SEPARATOR))
        for name in set(categories)
    }
    types = np.full(0x110000, _SEPARATOR, np.uint8)
    types[: len(categories)] = bytearray(map(type_by_category.__getitem__, categories))
    for first, last in _UNSPACED_BLOCKS:
        block = types[first : last + 1]
        block[block == _LETTER] = _UNSPACED
    types[_RARE_HAN], types[_VARIATION_SELECTORS] = _UNSPACED, _SEPARATOR
    return types


@inlined
def _extend_hash(term_hash: np.uint64, character: int) -> np.uint64:
    term_hash = (term_hash ^ np.uint64(character)) * _MIXER
    return term_hash ^ (term_hash >> np.uint64(32))


@inlined
def _hash_span(characters: np.ndarray, start: int, end: int) -> np.uint64:
    term_hash = _SEED
    for position in range(start, end):
        term_hash = _extend_hash(term_hash, characters[position])
    return term_hash


@inlined
def _measure_emoticon(characters: np.ndarray, types: np.ndarray, start: int) -> int:
    """Return the length of the emoticon at `start`, or 0. That of "://" and ":done" is 0."""
    if _FACE_PARTS[min(characters[start], 127)] != _EYES:
        return 0
    mouth = start + (2 if _FACE_PARTS[min(characters[start + 1], 127)] == _NOSE else 1)
    if _FACE_PARTS[min(characters[mouth], 127)] != _MOUTH:
        return 0
    following = characters[mouth + 1]
    return 0 if following == _SLASH or types[following] >= _LETTER else mouth + 1 - start


@kernel
def _tokenize(
    characters: np.ndarray,
    bounds: np.ndarray,
    types: np.ndarray,
    has_signs: bool,
    has_prefixes: bool,
    offsets: np.ndarray,
    hashes: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
) -> None:
    count = 0
    for document in range(len(bounds) - 1):
        position = bounds[document]
        while position < bounds[document + 1]:
            start, character_type = position, types[characters[position]]
            position += 1
            if character_type == _SEPARATOR:
                length = _measure_emoticon(characters, types, start)
                if has_signs and length > 0:
                    position = start + length
                    hashes[count] = _hash_span(characters, start, position)
                    starts[count], lengths[count] = start, length
                    count += 1
                continue
            term_hash = _extend_hash(_SEED, characters[start])
            while character_type >= _LETTER and types[characters[position]] >= _LETTER:
                # It stays _DIGIT only in a number.
                character_type = min(character_type, types[characters[position]])
                term_hash = _extend_hash(term_hash, characters[position])
                position += 1
            if character_type == _LETTER:
                for length in _PREFIX_LENGTHS:
                    if has_prefixes and length <= position - start:
                        prefix_hash = _hash_span(characters, start, start + length)
                        hashes[count] = _extend_hash(prefix_hash, _STAR)
                        starts[count], lengths[count] = start, -length
                        count += 1
                end = position
                while has_signs and (characters[end] == _PLUS or characters[end] == _HASH_SIGN):
                    end += 1
                if 0 < end - position <= 2 and types[characters[end]] < _LETTER:
                    position, term_hash = end, _hash_span(characters, start, end)
            hashes[count], starts[count], lengths[count] = term_hash, start, position - start
            count += 1
            if character_type == _UNSPACED and types[characters[position]] == _UNSPACED:
                term_hash = _extend_hash(term_hash, characters[position])
                hashes[count], starts[count], lengths[count] = term_hash, start, 2
                count += 1
            elif character_type == _DIGIT:
                term_hash = _SEED
                for _ in range(position - start):
                    term_hash = _extend_hash(term_hash, _HASH_SIGN)
                hashes[count], starts[count], lengths[count] = term_hash, -1, position - start
                count += 1
        offsets[document + 1] = count


class Vocabulary(NamedTuple):
    """Terms in the order of their `hashes`, whatever the order of the documents."""

    terms: list[str]
    hashes: np.ndarray
    tokenizer_version: int = TOKENIZER_VERSION
    has_prefixes: bool = False

    @staticmethod
    def build(documents: list[str], has_prefixes: bool = False) -> "Vocabulary":
        known, terms, first_seen = np.empty(0, np.uint64), [], []
        for batch in _split_batches(documents):
            tokens = tokenize(batch, has_prefixes=has_prefixes)
            order = np.argsort(tokens.hashes)
            hashes = tokens.hashes[order]
            columns, present = _look_up_hashes(known, hashes)
            present[1:] |= hashes[1:] == hashes[:-1]
            new = np.flatnonzero(~present)
            known = np.insert(known, columns[new], hashes[new])
            terms += tokens.get_strings(order[new])
            first_seen.append(hashes[new])
        return Vocabulary(
            [terms[term] for term in np.argsort(np.concatenate(first_seen)).tolist()],
            known,
            has_prefixes=has_prefixes,
        )

    def compute_frequencies(self, documents: list[str], threads: int) -> sp.csr_array:
        """Return 1 + log(count) for each known term, as float32 (documents, terms)."""
        batches = map_tasks(
            lambda batch: self._count_terms(
                tokenize(batch, self.tokenizer_version, self.has_prefixes)
            ),
            _split_batches(documents),
            threads,
        )
        return batches[0] if len(batches) == 1 else sp.vstack(batches, "csr")

    def count_unknown_terms(self, documents: list[str]) -> np.ndarray:
        """Return how many of each document's terms are not in the vocabulary, with repeats."""
        counts = []
        for batch in _split_batches(documents):
            tokens = tokenize(batch, self.tokenizer_version, self.has_prefixes)
            unknown = np.flatnonzero(~_look_up_hashes(self.hashes, tokens.hashes)[1])
            counts.append(np.diff(np.searchsorted(unknown, tokens.offsets)))
        return np.concatenate(counts)

    def _count_terms(self, tokens: Tokens) -> sp.csr_array:
        columns, present = _look_up_hashes(self.hashes, tokens.hashes)
        known = np.flatnonzero(present)
        offsets = np.searchsorted(known, tokens.offsets).astype(np.int32)
        counts = sp.csr_array(
            (np.ones(len(known), np.float32), columns[known].astype(np.int32), offsets),
            (len(offsets) - 1, len(self.hashes)),
        )
        counts.sum_duplicates()
        counts.data = 1 + np.log(counts.data)
        return counts


def _look_up_hashes(known: np.ndarray, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each hash's position among the sorted `known` hashes, and whether it is there."""
    positions, present = np.empty(len(hashes), np.int64), np.empty(len(hashes), np.bool_)
    _search_by_interpolation(np.require(known, np.uint64, ("C", "W")), hashes, positions, present)
    return positions, present


@kernel
def _search_by_interpolation(
    known: np.ndarray, hashes: np.ndarray, positions: np.ndarray, present: np.ndarray
) -> None:
    """Hashes are spread evenly, so a few interpolation steps land beside the target."""
    count = len(known)
    density = count / 2.0**64
    for entry in range(len(hashes)):
        term_hash = hashes[entry]
        position = int(term_hash * density)
        for _ in range(3 if count else 0):
            position = min(max(position, 0), count - 1)
            position += int((float(term_hash) - float(known[position])) * density)
        position = min(max(position, 0), count)
        while position > 0 and known[position - 1] >= term_hash:
            position -= 1
        while position < count and known[position] < term_hash:
            position += 1
        positions[entry], present[entry] = (
            position,
            position < count and known[position] == term_hash,
        )


def _split_batches(documents: list[str]) -> list[list[str]]:
    ends = np.cumsum(np.fromiter(map(len, documents), np.int64, len(documents)) + 1)
    boundaries = np.flatnonzero(np.diff(ends // _BATCH_CHARACTERS)) + 1
    return [
        documents[start:end] for start, end in pairwise([0, *boundaries.tolist(), len(documents)])
    ]
