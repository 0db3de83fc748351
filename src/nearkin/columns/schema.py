"""Column types, and the one inference of a type from strings, for files and frames alike.

Callers pass a column's distinct strings, so the cost follows the number of distinct values. A
`ColumnType` says what a column means, and is stored in the model. A `Dialect` says how one file
writes its values, and is worked out again for each file.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from nearkin.columns import parsing
from nearkin.columns.messages import format_argument, format_count, format_list, quote_value

# Any of these can be a real category, so they mean "missing" only among numbers, dates or booleans.
MISSING_AMONG_VALUES = frozenset(
    ("", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "none", "missing", "\\n", "?"),
) | {"-", "--", "–", "—", ".", "#div/0!", "#value!", "#num!", "#ref!", "#null!", "#name?"}
INFERRED_UNIT = "?"  # asks `parse_strings` to take the unit from the values
ANY_UNIT = "*"  # for a model that did not record the unit
NOUNS = {
    "numeric": "a number",
    "boolean": "true or false",
    "date": "a date",
    "time": "a time of day",
    "duration": "a duration",
    "categorical": "a category",
    "vector": "a vector",
}
_BOOLEANS = {"true": True, "false": False, "1": True, "0": False}
_SAMPLE_SIZE = 200
_MIN_MEASUREMENTS = 10  # fewer distinct values may be categories, such as "1 star" to "5 star"
_MIN_LEVEL_ROWS = 20  # a few distinct values that each occur this often are plainly categories
# "5m" may be metres and "80s" a decade, so a column of durations needs one unmistakable value.
_CLEAR_DURATION = re.compile(r"^-?P\w*\d|:|\d days|\d ?[dhm][a-z]* ?\d+ ?[hms]")


class ColumnType(NamedTuple):
    """`name` is a key of NOUNS.

    `unit` is "%", a currency or a suffix such as "kg" for numbers, and "zoned" or "naive" for
    dates. `convention` is the decimal mark or date order that training showed, and is consulted
    only for a value that its own file leaves ambiguous. For categories it is "NA" if that is one.
    """

    name: str
    unit: str = ""
    convention: str = ""
    size: int = 1  # the length of a vector

    def encode(self) -> str:
        """Return the form that a model stores, such as "numeric:kg:,:1"."""
        return self.name if self == (self.name, "", "", 1) else ":".join(map(str, self))

    @staticmethod
    @lru_cache(1024)
    def decode(encoded: str) -> "ColumnType":
        name, unit, convention, size = (*encoded.split(":"), "", "", "")[:4]
        if name not in NOUNS:
            raise ValueError(f"{quote_value(name)} is not a column type")
        return ColumnType(name, unit, convention, int(size or 1))


NUMERIC, BOOLEAN, CATEGORICAL = map(ColumnType, ("numeric", "boolean", "categorical"))


class Dialect(NamedTuple):
    """`decimal` and `date_order` are None unless the user gave them or the file proves them."""

    decimal: str | None = None
    separator: str = ","
    date_order: str | None = None


class ParsedStrings(NamedTuple):
    """A value or None for each string, and the reason, by index, why any is invalid."""

    type: ColumnType
    values: Sequence[Any] = ()
    invalid: dict[int, str] = {}  # noqa: RUF012
    warning: str = ""  # continues a sentence that begins with the column's name


def parse_strings(strings: Sequence[str], expected: ColumnType, dialect: Dialect) -> ParsedStrings:
    """Parse stripped strings as a known type, in their own dialect."""
    if expected.name == "numeric":
        return _parse_numbers(strings, expected, dialect)
    if expected.name == "date":
        return _parse_dates(strings, expected, dialect)
    values = list(map(_PARSERS[expected.name], strings))
    size = expected.size
    if expected.name == "vector":
        lengths = Counter(len(vector) for vector in values if vector)
        size = lengths.most_common(1)[0][0] if expected.unit == INFERRED_UNIT else size
        values = [vector if len(vector or ()) == size else None for vector in values]
    invalid = _find_invalid(strings, values, expected)
    return ParsedStrings(ColumnType(expected.name, size=size), values, invalid)


def infer_type(
    strings: Sequence[str], counts: Sequence[int], dialect: Dialect, lenient: bool = False
) -> ParsedStrings:
    """Infer the type of distinct, stripped strings that occur `counts` times each, and parse them.

    A few invalid values are taken for typos and leave the type as it is, for the caller to report.
    `lenient` allows more of them, for a caller that turns them into missing values.
    """
    name = guess_type_name(strings, counts) if any(strings) else "numeric"
    if name == "categorical":
        return ParsedStrings(CATEGORICAL)
    parsed = parse_strings(strings, ColumnType(name, INFERRED_UNIT), dialect)
    if parsed.type.name == "categorical":
        return parsed
    values = parsed.values
    unreadable = [index for index in parsed.invalid if values[index] is None]
    bad_count = sum(counts[index] for index in unreadable)
    good_count = sum(n for n, value in zip(counts, values, strict=True) if value is not None)
    # Measurements take many values, so a few words among them are typos. In 2, 3, 5more, none is.
    is_varied = len(strings) - len(unreadable) > 2 * _MIN_MEASUREMENTS
    is_few = bad_count <= max(2, good_count // 50) or (
        is_varied and (bad_count <= good_count // (4 if lenient else 10) or len(unreadable) <= 2)
    )
    if bad_count and not (is_few and good_count >= 2 * bad_count):
        warning = (
            f"is read as categories: it has {format_count(bad_count, 'other value')}, such as "
            f"{quote_value(strings[unreadable[0]])}, where most are {NOUNS[name]}."
        )
        has_only_levels = len(strings) < _MIN_MEASUREMENTS and all(
            count >= _MIN_LEVEL_ROWS for text, count in zip(strings, counts, strict=True) if text
        )
        is_surprising = good_count > bad_count and not has_only_levels
        return ParsedStrings(CATEGORICAL, warning=warning if is_surprising else "")
    if name != "numeric":
        return parsed
    has_code = any(re.fullmatch(r"0\d+|\d{19,}", text) for text in strings)
    if has_code and not any(isinstance(value, float) and abs(value) < 1e18 for value in values):
        warning = "is read as categories: leading zeros or 19 digits make it a code."
        return ParsedStrings(CATEGORICAL, warning=warning)
    tokens = [text for text in strings if text and text.lower() in MISSING_AMONG_VALUES]
    warning = f"has {format_list(tokens)} among its numbers, read as missing." if tokens else ""
    return parsed._replace(warning=parsed.warning or warning)


def are_repeated_codes(strings: Sequence[str], counts: Sequence[int]) -> bool:
    """Return whether strings are whole numbers that mostly repeat, as postcodes do.

    Where a source could have stored numbers and did not, such strings stay categories.
    """
    return 0 < 2 * len(strings) <= sum(counts) and all(text.isdecimal() for text in strings)


def guess_type_name(strings: Sequence[str], counts: Sequence[int]) -> str:
    """Return the type that most rows of an evenly spaced sample fit, or else "categorical"."""
    step = 1 + len(strings) // _SAMPLE_SIZE
    pairs = zip(strings[::step], counts[::step], strict=True)
    sample = {text: count for text, count in pairs if text.lower() not in MISSING_AMONG_VALUES}
    if sample and all(text.lower() in ("true", "false") for text in sample):
        return "boolean"
    with_digits = [text for text in sample if re.search(r"\d", text[:30])]
    has_duration = any(map(_CLEAR_DURATION.search, with_digits))
    times = {text for text in with_digits if parsing.parse_time(text) is not None}
    is_time = not any(parsing.parse_duration(text) for text in with_digits if text not in times)
    tests: dict[str, Callable[[str], Any]] = {
        "time": lambda text: has_duration and is_time and text in times,
        "duration": lambda text: has_duration and parsing.parse_duration(text) is not None,
        "numeric": lambda text: parsing.parse_number(text, ".") or parsing.parse_number(text, ","),
        "date": lambda text: any(parsing.parse_datetime(text, o) for o in parsing.DATE_ORDERS),
        "vector": parsing.parse_vector,
    }
    for name, fits_type in tests.items():
        if 2 * sum(sample[text] for text in with_digits if fits_type(text)) > sum(sample.values()):
            return name
    return "categorical"


def detect_decimal(strings: Sequence[str]) -> str | None:
    """Return the decimal mark that most of a file's values prove. 1,234 alone proves neither."""
    votes = Counter[str]()
    for text in strings:
        marks = [mark for mark in ".," if parsing.parse_number(text, mark)]
        votes["both" if len(marks) == 2 and "." in text else "".join(marks)] += 1
    if votes["."] >= votes[","]:
        return "." if votes["."] else None
    # One or two typos must not turn a column of 1.234 into thousands.
    return "," if votes[","] > 2 or votes[","] >= votes["both"] else None


def normalize_category(text: str) -> str:
    """Return a key that ignores case, character width, outer spaces and a final full stop."""
    return unicodedata.normalize("NFKC", text).casefold().strip().removesuffix(".") or text


def match_categories(strings: Sequence[str], categories: Sequence[str]) -> list[int]:
    """Return each string's index in `categories`, or len(categories) if it is not there.

    Without an exact match, one category with the same normalized spelling or the same numeric
    value matches: "Female" is "female", and 1 is "01".
    """

    def get_key(text: str) -> Any:
        key = normalize_category(text)
        if re.fullmatch(r"-?\d{1,30}(\.0*)?", key):
            return int(key.partition(".")[0])
        return float(key) if re.fullmatch(r"-?\d*\.\d+", key) else key

    exact = {text: index for index, text in enumerate(categories)}
    if all(text in exact for text in strings):
        return [exact[text] for text in strings]
    similar: dict[Any, int] = {}
    for index, key in enumerate(map(get_key, categories)):
        similar[key] = len(categories) if key in similar else index
    return [exact.get(text, similar.get(get_key(text), len(categories))) for text in strings]


_PARSERS: dict[str, Callable[[str], Any]] = {
    "boolean": lambda text: _BOOLEANS.get(text.lower()),
    "time": parsing.parse_time,
    "duration": parsing.parse_duration,
    "vector": parsing.parse_vector,
}


def _find_invalid(strings: Sequence[str], values: list[Any], type_: ColumnType) -> dict[int, str]:
    return {
        index: f"is not {NOUNS[type_.name]}"
        for index, value in enumerate(values)
        if value is None and strings[index].lower() not in MISSING_AMONG_VALUES
    }


def _parse_numbers(strings: Sequence[str], expected: ColumnType, dialect: Dialect) -> ParsedStrings:
    unit = expected.unit
    if unit[:1].isalpha():  # "K" may be kelvins here, where the parser would take it for thousands
        strings = [text.removesuffix(unit).rstrip() or text for text in strings]
    results, decimal, ambiguous = _choose_decimal(strings, dialect)
    if unit == INFERRED_UNIT:
        unit = _infer_unit([result for result in results if result])
    if isinstance(unit, list):
        warning = f"is read as categories: its numbers have different units, {format_list(unit)}."
        return ParsedStrings(CATEGORICAL, warning=warning)
    values: list[Any] = [result and result[0] for result in results]
    invalid = _find_invalid(strings, values, expected)
    for index, result in enumerate(results):
        if result and result[1] != unit and (reason := _check_unit(result[0], result[1], unit)):
            invalid[index] = reason
            values[index] = None if reason.startswith("is not") else result[0]
    warning = f"is read as numbers in {unit}." if unit != expected.unit and unit.isalpha() else ""
    if ambiguous is not None:
        other = format_argument("decimal", "," if decimal == "." else ".")
        value = f"{values[ambiguous] or 0:.15g}"
        warning = f"has {quote_value(strings[ambiguous])}, taken as {value}. Pass {other} if wrong."
        follows_separator = dialect.separator == ";" and "," in strings[ambiguous]
        if expected.convention not in ("", decimal) and not (dialect.decimal or follows_separator):
            invalid[ambiguous] = (
                f"is ambiguous: the training file had another decimal mark. Pass "
                f"{format_argument('decimal', decimal)} if it means {value}, or else {other}"
            )
    has_mark = dialect.decimal or any("." in text or "," in text for text in strings)
    column_type = ColumnType("numeric", unit, decimal if has_mark else "")
    return ParsedStrings(column_type, values, invalid, warning)


def _choose_decimal(strings: Sequence[str], dialect: Dialect) -> tuple[list[Any], str, int | None]:
    """Return `parse_number`'s results, their decimal mark, and the index of an ambiguous string."""
    # Amounts in thousands come with smaller ones, so a point in every number is a decimal point.
    is_european = dialect.separator == ";" and not all(
        "." in text and "," not in text for text in strings if parsing.looks_like_number(text)
    )
    decimal = dialect.decimal or ("," if is_european else ".")
    other = "," if decimal == "." else "."
    results = [parsing.parse_number(text, decimal) for text in strings]
    # The marks that could have the other meaning, as in 1,234.
    marks = {".": "", ",": ".", None: ".," if dialect.separator == ";" else ","}[dialect.decimal]
    ambiguous = [n for n, text in enumerate(strings) if results[n] and set(marks) & set(text)]
    failed = (text for text, result in zip(strings, results, strict=True) if not result)
    recovered_count = sum(bool(parsing.parse_number(text, other)) for text in failed)
    if not recovered_count and not ambiguous:
        return results, decimal, None
    alternatives = [parsing.parse_number(text, other) for text in strings]
    changed = [new for old, new in zip(results, alternatives, strict=True) if old and old != new]
    # A column may have its own decimal mark, but one typo must not turn 1.234 into 1234.
    if recovered_count > len(changed):
        return alternatives, other, None
    return results, decimal, ambiguous[0] if ambiguous and None not in changed else None


def _infer_unit(results: list[tuple[float, str]]) -> Any:
    """Return the column's unit, or a list of them if they conflict."""
    units = Counter(unit for value, unit in results if value or unit)
    if units["%"] and 2 * units["%"] >= units.total():
        return "%"
    currencies = [unit for unit in units if parsing.CURRENCY.fullmatch(unit)]
    suffixes = sorted(units.keys() - {"", "%", *currencies})
    min_fraction = 0.2 if suffixes == [parsing.MAGNITUDE] else 0.9  # a column may mix 950 and 1.2K
    if sum(map(units.__getitem__, suffixes)) >= max(_MIN_MEASUREMENTS, min_fraction * len(results)):
        return suffixes[0] if len(suffixes) == 1 else suffixes[:4]
    return currencies[0] if len(currencies) == 1 else ""


def _check_unit(value: float, unit: str, expected: str) -> str:
    """Return why a number's unit does not suit its column's, if it does not. Zero suits any."""
    is_currency = parsing.CURRENCY.fullmatch(unit)
    if unit not in ("", "%") and not is_currency:
        return "is not a number" + (f" in {expected}" if expected.strip("*%") else "")
    if not value or expected == ANY_UNIT:
        return ""
    if expected == "%":
        return f"has no % sign among percentages. Write {value:.12g}% or {100 * value:.12g}%"
    if unit == "%":
        return f"has a % sign among plain numbers. Write {100 * value:.12g} or {value:.12g}"
    return f"is in another currency than {expected}. Convert it" if unit and expected else ""


def _parse_dates(strings: Sequence[str], expected: ColumnType, dialect: Dialect) -> ParsedStrings:
    orders = [dialect.date_order] if dialect.date_order else list(parsing.DATE_ORDERS)
    # Only a date such as 01/02/03 depends on the order.
    dependent = [text for text in strings if re.search(r"(^| )\d\d?[-/]\d\d?[-/]", text)]
    readings = {key: [parsing.parse_datetime(text, key) for text in dependent] for key in orders}
    min_invalid = min(results.count(None) for results in readings.values())
    orders = [order for order in orders if readings[order].count(None) == min_invalid]
    if len(orders) > 1 and orders[-1] == "ymd" != expected.convention:
        # Every day of a month is also a two-digit year, so year-first must span far fewer years.
        years = {key: {r[0] // (365 * parsing.DAY) for r in readings[key] if r} for key in orders}
        orders = ["ymd"] if 2 * len(years["ymd"]) < len(years[orders[0]]) else orders[:-1]
    order = expected.convention if expected.convention in orders else orders[0]
    pairs = zip(dependent, readings[orders[0]], readings[orders[-1]], strict=True)
    ambiguous = next((text for text, first, last in pairs if first != last), None)
    results = [parsing.parse_datetime(text, order) for text in strings]
    values = [result and result[0] for result in results]
    invalid, warning = _find_invalid(strings, values, expected), ""
    if ambiguous and order == expected.convention:
        warning = f"has {quote_value(ambiguous)}, read in the order of training, {order}."
    elif ambiguous:
        advice = " or ".join(format_argument("date_order", order) for order in orders)
        reason = f"could have its day or its month first. Write it as YYYY-MM-DD, or pass {advice}"
        if expected.unit == INFERRED_UNIT:
            warning = f"is read as categories: {quote_value(ambiguous)} {reason}."
            return ParsedStrings(CATEGORICAL, warning=warning)
        invalid[strings.index(ambiguous)] = reason
    zones = {"zoned" if result[1] else "naive" for result in results if result}
    if zones and expected.unit in ("zoned", "naive") and expected.unit not in zones:
        index = next(index for index, result in enumerate(results) if result)
        invalid[index] = f"is {min(zones)}, but training had {expected.unit} times. Convert it"
    convention = order if dependent and (len(orders) == 1 or ambiguous) else ""
    column_type = ColumnType("date", zones.pop() if len(zones) == 1 else "", convention)
    return ParsedStrings(column_type, values, invalid, warning)
