"""The only module that imports scikit-learn's private names, which any release may move."""

from typing import Any

from sklearn.utils import _safe_indexing as take_rows
from sklearn.utils import metadata_routing
from sklearn.utils._param_validation import (
    HasMethods,
    Interval,
    MissingValues,
    Options,
    RealNotInt,
    StrOptions,
)
from sklearn.utils._set_output import _get_output_config as get_output_config
from sklearn.utils.validation import _check_feature_names_in as check_input_features

# From scikit-learn 1.10, it makes `score` request `sample_weight` as scikit-learn's estimators do.
AutoRequestMixin: Any = getattr(
    metadata_routing, "AutoRequestMixin", type("AutoRequestMixin", (), {})
)

__all__ = [
    "AutoRequestMixin",
    "HasMethods",
    "Interval",
    "MissingValues",
    "Options",
    "RealNotInt",
    "StrOptions",
    "check_input_features",
    "get_output_config",
    "take_rows",
]
