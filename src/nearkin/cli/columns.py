"""Finding the columns that the options name, and loading a table with those options applied."""

import difflib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import polars as pl

from nearkin.cli.labels import to_label_array
from nearkin.cli.messages import logger, quote_argument
from nearkin.cli.options import ColumnOptions, ReadingOptions
from nearkin.cli.series import mark_leading_label
from nearkin.columns import as_table, find_identifiers
from nearkin.columns.messages import format_list
from nearkin.columns.targets import NamedColumns, choose_default_target
from nearkin.display.formatting import join_phrases
from nearkin.io.reading import load_table
from nearkin.io.table import MISSING_TOKENS, RawTable, clean_strings, format_values


class Roles(NamedTuple):
    """The role of each column. With `has_documents`, the only feature is text to classify."""

    target: str
    features: list[str]
    group: str | None
    has_documents: bool
    id: str | None = None
    time: str | None = None


def load_data(
    path: str,
    reading: ReadingOptions,
    select_numeric: Callable[[RawTable], Iterable[str]] | None = None,
    keep_rows: bool = False,
    is_series: bool = False,
) -> RawTable:
    """Read a table. The columns in --type and --missing may be names or positions."""

    def resolve_names(table: RawTable) -> RawTable:
        options = table.options
        types = {find_column(table, name, "--type"): value for name, value in options.types.items()}
        missing = {
            name and find_column(table, name, "--missing"): tokens
            for name, tokens in options.missing.items()
        }
        table = mark_leading_label(table, is_series)
        return replace(table, options=replace(options, types=types, missing=missing))

    def select_untyped(table: RawTable) -> list[str]:
        assert select_numeric
        table = resolve_names(table)
        return [name for name in select_numeric(table) if name not in table.options.types]

    options = replace(reading.to_read_options(), keep_rows=keep_rows)
    options = replace(options, select_numeric=select_untyped if select_numeric else None)
    return resolve_names(load_table(path, options))


def check_missing_tokens(table: RawTable, names: Iterable[str]) -> None:
    """Stop if a --missing token for all columns is most of one column, or one of its two values."""
    given = table.options.missing.get(None, ())
    for token in (token for token in given if token and token not in MISSING_TOKENS):
        number = pl.Series([token]).cast(pl.Float64, strict=False).item()
        dominated, matched = list[str](), list[str]()
        for name in names:
            text = clean_strings(format_values(table.frame[name]))
            text = text.filter(~text.is_in(["", *MISSING_TOKENS]))
            is_token = text == token
            if number is not None:
                is_token |= text.cast(pl.Float64, strict=False).eq_missing(number)
            if is_token.any():
                is_dominated = (
                    2 * is_token.sum() > len(text) or text.filter(~is_token).n_unique() == 1
                )
                (dominated if is_dominated else matched).append(name)
        if dominated:
            example = quote_argument(f"{(matched or dominated)[0]}={token}")
            raise ValueError(
                f'--missing: "{token}" is most of the values, or one of only two, in '
                f"{format_list(dominated)}. Name each column in which it means missing, as in "
                f"--missing {example}"
            )


def find_column(table: RawTable, requested: str, option: str) -> str:
    """Return the column of that name or, failing that, at that position counted from 1."""
    names = table.columns
    if requested in names or (requested := requested.strip()) in names:
        return requested
    if requested.isdecimal() and 1 <= int(requested) <= len(names):
        return names[int(requested) - 1]
    if matches := match_names(names, [requested]):
        return next(iter(matches))
    folded = {name.casefold(): name for name in names}
    close = difflib.get_close_matches(requested.casefold(), folded, n=1)
    hint = f'Did you mean "{folded[close[0]]}"?' if close else f"It has {format_list(names, 20)}."
    raise ValueError(
        f'{option}: {table.source} has no column "{requested}". {hint} '
        f"Give a name, or a position from 1 to {len(names)}."
    )


def match_names(names: Sequence[str], expected: Sequence[str]) -> dict[str, str]:
    """Map names such as "Body Mass" to absent expected ones such as "body_mass", if unambiguous."""
    pairs: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, (own, other) in enumerate([(names, set(expected)), (expected, set(names))]):
        for name in own:
            if name not in other:
                pairs[re.sub(r"[\s_]+", "", name.casefold())][side].append(name)
    return {old[0]: new[0] for old, new in pairs.values() if len(old) == len(new) == 1}


def find_columns(table: RawTable, given: Sequence[str] | None, option: str) -> list[str]:
    """Return the columns in comma-separated lists. A name that holds a comma must come alone."""
    requested = [
        part
        for entry in given or ()
        for part in ([entry] if entry in table.columns else entry.split(","))
    ]
    return list(dict.fromkeys(find_column(table, part, option) for part in requested))


def choose_target(table: RawTable, given: str | None, reserved: set[str | None]) -> str:
    if given is not None:
        return find_column(table, given, "--target")
    if (target := choose_default_target(table.columns, table.label_column, reserved)) is None:
        raise ValueError(f"{table.source} has no column left to be the target.")
    return target


def assign_roles(table: RawTable, options: ColumnOptions) -> Roles:
    """Apply the column options. The target defaults to the last column with no other role."""
    if options.text is not None and options.features:
        raise ValueError("--text makes that column the only feature. Leave out --features.")
    features = find_columns(table, options.features, "--features")
    ignored = find_columns(table, options.ignore, "--ignore")
    group = None if options.group is None else find_column(table, options.group, "--group")
    id_column = None if options.id is None else find_column(table, options.id, "--id")
    time = (
        None if options.time_column is None else find_column(table, options.time_column, "--time")
    )
    text = None if features else table.text_column
    if options.text is not None:
        text = find_column(table, options.text, "--text")
    if text is not None:
        features = [text]
    target = choose_target(table, options.target, {*features, *ignored, group, time, id_column})
    if target in (*features, group):
        raise ValueError(f'The target, "{target}", cannot also be a feature or the group.')
    if id_column in (*features, target):
        raise ValueError(f'--id: column "{id_column}" cannot also be a feature or the target.')
    reserved = (target, group, id_column)
    features = features or [name for name in table.columns if name not in reserved]
    features = [name for name in features if name not in ignored]
    if not features:
        raise ValueError(f'{table.source} has no column left to predict "{target}" from.')
    return Roles(target, features, group, text is not None, id_column, time)


def read_row_ids(table: RawTable, column: str) -> pl.Series:
    """Return the --id column as written, with null where it is empty. "NA" is a name here."""
    return clean_strings(format_values(table.frame[column])).replace("", None)


def mark_rows_with_values(features: pl.DataFrame) -> pl.Series:
    """Return whether each row has a value in some feature. The others get no prediction."""
    return features.select(pl.any_horizontal(pl.all().is_not_null())).to_series()


def iter_columns(parsed: pl.DataFrame) -> NamedColumns:
    """Yield parsed columns as arrays. Their strings are categories, and are not inferred again."""
    return as_table(parsed.cast({pl.String: pl.Categorical})).iter_columns()


def find_frame_identifiers(features: pl.DataFrame, target: pl.Series) -> dict[str, str]:
    """Return the reason, by name, for each column that names its rows or records their order."""
    has_label = target.is_not_null().to_numpy()
    return find_identifiers(iter_columns(features), to_label_array(target.drop_nulls()), has_label)


def drop_identifiers(features: pl.DataFrame, target: pl.Series, is_chosen: bool) -> pl.DataFrame:
    """Leave out row numbers and identifiers, unless the user chose the columns one by one."""
    is_chosen |= features.width == 1  # a single column is kept, but may need the warning
    reasons = find_frame_identifiers(features, target)
    if not is_chosen and len(reasons) == features.width:
        raise ValueError(
            f"Every column looks like an identifier: {join_phrases(reasons)}. Name the columns to "
            "use with --features, or a column of documents with --text."
        )
    for name, reason in reasons.items():
        if is_chosen:
            logger.warning('Column "%s" may give the label away: %s.', name, reason)
        else:
            logger.warning('Leaving out column "%s": %s.', name, reason)
    return features if is_chosen else features.drop(list(reasons))
