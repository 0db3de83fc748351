"""nearkin explain"""

import json
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from nearkin.cli.columns import find_column, mark_rows_with_values, read_row_ids
from nearkin.cli.messages import logger
from nearkin.cli.options import ExplainOptions, ReadingOptions
from nearkin.cli.saved import SavedModel
from nearkin.columns.messages import format_count
from nearkin.display import explanations
from nearkin.display.blocks import Block, print_blocks
from nearkin.display.formatting import format_percent, format_value, join_phrases
from nearkin.estimators.explanation import Explanation, SeriesExplanation
from nearkin.evaluation.validation import has_given_ids, uses_prototypes
from nearkin.io.output import check_output, replace_atomically
from nearkin.io.reading import stream_table
from nearkin.io.table import RawTable
from nearkin.io.writing import write_table
from nearkin.report.summary import collect_neighbor_values
from nearkin.search.threads import split_range

_DEFAULT_ROW_COUNT = 5
_BATCH_SIZE = 1000  # an explanation holds a share for each neighbor and column


class _ExplainedRow(NamedTuple):
    """`number` counts from 1. `probabilities` has the classes that got a vote, largest first."""

    number: int
    location: str
    row_id: str | None
    features: pl.DataFrame
    explanation: Explanation
    probabilities: dict[Any, float] | None


def run(
    model: str, data: str, options: ExplainOptions, reading: ReadingOptions, mmap: bool
) -> None:
    output = options.output
    is_json = options.json or (output or "").lower().endswith(".json")
    if output is not None:
        check_output(output, [model, data], "JSON explanation" if is_json else "table")
    saved = SavedModel.read(model, mmap)
    saved.require_method("explain", "explain a prediction")
    ranges, is_preview = _parse_rows(options.rows), not (options.rows or output or is_json)
    # --row counts the rows that `predict` writes, empty ones and totals included.
    read_options = replace(saved.schema.get_read_options(reading), keep_rows=not is_preview)
    tables = stream_table(data, read_options)
    first = next(tables)
    if is_preview and len(first) > _DEFAULT_ROW_COUNT:
        logger.info("Explaining the first %d rows. Choose others with --row.", _DEFAULT_ROW_COUNT)
    tables = (
        iter([first.take_rows(slice(_DEFAULT_ROW_COUNT))]) if is_preview else chain([first], tables)
    )
    batches = _explain_rows(saved, _select_rows(tables, ranges), options.id)
    if is_json:
        records = [_convert_to_json(saved, row) for batch in batches for row in batch]
        text = json.dumps({"explanations": records})
        if output is None:
            print(text)
        else:
            with replace_atomically(output) as temporary:
                temporary.write_text(text + "\n", "utf-8")
    elif output is not None:
        frames = (_convert_to_frame(saved, batch) for batch in batches)
        write_table(frames, output, verbatim=options.verbatim)
    else:
        blocks = [block for batch in batches for row in batch for block in _list_blocks(saved, row)]
        print_blocks(blocks, sys.stdout)


def _parse_rows(given: list[str] | None) -> list[tuple[int, int]]:
    """Return the first and last number of each range in lists such as "2,5-7"."""
    ranges = []
    for part in (part.strip() for entry in given or () for part in entry.split(",")):
        match = re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", part)
        if match is None or int(match[1]) > int(match[2] or match[1]):
            raise ValueError(f'--row takes numbers and ranges, as in 2,5-7, not "{part}".')
        ranges.append((int(match[1]), int(match[2] or match[1])))
    return ranges


def _select_rows(
    tables: Iterable[RawTable], ranges: list[tuple[int, int]]
) -> Iterator[tuple[np.ndarray, RawTable]]:
    """Yield small batches of the rows in `ranges`, or of all rows, with their numbers."""
    count, (lowest, highest) = 0, (min(chain(*ranges), default=1), max(chain(*ranges), default=0))
    for table in tables:
        numbers = np.arange(count + 1, count + len(table) + 1)
        is_selected = np.full(len(table), not ranges)
        for first, last in ranges:
            is_selected |= (first <= numbers) & (numbers <= last)
        selected = np.flatnonzero(is_selected)
        for batch in split_range(len(selected), _BATCH_SIZE) if len(selected) else ():
            yield numbers[selected[batch]], table.take_rows(selected[batch])
        count += len(table)
        if ranges and lowest > 0 and count >= highest:
            return
    if ranges:
        raise ValueError(
            f"--row {highest if lowest else 0}: {table.source} has "
            f"{format_count(count, 'row')}, counted from 1."
        )


def _explain_rows(
    saved: SavedModel,
    batches: Iterable[tuple[np.ndarray, RawTable]],
    id_option: str | None,
) -> Iterator[list[_ExplainedRow]]:
    """Yield the rows in which some feature has a value. There must be at least one."""
    model, skipped, explained_count = saved.model, [], 0
    for numbers, table in batches:
        table = saved.schema.match_columns(table)
        id_column = (
            saved.schema.id_column if id_option is None else find_column(table, id_option, "--id")
        )
        features = saved.schema.parse_features(table)
        has_values = mark_rows_with_values(features)
        skipped += numbers[~has_values.to_numpy()].tolist()
        if not has_values.any():
            continue
        inputs = saved.prepare_inputs(features.filter(has_values))
        ids = read_row_ids(table, id_column) if id_column in table.columns else None
        probabilities = model.predict_proba(inputs) if hasattr(model, "predict_proba") else None
        rows = []
        for position, (index, explanation) in enumerate(
            zip(has_values.arg_true(), model.explain(inputs), strict=True)
        ):
            ranked = None
            if probabilities is not None:
                shares = probabilities[position]
                order = np.argsort(-shares, kind="stable")[: np.count_nonzero(shares)]
                ranked = dict(
                    zip(model.classes_[order].tolist(), shares[order].tolist(), strict=True)
                )
            location = f"line {table.row_numbers[index]} of {table.source}"
            row_id = None if ids is None else ids[index]
            rows.append(
                _ExplainedRow(
                    int(numbers[index]), location, row_id, features[index], explanation, ranked
                )
            )
        explained_count += len(rows)
        yield rows
    message = f"Row {join_phrases(skipped)}: no feature has a value, so there is no prediction."
    if not explained_count:
        raise ValueError(message)
    if skipped:
        logger.warning("%s", message)


def _list_blocks(saved: SavedModel, row: _ExplainedRow) -> list[Block]:
    explanation, max_count = row.explanation, explanations.MAX_LISTED_NEIGHBORS
    facts = [
        (f"Row {row.number}", f"{row.row_id}, {row.location}" if row.row_id else row.location),
        ("Predicted", format_value(explanation.prediction)),
    ]
    if row.probabilities is not None:
        shares = [f"{label} {format_percent(share)}" for label, share in row.probabilities.items()]
        facts.append(("Probability", join_phrases(shares, 5)))
    names = saved.name_neighbors(explanation)[:max_count]
    query = row.features.to_dict(as_series=False)
    values = collect_neighbor_values(saved.model, query, explanation, max_count)
    remarks = [
        *explanations.list_remarks(explanation, len(names)),
        explanations.describe_distance_sources(explanation),
    ]
    table = explanations.tabulate_neighbors(
        explanation, names, values, saved.schema.target or "Label"
    )
    return [facts, table, *filter(None, remarks)]


def _list_neighbor_columns(saved: SavedModel, explanation: Explanation) -> dict[str, list[Any]]:
    """Return the neighbors' numbers, as rows of the training file or centres, and their votes."""
    if uses_prototypes(saved.model):
        columns = {"centre": (explanation.indices + 1).tolist()}
    else:
        columns = {"row": saved.get_row_numbers(explanation.indices).tolist()}
        if explanation.row_ids is not None and has_given_ids(saved.model):
            columns["id"] = explanation.row_ids.tolist()
    columns |= {
        "label": explanation.labels.tolist(),
        "distance": explanation.distances.tolist(),
        "vote_share": explanation.vote_shares.tolist(),
    }
    if isinstance(explanation, SeriesExplanation):
        columns["compared_by"] = explanation.comparison_names
    return columns


def _convert_to_json(saved: SavedModel, row: _ExplainedRow) -> dict[str, Any]:
    explanation = row.explanation
    columns = _list_neighbor_columns(saved, explanation)
    if hasattr(explanation, "documents"):
        columns["document"] = explanation.documents
    if isinstance(explanation, SeriesExplanation):
        columns["alignment"] = [path.tolist() for path in explanation.alignments]
    record = {
        "row": row.number,
        "id": row.row_id,
        "predicted": np.asarray(explanation.prediction).tolist(),
        "probabilities": row.probabilities,
        "neighbors": [
            dict(zip(columns, values, strict=True))
            for values in zip(*columns.values(), strict=True)
        ],
    }
    if hasattr(explanation, "centre_shares"):
        record["centre_share"] = float(explanation.centre_shares.sum())
    return record


def _convert_to_frame(saved: SavedModel, rows: list[_ExplainedRow]) -> pl.DataFrame:
    """Return a line for each neighbor. A row that has none gets one line without."""
    columns: dict[str, list[Any]] = {}
    for row in rows:
        neighbors = _list_neighbor_columns(saved, row.explanation)
        count = max(1, len(row.explanation.indices))
        own = {
            "row": row.number,
            "id": row.row_id,
            "predicted": np.asarray(row.explanation.prediction).tolist(),
        }
        for name, value in own.items():
            columns.setdefault(name, []).extend([value] * count)
        for name, values in neighbors.items():
            name = name if name in ("distance", "vote_share", "compared_by") else f"neighbor_{name}"
            columns.setdefault(name, []).extend(values or [None])
    return pl.DataFrame(columns, schema_overrides={"id": pl.String})
