"""nearkin predict"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from nearkin.cli.columns import mark_rows_with_values
from nearkin.cli.messages import logger, show_progress
from nearkin.cli.options import DecisionOptions, NoveltyOptions, ReadingOptions
from nearkin.cli.outputs import append_columns
from nearkin.cli.recipes import parse_costs, set_novelty_threshold
from nearkin.cli.saved import SavedModel
from nearkin.columns.messages import format_count
from nearkin.evaluation.decisions import predict_coverage, select_cheapest_classes
from nearkin.evaluation.predictions import predict_with_probabilities
from nearkin.io.output import check_output
from nearkin.io.reading import stream_table
from nearkin.io.table import RawTable
from nearkin.io.writing import write_table
from nearkin.report.frames import list_coverage_columns, list_probability_columns

_NOTICE_THRESHOLD = 0.99  # for counting novel rows, where the model has no threshold


class _Novelty:
    """Finds and counts the novel rows of each batch. It applies the model's threshold itself."""

    def __init__(self, model: Any, is_requested: bool | None, is_local: bool) -> None:
        self.model, self.adds_scores = model, bool(is_requested)
        self.threshold, self.label = _NOTICE_THRESHOLD, None
        self.novel_count = self.row_count = 0
        if getattr(model, "novelty_threshold", None) is not None:
            self.threshold, self.label = model.novelty_threshold, model.outlier_label
            model.set_params(novelty_threshold=None)  # one search serves the label and the count
        self.is_required = self.adds_scores or self.label is not None
        is_counted = is_requested is None and is_local and hasattr(model, "score_novelty")
        self.is_active = self.is_required or is_counted

    def apply(
        self, inputs: Any, predicted: list[pl.Series]
    ) -> tuple[list[pl.Series], list[pl.Series]]:
        """Return the `predicted` columns with any outlier label, and any column of scores."""
        scores = []
        if self.adds_scores:
            scores = [pl.Series("novelty_score", self.model.score_novelty(inputs))]
            is_novel = scores[0] > self.threshold
        elif self.is_active:
            try:
                is_novel = pl.Series(self.model._find_novel_rows(inputs, self.threshold))
            except ValueError:  # such as a model of one row, which can still predict
                if self.is_required:
                    raise
                self.is_active = False
        if not self.is_active:
            return predicted, scores
        self.novel_count += int(is_novel.sum())
        self.row_count += len(is_novel)
        if self.label is not None:
            choice = pl.when(is_novel).then(pl.lit(self.label))
            dtype = pl.String if isinstance(self.label, str) else None
            predicted = [
                pl.select(
                    predicted=choice.otherwise(column.cast(dtype or column.dtype))
                ).to_series()
                for column in predicted
            ]
        return predicted, scores

    def log_count(self) -> None:
        if not (self.novel_count or (self.is_required and self.row_count)):
            return
        action = "" if self.adds_scores else " To see which, pass --novelty."
        if self.label is not None:
            action = f' Those get the label "{self.label}".'
        logger.warning(
            "Novel, or unlike the training data: %s of %s. By chance, about %.3g%% of ordinary "
            "rows score above %g too.%s",
            *(f"{self.novel_count:,}", format_count(self.row_count, "row")),
            *(100 * (1 - self.threshold), self.threshold, action),
        )


class _Request(NamedTuple):
    """Whether to add probabilities, any costs[actual, predicted], and any coverage."""

    proba: bool
    costs: np.ndarray | None
    coverage: float | None
    novelty: _Novelty


def run(
    model: str,
    data: str,
    output: str,
    reading: ReadingOptions,
    deploy: Callable[[Any], Any],
    *,
    decisions: DecisionOptions,
    proba: bool,
    novelty: bool | None,
    novelty_options: NoveltyOptions,
    verbatim: bool,
    mmap: bool,
    device: str | None,
    target_recall: float | None,
) -> None:
    check_output(output, [model, data], "table")
    saved = SavedModel.read(model, mmap)
    saved.require_method("predict", "predict")
    if proba:
        saved.require_method("predict_proba", "give probabilities; leave out --proba")
    if novelty and not hasattr(saved.model, "score_novelty"):
        saved.require_method("score_novelty", "score novelty; leave out --novelty")
    classes = getattr(saved.model, "classes_", None)
    set_novelty_threshold(saved.model, novelty_options, classes)
    if decisions.costs:
        saved.require_method("predict_proba", "weigh costs; leave out --cost")
    saved.set_search_options(device, target_recall)
    costs = parse_costs(decisions.costs, classes)
    coverage = saved.get_coverage(decisions.coverage)
    batches = stream_table(data, replace(saved.schema.get_read_options(reading), keep_rows=True))
    first, deployed = next(batches), deploy(saved.model)
    request = _Request(
        proba, costs, coverage, _Novelty(saved.model, novelty, deployed is saved.model)
    )

    def predict_batches(advance: Callable[[int], None]) -> Iterator[pl.DataFrame]:
        empty_count = 0
        for table, features in _parse_ahead(saved, chain([first], batches)):
            has_values = mark_rows_with_values(features)
            if request.novelty.is_active:
                features = features.hstack(saved.schema.parse_optional_features(table))
            columns = _predict_rows(saved, deployed, features, has_values.to_numpy(), request)
            yield append_columns(table.frame, columns)
            empty_count += len(table) - int(has_values.sum())
            advance(len(table))
        if empty_count:
            rows = format_count(empty_count, "row")
            logger.warning("No prediction for %s in which no feature has a value.", rows)
        request.novelty.log_count()

    # A progress bar would be drawn over the rows if both went to the terminal.
    with show_progress("Predicting", hidden=output == "-") as advance:
        write_table(predict_batches(advance), output, verbatim=verbatim, source=first)


def _parse_ahead(
    saved: SavedModel, batches: Iterator[RawTable]
) -> Iterator[tuple[RawTable, pl.DataFrame]]:
    """Yield each batch with its features, reading it while the one before is searched."""
    schema = saved.schema
    parsed = ((table, schema.parse_features(schema.match_columns(table))) for table in batches)
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(next, parsed, None)
        while (batch := pending.result()) is not None:
            pending = pool.submit(next, parsed, None)
            yield batch


def _predict_rows(
    saved: SavedModel, deployed: Any, features: pl.DataFrame, mask: np.ndarray, request: _Request
) -> list[pl.Series]:
    """Return the columns to append, which are null outside `mask`."""
    model, (proba, costs, coverage, novelty) = saved.model, request
    if not mask.any():
        columns = [pl.Series("predicted")]
        if proba:
            columns += list_probability_columns(model.classes_, np.empty((0, len(model.classes_))))
        if coverage is not None:
            columns += list_coverage_columns(
                [] if hasattr(model, "classes_") else np.empty((0, 2)), True
            )
        if novelty.adds_scores:
            columns.append(pl.Series("novelty_score"))
        return [pl.Series(column.name, [None] * len(mask)) for column in columns]
    inputs = saved.prepare_inputs(features if mask.all() else features.filter(mask))
    if proba or costs is not None:
        predicted, probabilities = predict_with_probabilities(model, inputs, deployed)
        if costs is not None:
            predicted = select_cheapest_classes(probabilities, predicted, model.classes_, costs)
    else:
        predicted = deployed.predict(inputs)
    columns = [pl.Series("predicted", one) for one in predicted.reshape(len(predicted), -1).T]
    columns, score_columns = novelty.apply(inputs, columns)
    if proba:
        columns += list_probability_columns(model.classes_, probabilities)
    if coverage is not None:
        columns += list_coverage_columns(predict_coverage(model, inputs, coverage), True)
    columns += score_columns
    if mask.all():
        return columns
    indices = pl.Series(np.cumsum(mask) - 1).set(pl.Series(~mask), None)
    return [column.gather(indices) for column in columns]
