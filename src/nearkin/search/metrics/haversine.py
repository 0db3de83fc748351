"""The haversine metric: the angle between two (latitude, longitude) points, in radians."""

import math
from typing import Any

import numpy as np
import scipy.sparse as sp

from nearkin.search.metrics.base import Metric, NormBound, TransformedRows
from nearkin.simd.compiling import KernelFunction
from nearkin.simd.operations import maximum, minimum

_MAX_LATITUDE = math.pi / 2 + 1e-6  # in float32 the pole rounds up


def create_haversine(rows: Any) -> Metric:
    lower_bound = NormBound(2, _convert_to_chords, transform=_convert_to_unit_vectors)
    return Metric(_compute_haversine, None, lower_bound, relative_cost=15)


def _convert_to_chords(angles: np.ndarray) -> np.ndarray:
    return 2 * np.sin(np.clip(angles, 0, math.pi) / 2)


def _convert_to_unit_vectors(table: np.ndarray) -> TransformedRows:
    latitudes, longitudes = table.T.astype(float, order="C")
    radii = np.cos(latitudes)
    values = [radii * np.cos(longitudes), radii * np.sin(longitudes), np.sin(latitudes)]
    # The difference of two longitudes is rounded in proportion to their size.
    return TransformedRows(np.column_stack(values), None, 1e-13 + 1e-15 * np.abs(longitudes))


def check_coordinates(table: Any) -> None:
    if table.shape[1] != 2:
        raise ValueError(
            "Haversine distance only valid in 2 dimensions, latitude and longitude, "
            f"but the input has {table.shape[1]} columns."
        )
    latitudes = (table.toarray() if sp.issparse(table) else table)[:, 0]
    invalid = np.flatnonzero((latitudes > _MAX_LATITUDE) | (latitudes < -_MAX_LATITUDE))
    if len(invalid):
        raise ValueError(
            f"The latitude {latitudes[invalid[0]]:g} at row {invalid[0]} (counting from 0) is "
            "beyond π/2. Haversine takes (latitude, longitude) in radians: convert with "
            "numpy.radians."
        )


@KernelFunction
def _compute_haversine(row: np.ndarray, query: np.ndarray, _: None) -> float:
    latitude, longitude = np.float64(row[0]), np.float64(row[1])
    north, east = math.sin((latitude - query[0]) / 2), math.sin((longitude - query[1]) / 2)
    square = north * north + math.cos(latitude) * math.cos(query[0]) * east * east
    return 2 * math.asin(math.sqrt(minimum(maximum(square, 0.0), 1.0)))
