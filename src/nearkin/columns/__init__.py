"""Column types, and tables as arrays. Nothing here imports Polars.

`parsing` reads one string and `schema` infers a column's type from many, for `io` too. `table`
reads any container, and `encoder` turns it into rows to search. `roles` and `targets` decide what
each column is for.
"""

# `io` needs only `parsing` and `schema`, and must not wait for scikit-learn.
__lazy_modules__ = [
    f"nearkin.columns.{name}" for name in ("encoder", "roles", "scaling", "table", "targets")
]

from nearkin.columns.encoder import ColumnEncoder
from nearkin.columns.roles import find_identifiers
from nearkin.columns.scaling import SCALES
from nearkin.columns.table import Table, as_table
from nearkin.columns.targets import infer_task

__all__ = ["SCALES", "ColumnEncoder", "Table", "as_table", "find_identifiers", "infer_task"]
