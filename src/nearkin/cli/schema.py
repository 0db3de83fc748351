"""nearkin schema"""

import json
import sys
from typing import Any

import numpy as np
import polars as pl

from nearkin.cli.columns import (
    Roles,
    assign_roles,
    find_column,
    find_frame_identifiers,
    iter_columns,
    load_data,
)
from nearkin.cli.labels import read_target, to_label_array
from nearkin.cli.messages import format_options
from nearkin.cli.options import ColumnOptions, ReadingOptions
from nearkin.cli.reading import has_documents, iter_task_features
from nearkin.columns.messages import format_count, quote_value
from nearkin.columns.roles import infer_roles
from nearkin.columns.schema import NOUNS, ColumnType
from nearkin.display.blocks import TextTable, print_blocks
from nearkin.io.table import RawTable, format_values

_MIN_WORDS_IN_TEXT = 4


def run(
    data: str, options: ColumnOptions, reading: ReadingOptions, task: str | None, as_json: bool
) -> None:
    table = load_data(data, reading)
    types = table.infer_types()
    errors, parsed = {}, {}
    for name, column_type in types.items():
        try:
            parsed[name] = table.parse_columns({name: column_type}).to_series()
        except ValueError as error:  # the other columns are still worth showing
            errors[name] = format_options(str(error))
    roles = {table.columns[0]: ("feature", "")}
    if len(types) > 1:
        roles = _describe_roles(table, assign_roles(table, options), options, parsed, task)
    records: list[dict[str, Any]] = []
    for name, column_type in types.items():
        role, role_reason = roles.get(name, ("ignored", "the options leave it out"))
        type_name, reason = column_type.name, "most of its values are, but not all"
        if name in parsed:
            type_name, reason = _describe_type(table, column_type, parsed[name], role)
        records.append(
            {
                "name": name,
                "type": type_name,
                "role": role,
                "missing": parsed[name].null_count() if name in parsed else None,
                "reason": "; ".join(filter(None, [reason, role_reason])),
                "error": errors.get(name),
            }
        )
    if as_json:
        print(json.dumps({"rows": len(table), "columns": records}))
        return
    keys = ("name", "type", "role", "missing", "reason")
    rows = [
        ["-" if record[key] is None else str(record[key]) for key in keys] for record in records
    ]
    header = ["Column", "Type", "Role", "Missing", "Reason"]
    print_blocks([TextTable(header, rows, (0, 1, 2, 4)), *errors.values()], sys.stdout)


def _describe_roles(
    table: RawTable,
    assigned: Roles,
    options: ColumnOptions,
    parsed: dict[str, pl.Series],
    task: str | None,
) -> dict[str, tuple[str, str]]:
    """Return (role, reason) by column name, as `evaluate` and `fit` would decide them."""
    roles = dict.fromkeys(assigned.features, ("feature", ""))
    features = pl.DataFrame([parsed[name] for name in assigned.features if name in parsed])
    reason = "--target names it" if options.target else "it is the last column"
    reason = (
        "the format names it"
        if not options.target and assigned.target == table.label_column
        else reason
    )
    if assigned.target in parsed and parsed[assigned.target].count():
        readable = assigned._replace(features=features.columns)
        target, chosen = read_target(
            table, assigned.target, task, iter_task_features(table, readable)
        )
        reason += f"; {'regression' if chosen.regression else 'classification'}"
        reason += f", as {chosen.reason}" if chosen.reason else ""
        if assigned.has_documents or (features.width and has_documents(features)):
            roles = dict.fromkeys(assigned.features, ("documents", ""))
        elif features.width:
            labeled = iter_columns(features.filter(target.is_not_null()))
            inferred = infer_roles(labeled, to_label_array(target.drop_nulls()), chosen.regression)
            roles |= {name: role for name, role in inferred.items() if role[0] != "identifier"}
            role = "feature" if options.features or features.width == 1 else "identifier"
            roles |= {
                name: (role, explanation)
                for name, explanation in find_frame_identifiers(features, target).items()
            }
            roles |= {column.name: ("ignored", "") for column in features if not column.count()}
    roles[assigned.target] = ("target", reason)
    for role, given in ("group", options.group), ("time", options.time), ("id", options.id):
        if given not in (None, "none"):
            roles[find_column(table, str(given), f"--{role}")] = (role, f"--{role} names it")
    return roles


def _describe_type(
    table: RawTable, column_type: ColumnType, values: pl.Series, role: str
) -> tuple[str, str]:
    """Return the type to show, which tells text and identifiers from categories, and why."""
    name, type_name, raw = values.name, column_type.name, table.frame[values.name]
    if not values.count():
        return type_name, "it is empty"
    example = quote_value(format_values(raw.filter(values.is_not_null())[:1])[0].strip())
    reason = f"each value is {NOUNS[type_name]}, such as {example}"
    if type_name == "categorical":
        count = format_count(values.drop_nulls().n_unique(), "distinct value")
        reason = f"it has {count}, such as {example}"
        word_counts = values.drop_nulls()[:1000].str.count_matches(r"\S+").to_numpy()
        is_prose = (
            np.median(word_counts) >= _MIN_WORDS_IN_TEXT and 2 * values.n_unique() > values.count()
        )
        type_name = (
            "text"
            if role == "documents" or is_prose
            else "identifier"
            if role == "identifier"
            else type_name
        )
    elif type_name == "vector":
        reason = f"each value has {format_count(column_type.size, 'number')}"
    elif column_type.convention in ("dmy", "mdy", "ymd"):
        reason += f", in the order {column_type.convention}"
    if name in table.options.types:
        return type_name, "--type says so"
    is_stored = raw.dtype != pl.String or name in table.declared_types
    return type_name, f"the file declares it; {reason}" if is_stored else reason
