"""Quantizers: compact codes for the rows, with a proven bound on the error of their scores.

The table below gives the quantizers for each type of lower bound in `metrics.base`. They are named
by the arithmetic of the scan: "int8" and "int16" scores are integer sums that need no `finalize`.
"""

from typing import Any

from nearkin.search.metrics import base as bounds
from nearkin.search.quantizers import bits, float32, inner_product, integer
from nearkin.search.quantizers.base import Quantizer

_QUANTIZERS: dict[type, dict[str, Any]] = {
    bounds.NormBound: {
        "int8": integer.Int8Quantizer,
        "int16": integer.Int16Quantizer,
        "float32": float32.Float32Quantizer,
    },
    bounds.InnerProductBound: {
        "int8": inner_product.Int8ProductQuantizer,
        "float32": inner_product.Float32ProductQuantizer,
    },
    bounds.MaskedMeanBound: {"float32": float32.MaskedQuantizer},
    bounds.CanberraBound: {"float32": float32.CanberraQuantizer},
    bounds.MismatchBound: {"int8": bits.MismatchQuantizer},
    bounds.CountRatioBound: {"float32": bits.CountRatioQuantizer},
}


def get_quantizer_types(lower_bound: Any, feature_count: int) -> dict[str, type[Quantizer]]:
    """Return the quantizer classes that support a metric's lower bound, by name."""
    types = _QUANTIZERS.get(type(lower_bound), {})
    return {name: cls for name, cls in types.items() if cls.supports(lower_bound, feature_count)}
