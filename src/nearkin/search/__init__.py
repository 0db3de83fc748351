"""Exact neighbor search: arrays in, neighbors out. docs/architecture.md describes the design."""

from nearkin.search.filters import (
    RowFilter,
    allow_earlier_rows,
    allow_rows,
    exclude_own_group,
    exclude_own_rows,
    require_values,
)
from nearkin.search.index import Index
from nearkin.search.metrics.registry import get_metric_traits
from nearkin.search.neighbors import Neighbors, Request
from nearkin.search.warm_up import enter_phase

__all__ = [
    "Index",
    "Neighbors",
    "Request",
    "RowFilter",
    "allow_earlier_rows",
    "allow_rows",
    "enter_phase",
    "exclude_own_group",
    "exclude_own_rows",
    "get_metric_traits",
    "require_values",
]
