"""Learning a given number of prototypes, and finding how few will do."""

import sys
from collections.abc import Callable
from functools import cache

import numpy as np
import scipy.sparse as sp

from nearkin.estimators import voting
from nearkin.estimators.voting import Vote
from nearkin.learn.prototypes.initialization import allocate_prototypes, cluster_classes
from nearkin.learn.prototypes.refinement import estimate_scales, refine_prototypes
from nearkin.learn.prototypes.training import Prototypes, TrainingData
from nearkin.learn.splitting import create_splitter
from nearkin.search import Neighbors, Request

_FOLD_COUNT = 5
_MIN_HELD_OUT_ROWS, _MAX_HELD_OUT_ROWS = 1500, 10_000
_REFERENCE_KS = (1, 5, 15)
_TOLERANCE = 0.001  # without one, a nearly perfect kNN is matched only by keeping its rows
_BISECTION_COUNT = 2
# Prototypes are dense, and learning holds about eight arrays of their size.
_MAX_VALUES_FROM_SPARSE = 100_000_000

DataSplit = tuple[TrainingData, TrainingData]


def learn_prototypes(data: TrainingData, count: int, refined: bool, seed: int) -> Prototypes:
    """Return `count` prototypes, or one for each distinct row if those are fewer."""
    if count > _get_max_prototype_count(data):
        raise ValueError(
            f"{count:,} dense prototypes of {data.rows.shape[1]:,} sparse columns are past the "
            f"limit of {_MAX_VALUES_FROM_SPARSE:,} values. Use fewer prototypes or columns, or "
            "keep the rows sparse with CondensedNearestNeighbour."
        )
    rng, merged = np.random.default_rng(seed), data.merge_duplicates()
    clusters = cluster_classes(merged, allocate_prototypes(merged, count, rng), rng)
    radius, temperature = estimate_scales(data, clusters, rng)
    prototypes = Prototypes(
        data.build_index(clusters.means), clusters.codes, clusters.total_weights, temperature
    )
    return refine_prototypes(data, prototypes, radius, rng) if refined else prototypes


def find_min_prototype_count(data: TrainingData, refined: bool, seed: int) -> int:
    """Return about the smallest count that is as accurate as full kNN on held-out rows.

    If no count up to half the rows is, return the most accurate one tried.
    """
    class_count = int(data.codes.max()) + 1
    splits = _split_data(data, np.random.default_rng(seed))
    if not splits:
        return class_count
    weights = np.concatenate([held.weights for _, held in splits])

    def compute_accuracy(is_correct: list[np.ndarray]) -> np.ndarray:
        return np.average(np.hstack(is_correct), axis=-1, weights=weights)

    @cache
    def score(count: int) -> float:
        fits = ((learn_prototypes(rest, count, refined, seed), held) for rest, held in splits)
        return float(compute_accuracy([fit.predict(held.rows) == held.codes for fit, held in fits]))

    min_score = (
        compute_accuracy([_check_knn_predictions(*split) for split in splits]).max() - _TOLERANCE
    )
    return find_min_count(
        score, min_score, class_count, min(len(data.codes) // 2, _get_max_prototype_count(data))
    )


def _get_max_prototype_count(data: TrainingData) -> int:
    return _MAX_VALUES_FROM_SPARSE // data.rows.shape[1] if sp.issparse(data.rows) else sys.maxsize


def find_min_count(
    score: Callable[[int], float], min_score: float, min_count: int, max_count: int
) -> int:
    """Double a count from `min_count` until its score reaches `min_score`, then bisect."""
    tried = [min_count]
    while score(tried[-1]) < min_score:
        if 2 * tried[-1] > max_count:
            return max(tried, key=score)
        tried.append(2 * tried[-1])
    low, high = max(min_count, tried[-1] // 2), tried[-1]
    for _ in range(_BISECTION_COUNT):
        middle = round((low * high) ** 0.5)
        low, high = (low, middle) if score(middle) >= min_score else (middle, high)
    return high


def _split_data(data: TrainingData, rng: np.random.Generator) -> list[DataSplit]:
    """Return enough stratified (training, held-out) pairs. Each training set has every class."""
    splitter = create_splitter(data.rows, data.codes)
    fold_count = max(_FOLD_COUNT, len(data.codes) // _MAX_HELD_OUT_ROWS)
    folds = splitter.assign_folds(data.codes, fold_count, rng)
    for members in data.list_class_members():
        if not np.ptp(folds[members]):
            folds[members] = -1
    used, sizes = np.unique(folds[folds >= 0], return_counts=True)
    used = used[: np.searchsorted(sizes.cumsum(), _MIN_HELD_OUT_ROWS, "right") + 1][:_FOLD_COUNT]
    return [
        (data.take(np.flatnonzero(folds != fold)), data.take(np.flatnonzero(folds == fold)))
        for fold in used
    ]


def _check_knn_predictions(rest: TrainingData, held: TrainingData) -> np.ndarray:
    """Return whether kNN over all of `rest` is right, with a row for each k."""
    ks = np.minimum(_REFERENCE_KS, len(rest.codes)).tolist()
    class_count = rest.codes.max() + 1

    def predict_for_each_k(neighbors: Neighbors) -> np.ndarray:
        votes_by_k = (Vote(k, row_weight=rest.weights).compute_votes(neighbors) for k in ks)
        return np.column_stack(
            [
                voting.select_classes(neighbors, votes, rest.codes, class_count, "nearest")
                for votes in votes_by_k
            ]
        )

    request = Request(ks[-1], ties=True)
    return (
        held.codes
        == rest.build_index(rest.rows).search(held.rows, request, reduce=predict_for_each_k).T
    )
