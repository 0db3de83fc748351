"""The three public text corpora, each cut into training and test documents."""

import csv
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benchmarks.harness import DATA


class Corpus(NamedTuple):
    train: list[str]
    train_labels: np.ndarray
    test: list[str]
    test_labels: np.ndarray


def _read_labeled_lines(name: str) -> tuple[list[str], np.ndarray]:
    lines = (DATA / name).read_text("utf-8").rstrip("\n").split("\n")
    labels, texts = zip(*(line.split("\t", 1) for line in lines), strict=True)
    return list(texts), np.array(labels)


def _hold_out_every_fifth(texts: list[str], labels: np.ndarray) -> Corpus:
    train = [text for row, text in enumerate(texts) if row % 5]
    return Corpus(train, np.delete(labels, np.s_[::5]), texts[::5], labels[::5])


def _load_r8() -> Corpus:
    train, test = map(_read_labeled_lines, ("r8-train-all-terms.txt", "r8-test-all-terms.txt"))
    return Corpus(*train, *test)


def _load_sms() -> Corpus:
    return _hold_out_every_fifth(*_read_labeled_lines("SMSSpamCollection.tsv"))


def _load_waimai() -> Corpus:
    with (DATA / "waimai_10k.csv").open(encoding="utf-8", newline="") as file:
        labels, texts = zip(*list(csv.reader(file))[1:], strict=True)
    return _hold_out_every_fifth(list(texts), np.array(labels))


CORPORA: dict[str, Callable[[], Corpus]] = {
    "R8": _load_r8,
    "SMS": _load_sms,
    "waimai": _load_waimai,
}
