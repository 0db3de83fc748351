"""Formatting helpers for warnings and error messages."""

import json
from collections.abc import Sequence


def quote_value(value: object) -> str:
    """Quote a user's value, truncated to 60 characters."""
    text = str(value)
    return f'"{text}"' if len(text) <= 60 else f'"{text[:57]}..."'


def format_list(items: Sequence[object], max_count: int = 8) -> str:
    """Quote the first `max_count` items."""
    shown = ", ".join(map(quote_value, items[:max_count]))
    return shown if len(items) <= max_count else f"{shown} and {len(items) - max_count:,} more"


def format_count(count: int, noun: str) -> str:
    """Return "1 row" or "2 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_argument(name: str, value: object) -> str:
    """Return a keyword argument of `read_table`, which `cli.messages` rewrites as an option."""
    return f"`{name}={json.dumps(value, ensure_ascii=False)}`"
