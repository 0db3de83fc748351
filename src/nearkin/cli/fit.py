"""nearkin fit"""

import numpy as np
import polars as pl

from nearkin.cli.columns import read_row_ids
from nearkin.cli.messages import logger, show_progress
from nearkin.cli.options import ColumnOptions, ModelOptions, NoveltyOptions, ReadingOptions
from nearkin.cli.outputs import get_summary_stream
from nearkin.cli.reading import FileRows, read_labeled_data
from nearkin.cli.recipes import apply_roles, check_row_count, create_recipe, set_novelty_threshold
from nearkin.cli.saved import SavedModel
from nearkin.columns.messages import format_count
from nearkin.display.blocks import print_blocks
from nearkin.evaluation.decisions import check_coverage, predict_coverage
from nearkin.evaluation.validation import fit_recipe
from nearkin.io.output import check_output
from nearkin.report.summary import list_dataset_facts, list_model_facts


def run(
    data: str,
    output: str,
    columns: ColumnOptions,
    model: ModelOptions,
    reading: ReadingOptions,
    coverage: float | None,
    novelty: NoveltyOptions,
) -> None:
    check_output(output, [data], "model")
    labeled = read_labeled_data(data, columns, reading, model.task, series=model.uses_series)
    (dataset, subject), (part,) = apply_roles(labeled, columns), labeled.parts
    if subject is not None:
        logger.warning(
            'Column "%s" marks subjects with several rows. To tune for new ones, pass --group %s.',
            *(subject[0], subject[0]),
        )
    recipe = create_recipe(model, dataset)._replace(untuned=None, coverage=coverage)
    set_novelty_threshold(recipe.model, novelty, None if dataset.regression else dataset.classes)
    check_row_count(model, dataset, len(dataset))
    if coverage is not None:
        check_coverage(recipe.model, coverage)
    row_ids = None if dataset.id_name is None else _check_row_ids(part, dataset.id_name)
    with show_progress("Fitting"):
        models, rows = fit_recipe(recipe, dataset, np.arange(len(dataset)), row_ids)
    fitted = models["main"]
    unseen = np.delete(np.arange(len(part.table)), part.labeled_rows[rows])
    facts = [*list_dataset_facts(dataset, fitted), ("Fitted on", format_count(len(rows), "row"))]
    if coverage is not None:
        # This raises a ValueError if the calibration rows are too few for `coverage`.
        predict_coverage(fitted, dataset.get_inputs(rows[:1]), coverage)
        others = format_count(len(dataset) - len(rows), "other row")
        facts.append(("Calibrated", f"on {others}, for a coverage of {coverage:g}"))
    SavedModel(fitted, labeled.schema, unseen.tolist(), coverage).write(output)
    print_blocks(
        [[*facts, *list_model_facts(fitted), ("Saved to", output)]], get_summary_stream(output)
    )


def _check_row_ids(part: FileRows, column: str) -> np.ndarray:
    """Return the ids as a model takes them: integers if all are written as such, or else text."""
    ids = read_row_ids(part.table, column)[part.labeled_rows]
    if len(invalid := (ids.is_null() | ~ids.is_first_distinct()).arg_true()):
        problem = "is empty" if ids[invalid[0]] is None else f'"{ids[invalid[0]]}" is repeated'
        location = part.table.format_location(part.labeled_rows[invalid[0]], column)
        raise ValueError(
            f"{location}: the id {problem}. "
            "A model needs a distinct id for each row: correct it, or use --ignore instead of --id."
        )
    numbers = ids.cast(pl.Int64, strict=False)
    return (numbers if numbers.cast(pl.String).equals(ids) else ids).to_numpy()
