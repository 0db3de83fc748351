"""Formatting numbers, lists and users' own text. The command line imports this at start-up."""

import re
from collections.abc import Iterable

# Control characters could drive the terminal, and direction overrides could reorder a line.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def escape_control_characters(text: object) -> str:
    """Return the text with control characters as escape sequences."""
    return _UNPRINTABLE.sub(lambda match: repr(match[0])[1:-1], str(text))


def format_percent(fraction: float) -> str:
    """Return a fraction to one decimal. Only exactly 0 and 1 show as 0% and 100%."""
    if fraction != fraction:
        return "-"
    return f"{min(max(fraction, 0.001), 0.999) if 0 < fraction < 1 else fraction:.1%}"


def format_number(value: float) -> str:
    """Return a measurement to four significant digits, or all its whole digits."""
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e15 else f"{value:.4g}"


def format_value(value: object, max_length: int = 40) -> str:
    """Return a table's value for display."""
    if isinstance(value, float):
        return f"{value:.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:.6g}"
    text = "" if value is None else " ".join(str(value).split())
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def join_phrases(phrases: Iterable[object], max_count: int = 10) -> str:
    """Join the first `max_count` phrases with commas, and count the rest."""
    words = [str(phrase) for phrase in phrases]
    rest = f" and {len(words) - max_count:,} more" if len(words) > max_count else ""
    return ", ".join(words[:max_count]) + rest
