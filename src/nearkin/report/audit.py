"""An audit's findings for a terminal or a page: the worst rows beside their neighbors."""

from typing import NamedTuple

import numpy as np
import polars as pl

from nearkin.columns import as_table
from nearkin.columns.messages import format_count
from nearkin.display.blocks import Block, Facts, TextTable
from nearkin.display.explanations import name_rows
from nearkin.display.formatting import format_number, format_percent, format_value
from nearkin.learn.audit import Audit
from nearkin.learn.audit.label_errors import NeighborTable

_LIKELY_ERROR_SCORE = 0.5
_SHOWN_NEIGHBOR_COUNT = 3
_MAX_SHOWN_COLUMNS = 6
_MAX_SCALING_ROWS = 10_000
_MAX_DOCUMENT_LENGTH = 80


class AuditedRows(NamedTuple):
    """The rows of an audit, as they are shown. `row_numbers` count from 1 in their file."""

    features: pl.DataFrame
    has_documents: bool
    row_numbers: np.ndarray
    row_ids: np.ndarray | None
    target: pl.Series | None

    def name_rows(self, rows: np.ndarray) -> list[str]:
        ids = None if self.row_ids is None else self.row_ids[rows]
        return name_rows(self.row_numbers[rows], ids)


class Section(NamedTuple):
    """A title, and a caption and a table for each finding."""

    title: str
    findings: list[tuple[str, TextTable]]


def list_audit_facts(audit: Audit) -> Facts:
    """Return how many rows have each type of problem."""
    frame, facts = audit.frame, []

    def describe(mask: pl.Series) -> str:
        count = int(mask.sum())
        return f"{format_count(count, 'row')} ({format_percent(count / len(frame))})"

    if audit.label_neighbors is not None:
        facts.append(
            ("Likely label errors", describe(frame["label_error_score"] > _LIKELY_ERROR_SCORE))
        )
        facts.append(("Negative Shapley value", describe(frame["shapley_value"] < 0)))
    is_duplicate = frame["duplicate_of"].is_not_null()
    is_chance = is_duplicate.any() and not audit.are_copies
    facts.append(
        ("Duplicates", describe(is_duplicate) + ", as many as chance would give" * is_chance)
    )
    return facts


def list_audit_sections(audit: Audit, rows: AuditedRows, max_count: int) -> list[Section]:
    """Return up to `max_count` findings of each type, the worst first."""
    frame, names = audit.frame, rows.features.columns
    errors, outliers, duplicates = [], [], []
    if audit.label_neighbors is not None:
        scores = frame["label_error_score"].to_numpy()
        for row in _select_highest(scores, scores > _LIKELY_ERROR_SCORE, max_count):
            assert rows.target is not None
            caption = (
                f"{rows.name_rows(np.array([row]))[0]} has {format_value(rows.target[row])}, and "
                f"probably should have {format_value(frame['suggested_label'][row])} "
                f"(score {scores[row]:.2f})."
            )
            shown = _list_with_neighbors(row, audit.label_neighbors)
            errors.append((caption, _tabulate_rows(rows, shown, names[:_MAX_SHOWN_COLUMNS])))
    distances, is_first = audit.novelty_distances, frame["duplicate_of"].is_null().to_numpy()
    typical_distance = np.median(distances[distances > 0]) if distances.any() else 1.0
    for row in _select_highest(distances, is_first & (distances > typical_distance), max_count):
        caption = (
            f"{rows.name_rows(np.array([row]))[0]} is "
            f"{format_number(round(distances[row] / typical_distance, 1))} times as far from its "
            "neighbours as a typical row."
        )
        shown = _list_with_neighbors(row, audit.novelty_neighbors)
        outliers.append(
            (caption, _tabulate_rows(rows, shown, _select_differing_columns(rows, shown)))
        )
    if audit.are_copies:
        originals = frame["duplicate_of"].fill_null(-1).to_numpy()
        counts = np.bincount(originals[originals >= 0], minlength=len(frame))
        for row in _select_highest(counts, counts > 0, max_count):
            shown = np.append(row, np.flatnonzero(originals == row))
            caption = f"{rows.name_rows(shown[:1])[0]} occurs {len(shown):,} times"
            if rows.target is not None and rows.target[shown].n_unique() > 1:
                caption += ", with different labels"
            table = _tabulate_rows(
                rows, shown[: _SHOWN_NEIGHBOR_COUNT + 1], names[:_MAX_SHOWN_COLUMNS]
            )
            duplicates.append((f"{caption}.", table))
    sections = [
        Section("Likely label errors, each above its neighbours", errors),
        Section("Most unusual rows, each above its neighbours", outliers),
        Section("Most repeated rows", duplicates),
    ]
    return [section for section in sections if section.findings]


def list_section_blocks(sections: list[Section]) -> list[Block]:
    """Return the sections as consecutive blocks, for a terminal."""
    blocks: list[Block] = []
    for title, findings in sections:
        blocks += [f"== {title} ==", *(block for finding in findings for block in finding)]
    return blocks


def _select_highest(scores: np.ndarray, mask: np.ndarray, max_count: int) -> list[int]:
    rows = np.flatnonzero(mask)
    return rows[np.argsort(-scores[rows], kind="stable")[:max_count]].tolist()


def _list_with_neighbors(row: int, neighbors: NeighborTable) -> np.ndarray:
    indices = neighbors.indices[row, np.isfinite(neighbors.distances[row])]
    return np.append(row, indices[:_SHOWN_NEIGHBOR_COUNT])


def _select_differing_columns(rows: AuditedRows, shown: np.ndarray) -> list[str]:
    """Return the columns in which the first of the `shown` rows differs most from the others."""
    features = rows.features
    if features.width <= _MAX_SHOWN_COLUMNS:
        return features.columns
    sample = np.arange(0, len(features), 1 + len(features) // _MAX_SCALING_ROWS)
    table = as_table(features[np.append(shown, sample)])
    values = np.ma.masked_invalid(table.values)
    differences = np.abs(values[1 : len(shown)] - values[0])
    is_coded = [column_type.name in ("categorical", "vector") for column_type in table.types]
    scores = np.ma.where(is_coded, differences > 0, differences / values.std(axis=0)).mean(axis=0)
    selected = np.argsort(-scores.filled(0), kind="stable")[:_MAX_SHOWN_COLUMNS]
    return [features.columns[index] for index in np.sort(selected)]


def _tabulate_rows(rows: AuditedRows, shown: np.ndarray, names: list[str]) -> TextTable:
    columns = [*([] if rows.target is None else [rows.target[shown]]), *rows.features[shown, names]]
    limit = (_MAX_DOCUMENT_LENGTH,) if rows.has_documents else ()
    texts = [[format_value(value, *limit) for value in column.to_list()] for column in columns]
    return TextTable(
        ["", *(column.name for column in columns)],
        [list(line) for line in zip(rows.name_rows(shown), *texts, strict=True)],
        (0, *(index for index, column in enumerate(columns, 1) if not column.dtype.is_numeric())),
    )
