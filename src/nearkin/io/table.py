"""A data file's raw values, and their conversion to typed columns.

`columns.schema` decides every type, from a column's distinct strings. Polars only takes shortcuts
for values in the plainest notation, which that module would read in the same way.
"""

import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from nearkin.columns import parsing, schema
from nearkin.columns.messages import format_argument, format_count, format_list, quote_value
from nearkin.columns.schema import CATEGORICAL, INFERRED_UNIT, ColumnType, Dialect

logger = logging.getLogger("nearkin")

MISSING_TOKENS = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "?", "#NULL!")
_MAX_REPEATING = 1500  # distinct values in a sample of 2,000 to 4,000 rows
_MAX_COMPARED_LEVELS = 10  # up to here, comparing with each is faster than hashing the values
_TYPE_ALIASES = {"number": "numeric", "category": "categorical", "text": "categorical"}
_PADDING = " \t\r\n\xa0\u2007\u2009\u202f\u3000\u200b\ufeff"
_QUOTED_OR_GUARDED = r"(?s)^'(.*)'$|^'(\s*[-=@+＝＠＋－].*|[\t\r].*)"
_PLAIN_NUMERALS = re.compile(r"[-+0-9eE., ]*")
_STORED_TYPES: dict[Any, str] = {pl.Null: "numeric", pl.Boolean: "boolean", pl.Time: "time"}
_STORED_TYPES |= {pl.Date: "date", pl.Datetime: "date", pl.Duration: "duration"}


@dataclass(frozen=True)
class ReadOptions:
    """The parameters of `read_table`, which documents them, and three for the command line.

    In `missing`, the key None stands for every column, and the token "" turns the default tokens
    off. `expected_names` are a model's column names, which settle whether a short file has a
    header. `keep_rows` keeps rows without values. `select_numeric` names, given the first rows,
    the columns whose raw text is not needed: their numbers may be parsed as the file is read.
    """

    sheet: str | int | None = None
    header: str | int | None = None
    encoding: str | None = None
    missing: Mapping[str | None, Sequence[str]] = field(default_factory=dict)
    decimal: str | None = None
    date_order: str | None = None
    types: Mapping[str, str] = field(default_factory=dict)
    invalid_as_missing: bool = False
    expected_names: Sequence[str] = ()
    keep_rows: bool = False
    select_numeric: Callable[["RawTable"], Iterable[str]] | None = None

    def __post_init__(self) -> None:
        header = str(self.header).lower()
        if header != "none" and not (header.isdecimal() and int(header) > 0):
            raise ValueError(f'`header` takes a row number from 1, or "none", not "{self.header}".')
        type_names = [name for name in (*schema.NOUNS, *_TYPE_ALIASES) if name != "vector"]
        for name, value, choices in [
            ("decimal", self.decimal, [".", ","]),
            ("date_order", self.date_order, parsing.DATE_ORDERS),
            *(("types", type_name, type_names) for type_name in self.types.values()),
        ]:
            if value not in (None, *choices):
                raise ValueError(f'`{name}` takes {format_list(choices, 20)}, not "{value}".')
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise ValueError(f'"{self.encoding}" is not a known encoding. Try cp1252.') from None

    @property
    def header_row(self) -> int | None:
        """The header's row number, 0 for no header, or None to detect it."""
        return None if self.header is None else int(str(self.header).lower().replace("none", "0"))


class Margins(NamedTuple):
    """The rows around a table. All batches share one instance, and the last adds the footers."""

    titles: list[Sequence[str]]
    units: list[Sequence[str]]  # between the header and the data
    footers: list[Sequence[str]]  # totals and notes


class _ParsedColumn(NamedTuple):
    type: ColumnType
    values: pl.Series
    error: str = ""  # raised only when the values are requested


@dataclass(frozen=True, eq=False)
class RawTable:
    """All of a data file, or one batch of its rows."""

    source: str
    frame: pl.DataFrame  # String columns, unless the format stores types
    options: ReadOptions
    row_numbers: Any = None  # as a spreadsheet shows them; by default from 1
    decimal: str | None = "."  # None if the file does not show it
    separator: str = ","  # "" for a single column or aligned text
    header: Sequence[str] | None = ()  # as written, if the names were changed; None if absent
    margins: Margins = field(default_factory=lambda: Margins([], [], []))
    label_column: str | None = None
    text_column: str | None = None
    declared_types: Mapping[str, ColumnType] = field(default_factory=dict)
    missing_tokens: Sequence[str] = MISSING_TOKENS
    row_weights: np.ndarray | None = None
    line_ending: str = "\n"
    has_bom: bool = False
    stores_types: bool = False  # whether a string is one by its author's choice
    absent_is_zero: bool = False
    holds_series: bool = False  # the format says that all columns but the label are time steps
    channel_count: int = 1  # of each row as a series, whose columns hold one channel after another
    is_later_file: bool = False  # if so, a model fixes the columns and their types
    date_orders: dict[str, str] = field(default_factory=dict)  # shared by the file's batches
    _parsed: dict[tuple[str, Any], _ParsedColumn] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if self.row_numbers is None:
            object.__setattr__(self, "row_numbers", np.arange(1, len(self) + 1))

    def __len__(self) -> int:
        return self.frame.height

    @property
    def columns(self) -> list[str]:
        return self.frame.columns

    @property
    def has_header(self) -> bool:
        return self.header is not None

    @property
    def dialect(self) -> Dialect:
        decimal = self.options.decimal or self.decimal
        return Dialect(decimal, self.separator, self.options.date_order)

    def format_location(self, index: int, column: str | None = None) -> str:
        row = f"{self.source}, row {self.row_numbers[index]}"
        return row if column is None else f"{row}, column {quote_value(column)}"

    def take_rows(self, rows: Any) -> "RawTable":
        """Return the rows in a slice or an array of indices."""
        return replace(self, frame=self.frame[rows], row_numbers=self.row_numbers[rows])

    def rename_columns(self, names: Mapping[str, str]) -> "RawTable":
        return replace(
            self,
            frame=self.frame.rename(dict(names)),
            label_column=self.label_column and names.get(self.label_column, self.label_column),
            text_column=self.text_column and names.get(self.text_column, self.text_column),
            declared_types={names.get(name, name): t for name, t in self.declared_types.items()},
        )

    def require_columns(self, names: Iterable[str]) -> None:
        present = set(self.columns)
        if absent := [name for name in names if name not in present]:
            raise ValueError(
                f"{self.source} has no column {format_list(absent)}. "
                f"It has {format_list(self.columns, 20)}."
            )

    def get_missing_tokens(self, name: str) -> list[str]:
        given = [*self.options.missing.get(None, ()), *self.options.missing.get(name, ())]
        return ["", *given, *(() if "" in given else self.missing_tokens)]

    def infer_types(self, names: Iterable[str] | None = None) -> dict[str, ColumnType]:
        """Return the type of each column, which `parse_columns` takes for this or another file."""
        types = dict.fromkeys(self.columns if names is None else names)
        return {name: column.type for name, column in self._read_columns(types).items()}

    def parse_columns(self, types: Mapping[str, ColumnType | None]) -> pl.DataFrame:
        """Return the columns with null for missing values. An invalid value raises ValueError."""
        if self.absent_is_zero and (absent := types.keys() - set(self.columns)):
            frame = self.frame.with_columns(pl.lit(0.0).alias(name) for name in absent)
            return replace(self, frame=frame).parse_columns(types)
        columns = self._read_columns(types)
        if error := next((column.error for column in columns.values() if column.error), None):
            raise ValueError(error)
        return pl.DataFrame([column.values.alias(name) for name, column in columns.items()])

    def cast_plain_numbers(self, names: Iterable[str]) -> dict[str, pl.Series]:
        """Convert, all at once, the String columns that hold only numbers like -1.5 and 12."""
        dtypes, decimal = self.frame.schema, self.dialect.decimal or "."
        frame = self.frame[:, [name for name in names if dtypes[name] == pl.String]]
        tokens = {name: self.get_missing_tokens(name) for name in frame.columns}
        heads = {
            name: "".join(text for text in head if text and text.strip() not in tokens[name])
            for name, head in frame.head(20).to_dict(as_series=False).items()
        }
        frame = frame[:, [name for name, head in heads.items() if _PLAIN_NUMERALS.fullmatch(head)]]
        if padded := [name for name in frame.columns if " " in heads[name]]:
            frame = frame.with_columns(pl.col(padded).str.strip_chars(" "))
        whole = frame[:, [name for name in frame.columns if decimal not in heads[name]]]
        results: dict[str, pl.Series] = {}
        # In a file with semicolons, 3.750 may mean 3750.
        for dtype in [pl.Int64] if self.dialect[:2] == (None, ";") else [pl.Int64, pl.Float64]:
            strings = whole if dtype == pl.Int64 else frame.drop(list(results))
            for text, values in zip(strings, _cast_numbers(strings, decimal, dtype), strict=True):
                has_tokens = values.null_count() > text.null_count()
                if has_tokens and not text.filter(values.is_null()).is_in(tokens[text.name]).all():
                    continue
                if values.count() and math.isfinite(values.sum()):
                    results[text.name] = values
        codes = _find_code_columns(whole[:, [name for name in whole.columns if name in results]])
        return {name: values for name, values in results.items() if name not in codes}

    def _read_columns(self, types: Mapping[str, ColumnType | None]) -> dict[str, _ParsedColumn]:
        self.require_columns(types)
        expected = {
            name: column_type or self._get_declared_type(name)
            for name, column_type in types.items()
            if (name, column_type) not in self._parsed
        }
        plain = self.cast_plain_numbers(
            name for name, t in expected.items() if not t or (t.name == "numeric" and t.unit != "%")
        )
        for name, column_type in expected.items():
            column = self._read_column(plain.get(name, self.frame[name]), column_type)
            if column.type.name == "numeric":
                column = column._replace(values=self._finish_numbers(name, column.values))
            self._parsed[name, types[name]] = column
            self._parsed[name, types[name] or column.type] = column
        return {name: self._parsed[name, column_type] for name, column_type in types.items()}

    def _finish_numbers(self, name: str, values: pl.Series) -> pl.Series:
        """Make declared numbers floats, and let a missing-value token of -999 match -999.0."""
        if self.declared_types.get(name) == schema.NUMERIC:
            values = values.cast(pl.Float64)
        if not self.options.missing:
            return values
        decimal = self.dialect.decimal or "."
        tokens = (parsing.parse_number(token, decimal) for token in self.get_missing_tokens(name))
        codes = [float(token[0]) for token in tokens if token]
        return values.set(values.cast(pl.Float64).is_in(codes), None) if codes else values

    def _get_declared_type(self, name: str) -> ColumnType | None:
        if type_name := self.options.types.get(name):
            return ColumnType(_TYPE_ALIASES.get(type_name, type_name), INFERRED_UNIT)
        if self.stores_types and self.frame[name].dtype == pl.String:
            distinct, counts = _count_values(self.frame[name].replace("", None))
            if schema.are_repeated_codes(distinct.to_list(), counts):
                return CATEGORICAL
        return self.declared_types.get(name)

    def _read_column(self, values: pl.Series, expected: ColumnType | None) -> _ParsedColumn:
        """Use a stored type as it is if it suits `expected`, and otherwise go through strings."""
        dtype = values.dtype
        if dtype == pl.String:
            return self._read_strings(values, expected)
        if dtype.is_nested() or dtype == pl.Binary:
            return self._read_vectors(values, expected)
        name = "numeric" if dtype.is_numeric() else _STORED_TYPES.get(dtype.base_type())
        unit = "" if name != "date" else "zoned" if getattr(dtype, "time_zone", None) else "naive"
        conflicting_units = ("%", {"zoned": "naive", "naive": "zoned"}.get(unit))
        if not name or (expected and (expected.name != name or expected.unit in conflicting_units)):
            return self._read_strings(format_values(values), expected or CATEGORICAL)
        if isinstance(dtype, pl.Decimal) and not dtype.scale:  # may be a code of over 15 digits
            return self._read_strings(format_values(values), expected)
        if name == "numeric" and not dtype.is_integer():
            values = values if dtype.is_float() else values.cast(pl.Float64)
            if not math.isfinite(values.sum()):
                if values.is_infinite().any():
                    return self._read_strings(format_values(values), expected or schema.NUMERIC)
                values = values.fill_nan(None)
        decimal = self.dialect.decimal or ("." if dtype.is_float() else "")
        return _ParsedColumn(ColumnType(name, unit, decimal if name == "numeric" else ""), values)

    def _read_vectors(self, values: pl.Series, expected: ColumnType | None) -> _ParsedColumn:
        if getattr(values.dtype, "inner", pl.String).is_numeric():
            lengths = values.cast(pl.List(values.dtype.inner)).list.len().drop_nulls().unique()  # type: ignore[attr-defined]
            column_type = ColumnType("vector", size=lengths.first() or 0)  # type: ignore[arg-type]
            if len(lengths) == 1 and expected in (None, column_type):
                return _ParsedColumn(column_type, values)
        error = (
            f"{self.source}, column {quote_value(values.name)} holds {values.dtype}, where each "
            f"value must be a scalar or a numeric vector of one length. Correct it"
        )
        advice = f", or pass {format_argument('ignore', [values.name])}" * (not self.is_later_file)
        return _ParsedColumn(CATEGORICAL, values, f"{error}{advice}.")

    def _read_strings(self, raw: pl.Series, expected: ColumnType | None) -> _ParsedColumn:
        # Where values repeat, each is cleaned and parsed once.
        levels = raw[:: len(raw) // 2000].unique() if len(raw) > 2000 else raw.clear()
        is_varied = len(levels) > _MAX_REPEATING
        distinct, counts = (raw, []) if is_varied else _count_values(raw, levels.drop_nulls())
        strings, tokens = clean_strings(distinct), self.get_missing_tokens(raw.name)
        # Among country or region codes, NA is Namibia or North America.
        has_na_code = bool(expected and expected.convention == "NA")
        if not is_varied and "NA" in strings and (not expected or expected.unit == INFERRED_UNIT):
            others = strings.filter(~strings.is_in(tokens))
            has_na_code = len(others) > 0 and others.str.contains("^[A-Z]{2}$").all()
        if has_na_code and tokens[-len(MISSING_TOKENS) :] == list(MISSING_TOKENS):
            del tokens[-len(MISSING_TOKENS)]  # the default "NA", not one that the user gave
        if (is_missing := _evaluate(strings, pl.first().is_in(tokens))).any():
            strings = strings.set(is_missing, None)
        if expected and expected.name == "categorical":
            column = None
        elif is_varied:
            column = self._parse_varied_strings(strings, expected)
        else:
            parsed = self._parse_strings(strings, counts, expected)
            column = self._build_column(raw, distinct, parsed)
            if not column and not parsed.warning and 2 * len(strings) <= len(raw):
                self._warn_of_similar_categories(strings)
        if not (column or is_varied):
            is_changed = strings.ne_missing(distinct)
            old, new = distinct.filter(is_changed), strings.filter(is_changed)
            strings = _evaluate(raw, pl.first().replace(old, new)) if len(old) else raw
        return column or _ParsedColumn(CATEGORICAL._replace(convention="NA" * has_na_code), strings)

    def _parse_varied_strings(
        self, text: pl.Series, expected: ColumnType | None
    ) -> _ParsedColumn | None:
        """Let Polars parse plain numbers and ISO dates, of which `schema` then sees a sample."""
        texts = [] if expected else text.drop_nulls()[:: 1 + text.count() // 50].to_list()
        type_name = expected.name if expected else schema.guess_type_name(texts, [1] * len(texts))
        if type_name == "categorical":
            return None
        plain, decimal = None, self.dialect.decimal
        if type_name == "numeric" and decimal:
            dtype = pl.Float64 if text.str.contains(f"[{decimal}eE]").any() else pl.Int64
            plain = _cast_numbers(text.to_frame(), decimal, dtype).to_series()
            is_code = text.str.contains(r"^(0\d+|\d{19,})$")
            plain = plain.set(is_code | ~plain.is_finite(), None)
        elif type_name == "date" and text.str.contains(r"^[1-9]\d{3}-").all():
            pattern = "%Y-%m-%d" + " %H:%M:%S%.f" * (text.str.len_bytes() > 10).any()
            spaced = text.str.replace("T", " ", literal=True)
            plain = spaced.str.to_datetime(pattern, time_unit="us", strict=False, cache=False)
        if plain is not None and plain.count():
            distinct, counts = _count_values(text.filter(plain.is_null()))
            sample = text.filter(plain.is_not_null())[:: 1 + plain.count() // 100].unique()
            counts += [plain.count() // len(sample)] * len(sample)
            distinct = pl.concat([distinct, sample.sort()])
            parsed = self._parse_strings(distinct, counts, expected)
            if parsed.type[:3] in (("numeric", "", decimal), ("date", "naive", "")):
                return self._build_column(text, distinct, parsed, plain)
        distinct, counts = _count_values(text)
        return self._build_column(text, distinct, self._parse_strings(distinct, counts, expected))

    def _build_column(
        self, raw: pl.Series, distinct: pl.Series, parsed: schema.ParsedStrings, plain: Any = None
    ) -> _ParsedColumn | None:
        """Spread the values `parsed` from `distinct` over the rows that have no `plain` value."""
        if warning := parsed.warning:
            if "most are a number" in warning:
                types = format_argument("types", {raw.name: "numeric"})
                warning += f" For numbers, pass {types} `invalid_as_missing=True`."
            self._log_warning(raw.name, "type", warning)
        if (name := parsed.type.name) == "categorical":
            return None
        values = _create_series(parsed.values, parsed.type)
        values = values.gather(raw.cast(pl.Enum(distinct), strict=False).to_physical())
        if plain is not None:
            values = pl.select(pl.coalesce(plain, values)).to_series()
        is_naive = name == "date" and parsed.type.unit != "zoned"
        if is_naive and (values.to_physical() % parsing.DAY == 0).all():
            values = values.dt.date()
        return _ParsedColumn(parsed.type, values, self._report_invalid(raw, distinct, parsed))

    def _parse_strings(
        self, strings: pl.Series, counts: Any, expected: ColumnType | None
    ) -> schema.ParsedStrings:
        name, texts = strings.name, strings.fill_null("").to_list()
        if expected is None:
            parsed = schema.infer_type(texts, counts, self.dialect, self.options.invalid_as_missing)
        else:
            expected = expected._replace(convention=self.date_orders.get(name, expected.convention))
            parsed = schema.parse_strings(texts, expected, self.dialect)
        order = parsed.type.convention
        if order in parsing.DATE_ORDERS and self.date_orders.setdefault(name, order) != order:
            raise ValueError(
                f"{self.format_location(0, name)}: the dates from here on are in the order "
                f"{order}, but earlier ones were read as {self.date_orders[name]}. "
                f"Pass {format_argument('date_order', order)}."
            )
        return parsed

    def _log_warning(self, name: str, topic: str, message: str) -> None:
        """The command line shows one warning for each column and `topic`, over all batches."""
        column = f"{self.source}: column {quote_value(name)}"
        logger.warning("%s %s", column, message, extra={"topic": f"{column} {topic}"})

    def _warn_of_similar_categories(self, strings: pl.Series) -> None:
        groups: dict[str, set[str]] = {}
        for text in strings.drop_nulls():
            groups.setdefault(schema.normalize_category(text), set()).add(text)
        if similar := next((format_list(sorted(g)) for g in groups.values() if len(g) > 1), None):
            message = f"has values that look alike: {similar}. Correct them if they mean the same."
            self._log_warning(strings.name, similar, message)

    def _report_invalid(
        self, raw: pl.Series, distinct: pl.Series, parsed: schema.ParsedStrings
    ) -> str:
        """Return the error for the first invalid value, unless the options make it missing."""
        reasons = {distinct[index]: reason for index, reason in parsed.invalid.items()}
        unreadable = {distinct[index] for index in parsed.invalid if parsed.values[index] is None}
        if self.options.invalid_as_missing and unreadable:
            count = format_count(int(raw.is_in(list(unreadable)).sum()), "invalid value")
            examples = format_list(sorted(unreadable), 3)
            self._log_warning(raw.name, "invalid", f"has {count}, read as missing: {examples}.")
            reasons = {text: reason for text, reason in reasons.items() if text not in unreadable}
        if not reasons:
            return ""
        rows = raw.is_in(list(reasons)).arg_true()
        written, text = raw[rows[0]], clean_strings(raw[rows[:1]])[0]
        error = f"{self.format_location(rows[0], raw.name)}: {quote_value(text)} {reasons[written]}"
        if written not in unreadable:
            return f"{error}."
        remedies = ["`invalid_as_missing=True` to treat all such as missing"]
        if len(text) <= 60 and not re.search("[,=]", text):
            remedies.append(f"{format_argument('missing', [text])} for this one alone")
        if not self.is_later_file:
            remedies.append(format_argument("types", {raw.name: "categorical"}))
            remedies.append(f"{format_argument('ignore', [raw.name])} to leave it out")
        others = f" ({format_count(len(rows) - 1, 'more value')} too)" if len(rows) > 1 else ""
        return f"{error}{others}. Correct it. Or pass {', or '.join(remedies)}."


def make_names_unique(header: Sequence[str]) -> list[str]:
    """Name blank columns by their position, and number the repeats: N, N_2."""
    given = [" ".join(name.split()) or f"column_{n}" for n, name in enumerate(header, 1)]
    given = [re.sub(r"^(\*|\^.*\$)$", r"\g<0>_", name) for name in given]  # selectors in Polars
    taken, counts, names = set(given), Counter[str](), []
    for name in given:
        counts[name] += 1
        while counts[name] > 1 and f"{name}_{counts[name]}" in taken:
            counts[name] += 1
        names.append(name if counts[name] == 1 else f"{name}_{counts[name]}")
    return names


def make_names_usable(stored: list[str]) -> list[str]:
    """Keep a format's stored names, except those by which Polars cannot select a column."""
    names = zip(stored, make_names_unique(stored), strict=True)
    return [new if re.fullmatch(r"(\*|\^.*\$)?", old) else old for old, new in names]


def clean_strings(strings: pl.Series) -> pl.Series:
    """Remove outer spaces, enclosing single quotes, and the apostrophe that guards a formula."""
    text, data = pl.first(), pl.first().cast(pl.Binary)
    is_ascii = text.str.len_chars().sum() == text.str.len_bytes().sum()
    has_no_padding = (text.min() >= "(") & (data.bin.get(-1, null_on_oob=True).min() > ord(" "))
    if _evaluate(strings, is_ascii & has_no_padding)[0]:  # quotes and spaces sort before "("
        return strings
    text = text.str.strip_chars(_PADDING).str.replace(_QUOTED_OR_GUARDED, "${1}${2}")
    text = text.str.strip_chars(_PADDING).str.replace_all("\xa0", " ").str.normalize("NFC")
    return _evaluate(strings, text)


def format_values(values: pl.Series) -> pl.Series:
    """Return values of any type as text that `RawTable` reads back: 3 rather than 3.0."""
    if values.dtype.is_float():
        return values.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    if values.dtype == pl.Duration:
        return values.dt.to_string("iso")
    if values.dtype.is_nested() or values.dtype == pl.Binary:
        strings = [None if value is None else str(value) for value in values.to_list()]
        return pl.Series(values.name, strings, pl.String)
    return values.cast(pl.String)


def _cast_numbers(strings: pl.DataFrame, decimal: str, dtype: Any) -> pl.DataFrame:
    if decimal == "," and dtype == pl.Float64:  # a point then groups thousands, and must not parse
        strings = strings.select(pl.all().str.replace_many([",", "."], [".", ","]))
    return strings.lazy().cast(dtype, strict=False).collect() if strings.width else strings


def _find_code_columns(strings: pl.DataFrame) -> set[str]:
    """Name the columns with a value like 007, or too long to be a number. Usually none has."""
    length = pl.first().str.len_bytes()
    is_code = (length > 18) | (pl.first().str.starts_with("0") & (length > 1))
    if not strings.width or not _evaluate(pl.concat(strings.get_columns()), is_code.any())[0]:
        return set()
    return {column.name for column in strings if _evaluate(column, is_code.any())[0]}


def _evaluate(values: pl.Series, expression: pl.Expr) -> pl.Series:
    """Apply an expression on `pl.first()`. A lazy query uses every core, unlike a Series method."""
    query = values.to_frame("value").lazy().select(expression)
    return query.collect().to_series().alias(values.name)


def _count_values(values: pl.Series, levels: Any = ()) -> tuple[pl.Series, list[int]]:
    """Return the sorted distinct values and their counts. `levels` are those of a sample."""
    query = values.to_frame("value").lazy()
    if 0 < len(levels) <= _MAX_COMPARED_LEVELS:
        comparisons = ((pl.first() == v).sum().alias(str(n)) for n, v in enumerate(levels.sort()))
        if sum(counts := query.select(comparisons).collect().row(0)) == values.count():
            return levels.sort(), list(counts)
    groups = query.group_by("value").len("count").collect().drop_nulls().sort("value")
    return groups["value"].alias(values.name), groups["count"].to_list()


def _create_series(values: Sequence[Any], column_type: ColumnType) -> pl.Series:
    name = column_type.name
    if name == "numeric":
        is_whole = set(map(type, values)) - {NoneType} == {int}
        return pl.Series(values, dtype=pl.Int64 if is_whole else pl.Float64, strict=False)
    if name in ("boolean", "vector"):
        return pl.Series(values, dtype=pl.Boolean if name == "boolean" else pl.List(pl.Float64))
    ticks = pl.Series(values, dtype=pl.Int64)
    if name != "date":
        return (ticks * 1000).cast(pl.Time) if name == "time" else ticks.cast(pl.Duration("us"))
    return ticks.cast(pl.Datetime("us", "UTC" if column_type.unit == "zoned" else None))
