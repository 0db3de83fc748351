"""A model file, with the schema that later data files must match."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import polars as pl

from nearkin.cli.columns import match_names
from nearkin.cli.messages import logger
from nearkin.cli.options import ReadingOptions
from nearkin.cli.series import convert_to_series, mark_later_archive
from nearkin.columns.messages import format_count, format_list
from nearkin.columns.schema import (
    ANY_UNIT,
    CATEGORICAL,
    INFERRED_UNIT,
    ColumnType,
    match_categories,
)
from nearkin.display.explanations import name_prototypes, name_rows
from nearkin.evaluation.dataset import convert_to_inputs
from nearkin.evaluation.validation import has_given_ids, uses_prototypes
from nearkin.io.models import load_with_metadata, save
from nearkin.io.table import MISSING_TOKENS, RawTable, ReadOptions


@dataclass(frozen=True)
class InputSchema:
    """`types` has the features, and `columns` every column of the training file.

    `missing` and `invalid_as_missing` are the reading options that still apply to later files.
    `optional_types` has the columns that only novelty reads, which a later file may lack.
    `channel_count` is 0 unless the features are the time steps of a series.
    """

    types: Mapping[str, ColumnType]
    target: str | None
    columns: list[str]
    has_header: bool
    has_documents: bool = False
    missing: Mapping[str | None, Sequence[str]] = field(default_factory=dict)
    invalid_as_missing: bool = False
    categories: Mapping[str, Sequence[str]] = field(default_factory=dict)
    id_column: str | None = None
    channel_count: int = 0
    optional_types: Mapping[str, ColumnType] = field(default_factory=dict)

    def select_features(self, names: Collection[str]) -> "InputSchema":
        categories = {name: seen for name, seen in self.categories.items() if name in names}
        types = {name: self.types[name] for name in names}
        return replace(self, types=types, categories=categories)

    def get_read_options(self, reading: ReadingOptions) -> ReadOptions:
        """Return the options for a later file. Its dialect is its own, and is detected again."""
        options = reading.to_read_options()
        if unknown := [name for name in options.missing if name not in (None, *self.columns)]:
            raise ValueError(f"--missing: the training file had no column {format_list(unknown)}.")
        missing = {
            name: [*self.missing.get(name, ()), *options.missing.get(name, ())]
            for name in {*self.missing, *options.missing}
        }
        return replace(
            options,
            missing=missing,
            types={},
            invalid_as_missing=self.invalid_as_missing or options.invalid_as_missing,
            expected_names=self.columns if self.has_header else (),
        )

    def match_columns(self, table: RawTable, needs_target: bool = False) -> RawTable:
        """Give the table the training names. Unless both had a header, that goes by position."""
        if self.channel_count:
            table = mark_later_archive(table, len(self.types))
            self._check_channels(table)
        if self._takes_any_length(table):
            if table.label_column and self.target and self.target not in table.columns:
                table = table.rename_columns({table.label_column: self.target})
        elif table.has_header and (self.has_header or set(self.types) <= set(table.columns)):
            table = table.rename_columns(match_names(table.columns, self.columns))
        else:
            without_target = [name for name in self.columns if name != self.target]
            names = (
                self.columns
                if needs_target or len(self.columns) == len(table.columns)
                else without_target
            )
            if len(names) != len(table.columns):
                raise ValueError(
                    f"{table.source} has {format_count(len(table.columns), 'column')}, and the "
                    f"training file had {len(self.columns):,}. Without a header in both, columns "
                    "are matched by position: give the same ones"
                    f"{'' if needs_target else ', with or without the target'}."
                )
            if self.has_header or table.has_header:
                logger.info("Matching the columns of %s by position.", table.source)
            table = table.rename_columns(dict(zip(table.columns, names, strict=True)))
        if needs_target and self.target not in table.columns:
            raise ValueError(
                f'{table.source} has no column "{self.target}" to score against. It has '
                f"{format_list(table.columns, 20)}. --test-sheet and --test-header say where its "
                "table is."
            )
        return replace(table, is_later_file=True)

    def _check_channels(self, table: RawTable) -> None:
        is_declared = table.holds_series or table.channel_count > 1
        if is_declared and table.channel_count != self.channel_count:
            raise ValueError(
                f"{table.source} has series of {format_count(table.channel_count, 'channel')}, "
                f"and those of training had {self.channel_count}."
            )

    def _takes_any_length(self, table: RawTable) -> bool:
        """Whether the table's format shows its time steps, and training left none out."""
        has_all_columns = len(self.types) + (self.target is not None) == len(self.columns)
        return bool(self.channel_count) and table.holds_series and has_all_columns

    def parse_optional_features(self, table: RawTable) -> list[pl.Series]:
        """Return those of `optional_types` that a table has. An invalid value is missing."""
        if not self.optional_types:
            return []
        table = self.match_columns(table)
        lenient = replace(table, options=replace(table.options, invalid_as_missing=True))
        columns: list[pl.Series] = []
        for name in table.columns:
            if name in self.optional_types:
                with suppress(ValueError):  # no prediction depends on it
                    columns.extend(lenient.parse_columns({name: self.optional_types[name]}))
        return columns

    def parse_features(self, table: RawTable) -> pl.DataFrame:
        """Return the features of a table from `match_columns`, as the types of training."""
        if self._takes_any_length(table):
            names = [name for name in table.columns if name != table.label_column]
            return table.parse_columns(dict.fromkeys(names, ColumnType("numeric")))
        features = table.parse_columns(self.types)
        if self.channel_count:  # an empty column only means that the series are shorter
            return features
        for column in features:
            warning = "is empty" if len(column) > 1 and not column.count() else ""
            if (known := self.categories.get(column.name)) and not warning:
                values = sorted(column.drop_nulls().unique())
                codes = match_categories(values, known)
                unseen = [v for v, code in zip(values, codes, strict=True) if code == len(known)]
                warning = f"has values unseen in training: {format_list(unseen)}" if unseen else ""
            if warning:
                topic = f'{table.source}: column "{column.name}"'
                logger.warning("%s %s.", topic, warning, extra={"topic": topic})
        return features


@dataclass(frozen=True)
class SavedModel:
    """`unlabeled` holds the indices of the training file's rows that the model never saw.

    `coverage` is the one that `fit` calibrated for, and the default of later commands.
    """

    model: Any
    schema: InputSchema
    unlabeled: list[int]
    coverage: float | None = None

    def write(self, path: str) -> None:
        # A column that the model found no use for need not be in later files.
        schema = self.schema.select_features(getattr(self.model, "columns_", self.schema.types))
        optional_types = {
            name: self.schema.types[name] for name in _list_optional_columns(self.model)
        }
        encoded = {
            key: {name: column_type.encode() for name, column_type in types.items()}
            for key, types in (("types", schema.types), ("optional_types", optional_types))
        }
        metadata: dict[str, Any] = {
            "schema": asdict(schema) | encoded,
            "unlabeled": self.unlabeled,
        }
        metadata |= {} if self.coverage is None else {"coverage": self.coverage}
        save(self.model, path, metadata=metadata)

    @classmethod
    def read(cls, path: str, mmap: bool = False) -> "SavedModel":
        model, metadata = load_with_metadata(path, mmap)
        try:
            if {"layout", "unlabelled"} <= metadata.keys():
                return cls(model, _migrate_layout(**metadata["layout"]), metadata["unlabelled"])
            if {"schema", "unlabeled"} <= metadata.keys():
                fields = metadata["schema"]
                decoded = {
                    key: {name: ColumnType.decode(text) for name, text in fields[key].items()}
                    for key in fields.keys() & {"types", "optional_types"}
                }
                coverage = float(metadata["coverage"]) if "coverage" in metadata else None
                return cls(model, InputSchema(**fields | decoded), metadata["unlabeled"], coverage)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ValueError(f"{path} has invalid metadata about its columns: {error}") from error
        return cls(model, _derive_schema(model), [])

    def prepare_inputs(self, features: pl.DataFrame) -> Any:
        """Return features as the model takes them."""
        if self.schema.channel_count:
            return convert_to_series([features], self.schema.channel_count)
        if self.schema.has_documents or hasattr(self.model, "feature_names_in_"):
            return convert_to_inputs(features, self.schema.has_documents)
        if hasattr(self.model, "columns_"):  # fitted on an array, which may have mixed types
            return np.array(features.rows(), object) if pl.String in features.dtypes else features
        return features.to_numpy()

    def require_method(self, method: str, action: str) -> None:
        if not hasattr(self.model, method):
            raise ValueError(f"This model is a {type(self.model).__name__}, which cannot {action}.")
        if method != "predict" and getattr(self.model, "outputs_2d_", False):
            raise ValueError(f"This model has several targets, so it cannot {action}.")

    def set_search_options(self, device: str | None, target_recall: float | None) -> None:
        given = {"device": None if device == "cpu" else device, "target_recall": target_recall}
        for name, value in given.items():
            if value is not None:
                if name not in self.model.get_params():
                    option = f"--{name.replace('_', '-')}"
                    raise ValueError(f"{option} does not apply to a {type(self.model).__name__}.")
                self.model.set_params(**{name: value})

    def get_coverage(self, given: float | None) -> float | None:
        """Return --coverage, or else that of `fit`."""
        calibration = getattr(self.model, "_calibration", None)
        if given is not None and getattr(calibration, "scores", None) is None:
            raise ValueError("--coverage needs a calibrated model. Run fit again, with --coverage.")
        return self.coverage if given is None else given

    def name_neighbors(self, explanation: Any) -> list[str]:
        """Name them by their ids, or by their numbers in the training file."""
        if uses_prototypes(self.model):
            return name_prototypes(explanation.indices)
        row_ids = explanation.row_ids if has_given_ids(self.model) else None
        return name_rows(self.get_row_numbers(explanation.indices), row_ids)

    @cached_property
    def _rows_before_unlabeled(self) -> np.ndarray:
        return np.array(self.unlabeled, int) - np.arange(len(self.unlabeled))

    def get_row_numbers(self, indices: np.ndarray) -> np.ndarray:
        """Return the numbers, from 1, that some of the model's rows had in the training file."""
        return indices + 1 + np.searchsorted(self._rows_before_unlabeled, indices, side="right")


def _migrate_layout(
    kinds: dict[str, str], named: bool, text: bool, missing: str | None, **fields: Any
) -> InputSchema:
    """Convert format 1's metadata, in which a type is "base:convention:unit:sign"."""
    types = {}
    for name, kind in kinds.items():
        base, convention, unit, sign = (*kind.split(":"), "", "", "")[:4]
        if base in ("integer", "number"):
            types[name] = ColumnType(
                "numeric", unit or sign or ANY_UNIT * (kind == "number"), convention
            )
        elif base in ("date", "datetime"):
            order = {"day first": "dmy", "month first": "mdy"}.get(convention, "")
            types[name] = ColumnType("date", convention=order)
        else:
            types[name] = ColumnType("boolean") if base == "boolean" else CATEGORICAL
    # Its tokens replaced the default ones, as the token "" still does.
    tokens: Any = {} if missing is None else {None: ["", *map(str.strip, missing.split(","))]}
    return InputSchema(types, has_header=named, has_documents=text, missing=tokens, **fields)


def _list_optional_columns(model: Any) -> list[str]:
    """Return the columns that a self-tuned model dropped, but still checks for novelty."""
    if (ranges := getattr(model, "_column_ranges", None)) is None:
        return []
    return [name for name in ranges.encoder.columns_ if name not in model.columns_]


def _derive_schema(model: Any) -> InputSchema:
    """Return the schema of a model that was saved from Python."""
    if not hasattr(model, "n_features_in_"):
        return InputSchema({"text": CATEGORICAL}, None, ["text"], True, has_documents=True)
    has_names = hasattr(model, "feature_names_in_")
    names = [f"x{index}" for index in range(model.n_features_in_)]
    names = list(model.feature_names_in_) if has_names else names
    # The model saw numbers, and not the units or % signs that their file may have had.
    number = ColumnType("numeric", INFERRED_UNIT)
    if not hasattr(model, "columns_"):
        index = getattr(model, "_series", getattr(model, "_index", None))
        channel_count = model.n_channels_in_ if index is not None and index.traits.is_series else 0
        types = dict.fromkeys(names, number)
        return InputSchema(types, None, names, has_names, channel_count=channel_count)
    encoder = model._space.encoder
    types = {} if has_names else dict.fromkeys(names, CATEGORICAL)
    for name, column_type in zip(encoder.columns_, encoder.types_, strict=True):
        if column_type.name == "numeric" and column_type.unit in ("", ANY_UNIT):
            column_type = number
        # A model that was fitted on strings such as "5%" checks their signs itself.
        types[name] = CATEGORICAL if column_type.unit == "%" else column_type
    missing: dict[str | None, list[str]] = {
        name: ["", *(token for token in MISSING_TOKENS if token not in categories)]
        for name, categories in encoder.get_categories().items()
    }
    optional_types = dict.fromkeys(_list_optional_columns(model) if has_names else (), number)
    return InputSchema(
        types, None, names, has_names, missing=missing, optional_types=optional_types
    )
