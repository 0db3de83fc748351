"""Learned embeddings: maps from standardized rows to coordinates in which neighbors predict well.

Feature weights only rescale the axes. A network also learns how features interact, and a linear
discriminant learns which directions separate the classes when rows are few for their width.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from nearkin.learn.objective import Objective
from nearkin.learn.optimization import Adam, compute_soft_loss, generate_batches
from nearkin.learn.tabular.additive import AdditiveModel, RampBasis
from nearkin.search.threads import get_thread_count, map_tasks, split_range
from nearkin.simd.compiling import kernel

f32 = np.float32

# The network's settings were chosen on half of the tables in docs/benchmarks.md.
_DIMENSION_COUNT, _HIDDEN_COUNT = 32, 96
_STEP_COUNT, _LEARNING_RATE = 500, 0.015
_QUERY_COUNT, _REFERENCE_COUNT = 256, 512
_MAX_KNOTS = 32
_RAMP_GAIN = 0.3
_DROPOUT_RATE = 0.1
# Log-scales move this many times as fast as the weights, so useless inputs shrink early.
_GATE_GAIN, _SCALE_GAIN = 6.0, 3.0
_PROBABILITY_FLOOR = 1e-3
_AVERAGING_RATE = 0.03
_CHECK_INTERVAL, _MAX_STALE_CHECKS = 25, 5
_MAX_CHECK_QUERIES, _MAX_CHECK_REFERENCES = 600, 1500

# The discriminant's settings were chosen on sentence embeddings and gene expression tables.
_SHRINKAGE = 4.0  # in units of the typical within-class variance
_CENTROID_STEP_COUNT, _CENTROID_LEARNING_RATE, _CENTROID_BATCH_SIZE = 60, 0.2, 2048
_CENTROID_PENALTY, _CENTROID_MARGIN = 0.1, 3.0
_RIDGE_PENALTIES = 10.0 ** np.arange(-3, 2.5, 0.5)  # in units of the mean eigenvalue

# Principal components past this fraction of the variance only slow the search.
_KEPT_VARIANCE = 0.999
_MAX_COMPONENT_ROWS = 2000
_BLOCK_ROWS = 1024


class Embedding(NamedTuple):
    """Maps a row x to [u, relu([u, 1] @ hidden_weights), 1] @ output_weights, where u = curves(x).

    `decoder` is the least-squares inverse, for points that are not the image of a known row. All
    weights are float32, with the biases in their last row.
    """

    curves: AdditiveModel
    hidden_weights: np.ndarray
    output_weights: np.ndarray
    decoder: np.ndarray

    @property
    def name(self) -> str:
        return "network" if self.hidden_weights.size else "linear"

    def apply(self, rows: np.ndarray, n_jobs: int | None = 1) -> np.ndarray:
        """Return float32 (rows, coordinates). A row gets the same bits in any batch."""
        points = np.empty((len(rows), self.output_weights.shape[1]), f32)

        def apply_block(span: slice) -> None:
            points[span] = self._apply_layers(rows[span])

        map_tasks(apply_block, split_range(len(rows), _BLOCK_ROWS), get_thread_count(n_jobs))
        return points

    def _apply_layers(self, rows: np.ndarray) -> np.ndarray:
        sums = self.curves.compute_scores(rows)
        hidden = np.maximum(_apply_layer(sums, self.hidden_weights), 0)
        return _apply_layer(np.hstack([sums, hidden]), self.output_weights)

    def decode(self, points: np.ndarray) -> np.ndarray:
        """Return rows whose embeddings are near `points`."""
        return _apply_layer(points, self.decoder)

    def attribute_distances(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Split the squared distance between embeddings of paired rows: (pairs, features).

        Between two rows each hidden unit acts as its secant, so the difference of their images is
        exactly a sum over features. A feature's term is its part along that difference, and is
        negative where the feature offsets the others.
        """
        sums = [self.curves.compute_scores(rows) for rows in (first, second)]
        inputs = [_apply_layer(values, self.hidden_weights) for values in sums]
        changes = np.maximum(inputs[0], 0) - np.maximum(inputs[1], 0)
        slopes = np.divide(changes, inputs[0] - inputs[1], out=0 * changes, where=changes != 0)
        direct, through_hidden = np.split(self.output_weights[:-1], [sums[0].shape[1]])
        differences = (sums[0] - sums[1]) @ direct + changes @ through_hidden
        gradients = differences @ direct.T
        gradients += (differences @ through_hidden.T * slopes) @ self.hidden_weights[:-1].T
        terms = np.zeros(first.shape)
        for feature in range(first.shape[1]):
            curve = self.curves.take_curve(feature)
            pairs = np.flatnonzero(first[:, feature] != second[:, feature])
            score_differences = curve.compute_scores(first[pairs, feature, None])
            score_differences -= curve.compute_scores(second[pairs, feature, None])
            terms[pairs, feature] = np.einsum("ij,ij->i", score_differences, gradients[pairs])
        return terms


def merge_embeddings(members: Sequence[Embedding], rows: np.ndarray) -> Embedding:
    """Return one embedding whose squared distance is the mean of those of `members`.

    Their curves must have the same knots. The output is the principal components over `rows`.
    """
    widths = [member.curves.heights.shape[1] for member in members]
    hidden_weights = np.vstack(
        [
            block_diag(*(member.hidden_weights[:-1] for member in members)),
            np.concatenate([member.hidden_weights[-1] for member in members]),
        ]
    )
    pairs = [(member.output_weights, width) for member, width in zip(members, widths, strict=True)]
    direct = block_diag(*(weights[:width] for weights, width in pairs))
    through_hidden = block_diag(*(weights[width:-1] for weights, width in pairs))
    output_weights = np.vstack([direct, through_hidden, 0 * direct[:1]]) / f32(len(members) ** 0.5)
    heights = np.hstack([member.curves.heights for member in members])
    merged = _create_embedding(
        members[0].curves._replace(heights=heights), hidden_weights, output_weights
    )
    rows = rows[:: 1 + len(rows) // _MAX_COMPONENT_ROWS]
    points = merged.apply(rows).astype(np.float64)
    output_weights[-1] = -points.mean(axis=0)
    points += output_weights[-1]
    variances, components = np.linalg.eigh(points.T @ points)
    is_kept = variances.cumsum() >= (1 - _KEPT_VARIANCE) * variances.sum()
    variances, components = variances[is_kept][::-1], components[:, is_kept][:, ::-1]
    slopes = (points @ components).T @ rows / np.maximum(variances, 1e-30)[:, None]
    return merged._replace(
        output_weights=(output_weights @ components).astype(f32),
        decoder=np.vstack([slopes, rows.mean(axis=0)]).astype(f32),
    )


def _create_embedding(
    curves: AdditiveModel, hidden_weights: np.ndarray, output_weights: np.ndarray
) -> Embedding:
    """Return an embedding with no decoder yet."""
    layers = (np.ascontiguousarray(weights, f32) for weights in (hidden_weights, output_weights))
    return Embedding(curves, *layers, np.empty((0, 0), f32))  # type: ignore[call-arg]


class NetworkInputs(NamedTuple):
    """The rows as the network reads them: each feature's centered value and its ramps."""

    ramps: RampBasis
    means: np.ndarray
    values: np.ndarray

    @classmethod
    def create(cls, rows: np.ndarray) -> "NetworkInputs":
        ramps = RampBasis.fit(rows, _MAX_KNOTS)
        spans = np.where(ramps.highs > ramps.lows, ramps.highs - ramps.lows, 1)
        is_binary = np.array([len(knots) == 2 for knots in ramps.knots])[ramps.features]
        gains = np.where(
            ramps.is_whole_range, np.where(is_binary, 1.5 / spans, 1), _RAMP_GAIN / spans
        )
        ramps = ramps._replace(gains=(gains / rows.shape[1] ** 0.25).astype(f32))
        values = ramps.expand(rows)
        means = values.mean(axis=0, dtype=np.float64).astype(f32)
        values -= means
        return cls(ramps, means, values)


class _Network:
    """The parameters in training, as views of one vector. A gradient has the same layout."""

    def __init__(self, input_count: int) -> None:
        shapes = [
            (input_count, _DIMENSION_COUNT),
            (_DIMENSION_COUNT, _HIDDEN_COUNT),
            (_HIDDEN_COUNT, _DIMENSION_COUNT),
            (_HIDDEN_COUNT,),
            (input_count,),
            (1,),
        ]
        bounds = np.cumsum([0, *map(np.prod, shapes)])
        self.vector = np.zeros(bounds[-1], f32)
        self.linear, self.inner, self.outer, self.biases, self.log_gates, self.log_scale = (
            self.vector[start:end].reshape(shape)
            for (start, end), shape in zip(pairwise(bounds), shapes, strict=True)
        )

    def initialize(self, is_whole_range: np.ndarray, rng: np.random.Generator) -> None:
        """Start near a rotation of the features, with small bends."""
        size = max(len(self.linear), _DIMENSION_COUNT)
        rotation = np.linalg.qr(rng.normal(size=(size, _DIMENSION_COUNT)))[0][: len(self.linear)]
        gain = (size / max(is_whole_range.sum(), _DIMENSION_COUNT)) ** 0.5
        self.linear[:] = rotation * np.where(is_whole_range, gain, 0.1)[:, None]
        for weights in self.inner, self.biases:
            weights[:] = rng.uniform(-1, 1, weights.shape) / _DIMENSION_COUNT**0.5
        self.outer[:] = rng.uniform(-1, 1, self.outer.shape) / _HIDDEN_COUNT**0.5
        self.log_scale[:] = 0.3

    def get_gates(self) -> np.ndarray:
        return np.exp(_GATE_GAIN * self.log_gates)[:, None]

    def get_scale(self) -> np.ndarray:
        return np.exp(_SCALE_GAIN * self.log_scale)

    def apply(self, values: np.ndarray) -> np.ndarray:
        sums = values @ (self.linear * self.get_gates())
        return (
            sums + np.maximum(sums @ self.inner + self.biases, 0) @ self.outer
        ) * self.get_scale()

    def compute_gradient(
        self, values: np.ndarray, dropout: np.ndarray, batch: Objective, gradient: "_Network"
    ) -> None:
        """Fill in `gradient`, for the loss of the first rows of `batch` against all of them."""
        gates, scale = self.get_gates(), self.get_scale()
        sums = values @ (self.linear * gates)
        hidden = sums @ self.inner
        hidden += self.biases
        slopes = (hidden > 0) * dropout
        hidden *= slopes
        points = (sums + hidden @ self.outer) * scale
        point_gradient = _compute_point_gradient(points, batch)
        gradient.log_scale[:] = np.vdot(point_gradient, points)
        point_gradient *= scale
        hidden_gradient = point_gradient @ self.outer.T
        hidden_gradient *= slopes
        gradient.outer[:] = hidden.T @ point_gradient
        gradient.inner[:] = sums.T @ hidden_gradient
        gradient.biases[:] = np.ones(len(values), f32) @ hidden_gradient
        point_gradient += hidden_gradient @ self.inner.T
        gradient.linear[:] = values.T @ point_gradient * gates
        # Adam ignores the constant factors _GATE_GAIN and _SCALE_GAIN.
        gradient.log_gates[:] = np.einsum("ij,ij->i", gradient.linear, self.linear)

    def export(self, inputs: NetworkInputs) -> Embedding:
        slopes = self.linear * self.get_gates()
        biases = self.biases - inputs.means @ slopes @ self.inner
        outputs = np.vstack([np.eye(_DIMENSION_COUNT), self.outer, np.zeros(_DIMENSION_COUNT)])
        return _create_embedding(
            inputs.ramps.create_model(slopes),
            np.vstack([self.inner, biases]),
            outputs * self.get_scale(),
        )


def train_network(
    inputs: NetworkInputs,
    objective: Objective,
    train: np.ndarray,
    held_out: np.ndarray,
    rng: np.random.Generator,
) -> Embedding:
    """Descend the soft nearest-neighbor loss on the `train` rows.

    The result is the moving average of the parameters at which the `held_out` rows scored best.
    """
    if objective.classes is None:
        objective = objective._replace(targets=_standardize_targets(objective.targets))
    if objective.row_weight is not None:
        weights = objective.row_weight / objective.row_weight.mean()
        objective = objective._replace(row_weight=weights.astype(f32) if np.ptp(weights) else None)
    network, gradient, average, best = (_Network(inputs.values.shape[1]) for _ in range(4))
    network.initialize(inputs.ramps.is_whole_range, rng)
    adam = Adam(network.vector, _LEARNING_RATE, _STEP_COUNT)
    # Each step reads a random window of one mask, which is far cheaper than drawing its own.
    is_kept = rng.random((2 * _REFERENCE_COUNT, _HIDDEN_COUNT), f32) > _DROPOUT_RATE
    dropout = is_kept / f32(1 - _DROPOUT_RATE)
    queries = rng.permutation(held_out)[:_MAX_CHECK_QUERIES]
    references = rng.permutation(train)[:_MAX_CHECK_REFERENCES]
    best_error, stale_count = np.inf, 0
    for step, positions in enumerate(
        generate_batches(len(train), _REFERENCE_COUNT, _STEP_COUNT, rng), start=1
    ):
        batch, start = train[positions], rng.integers(_REFERENCE_COUNT)
        mask = dropout[start : start + len(batch)]
        network.compute_gradient(inputs.values[batch], mask, objective.take(batch), gradient)
        adam.step(gradient.vector)
        average.vector += f32(max(_AVERAGING_RATE, 4 / (step + 3))) * (
            network.vector - average.vector
        )
        if step % _CHECK_INTERVAL and step not in (5, 10, 17):
            continue
        error = _measure_error(average, inputs.values, objective, queries, references)
        stale_count += 1
        if error < best_error:
            best.vector[:], best_error, stale_count = average.vector, error, 0
        if stale_count == _MAX_STALE_CHECKS:
            break
    return best.export(inputs)


def _standardize_targets(targets: np.ndarray) -> np.ndarray:
    return ((targets - targets.mean()) / (targets.std() or 1)).astype(f32)


def _compute_negated_distances(queries: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Return -distance, (queries, references). It is kept off 0, where its slope is unbounded."""
    squares = [np.einsum("ij,ij->i", points, points) for points in (queries, references)]
    products = queries @ references.T
    _convert_to_negated_distances(products, *squares)
    return products


def _compute_point_gradient(points: np.ndarray, batch: Objective) -> np.ndarray:
    """Return the gradient of the soft nearest-neighbor loss by each of the batch's `points`."""
    queries, indices = points[:_QUERY_COUNT], np.arange(len(points))
    count, weights = len(queries), batch.row_weight
    negated = logits = _compute_negated_distances(queries, points)
    if batch.splitter.groups is None and batch.splitter.times is None:
        np.fill_diagonal(negated, -np.inf)
    else:
        np.putmask(negated, batch.splitter.mark_dependent_pairs(indices[:count], indices), -np.inf)
    if weights is not None:
        logits, weights = negated + np.log(weights + f32(1e-20)), weights[:count]
    loss, pairs = compute_soft_loss(
        logits, batch.targets[:count], batch.targets, weights, _PROBABILITY_FLOOR
    )
    # A logit's gradient by the query is (query - reference) / -distance.
    pairs /= negated
    ones = np.ones(len(points), f32)
    gradient = points * (ones[:count] @ pairs)[:, None] - pairs.T @ queries
    gradient[:count] += queries * (pairs @ ones)[:, None] - pairs @ points
    # Over twice the noise variance, a squared error is a log-likelihood like the other.
    return gradient if batch.classes is not None else gradient / f32(2 * loss + 1e-4)


def _measure_error(
    network: _Network,
    values: np.ndarray,
    objective: Objective,
    queries: np.ndarray,
    references: np.ndarray,
) -> float:
    """Return the squared error of the soft vote of `references` on `queries`."""
    votes = _compute_negated_distances(
        *(network.apply(values[rows]) for rows in (queries, references))
    )
    votes -= votes.max(axis=1, keepdims=True)
    np.exp(np.maximum(votes, -40, out=votes), out=votes)  # subnormal numbers are slow
    weights = objective.row_weight
    if weights is not None:
        votes *= weights[references] + f32(1e-12)
    targets = objective.targets[references]
    if objective.classes is None:
        predictions = votes @ targets / votes.sum(axis=1)
    else:
        predictions = votes @ (targets[:, None] == np.arange(len(objective.classes))).astype(f32)
        predictions /= predictions.sum(axis=1, keepdims=True)
    errors = objective.compute_errors(predictions, queries)
    return float(errors.sum() if weights is None else errors @ weights[queries])


def train_linear_embedding(
    rows: np.ndarray, objective: Objective, train: np.ndarray, rng: np.random.Generator
) -> Embedding:
    """Learn from the `train` rows a coordinate for each class, or one for a number."""
    objective, centered = objective.take(train), rows[train]
    weights = np.ones(len(train)) if objective.row_weight is None else objective.row_weight
    weights = (weights / weights.mean()).astype(f32)
    centered -= weights @ centered / len(train)
    basis = None
    if centered.shape[1] > len(train):  # nothing can be learned outside the span of the rows
        basis, triangle = np.linalg.qr(centered.T)
        centered = np.ascontiguousarray(triangle.T)
    if objective.classes is None:
        slopes = _fit_ridge(centered, _standardize_targets(objective.targets), weights)
    else:
        slopes = _fit_discriminant(centered, objective, weights, rows.shape[1], rng)
    slopes = slopes if basis is None else basis @ slopes
    # Each curve is a straight line, which extends well past the training values.
    lows, highs = rows.min(axis=0), rows.max(axis=0)
    knots = np.column_stack([2 * lows - highs - 1, 2 * highs - lows + 1])
    heights = (knots[:, :, None] * slopes[:, None, :]).reshape(knots.size, -1).astype(f32)
    curves = AdditiveModel(np.arange(0, knots.size + 1, 2, dtype=np.int64), knots.ravel(), heights)
    width = slopes.shape[1]
    return _create_embedding(curves, np.empty((width + 1, 0)), np.eye(width + 1, width))


def _fit_discriminant(
    rows: np.ndarray,
    objective: Objective,
    weights: np.ndarray,
    feature_count: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return (features, classes) slopes, whose products with a row are its logits for the classes.

    The rows are whitened by their within-class covariance, shrunk towards a multiple of the
    identity. There, one centroid for each class is learned on the soft nearest-neighbor loss.
    """
    assert objective.classes is not None
    classes, targets = np.arange(len(objective.classes)), objective.targets
    memberships = (targets == classes[:, None]) * weights
    means = memberships @ rows / (memberships.sum(axis=1, keepdims=True) + f32(1e-20))
    residuals = (rows - means[targets]) * np.sqrt(weights / len(rows))[:, None]
    variances, directions = np.linalg.eigh(residuals.T @ residuals)
    variances = np.maximum(variances, 0)
    # The median ignores a few strong factors, which would otherwise escape the whitening.
    rank = max(1, min(len(variances), len(rows) - len(classes)))
    floor = _SHRINKAGE * np.median(variances[-rank:]) * rank / feature_count + f32(1e-3)
    whitening = directions / np.sqrt(variances + floor)
    rows = rows @ whitening
    energies = (rows * rows).mean(axis=0) + f32(1e-20)
    unit = np.sqrt(energies.sum())
    # Adam's steps have one size for all coordinates, which would overshoot where rows barely vary.
    step_sizes = np.append((energies / energies.mean()) ** 0.25, f32(0.5))[:, None]
    rows = np.column_stack([rows / unit, np.ones(len(rows), f32)])
    parameters = np.zeros((rows.shape[1], len(classes)), f32)
    adam = Adam(parameters, _CENTROID_LEARNING_RATE, _CENTROID_STEP_COUNT)
    for batch in generate_batches(len(rows), _CENTROID_BATCH_SIZE, _CENTROID_STEP_COUNT, rng):
        centroids, values = parameters * step_sizes, rows[batch]
        logits = values @ centroids
        logits[np.arange(len(batch)), targets[batch]] -= _CENTROID_MARGIN
        gradient = values.T @ compute_soft_loss(logits, targets[batch], classes, weights[batch])[1]
        gradient[:-1] += _CENTROID_PENALTY / len(rows) * centroids[:-1]
        adam.step(gradient * len(rows))
    slopes = whitening @ (parameters * step_sizes)[:-1] / unit
    return slopes - slopes.mean(axis=1, keepdims=True)


def _fit_ridge(rows: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return (features, 1) slopes, with the penalty of the least leave-one-out error."""
    roots = np.sqrt(weights, dtype=np.float64)
    left, singular, right = np.linalg.svd(rows * roots[:, None], full_matrices=False)
    targets = (targets - np.average(targets, weights=weights)) * roots
    penalties = _RIDGE_PENALTIES[:, None] * np.mean(singular**2) + 1e-20
    fractions, projections = singular**2 / (singular**2 + penalties), targets @ left
    leverages = fractions @ (left**2).T + weights / len(rows)
    errors = (targets - (fractions * projections) @ left.T) / np.maximum(1 - leverages, 1e-9)
    penalty = penalties[np.argmin((errors**2).sum(axis=1))]
    return ((projections * singular / (singular**2 + penalty)) @ right)[:, None]


def _apply_layer(inputs: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return [inputs, 1] @ weights. Unlike BLAS, it sums in one order whatever the batch."""
    if inputs.shape[1] != len(weights) - 1:
        raise ValueError(f"A layer has {len(weights) - 1} weights for {inputs.shape[1]} inputs.")
    outputs = np.tile(weights[-1], (len(inputs), 1))
    _add_products(np.ascontiguousarray(inputs, f32), np.require(weights, f32, ("C", "W")), outputs)
    return outputs


@kernel
def _add_products(inputs: np.ndarray, weights: np.ndarray, outputs: np.ndarray) -> None:
    """Four inputs at a time share each pass over the outputs."""
    count = inputs.shape[1]
    for row in range(len(inputs)):
        values, sums = inputs[row], outputs[row]
        for i in range(0, count - 3, 4):
            a, b, c, d = values[i], values[i + 1], values[i + 2], values[i + 3]
            wa, wb, wc, wd = weights[i], weights[i + 1], weights[i + 2], weights[i + 3]
            for j in range(len(sums)):
                sums[j] += (a * wa[j] + b * wb[j]) + (c * wc[j] + d * wd[j])
        for i in range(count - count % 4, count):
            for j in range(len(sums)):
                sums[j] += values[i] * weights[i, j]


@kernel
def _convert_to_negated_distances(
    products: np.ndarray, query_squares: np.ndarray, reference_squares: np.ndarray
) -> None:
    for query in range(len(products)):
        row, query_square = products[query], query_squares[query]
        for j in range(len(row)):
            square = query_square + reference_squares[j] - f32(2) * row[j]
            row[j] = -np.sqrt(square if square > f32(1e-4) else f32(1e-4))
