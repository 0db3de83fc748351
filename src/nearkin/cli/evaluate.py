"""nearkin evaluate"""

import json
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import polars as pl

from nearkin.cli.messages import logger, show_progress
from nearkin.cli.options import (
    ColumnOptions,
    DecisionOptions,
    ModelOptions,
    ProtocolOptions,
    ReadingOptions,
    ResultOptions,
)
from nearkin.cli.outputs import append_columns, get_summary_stream
from nearkin.cli.reading import LabeledData, read_labeled_data, read_test_data
from nearkin.cli.recipes import apply_roles, check_row_count, create_recipe, parse_costs
from nearkin.cli.saved import SavedModel
from nearkin.display.blocks import print_blocks
from nearkin.evaluation.decisions import check_coverage
from nearkin.evaluation.protocols import ProtocolChoice, choose_protocol
from nearkin.evaluation.study import REPORTED_MISTAKE_COUNT, run_study
from nearkin.evaluation.validation import Evaluation, Recipe
from nearkin.io.output import check_output, is_model_file
from nearkin.io.writing import write_table
from nearkin.report import summary
from nearkin.report.frames import list_row_columns
from nearkin.report.result import EvaluationResult
from nearkin.search.threads import split_range

_MAX_BATCH_VALUES = 10_000_000


def run(
    data: str,
    columns: ColumnOptions,
    scoring: ProtocolOptions,
    results: ResultOptions,
    decisions: DecisionOptions,
    model: ModelOptions,
    reading: ReadingOptions,
    deploy: Callable[[Any], Any],
) -> None:
    _check_protocol(data, scoring, reading)
    _check_outputs([data, scoring.test], results)
    coverage, subject = decisions.coverage, None
    if is_model_file(data):
        _check_saved_model_options(data, columns, scoring, model)
        saved = SavedModel.read(data)
        saved.require_method("predict", "be scored")
        coverage = saved.get_coverage(coverage)
        saved.set_search_options(model.device, model.target_recall)
        labeled = read_test_data(saved, columns, scoring, reading)
        dataset, train_count = labeled.dataset, 0
        recipe = Recipe(saved.model, is_fitted=True, name_neighbors=saved.name_neighbors)
    else:
        keep_raw = results.rows is not None and scoring.test is None
        labeled = read_labeled_data(
            data, columns, reading, model.task, scoring, keep_raw, model.uses_series
        )
        dataset, subject = apply_roles(labeled, columns)
        recipe, train_count = create_recipe(model, dataset), len(labeled.parts[0].labeled_rows)
    if coverage is not None:
        check_coverage(recipe.model, coverage)
    costs = parse_costs(decisions.costs, None if dataset.regression else dataset.classes)
    recipe = recipe._replace(costs=costs, coverage=coverage)
    choice = ProtocolChoice(
        None if scoring.test is None else train_count,
        *(scoring.holdout, scoring.folds, scoring.leave_one_out, scoring.on_training, model.seed),
    )
    protocol = choose_protocol(dataset, choice, recipe.allows_single_search)
    if not recipe.is_fitted:
        check_row_count(model, dataset, protocol.count_training_rows())
    mistake_count = 0 if results.report is None else REPORTED_MISTAKE_COUNT
    ks = model.ks if recipe.is_fitted and model.ks else None
    with show_progress("Evaluating", len(protocol.splits)) as advance:
        evaluation = run_study(
            recipe, dataset, choice, protocol, subject, ks, mistake_count, advance, deploy
        )
    _write_results(replace(evaluation, is_command=True), labeled, results)


def _check_protocol(data: str, scoring: ProtocolOptions, reading: ReadingOptions) -> None:
    given = _list_given_options(scoring)
    chosen = [option for option in given if not option.startswith("--test-")]
    if len(chosen) > 1:
        raise ValueError(f"{' and '.join(chosen)} each say which rows to score. Choose one.")
    if scoring.test is None and given != chosen:
        raise ValueError(f"{given[-1]} describes a test file. Name one with --test.")
    two_sheets = len({reading.sheet, scoring.test_sheet} - {None}) == 2
    if _is_same_path(data, scoring.test) and not two_sheets:
        raise ValueError(
            f"DATA and --test are both {data}. Give two different files, or two sheets with "
            "--sheet and --test-sheet."
        )


def _list_given_options(group: Any) -> list[str]:
    defaults = type(group)()
    return [
        f"--{name.replace('_', '-')}"
        for name, value in vars(group).items()
        if value != getattr(defaults, name)
    ]


def _check_saved_model_options(
    path: str, columns: ColumnOptions, scoring: ProtocolOptions, model: ModelOptions
) -> None:
    if scoring.test is None:
        raise ValueError(f"{path} is a model. Name a labelled file to score it on, with --test.")
    allowed = "--target", "--id", "--label-case", "--device", "--target-recall", "--k"
    for option in _list_given_options(columns) + _list_given_options(model):
        if option not in allowed:
            raise ValueError(f"{option} does not apply to {path}, which is fitted already.")


def _is_same_path(first: str | None, second: str | None) -> bool:
    return bool(first and second and os.path.realpath(first) == os.path.realpath(second))


def _check_outputs(inputs: list[str | None], results: ResultOptions) -> None:
    if _is_same_path(results.rows, results.report):
        raise ValueError(f"--rows and --report are both {results.rows}. Give two different files.")
    for path, content in (results.rows, "table"), (results.report, "web page"):
        if path is not None:
            check_output(path, inputs, content)
    if results.charts is not None:
        from nearkin.report.charts import check_chart_directory

        check_chart_directory(results.charts, results.chart_format or "png")
    elif results.chart_format is not None:
        raise ValueError("--chart-format needs a directory for the charts. Name one with --charts.")


def _write_results(evaluation: Evaluation, labeled: LabeledData, results: ResultOptions) -> None:
    result, stream = EvaluationResult(evaluation), get_summary_stream(results.rows, results.report)
    if results.json:
        for warning in summary.list_warnings(evaluation):
            logger.warning("%s", warning)
        print(json.dumps(result.to_dict()), file=stream)
    else:
        print_blocks(summary.list_blocks(evaluation), stream)
    if results.rows is not None:
        table = labeled.parts[-1].table
        batches = _generate_rows(evaluation, table.frame)
        write_table(batches, results.rows, verbatim=results.verbatim, source=table)
    if results.report is not None:
        with show_progress("Drawing the report"):
            result.to_html(results.report, source=Path(labeled.parts[0].table.source).name)
    if results.charts is not None:
        with show_progress("Drawing the charts"):
            result.save_charts(results.charts, results.chart_format or "png")


def _generate_rows(evaluation: Evaluation, raw: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Yield the scored rows in batches: number, id and features as written, then the results."""
    dataset = evaluation.dataset
    # A LIBSVM test file may leave out columns that hold only zeros.
    names = [name for name in (dataset.id_name, *dataset.feature_names) if name in raw.columns]
    width = len(names) + (1 if dataset.regression else len(dataset.classes))
    for batch in split_range(len(evaluation.rows), max(1, _MAX_BATCH_VALUES // width)):
        numbers = dataset.row_numbers[evaluation.rows[batch]]
        added = [pl.Series("row", numbers), *list_row_columns(evaluation, batch, join_sets=True)]
        frame = append_columns(raw[numbers - 1, names], added)
        yield frame.insert_column(0, frame.drop_in_place(frame.columns[len(names)]))
