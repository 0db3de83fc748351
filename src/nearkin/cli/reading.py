"""From files and options to labeled rows."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from sklearn.base import is_regressor

from nearkin.cli import labels
from nearkin.cli.columns import (
    Roles,
    assign_roles,
    check_missing_tokens,
    choose_target,
    drop_identifiers,
    find_column,
    iter_columns,
    load_data,
    read_row_ids,
)
from nearkin.cli.messages import defer_logging, logger
from nearkin.cli.options import ColumnOptions, ProtocolOptions, ReadingOptions
from nearkin.cli.saved import InputSchema, SavedModel
from nearkin.cli.series import check_steps, convert_to_series, has_fractions, mark_later_archive
from nearkin.columns import find_identifiers
from nearkin.columns.encoder import MAX_CATEGORIES
from nearkin.columns.schema import CATEGORICAL, ColumnType
from nearkin.columns.targets import NamedColumns
from nearkin.evaluation.dataset import LabeledDataset
from nearkin.io.reading import load_table
from nearkin.io.table import RawTable

# As Categorical, strings that the file's schema calls categories are never inferred again.
_AS_CATEGORICAL: dict[Any, Any] = {pl.String: pl.Categorical}


class FileRows(NamedTuple):
    """One file's part of a dataset: the indices, features and targets of its labeled rows."""

    table: RawTable
    labeled_rows: np.ndarray
    features: pl.DataFrame
    target: pl.Series

    @classmethod
    def select_labeled(
        cls, table: RawTable, features: pl.DataFrame, target: pl.Series
    ) -> "FileRows":
        has_label = target.is_not_null()
        indices = np.flatnonzero(has_label.to_numpy())
        return cls(table, indices, features.filter(has_label), target.drop_nulls())


@dataclass(frozen=True)
class LabeledData:
    """The rows of the training file, followed by those of any test file."""

    dataset: LabeledDataset
    schema: InputSchema
    parts: list[FileRows]
    identifiers: list[str]  # the columns that were left out of the features

    def read_column(self, name: str, option: str = "") -> pl.Series:
        """Return any column of the training file, at its labeled rows."""
        table, rows = self.parts[0][:2]
        column = table.parse_columns({find_column(table, name, option): None})
        return column.cast(_AS_CATEGORICAL).to_series()[rows]


def read_labeled_data(
    path: str,
    columns: ColumnOptions,
    reading: ReadingOptions,
    task: str | None,
    scoring: ProtocolOptions | None = None,
    keep_raw: bool = False,
    series: bool | None = False,
) -> LabeledData:
    """Read a training file, and perhaps a test file whose columns match it.

    `keep_raw` keeps the features' raw text as well as their values, which takes longer.
    `series` says whether the features are time steps. None leaves that to the file's format.
    """

    def select_numeric(head: RawTable) -> list[str]:
        roles = assign_roles(head, columns)
        return [] if keep_raw or roles.has_documents else roles.features

    table = load_data(path, reading, select_numeric, is_series=bool(series))
    roles = assign_roles(table, columns)
    has_own_label = table.holds_series and roles.target == table.label_column
    if series is None and has_own_label and task != "regression" and not roles.has_documents:
        series = task is not None or not has_fractions(table, roles.target)  # or it is regression
        if series:
            logger.info("Reading each row as a time series. To change that, pass --no-series.")
    if series and has_own_label and not has_fractions(table, roles.target):
        task = task or "classification"
    check_missing_tokens(table, [*roles.features, roles.target])
    target, (regression, task_reason) = labels.read_target(
        table, roles.target, task, iter_task_features(table, roles)
    )
    parse_training = _parse_training_steps if series else _parse_training_features
    schema, features = parse_training(table, roles, target, bool(columns.features))
    parts = [FileRows.select_labeled(table, features, target)]
    if scoring is not None and scoring.test is not None:
        test = _load_test_table(scoring.test, scoring, reading, schema)
        test.require_columns([] if roles.id is None else [roles.id])
        # Amounts must be in the units that training had, and text labels must stay text.
        if regression or target.dtype == pl.String:
            target_type = table.infer_types([roles.target])[roles.target]
            if not regression and target_type.name != "categorical":
                target_type = CATEGORICAL
            test = replace(test, declared_types={**test.declared_types, roles.target: target_type})
        task = "regression" if regression else "classification"
        target, _ = labels.read_target(test, roles.target, task)
        parts.append(FileRows.select_labeled(test, schema.parse_features(test), target))
    targets = [part.target for part in parts]
    frames, inputs = [part.features for part in parts], None
    if series:
        inputs = convert_to_series(frames, schema.channel_count)
    else:
        features = pl.concat(frames, how="vertical_relaxed")
        features = features if schema.has_documents else features.cast(_AS_CATEGORICAL)
    dataset = LabeledDataset(
        features=features if inputs is None else inputs,
        target=labels.to_label_array(
            pl.concat(targets if regression else _check_classes(parts, columns.label_case))
        ),
        target_name=roles.target,
        row_numbers=np.concatenate([part.labeled_rows + 1 for part in parts]),
        regression=regression,
        text=schema.has_documents,
        groups=None if roles.group is None else _encode_groups(parts[0], roles.group),
        task_reason=task_reason,
        column_names=frames[-1].columns if series else None,
    )
    if table.row_weights is not None:
        dataset = replace(dataset, row_weights=table.row_weights[parts[0].labeled_rows])
    if roles.id is not None:
        schema = replace(schema, id_column=roles.id)
        ids = [read_row_ids(part.table, roles.id)[part.labeled_rows] for part in parts]
        dataset = replace(dataset, row_ids=pl.concat(ids).to_numpy(), id_name=roles.id)
    identifiers = [name for name in roles.features if name not in features.columns]
    return LabeledData(dataset, schema, parts, identifiers)


def read_test_data(
    saved: SavedModel, columns: ColumnOptions, scoring: ProtocolOptions, reading: ReadingOptions
) -> LabeledData:
    """Read the labelled file that a saved model is scored on."""
    assert scoring.test is not None
    model, regression = saved.model, is_regressor(saved.model)
    schema = replace(saved.schema, missing=saved.schema.get_read_options(reading).missing)
    if schema.target is None or columns.target is not None:
        # A model that was saved from Python does not know its target's name.
        reading = replace(
            reading,
            sheet=scoring.test_sheet or reading.sheet,
            header=scoring.test_header or reading.header,
        )
        table = load_table(scoring.test, schema.get_read_options(replace(reading, missing=None)))
        if schema.channel_count:
            table = mark_later_archive(table, len(schema.types))
        name = choose_target(table, columns.target, {*schema.types, columns.id})
        names = [other for other in schema.columns if other not in (schema.target, name)]
        if name in schema.types and schema.has_header:
            raise ValueError(f'--target: the model uses column "{name}" as a feature.')
        names.insert(table.columns.index(name), name)
        schema = replace(schema, target=name, columns=names)
        table = schema.match_columns(table, needs_target=True)
    else:
        table = _load_test_table(scoring.test, scoring, reading, schema)
    assert schema.target is not None
    classes = None if regression else model.classes_
    if classes is not None and isinstance(classes[0], str):  # labels such as 01 stay text
        table = replace(table, declared_types={**table.declared_types, schema.target: CATEGORICAL})
    target, _ = labels.read_target(
        table, schema.target, "regression" if regression else "classification"
    )
    features = schema.parse_features(table)
    if getattr(model, "novelty_threshold", None) is not None:
        features = features.hstack(schema.parse_optional_features(table))
    part = FileRows.select_labeled(table, features, target)
    target = part.target
    if classes is not None:
        target = labels.match_classes(target, classes, columns.label_case, table.source)
    dataset = LabeledDataset(
        part.features if schema.has_documents else saved.prepare_inputs(part.features),
        labels.to_label_array(target),
        schema.target,
        part.labeled_rows + 1,
        regression,
        schema.has_documents,
        column_names=part.features.columns,
        known_classes=classes,
    )
    id_name = schema.id_column if columns.id is None else find_column(table, columns.id, "--id")
    if id_name in table.columns:
        ids = read_row_ids(table, id_name)[part.labeled_rows].to_numpy()
        dataset = replace(dataset, row_ids=ids, id_name=id_name)
    return LabeledData(dataset, schema, [part], [])


def iter_task_features(table: RawTable, roles: Roles) -> NamedColumns:
    """Yield the features that are not identifiers. They are parsed only if they are asked for."""
    if roles.features and not roles.has_documents:
        columns = dict(iter_columns(table.parse_columns(dict.fromkeys(roles.features))))
        identifiers = find_identifiers(columns.items())
        yield from (item for item in columns.items() if item[0] not in identifiers)


def has_documents(features: pl.DataFrame) -> bool:
    """Return whether the only feature is text that hardly repeats, and so is not categories."""
    column = features.to_series()
    return features.width == 1 and column.dtype == pl.String and 2 * column.n_unique() > len(column)


def _load_test_table(
    path: str, scoring: ProtocolOptions, reading: ReadingOptions, schema: InputSchema
) -> RawTable:
    """Read the test file with DATA's --sheet and --header, or without any that does not suit it."""
    sheets = [scoring.test_sheet] if scoring.test_sheet else [reading.sheet, None]
    headers = [scoring.test_header] if scoring.test_header else [reading.header, None]
    errors: list[ValueError] = []
    for sheet, header in dict.fromkeys(product(sheets, headers)):
        options = schema.get_read_options(
            replace(reading, sheet=sheet, header=header, missing=None)
        )
        try:
            with defer_logging():
                if errors:
                    logger.info("%s is not laid out as --sheet or --header says of DATA.", path)
                return schema.match_columns(load_table(path, options), needs_target=True)
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def _create_schema(table: RawTable, roles: Roles, types: Mapping[str, ColumnType]) -> InputSchema:
    return InputSchema(
        types,
        roles.target,
        table.columns,
        table.has_header,
        missing=table.options.missing,
        invalid_as_missing=table.options.invalid_as_missing,
    )


def _parse_training_steps(
    table: RawTable, roles: Roles, target: pl.Series, is_chosen: bool
) -> tuple[InputSchema, pl.DataFrame]:
    if roles.has_documents:
        raise ValueError("Documents are not time series. Leave out --series, --window or --text.")
    # The steps are in the order of the file, whatever that of --features is.
    chosen = set(roles.features) - {roles.time}
    types = table.infer_types([name for name in table.columns if name in chosen])
    if table.channel_count > 1 and roles.target != table.label_column:
        raise ValueError(
            f'The target, "{roles.target}", is a time step of {table.source}. Give a file that has '
            "labels, and leave out --target."
        )
    if not types or (table.channel_count > 1 and len(types) < len(table.columns) - 1):
        raise ValueError(
            f"The options leave out time steps that the series of {table.source} need. "
            "Leave out --features and --ignore."
        )
    steps = table.parse_columns(types)
    if not table.holds_series and table.channel_count == 1:
        steps = drop_identifiers(steps, target, is_chosen)
    check_steps(steps, table.source)
    schema = _create_schema(table, roles, types).select_features(steps.columns)
    return replace(schema, channel_count=table.channel_count), steps


def _parse_training_features(
    table: RawTable, roles: Roles, target: pl.Series, is_chosen: bool
) -> tuple[InputSchema, pl.DataFrame]:
    types = (
        {roles.features[0]: CATEGORICAL}
        if roles.has_documents
        else table.infer_types(roles.features)
    )
    features, schema = table.parse_columns(types), _create_schema(table, roles, types)
    if roles.has_documents or has_documents(features):
        if not roles.has_documents:
            logger.info('Reading column "%s" as documents.', features.columns[0])
        return replace(schema, has_documents=True), features
    features = drop_identifiers(features, target, is_chosen)
    labeled = features.filter(target.is_not_null())
    distinct = [column.drop_nulls().unique() for column in labeled if column.dtype == pl.String]
    categories = {seen.name: sorted(seen) for seen in distinct if len(seen) <= MAX_CATEGORIES}
    return replace(schema, categories=categories).select_features(features.columns), features


def _check_classes(parts: list[FileRows], label_case: str | None) -> list[pl.Series]:
    targets = labels.unify_classes([part.target for part in parts], label_case)
    if targets[0].n_unique() == 1:
        raise ValueError(
            f'Every label in column "{targets[0].name}" is "{targets[0][0]}", so there is nothing '
            "to learn. Name the right column with --target."
        )
    labels.warn_of_singleton_classes(targets[0])
    if len(targets) > 1:
        labels.check_unseen_labels(targets[0], targets[1], parts[1].table.source)
    return targets


def _encode_groups(part: FileRows, column: str) -> np.ndarray:
    names = part.table.parse_columns({column: labels.TEXT}).to_series()[part.labeled_rows]
    if names.null_count():
        location = part.table.format_location(
            part.labeled_rows[names.is_null().arg_true()[0]], column
        )
        raise ValueError(f"{location}: the group is missing. Give every row a group.")
    return names.rank("dense").to_numpy()
