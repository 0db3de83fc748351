"""First estimates of each back end's time, from the shape of the rows and from a small sample.

They decide what is worth building and trying first. The planner then replaces them with measured
times, so they need only be right within a factor of about two. Times are nanoseconds on one core,
and the constants were fitted to timings of the kernels on AVX-512 and AVX2.
"""

import math
from typing import NamedTuple

import numpy as np

from nearkin.search.arrays import as_read_only, sample_row_indices
from nearkin.search.backends.centroids import Centroids
from nearkin.search.backends.narrow_sums import MIN_NARROW_WORDS, is_spread_too_wide
from nearkin.search.metrics.base import Metric, NormBound
from nearkin.search.quantizers.integer import Int8Quantizer, get_int16_gain
from nearkin.simd.target import PANEL, TARGET

BATCH_OVERHEAD = 100_000  # the Python interpreter's time for one batch on a quantized back end
_FLOAT32_WORD_TIME = 0.16 / TARGET.lanes  # for one word of one (query, row) pair
INT8_WORD_TIME = _FLOAT32_WORD_TIME * (1 if TARGET.byte_dot else 2 if TARGET.pair_sums else 5)
_INT16_WORD_TIME = _FLOAT32_WORD_TIME * (1 if TARGET.byte_dot else 1.5 if TARGET.short_dot else 4)
_NARROW_RATIO = 0.65  # the time of a word with 16-bit sums, over that with 32-bit sums
_CACHED_VALUES = 3 << 20  # rows of more values than this are fetched from main memory

_SAMPLE_SIZE = 128
_PROBE_COUNT = 32
_MAX_CLIPPED_STEPS = 32  # a query further outside the range of int8 gets useless bounds
# A probe's radius, as a fraction of the distance to its nearest centroid. With this, the estimated
# fraction of partitions visited is within two times the true one, on tables of 6 to 784 columns.
_PROBE_RADIUS = 0.6


class CostModel:
    """Times that several back ends need, for rows of one shape."""

    def __init__(self, row_count: int, feature_count: int, metric: Metric) -> None:
        self._row_count = row_count
        self._feature_count = feature_count
        self._metric = metric
        self.distance_time = 2.5 + 1.4 / TARGET.lanes * feature_count  # one Euclidean distance
        row_encoding_time = 12 + (0.15 + 4 / TARGET.lanes) * feature_count
        self.encoding_time = (row_count + 1000) * row_encoding_time + 1.5 * BATCH_OVERHEAD
        self.profiling_time = 100_000 + 1600 * feature_count
        # Fetching one candidate and computing its distance.
        is_cached = row_count * feature_count <= _CACHED_VALUES
        self.candidate_time = (40 + 0.5 * feature_count) / (2.5 if is_cached else 1)
        self.candidate_time += self.distance_time * (metric.relative_cost - 1)

    def get_scan_time(self, quantizer_name: str, feature_count: int | None = None) -> float:
        """Return the time of one query, in a full panel, against the codes of every row."""
        feature_count = feature_count or self._feature_count
        if quantizer_name == "int8":
            word_count = -(-feature_count // 4)
            if self._uses_narrow_sums(word_count):
                return self._row_count * INT8_WORD_TIME * (_NARROW_RATIO * word_count + 3)
            return self._row_count * INT8_WORD_TIME * (word_count + 2)
        if quantizer_name == "int16":
            return self._row_count * _INT16_WORD_TIME * (-(-feature_count // 2) + 2)
        return self._row_count * _FLOAT32_WORD_TIME * (1.3 * feature_count + 2)

    def get_overflow_ratio(self, code_variance: float) -> float:
        """Return how many times longer than `get_scan_time` int8 codes of this variance take."""
        word_count = -(-self._feature_count // 4)
        if self._uses_narrow_sums(word_count) and is_spread_too_wide(word_count, code_variance):
            return (word_count + 2) / (_NARROW_RATIO * word_count + 3)
        return 1.0

    def _uses_narrow_sums(self, word_count: int) -> bool:
        is_l2 = getattr(self._metric.lower_bound, "p", None) == 2
        # Generic vectors use them too, but the ratio was measured only with `pair_sums`.
        return is_l2 and bool(TARGET.pair_sums) and word_count >= MIN_NARROW_WORDS

    def get_panel_scan_time(self, quantizer_name: str, query_count: int) -> float:
        """A scan takes as long for a few queries as for a full panel."""
        return self.get_scan_time(quantizer_name) * max(1, PANEL / query_count)

    def get_single_scan_time(self, quantizer_name: str) -> float:
        """Return the time of one query alone against integer codes."""
        time = self._row_count * (1.5 + 2 * INT8_WORD_TIME * self._feature_count)
        return (time + BATCH_OVERHEAD / 2) * (1 if quantizer_name == "int8" else 1.5)

    def get_refine_time(self, query_count: int, k: int) -> float:
        """Return what one query costs on any quantized back end, apart from finding candidates."""
        return 100 + k * self.candidate_time + BATCH_OVERHEAD / 2 / query_count

    def get_brute_force_time(self, query_count: int, k: int) -> float:
        row_count, feature_count = self._row_count, self._feature_count
        if not should_transpose_rows(self._metric, feature_count, query_count):
            return row_count * self.distance_time * self._metric.relative_cost + 50 * k
        batch_size = min(query_count, max(8, (1 << 16) // row_count))
        transposing_time = (16 + 3 * feature_count) / batch_size
        return (
            row_count * (0.5 + (8 + 0.7 * feature_count + transposing_time) / TARGET.lanes) + 50 * k
        )


def should_transpose_rows(metric: Metric, feature_count: int, query_count: int) -> bool:
    """Whether brute force has enough queries to repay transposing blocks of rows."""
    return metric.vectorizes_over_rows and query_count * 48 >= feature_count


class DataProfile(NamedTuple):
    """What a sample of the rows predicts, before anything is built."""

    visited_fraction: float  # of the rows, by a query in the finest partition
    effective_feature_count: float  # how many columns of equal variance would be equivalent
    is_int8_partition_precise: bool  # int8 is fine enough where a needless candidate costs most
    is_int8_precise: bool  # or at least for a flat scan
    is_int16_precise: bool
    code_variance: float  # of int8 codes, as a mean over the columns
    sample_quantizer: Int8Quantizer

    def are_queries_distant(self, queries: np.ndarray) -> bool:
        """Whether most queries lie far outside the range of the rows."""
        sample = as_read_only(queries[:: 1 + len(queries) // _PROBE_COUNT])
        is_distant = self.sample_quantizer.measure_clipping(sample) > _MAX_CLIPPED_STEPS
        return bool(2 * np.count_nonzero(is_distant) > len(is_distant))


def profile_rows(rows: np.ndarray, lower_bound: NormBound) -> DataProfile:
    """Take a sample of the rows as centroids, and a few of them in turn as a query: a probe."""
    row_count, feature_count = rows.shape
    sample = as_read_only(rows[sample_row_indices(row_count, _SAMPLE_SIZE)])
    quantizer = Int8Quantizer(lower_bound, sample, 1)
    is_squared = quantizer.score_scale.is_squared
    centroids = Centroids(quantizer, quantizer.rows.words)
    scores = centroids.compute_scores(quantizer.rows)
    probe_scores = (
        scores[:_PROBE_COUNT] + np.eye(_PROBE_COUNT, _SAMPLE_SIZE, dtype=np.float32) * 2**31
    )
    nearest_scores = probe_scores.min(axis=1, keepdims=True)
    radii = _PROBE_RADIUS * np.maximum(2 * nearest_scores, 0) ** (0.5 if is_squared else 1)
    slopes = centroids.compute_slopes(scores[probe_scores.argmin(axis=1)])
    visit_counts = (probe_scores - nearest_scores <= radii * slopes).sum(axis=1)
    # Drop the worst probes. They are often alone in their cluster, as few real queries are.
    fraction = np.sort(visit_counts)[: _PROBE_COUNT * 7 // 8].mean() / _SAMPLE_SIZE
    # More rows shrink a query's radius, unless whole clusters are all that partitions exclude.
    fraction = max(fraction ** (1 + math.log10(1 + row_count / 30_000) / 3), min(fraction, 0.02))

    variances = quantizer.rows.words.view(np.int8).astype(np.float32).var(axis=0) + 1e-6
    weights = variances if is_squared else np.sqrt(variances)
    dimension = float(weights.sum() ** 2 / (weights @ weights))

    # A margin multiplies the number of candidates by at most (1 + margin / radius) ** dimension.
    radius = np.sort(radii[:, 0])[_PROBE_COUNT // 4]
    is_int8_partition_precise = centroids.margin <= 0.02 + 1.1 * radius / feature_count

    def get_radius_in_margins(row_count: float) -> float:
        """Extrapolate the radius to ten neighbors among this many rows."""
        return radius / centroids.margin * min(1, 10 * _SAMPLE_SIZE / row_count) ** (1 / dimension)

    # A longer scan can afford more candidates, which outweighs its smaller radius.
    scan_length = max(1, row_count / 20_000)
    min_ratio = min(2 * math.sqrt(dimension), 10) / scan_length**0.15
    is_int8_precise = (
        is_int8_partition_precise or get_radius_in_margins(row_count / scan_length) >= min_ratio
    )
    is_int16_precise = (
        is_int8_precise or get_radius_in_margins(row_count) * get_int16_gain(feature_count) >= 1
    )
    return DataProfile(
        float(fraction),
        dimension,
        is_int8_partition_precise,
        is_int8_precise,
        is_int16_precise,
        float(variances.mean()),
        quantizer,
    )
