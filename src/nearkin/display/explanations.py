"""A prediction's neighbors as a table. Each `explanation` is an `Explanation` or a subclass."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any

import numpy as np

from nearkin.columns.messages import format_count
from nearkin.display.blocks import Block, TextTable
from nearkin.display.formatting import format_number, format_percent, format_value, join_phrases

MAX_LISTED_NEIGHBORS = 25
_MAX_DOCUMENT_LENGTH = 100


def list_explanation_blocks(explanation: Any) -> list[Block]:
    """Return what an explanation shows by itself: it has neither the query nor the rows' values."""
    shown = slice(MAX_LISTED_NEIGHBORS)
    names = name_prototypes(explanation.indices[shown])
    if explanation.row_ids is not None:
        names = [format_value(row_id) for row_id in explanation.row_ids[shown].tolist()]
    values = {}
    if hasattr(explanation, "documents"):
        values["Document"] = [None, *explanation.documents[shown]]
    header, rows, left_aligned = tabulate_neighbors(explanation, names, values, "Label")
    facts = [("Predicted", format_value(explanation.prediction))]
    remarks = [*list_remarks(explanation, len(names)), describe_distance_sources(explanation)]
    table = TextTable(["Row id", *header[1:]], rows[1:], left_aligned)
    return [facts, table, *filter(None, remarks)]


def tabulate_neighbors(
    explanation: Any,
    names: Sequence[str],
    values: Mapping[str, Sequence[Any]],
    target: str,
    own_label: object = None,
) -> TextTable:
    """Return the query's row, then a row for each neighbour that has an entry in `names`.

    `values` holds the columns to show: the query's value first, then each neighbour's.
    """
    max_length = _MAX_DOCUMENT_LENGTH if len(values) == 1 else 24
    header = ["", target, "Distance", "Vote", *values]
    rows = [["This row", format_value(own_label), "", ""]] + [
        [name, format_value(label), format_number(distance), format_percent(fraction)]
        for name, label, distance, fraction in zip(
            names,
            explanation.labels.tolist(),
            explanation.distances,
            _get_vote_shares(explanation),
            strict=False,
        )
    ]
    for column in values.values():
        for row, value in zip(rows, column, strict=True):
            row.append(format_value(value, max_length) or "-")
    text_columns = [
        index
        for index, column in enumerate(values.values(), start=4)
        if any(isinstance(value, str) for value in column)
    ]
    if (terms := getattr(explanation, "matched_terms", None)) is not None:
        text_columns.append(len(header))
        header.append("Shared terms")
        rows[0].append("")
        for row, shared in zip(rows[1:], terms, strict=False):
            row.append(_join_terms(shared))
    if (comparisons := getattr(explanation, "comparison_names", None)) is not None:
        text_columns.append(len(header))
        header.append("Compared by")
        for row, name in zip(rows, ["", *comparisons], strict=False):
            row.append(name)
    return TextTable(header, rows, left_aligned=(0, 1, *text_columns))


def list_remarks(explanation: Any, shown_count: int) -> list[str]:
    """Return sentences on what a table of the first `shown_count` neighbors omits."""
    if getattr(explanation, "from_priors", False):
        return ["No term of this document is known, so the size of each class decided."]
    hidden = _describe_hidden_neighbors(explanation, shown_count)
    return [remark for remark in (hidden, _describe_centroid_votes(explanation)) if remark]


def _get_vote_shares(explanation: Any) -> np.ndarray:
    """Return one share a neighbor: the mean, where each of several outputs has its own."""
    shares = explanation.vote_shares
    return shares if shares.ndim == 1 else shares.mean(axis=1)


def _join_terms(weighted: Sequence[tuple[str, float]]) -> str:
    return ", ".join(term for term, _ in weighted[:5])


def _describe_centroid_votes(explanation: Any) -> str:
    fraction = float(np.sum(getattr(explanation, "centre_shares", 0)))
    if not fraction:
        return ""
    terms = _join_terms([(term, weight) for term, weight in explanation.centre_terms if weight > 0])
    cause = f', drawn to "{explanation.prediction}" by: {terms}' if terms else ""
    return f"The classes' learned centres hold {format_percent(fraction)} of the vote{cause}."


def _describe_hidden_neighbors(explanation: Any, shown_count: int) -> str:
    """Summarize the neighbors that a table leaves out, if any."""
    hidden_fractions = _get_vote_shares(explanation)[shown_count:]
    if not len(hidden_fractions):
        return ""
    more = format_count(len(hidden_fractions), "more neighbour")
    return f"Not shown: {more}, with {format_percent(hidden_fractions.sum())} of the vote."


def describe_distance_sources(explanation: Any) -> str:
    """Name the features that make up most of the distance to the voters."""
    names = explanation.feature_names
    if explanation.feature_shares is None:
        return ""
    fractions = np.asarray(explanation.feature_shares.T @ _get_vote_shares(explanation)).ravel()
    largest = [index for index in np.argsort(-fractions, kind="stable")[:3] if fractions[index] > 0]
    named = [
        f"{f'x{index}' if names is None else names[index]} "
        + format_percent(fractions[index] / fractions.sum())
        for index in largest
    ]
    return f"The distance comes mainly from: {join_phrases(named)}." if named else ""


def name_rows(numbers: Iterable[int], row_ids: Any = None) -> list[str]:
    """Name rows by their ids, and by their `numbers` where an id is None."""
    return [
        f"Row {number}" if row_id is None else format_value(row_id, 60)
        for number, row_id in zip(
            numbers, repeat(None) if row_ids is None else row_ids, strict=False
        )
    ]


def name_prototypes(indices: np.ndarray) -> list[str]:
    return [f"Centre {index + 1}" for index in indices]
