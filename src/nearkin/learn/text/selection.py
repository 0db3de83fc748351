"""Choosing k, the vote and the centroids' fraction of it, on held-out documents.

Leave-one-out would be optimistic: a document's own label affects the weights of its rare terms.
So the term weights and the centroids are learned again without each fold.
"""

from itertools import product
from typing import Any

import numpy as np

from nearkin.estimators.labels import Labels
from nearkin.estimators.voting import Weights
from nearkin.learn.objective import Objective, Sample
from nearkin.learn.splitting import Split, Splitter, create_splitter
from nearkin.learn.text.model import TextVotes, VoteSettings
from nearkin.learn.text.space import TextSpace
from nearkin.learn.tuning import (
    MAX_SCORED_ROWS,
    VOTES,
    Curve,
    find_neighbors,
    get_default_ks,
    score_votes,
)
from nearkin.search import Index, Neighbors
from nearkin.search.neighbors import Batches, merge_batches
from nearkin.search.threads import get_thread_count, map_tasks

_KS = np.array([1, 2, 3, 5, 7, 10, 15, 20, 30, 50])
# The documents always keep some of the vote: they represent rare terms better than centroids.
_CENTROID_FRACTIONS = (0.0, 0.2, 0.4, 0.6, 0.75, 0.9)
_SHARPNESSES = (0.5, 0.7, 1.0, 1.4, 2.0)
_FOLD_COUNT = 5
_MIN_TUNING_DOCUMENTS = 30  # scores on fewer are noise


def create_label_objective(labels: Labels) -> Objective:
    """Return the objective of predicting these labels."""
    row_weight = None if labels.class_weights is None else labels.class_weights[labels.codes]
    return Objective(labels.codes, Splitter(len(labels.codes)), labels.classes, row_weight)


def select_vote_settings(
    rows: Any,
    labels: Labels,
    groups: np.ndarray | None,
    given: tuple[int | None, Weights, float | None],
    rng: np.random.Generator,
    n_jobs: int | None,
    timestamps: np.ndarray | None = None,
) -> tuple[VoteSettings, Curve | None]:
    """Fill in whichever of the `given` k, vote and centroid fraction is None, with the k curve."""
    objective, (k, weights, centroid_fraction) = create_label_objective(labels), given
    if len(objective.targets) < _MIN_TUNING_DOCUMENTS or (
        k and weights is not None and centroid_fraction == 0
    ):
        return get_default_settings(given, len(objective.targets)), None
    objective = objective._replace(splitter=create_splitter(rows, labels.codes, groups, timestamps))
    splits, sample = _sample_validation_rows(objective, rng)
    ks = np.array([k]) if k else _KS[get_default_ks(objective)[-1] >= _KS]
    neighbors, scores = _cross_validate(
        rows, objective, splits, sample.rows, int(ks[-1]), rng, n_jobs
    )
    curve = score_votes(neighbors, objective, sample, ks, VOTES if weights is None else [weights])

    def compute_score(settings: VoteSettings) -> float:
        return objective.compute_score(
            TextVotes.compute(neighbors, scores, settings, labels).compute_probabilities(), sample
        )

    pairs = product(
        _CENTROID_FRACTIONS if centroid_fraction is None else [centroid_fraction], _SHARPNESSES
    )
    candidates = [VoteSettings(curve.k, curve.vote, *pair) for pair in pairs]
    return max(candidates, key=compute_score), curve


def get_default_settings(
    given: tuple[int | None, Weights, float | None], document_count: int
) -> VoteSettings:
    k, weights, centroid_fraction = given
    return VoteSettings(
        k or min(5, document_count),
        "distance" if weights is None else weights,
        0.5 if centroid_fraction is None else centroid_fraction,
        sharpness=1.0,
    )


def _sample_validation_rows(
    objective: Objective, rng: np.random.Generator
) -> tuple[list[Split], Sample]:
    """Return as few splits as test enough documents, and a sample of those documents."""
    splits = objective.splitter.split(objective.targets, _FOLD_COUNT, rng)
    if objective.splitter.times is not None:
        splits.reverse()  # the latest period is the most like new documents
    test_counts = np.cumsum([len(split.test) for split in splits])
    splits = splits[: np.searchsorted(test_counts, MAX_SCORED_ROWS) + 1]
    tested = np.sort(np.concatenate([split.test for split in splits]))
    unordered = objective.take(tested)._replace(splitter=Splitter(len(tested)))
    sample = unordered.sample_scored_rows(MAX_SCORED_ROWS, rng)
    return splits, sample._replace(rows=tested[sample.rows])


def _cross_validate(
    rows: Any,
    objective: Objective,
    splits: list[Split],
    scored: np.ndarray,
    k: int,
    rng: np.random.Generator,
    n_jobs: int | None,
) -> tuple[Neighbors, np.ndarray]:
    """Return the neighbors and centroid scores of the `scored` rows, each from the other folds."""
    assert objective.classes is not None
    scores = np.empty((len(scored), len(objective.classes)))

    def validate_fold(task: tuple[Split, np.random.Generator]) -> tuple[np.ndarray, Neighbors]:
        split, rng = task
        positions, train = np.flatnonzero(np.isin(scored, split.test)), split.train
        queries, training = rows[scored[positions]], rows[train]
        space = TextSpace.learn(training, objective.take(train), rng)
        scores[positions] = space.compute_scores(queries)
        index = Index(space.transform(training), "cosine", n_jobs=n_jobs)
        neighbors = find_neighbors(
            index, space.transform(queries), min(k, len(train)), space.max_distance
        )
        return positions, neighbors._replace(indices=train[neighbors.indices])

    used = [split for split in splits if np.isin(scored, split.test).any()]
    tasks = list(zip(used, rng.spawn(len(used)), strict=True))
    batches: Batches = map_tasks(validate_fold, tasks, get_thread_count(n_jobs))
    return merge_batches(batches), scores
