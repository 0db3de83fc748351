"""Choosing a space, k and vote for a table, by scores on rows that nothing was learned from."""

import logging
from collections.abc import Iterable, Iterator
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from nearkin.columns import SCALES, ColumnEncoder, Table
from nearkin.columns.roles import (
    LEAK_NOTICE,
    TIME_NOTICE,
    fill_missing_times,
    find_leaks,
    find_time_column,
)
from nearkin.estimators.voting import Vote, Weights
from nearkin.learn.objective import Objective, Sample
from nearkin.learn.optimization import create_generator
from nearkin.learn.splitting import Split, Splitter, create_splitter, encode_timestamps
from nearkin.learn.tabular.additive import MAX_ADDITIVE_FEATURES, fit_additive_model
from nearkin.learn.tabular.embedding import (
    Embedding,
    NetworkInputs,
    merge_embeddings,
    train_linear_embedding,
    train_network,
)
from nearkin.learn.tabular.kriging import (
    DEFAULT_KS,
    KRIGING,
    MAX_KRIGING_K,
    NeighborRows,
    create_solver,
    list_covariances,
    score_kriging,
)
from nearkin.learn.tabular.progress import Progress
from nearkin.learn.tabular.spaces import LearnedScaling, Space, apply_weights
from nearkin.learn.tabular.weighting import (
    MAX_TRAINING_ROWS,
    METHODS,
    WeightingData,
    prune_weights,
)
from nearkin.learn.tuning import (
    MAX_SCORED_ROWS,
    VOTES,
    Curve,
    find_held_out_neighbors,
    get_candidate_ks,
    score_votes,
    select_temperature,
    truncate_neighbors,
)
from nearkin.search import Index, Neighbors, enter_phase, get_metric_traits
from nearkin.search.metrics.registry import NORM_ORDERS
from nearkin.search.neighbors import merge_batches
from nearkin.search.threads import get_thread_count, limit_blas_threads, map_tasks

_logger = logging.getLogger("nearkin")

_FOLD_COUNT = 3
_MIN_ROWS_FOR_WEIGHTS = 30
_MAX_TRAINING_VALUES = 20_000_000
_MIN_KRIGING_ROWS = 100
_EMBEDDING_FOLD_COUNT = 4
_MIN_EMBEDDING_MAX_K = 64
# With fewer rows a network overfits before it finds an interaction, and takes most of the fit.
_MIN_NETWORK_ROWS = 400
_MAX_NETWORK_CLASSES = 250  # a training batch must hold two rows of most classes
_MAX_NETWORK_FEATURES, _MAX_WIDE_NETWORK_FEATURES = 1000, 200
_MIN_LINEAR_ROWS, _MIN_LINEAR_FEATURES = 20, 64
# These bound the linear embedding's memory, and its cubic factorization.
_MAX_LINEAR_PARAMETERS, _MAX_LINEAR_RANK = 4_000_000, 2000
# The embedding's fraction of the vote. The first wins ties, and needs one search less.
_EMBEDDING_FRACTIONS = (1.0, 0.8, 0.65, 0.5, 0.35)
_MIN_MIXTURE_GAIN = 0.5  # standard errors
_SOLVED_ERROR_FRACTION = 0.002


class Settings(NamedTuple):
    """The estimator's parameters that model selection reads. "auto" leaves one to be chosen."""

    n_neighbors: Any
    metric: Any
    scale: str
    weights: Any
    feature_weights: str | None
    temperature: Any
    embedding: bool
    drop_identifiers: bool
    random_state: Any
    n_jobs: int | None


class Candidate(NamedTuple):
    """A space to try. `method` learns its feature weights, with or without additive scores."""

    scale: str
    metric: Any
    method: str | None = None
    has_additive_scores: bool = False


_DENSE_CANDIDATES = Candidate("blend", "manhattan"), Candidate("standard", "euclidean")
_SPARSE_CANDIDATES = Candidate("none", "cosine"), Candidate("standard", "cosine")


# Positions among the scored rows, all rows in the fold's space, and the queries if they differ.
_Fold = tuple[np.ndarray, Any, Any]


class Trial(NamedTuple):
    """A fitted space, with the held-out neighbors of the scored rows."""

    space: Space
    method: str | None
    neighbors: Neighbors
    neighbor_rows: list[NeighborRows]  # empty unless kriging is to be tried


class Voter(NamedTuple):
    """A space, the method that weighted it, its vote, and its `fraction` of the model's vote.

    `options` holds the vote's parameters: a temperature, or a kriging covariance.
    """

    space: Space
    method: str | None
    curve: Curve | None
    k: int
    weights: Weights
    options: dict[str, Any]
    fraction: float = 1.0


class _Tuned(NamedTuple):
    voter: Voter
    predictions: Any  # for the scored rows; sparse among many classes
    score: float


class Selection(NamedTuple):
    """One voter or two, the better first, and each column's importance.

    `encoder` also has the columns that the voters dropped for their low weight.
    """

    voters: list[Voter]
    importances: np.ndarray
    encoder: ColumnEncoder


@enter_phase("tuning")
def select_model(
    settings: Settings,
    table: Table,
    y: np.ndarray,
    objective: Objective,
    progress: Progress,
    groups: Any = None,
    timestamps: Any = None,
) -> Selection:
    """Choose the space, k and vote for `table`. The arguments after `progress` are `fit`'s."""
    scale = "none" if settings.scale == "auto" else settings.scale
    encoder = ColumnEncoder(scale, settings.drop_identifiers).fit(table, y)
    features = encoder.read(table)
    fixed_ks = None if isinstance(settings.n_neighbors, str) else _check_ks(settings.n_neighbors)
    settings = settings._replace(n_neighbors=fixed_ks or "auto")
    options = {"temperature": settings.temperature} if settings.weights == "softmax" else {}
    is_fixed = (
        "auto" not in (*settings[:4], *options.values())
        and len(settings.n_neighbors) == 1
        and settings.feature_weights is None
        and settings.weights != KRIGING
    )
    if not sp.issparse(features.values):
        is_regression = objective.classes is None
        columns = list(features.iter_columns())
        if timestamps is None and groups is None:
            timestamps = _infer_timestamps(list(table.iter_columns()), objective)
        if settings.drop_identifiers and not is_fixed and len(columns) > 1:
            for name, reason in find_leaks(columns, objective.targets, is_regression).items():
                _logger.warning(LEAK_NOTICE, name, reason)
    steps = encode_timestamps(timestamps, len(y))
    encoders = [encoder] if steps is None else _list_encoders(encoder, features, steps)
    if not is_fixed or len(encoders) > 1:
        splitter = create_splitter(features.values, objective.targets, groups, steps)
        objective = objective._replace(splitter=splitter)
    if is_fixed and (len(encoders) == 1 or settings.n_neighbors[0] > splitter.get_max_neighbors()):
        space = Space(encoders[0], settings.metric)
        voter = Voter(space, None, None, settings.n_neighbors[0], settings.weights, options)
        return Selection([voter], space.measure_importances(table), space.encoder)

    rng = create_generator(settings.random_state)
    sample = objective.sample_scored_rows(MAX_SCORED_ROWS, rng)
    ks = get_candidate_ks(objective, fixed_ks)
    validation = _Validation(table, objective, sample, ks, settings, progress)
    candidates = _list_candidates(encoders[0], len(y), settings)
    trials = [validation.run_trial(encoders[0], candidate, rng) for candidate in candidates]
    trials += [validation.run_trial(other, candidates[0], rng) for other in encoders[1:]]
    best_index = validation.find_best_trial(trials, len(candidates))
    best = validation.tune_vote(trials[best_index])
    # Learned weights rank the columns even where an unweighted space predicts better.
    ranked = trials[0 if best_index < len(candidates) else best_index].space
    scored_table = table.take(sample.rows)
    importances = ranked.drop_unused_columns().measure_importances(scored_table)
    del trials
    voters = [best.voter._replace(space=best.voter.space.drop_unused_columns())]
    if mixture := validation.find_best_mixture(best, rng):
        voters, embedded = mixture
        embedded_importances = embedded.space.measure_importances(scored_table)
        importances += embedded.fraction * (embedded_importances - importances)
    if is_fixed:
        voters = [voters[0]._replace(curve=None)]
    return Selection(voters, importances, best.voter.space.encoder)


def _check_ks(n_neighbors: Any) -> list[int]:
    ks = np.ravel(n_neighbors)
    if not len(ks) or ks.dtype.kind not in "iu" or ks.min() < 1:
        raise ValueError(
            f"n_neighbors must be 'auto', a positive integer or a list of them, "
            f"not {n_neighbors!r}."
        )
    return np.unique(ks).tolist()


def _infer_timestamps(columns: list[tuple[str, Any]], objective: Objective) -> np.ndarray | None:
    for name, reason in find_time_column(
        columns, objective.targets, objective.classes is None
    ).items():
        _logger.warning(TIME_NOTICE, name, reason, "timestamps=False")
        return fill_missing_times(dict(columns)[name].values)
    return None


def _list_encoders(
    encoder: ColumnEncoder, features: Table, steps: np.ndarray
) -> list[ColumnEncoder]:
    """Return the encoder without the columns that only advance with time, then with them.

    Later rows lie outside such a column's range, so it must prove its use in forward validation.
    """
    if sp.issparse(features.values):
        return [encoder]
    order = np.argsort(steps, kind="stable")
    is_clock = np.zeros(features.shape[1], bool)
    for index, (_, column) in enumerate(features.iter_columns()):
        values = column.values[order]
        changes = np.diff(values[~np.isnan(values)])
        is_monotonic = (changes > 0).any() != (changes < 0).any()
        is_clock[index] = column.type.name == "date" or (
            column.type.name == "numeric" and is_monotonic
        )
    if is_clock.all() or not is_clock.any():
        return [encoder]
    without_clocks = encoder.select_columns(~is_clock)
    names = compress(encoder.columns_, is_clock)
    reason = "it advances with time, and does not help to predict later rows"
    without_clocks.set_aside_ = encoder.set_aside_ | dict.fromkeys(names, reason)
    return [without_clocks, encoder]


def _list_candidates(encoder: ColumnEncoder, row_count: int, settings: Settings) -> list[Candidate]:
    """List the spaces that agree with the fixed settings, the most promising first."""
    scale, metric, method = settings.scale, settings.metric, settings.feature_weights
    candidates = list(_SPARSE_CANDIDATES if encoder.sparse_ else _DENSE_CANDIDATES)
    # Columns in one unit, such as pixels, may be best left as they are.
    if set(encoder.type_names_) == {"numeric"}:
        candidates.append(Candidate("none", "euclidean"))
    learnable = not encoder.sparse_ and (metric == "auto" or metric in NORM_ORDERS)
    if method in METHODS:
        if not learnable:
            raise ValueError(
                f"feature_weights={method!r} needs dense rows and Euclidean or Manhattan distance. "
                "Use feature_weights='auto' or None."
            )
        candidates = [candidates[0]._replace(method=method)]
    elif method == "auto" and learnable and row_count >= _MIN_ROWS_FOR_WEIGHTS:
        is_narrow = len(encoder.get_source_indices()) <= MAX_ADDITIVE_FEATURES
        candidates.insert(
            0, candidates[0]._replace(method="gradient", has_additive_scores=is_narrow)
        )
    fixed: dict[str, Any] = {} if metric == "auto" else {"metric": metric}
    if scale != "auto" or not (metric == "auto" or get_metric_traits(metric).suits_scaled_features):
        fixed["scale"] = "none" if scale == "auto" else scale
    return list(dict.fromkeys(candidate._replace(**fixed) for candidate in candidates))


def _list_embeddings(encoder: ColumnEncoder, objective: Objective, settings: Settings) -> list[str]:
    """List the embeddings that agree with the fixed settings and suit a table of this shape."""
    is_allowed = settings.embedding and settings.feature_weights == "auto"
    is_allowed = is_allowed and not (encoder.sparse_ or encoder.is_mostly_zeros_)
    if not is_allowed or not (settings.metric == "auto" or NORM_ORDERS.get(settings.metric) == 2):
        return []
    row_count = objective.splitter.row_count - objective.splitter.copy_count
    feature_count = len(encoder.get_source_indices())
    class_count = 1 if objective.classes is None else len(objective.classes)
    is_wide = feature_count >= _MIN_LINEAR_FEATURES and row_count < feature_count * max(
        1, class_count - 1
    )
    names = []
    if is_wide and row_count >= max(_MIN_LINEAR_ROWS, 2 * class_count):
        names += ["linear"] * (feature_count * class_count <= _MAX_LINEAR_PARAMETERS)
    if row_count >= _MIN_NETWORK_ROWS and class_count <= _MAX_NETWORK_CLASSES:
        max_features = _MAX_WIDE_NETWORK_FEATURES if names else _MAX_NETWORK_FEATURES
        names += ["network"] * (feature_count <= max_features)
    return names


class _Validation(NamedTuple):
    """The rows and scores on which every candidate is tried."""

    table: Table
    objective: Objective
    sample: Sample
    ks: np.ndarray
    settings: Settings
    progress: Progress

    @property
    def votes(self) -> list[Weights]:
        """The vote rules to score in a space that is no embedding."""
        if (
            self.settings.weights == "auto"
            and get_metric_traits(self.settings.metric).is_nonnegative
        ):
            return list(VOTES)
        return ["uniform" if self.settings.weights in ("auto", KRIGING) else self.settings.weights]

    @property
    def thread_count(self) -> int:
        return get_thread_count(self.settings.n_jobs)

    def find_best_trial(self, trials: list[Trial], first_dated_index: int) -> int:
        """Return index 0, unless another trial beats the first by more than a standard error.

        From `first_dated_index` on it takes two: a date that stops helping costs a large error.
        """
        if len(trials) == 1:
            return 0
        # A few values of k and every other vote are enough to compare spaces.
        ks = self.ks[np.unique(np.geomspace(1, len(self.ks), 8).round().astype(int)) - 1]
        tuned = (self._tune_rule(trial, ks, self.votes[::2]).predictions for trial in trials)
        first = next(tuned)
        bounds = [
            self._bound_score(predictions, first, 1 + (index >= first_dated_index))
            for index, predictions in enumerate(chain([first], tuned))
        ]
        return int(np.argmax(bounds))

    def _bound_score(
        self, predictions: np.ndarray, baseline: np.ndarray, error_count: float
    ) -> float:
        """Return the score, less `error_count` standard errors of its gain on `baseline`."""
        objective, sample = self.objective, self.sample
        score = objective.compute_score(predictions, sample)
        if objective.scoring is not None:
            return score
        errors = [
            objective.compute_errors(values, sample.rows) for values in (predictions, baseline)
        ]
        differences = (errors[0] - errors[1]) * sample.weights
        design_effect, _ = objective.splitter.take(sample.rows).estimate_design_effect(differences)
        return score - error_count * differences.std() * (len(differences) * design_effect) ** 0.5

    def tune_vote(self, trial: Trial) -> _Tuned:
        """Choose k and the vote for a trial's space."""
        self.progress.report_step("Choosing k and the vote")
        ks, votes, is_auto = self.ks, self.votes, self.settings.weights == "auto"
        if trial.space.embedding is not None:
            votes = ["softmax"] if is_auto else votes  # the vote that it was trained for
            ks = self._get_embedding_ks()
        tuned = self._tune_rule(trial, ks, votes)
        if not trial.neighbor_rows:
            return tuned
        kriged = self._tune_kriging(trial)
        return tuned if is_auto and tuned.score >= kriged.score else kriged

    def _tune_rule(self, trial: Trial, ks: np.ndarray, votes: list[Weights]) -> _Tuned:
        objective, neighbors, options = self.objective, trial.neighbors, {}
        if votes == ["softmax"]:
            temperature = self.settings.temperature
            if temperature == "auto":
                temperature = select_temperature(neighbors, objective, self.sample, int(ks[-1]))
            options = {"temperature": temperature}
        curve = score_votes(
            neighbors, objective, self.sample, ks, votes, self.thread_count, **options
        )
        vote = Vote(curve.k, curve.vote, True, objective.row_weight)._replace(**options)
        predictions = objective.predict_for_scoring(neighbors, vote.compute_votes(neighbors))
        voter = Voter(trial.space, trial.method, curve, curve.k, curve.vote, options)
        return _Tuned(voter, predictions, curve.score)

    def _tune_kriging(self, trial: Trial) -> _Tuned:
        objective, sample, ks = self.objective, self.sample, self._get_kriging_ks()
        neighbors = truncate_neighbors(trial.neighbors, int(ks[-1]))
        solve = create_solver(
            neighbors, trial.neighbor_rows, trial.space.metric, objective.row_weight
        )
        radius = float(neighbors.distances[neighbors.offsets[1:] - 1].mean())
        covariances = list_covariances(radius or 1.0)
        scores = [
            objective.score_votes(neighbors, weights, sample)[0]
            for weights in solve(int(ks[-1]), covariances)
        ]
        covariance = covariances[np.nan_to_num(scores, nan=-np.inf).argmax()]
        curve, weights = score_kriging(neighbors, solve, objective, sample, ks, covariance)
        voter = Voter(trial.space, trial.method, curve, curve.k, KRIGING, covariance._asdict())
        return _Tuned(voter, objective.predict(neighbors, weights), curve.score)

    def _get_kriging_ks(self) -> np.ndarray:
        """Return the values of k at which to try kriging. There are none if it does not apply."""
        settings, splitter = self.settings, self.objective.splitter
        is_tried = settings.weights == KRIGING or (
            settings.weights == "auto"
            and self.objective.classes is None
            and splitter.row_count >= _MIN_KRIGING_ROWS
        )
        ks = self.ks
        if settings.n_neighbors == "auto":
            ks = np.unique(np.minimum(DEFAULT_KS, splitter.get_max_neighbors()))
        return ks[(ks <= MAX_KRIGING_K) & is_tried]

    def _get_embedding_ks(self) -> np.ndarray:
        """A softmax vote fades with distance, so it needs fewer values of k, and larger ones."""
        if self.settings.n_neighbors != "auto":
            return self.ks
        max_k = min(
            max(self.ks[-1], _MIN_EMBEDDING_MAX_K), self.objective.splitter.get_max_neighbors()
        )
        return np.unique(np.geomspace(1, max_k, 20).round().astype(int))

    def find_best_mixture(
        self, first: _Tuned, rng: np.random.Generator
    ) -> tuple[list[Voter], Voter] | None:
        """Return the voters with an embedding, the better first, and that embedding's voter.

        The result is None unless an embedding improves on `first` by enough to justify its cost.
        """
        objective, encoder = self.objective, first.voter.space.encoder
        names = _list_embeddings(encoder, objective, self.settings)
        if not names or self._is_solved(first.predictions):
            return None
        best_score, best = first.score, None
        for name in names:
            second = self.tune_vote(self.run_embedding_trial(encoder, name, rng))
            for fraction in _EMBEDDING_FRACTIONS:
                mixed = first.predictions + fraction * (second.predictions - first.predictions)
                score = objective.compute_score(mixed, self.sample)
                if score > best_score and first.score < self._bound_score(
                    mixed, first.predictions, _MIN_MIXTURE_GAIN
                ):
                    best_score, best = score, (second, fraction)
        if best is None:
            return None
        second, fraction = best
        embedded = second.voter._replace(fraction=fraction)
        voters = [embedded, first.voter._replace(fraction=1 - fraction)][: 1 + (fraction < 1)]
        return voters if second.score > first.score else voters[::-1], embedded

    def _is_solved(self, predictions: np.ndarray) -> bool:
        """Tell if the error is so far below that of a constant that no embedding is needed."""
        objective, sample = self.objective, self.sample
        constant = np.broadcast_to(sample.weights @ predictions, predictions.shape)
        error, constant_error = (
            objective.compute_errors(values, sample.rows) @ sample.weights
            for values in (predictions, constant)
        )
        return bool(error <= _SOLVED_ERROR_FRACTION * constant_error)

    def run_trial(
        self, encoder: ColumnEncoder, candidate: Candidate, rng: np.random.Generator
    ) -> Trial:
        """Fit the candidate, and find each scored row's neighbors with weights that never saw it.

        Weights are learned once per fold. The trial keeps their mean, which costs no further fit
        and has less variance than one fit.
        """
        space = Space(encoder.with_scale(candidate.scale, self.table), candidate.metric)
        scored, n_jobs = self.sample.rows, self.settings.n_jobs
        if candidate.method is None:
            self.progress.report_step(f"Trying {candidate.scale!r} scaling without feature weights")
            folds = [(np.arange(len(scored)), space.transform(self.table), None)]
            return self._search_folds(space, None, folds)
        self.progress.report_step("Learning feature weights")
        drawn, objective = self._draw_training_rows(encoder, MAX_TRAINING_ROWS, rng)
        space, training_set = _prepare_weighting_data(
            space, self.table.take(drawn), objective, candidate.has_additive_scores, rng
        )
        splits = self._split_drawn_rows(objective, drawn, _FOLD_COUNT, rng)
        learn_weights, seeds = METHODS[candidate.method], rng.spawn(len(splits))
        fold_weights = map_tasks(
            lambda fold: learn_weights(training_set.take(splits[fold].train), seeds[fold]),
            range(len(splits)),
            self.thread_count,
        )
        rows, deviations = space.transform(self.table, n_jobs), training_set.rows.std(axis=0)
        positions = np.searchsorted(drawn, scored)

        def generate_folds() -> Iterator[_Fold]:
            for split, weights in zip(splits, fold_weights, strict=True):
                if len(in_fold := np.flatnonzero(np.isin(positions, split.test))):
                    weights = prune_weights(weights, deviations)
                    queries = apply_weights(training_set.queries[positions[in_fold]], weights)
                    yield in_fold, apply_weights(rows, weights), queries

        space = space.with_weights(prune_weights(np.mean(fold_weights, axis=0), deviations))
        return self._search_folds(space, candidate.method, generate_folds())

    def run_embedding_trial(
        self, encoder: ColumnEncoder, name: str, rng: np.random.Generator
    ) -> Trial:
        """Learn an embedding once per fold, and find each scored row's neighbors in its fold's.

        The trial keeps the networks side by side, or one linear map learned from all folds.
        """
        if self.settings.scale == "auto":
            encoder = encoder.with_scale("standard" if name == "linear" else "blend", self.table)
        is_large = name == "linear" and len(encoder.get_source_indices()) > _MAX_LINEAR_RANK
        max_rows = _MAX_LINEAR_RANK if is_large else MAX_TRAINING_ROWS
        drawn, objective = self._draw_training_rows(encoder, max_rows, rng)
        space, training_set = _prepare_weighting_data(
            Space(encoder, "euclidean"), self.table.take(drawn), objective, False, rng
        )
        positions = np.searchsorted(drawn, self.sample.rows)
        splits = self._split_drawn_rows(objective, drawn, _EMBEDDING_FOLD_COUNT, rng)
        splits = [_hold_out_only(split, positions, objective.splitter) for split in splits]
        splits = [split for split in splits if len(split.test)]
        if name == "linear":
            splits.append(Split(len(drawn), positions[:0]))
        inputs = NetworkInputs.create(training_set.rows) if name == "network" else None
        seeds = rng.spawn(len(splits))

        def train(fold: int) -> Embedding:
            self.progress.report_step(f"Learning {name} embedding {fold + 1} of {len(splits)}")
            split, seed = splits[fold], seeds[fold]
            if inputs is None:
                return train_linear_embedding(training_set.rows, objective, split.train, seed)
            return train_network(inputs, objective, split.train, split.test, seed)

        with limit_blas_threads():
            members = map_tasks(train, range(len(splits)), self.thread_count)
            merged = merge_embeddings(members if inputs else members[-1:], training_set.rows)
        self.progress.report_step(f"Validating the {name} embedding")
        rows = space.transform(self.table, self.settings.n_jobs)
        folds = (
            (
                np.flatnonzero(np.isin(positions, split.test)),
                member.apply(rows, self.settings.n_jobs),
                None,
            )
            for split, member in zip(splits, members, strict=True)
            if len(split.test)
        )
        return self._search_folds(space._replace(embedding=merged), "gradient", folds)

    def _draw_training_rows(
        self, encoder: ColumnEncoder, max_rows: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, Objective]:
        """Return the indices of the rows to learn from, scored rows too, and their objective."""
        max_rows = min(max_rows, _MAX_TRAINING_VALUES // len(encoder.get_source_indices()))
        drawn = self.objective.sample_training_rows(max_rows, rng, self.sample.rows)
        return drawn.rows, self.objective.take(drawn.rows)._replace(row_weight=drawn.weights)

    def _split_drawn_rows(
        self, objective: Objective, drawn: np.ndarray, fold_count: int, rng: np.random.Generator
    ) -> list[Split]:
        if objective.splitter.times is None:
            return objective.splitter.split(objective.targets, fold_count, rng)
        # The periods must be those of the whole table, from which the scored rows were drawn.
        splits = []
        for split in self.objective.splitter.split_by_time():
            test, train = (
                np.flatnonzero(np.isin(drawn, rows)) for rows in (split.test, split.train)
            )
            splits.append(Split(len(drawn), test, train if len(train) else None))
        return splits

    def _search_folds(self, space: Space, method: str | None, folds: Iterable[_Fold]) -> Trial:
        """Find the held-out neighbors of the scored rows, each in its fold's version of `space`."""
        is_dense = not (space.encoder.sparse_ or space.encoder.is_mostly_zeros_)
        is_solvable = is_dense and space.metric in NORM_ORDERS
        kriging_ks = self._get_kriging_ks() if is_solvable else self.ks[:0]
        if self.settings.weights == KRIGING and not len(kriging_ks):
            raise ValueError(
                "weights='kriging' needs dense rows, Euclidean or Manhattan distance, and "
                f"n_neighbors of at most {MAX_KRIGING_K}. Use weights='auto'."
            )
        ks = self.ks if space.embedding is None else self._get_embedding_ks()
        k, batches, neighbor_rows = int(max([ks[-1], *kriging_ks])), [], []
        for positions, rows, queries in folds:
            index = Index(rows, space.metric, n_jobs=self.settings.n_jobs)
            neighbors = find_held_out_neighbors(
                index, self.sample.rows[positions], k, self.objective.splitter, queries
            )
            batches.append((positions, neighbors))
            if len(kriging_ks):
                nearest = truncate_neighbors(neighbors, int(kriging_ks[-1]))
                neighbor_rows.append(NeighborRows.collect(positions, nearest, index))
        return Trial(space, method, merge_batches(batches), neighbor_rows)


def _hold_out_only(split: Split, scored: np.ndarray, splitter: Splitter) -> Split:
    """Test only the `scored` rows of a split, and train on all rows independent of them."""
    test = np.intersect1d(split.test, scored)
    if splitter.times is not None:
        return split._replace(test=test, train_subset=split.train)
    if splitter.groups is None or not np.ptp(splitter.groups):
        return Split(split.row_count, test)
    train = np.flatnonzero(~np.isin(splitter.groups, splitter.groups[test]))
    return Split(split.row_count, test, train)


def _prepare_weighting_data(
    space: Space,
    table: Table,
    objective: Objective,
    has_additive_scores: bool,
    rng: np.random.Generator,
) -> tuple[Space, WeightingData]:
    """Return the space with every weight at 1, and the rows of `table` in it."""
    encoded = space.encoder.transform(table)
    # One-hot columns stay as they are: at unit variance, a rare category would outweigh the rest.
    is_numeric = (
        np.array(space.encoder.type_names_)[space.encoder.get_source_indices()] != "categorical"
    )
    offsets, scales, _ = SCALES["standard"](encoded)
    offsets, scales = offsets * is_numeric, np.where(is_numeric, scales, 1)
    scaling = LearnedScaling(offsets, scales, None, np.ones(len(offsets)))
    rows = queries = scaling.standardize(encoded)
    if has_additive_scores:
        with limit_blas_threads():
            additive, held_out_scores = fit_additive_model(rows, objective, rng)
        queries = np.hstack([rows, held_out_scores])
        rows = np.hstack([rows, additive.compute_scores(rows)])
        scaling = scaling._replace(additive=additive, weights=np.ones(rows.shape[1]))
    training_set = WeightingData(rows, queries, objective, NORM_ORDERS[space.metric])
    return space._replace(learned_scaling=scaling), training_set
