"""Parsers for one stripped string: numbers, dates, times of day and durations.

Each returns None for a string that is not such a value. Temporal values are integer microseconds.
"""

import datetime
import math
import re
from functools import lru_cache

DAY = 86_400_000_000
DATE_ORDERS = ("dmy", "mdy", "ymd")
MAGNITUDE = "K/M/B"  # the unit of a number such as 1.2K, which is scaled when parsed
CURRENCY = re.compile(r"\s*((?:US|[ACR])?\$|[€£¥₹₩₽]|USD|EUR|GBP|CHF)\s*")

_TO_ASCII = str.maketrans("０１２３４５６７８９．，－＋％−–’￥", "0123456789.,-+%--'¥")
_GROUP_SEPARATORS = {".": r"[,\s']", ",": r"[.\s']"}
_NUMBERS = {
    decimal: re.compile(
        rf"([-+]?(?=[{decimal}]?\d)(?:\d*|[1-9]\d{{0,2}}(?:{group}\d\d)*(?:{group}\d{{3}})+)"
        rf"(?:[{decimal}]\d*)?(?:[eE][-+]?\d+)?)(\s?)(%|(?:[^\W\d_]|[°℃℉㎎-㏕/]){{0,8}})"
    )
    for decimal, group in _GROUP_SEPARATORS.items()
}
_NUMERAL_TRANSLATIONS = {
    decimal: str.maketrans(decimal, ".", group + " '\t\xa0\u2007\u2009\u202f")
    for decimal, group in (".,", ",.")
}
_EXPONENTS = {"K": 3, "k": 3, "M": 6, "B": 9, "bn": 9}
_CURRENCY_EXPONENTS = _EXPONENTS | {"m": 6, "b": 9, "T": 12}
# Deliberately loose: it only distinguishes rows of data from rows of column names.
_NUMBER_LIKE = re.compile(r"['(]?[-+−]?\s*[$€£¥￥₹₩₽]?\s*-?[.,]?\d[\d.,\s'’]*([eE][-+]?\d+)?\s*\W?")

_MONTH_NAMES = "january february march april may june july august september october november "
_MONTHS = {
    spelling: number
    for number, name in enumerate((_MONTH_NAMES + "december").split(), 1)
    for spelling in (name, name[:3], name[:4])
}
_WEEKDAY = re.compile(r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +")
_DAY, _NAME, _YEAR = r"(\d\d?)(?:st|nd|rd|th)?", r"([a-z]{3,9})\.?", r"(\d{4}|\d\d)"
# Each pattern with the order of its fields. None means that the column's date order applies.
_DATE_PATTERNS = [
    (re.compile(pattern), fields)
    for pattern, fields in [
        (r"(\d{4})[-/.年] ?(\d\d?|[a-z]{3})[-/.月] ?(\d\d?)[日.]?", "ymd"),
        (r"(\d\d?)[-/](\d\d?)[-/](\d{4}|\d\d)", None),
        (r"(\d\d?)\. ?(\d\d?)\. ?(\d{4})", "dmy"),
        (r"(\d\d)\.(\d\d)\.(\d\d)", "dmy"),  # 1.2.10 is a version number
        (rf"{_DAY}[-/. ]*{_NAME}[-/, ]*{_YEAR}", "dmy"),
        (rf"{_NAME}[- ]+{_DAY}[-, ]+{_YEAR}", "mdy"),
        (r"((?:19|20)\d\d)[-/m](\d\d)", "ym"),
        (r"((?:19|20)\d\d)[- ]?q([1-4])", "yq"),
        (rf"{_NAME}[- ](\d{{4}})", "my"),
    ]
]
_CENTURY_PIVOT = 50  # two-digit years run from 1950 to 2049, as in RFC 5280
_BEFORE_TIME = re.compile(r"(?:[T ,]+|(?<=\d{4}):)(?=\d\d?:\d\d)")
_CLOCK = re.compile(
    r"(?i)(\d{1,6}):([0-5]\d)(?::([0-5]\d(?:[.,]\d+)?))? ?(?:([ap])\.?m\.?)? ?"
    r"(z|utc|gmt|([-+])(\d\d):?(\d\d)?)?"
)
_AMOUNT = r"(\d{1,9}(?:\.\d+)?) ?"
_DURATION = re.compile(
    rf"(?i)(-?)P?(?:{_AMOUNT}d(?:ays?)?,? ?)?T?(?:{_AMOUNT}h(?:rs?|ours?)? ?)?"
    rf"(?:{_AMOUNT}m(?:ins?|inutes?)? ?)?(?:{_AMOUNT}s(?:ecs?|econds?)?)?\+?(\d+:[\d:.]+)?"
)


def looks_like_number(text: str) -> bool:
    """Return whether `text` is a number in any notation."""
    return _NUMBER_LIKE.fullmatch(text) is not None


def parse_number(text: str, decimal: str) -> tuple[int | float, str] | None:
    """Return the value of 1,234.5, $12, 5%, (3), 1.2K or 39 mm, and its unit or currency."""
    if len(text) > 400:
        return None
    currency = ""
    if not (match := _NUMBERS[decimal].fullmatch(text)) or match[3] or not text.isascii():
        text = text.translate(_TO_ASCII).removeprefix("'")
        if symbol := CURRENCY.search(text):
            currency, text = symbol[1], text[: symbol.start()] + text[symbol.end() :]
        if text.startswith("(") and text.endswith(")"):
            text = "-" + text[1:-1]
        elif re.fullmatch(r"\d.*[.,]\d+-", text):  # as accounting systems export a negative amount
            text = "-" + text[:-1]
        if not (match := _NUMBERS[decimal].fullmatch(text)):
            return None
    digits, unit = match[1].translate(_NUMERAL_TRANSLATIONS[decimal]), match[3]
    exponent = -2 if unit == "%" else 0
    if unit in (_CURRENCY_EXPONENTS if currency else () if match[2] else _EXPONENTS):
        exponent, unit = _CURRENCY_EXPONENTS[unit], "" if currency else MAGNITUDE
    try:
        if not exponent and len(digits) < 19 and digits.lstrip("+-").isdecimal():
            return int(digits), unit or currency
        value = float(f"{digits}e{exponent}" if exponent else digits)
    except ValueError:
        return None
    return (value, unit or currency) if math.isfinite(value) else None


def parse_datetime(text: str, order: str) -> tuple[int, bool] | None:
    """Return the time since 1970, in UTC if `text` has a time zone, and whether it has one."""
    date, *time = _BEFORE_TIME.split(text[:80], 1)
    if (day := _parse_date(date, order)) is None:
        return None
    clock = _parse_clock(time[0]) if time else (0, None)
    if clock is None or clock[0] > DAY:
        return None
    return day * DAY + clock[0] - (clock[1] or 0), clock[1] is not None


def parse_time(text: str) -> int | None:
    """Return the time since midnight of 13:30, 13:30:05.5 or 1:30 PM."""
    clock = _parse_clock(text[:80])
    return clock[0] if clock and clock[0] < DAY and clock[1] is None else None


def parse_duration(text: str) -> int | None:
    """Return the length of 36:00:00, 1 days 12:00:00, PT36H or 1h 30m."""
    match = _DURATION.fullmatch(text[:80])
    if not match or not any(match.groups()[1:]) or re.match(r"-?P[^T]*M", text):  # months vary
        return parse_time(text)
    negative, *amounts, time = match.groups()
    if (clock := _parse_clock(time) if time else (0, None)) is None:
        return None
    units = (DAY, DAY // 24, 60_000_000, 1_000_000)
    total = sum(round(float(n or 0) * unit) for n, unit in zip(amounts, units, strict=True))
    # In "-1 days +23:00:00", as Python and pandas write it, the sign applies to the days alone.
    value = clock[0] - total if negative and total else (total + clock[0]) * (-1 if negative else 1)
    return value if abs(value) < 2**62 else None


def parse_vector(text: str) -> list[float] | None:
    """Return the components of [0.5, 1.5, 2], as Python or NumPy prints it. [1, 5] is a range."""
    if text[:1] + text[-1:] != "[]":
        return None
    try:
        vector = list(map(float, text[1:-1].replace(",", " ").split()))
    except ValueError:
        return None
    return vector if len(vector) > 2 and math.isfinite(sum(vector)) else None


@lru_cache(1 << 14)
def _parse_date(text: str, order: str) -> int | None:
    """Return the days since 1970. A month or a quarter stands for its first day."""
    text = _WEEKDAY.sub("", text.lower())
    for pattern, fields in _DATE_PATTERNS:
        if match := pattern.fullmatch(text):
            parts = dict(zip(fields or order, match.groups(), strict=True))
            month = parts.get("m") or str(3 * int(parts["q"]) - 2)
            year = int(parts["y"])
            if len(parts["y"]) == 2:
                year += 2000 if year < _CENTURY_PIVOT else 1900
            try:
                date = datetime.date(year, int(_MONTHS.get(month, month)), int(parts.get("d", 1)))
            except ValueError:
                return None
            return date.toordinal() - 719_163 if year >= 1000 else None
    return None


@lru_cache(1 << 14)
def _parse_clock(text: str) -> tuple[int, int | None] | None:
    """Return the time since midnight, and the UTC offset if there is one."""
    if not (match := _CLOCK.fullmatch(text)):
        return None
    hours, minutes, seconds, half_day, zone, sign, zone_hours, zone_minutes = match.groups("")
    if half_day and int(hours) > 12:
        return None
    hour = int(hours) % 12 + 12 * (half_day in "pP") if half_day else int(hours)
    time = (60 * hour + int(minutes)) * 60_000_000
    offset = (60 * int(zone_hours or 0) + int(zone_minutes or 0)) * int(f"{sign}60000000")
    return time + round(1e6 * float(seconds.replace(",", ".") or 0)), offset if zone else None
