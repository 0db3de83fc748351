"""Gradient descent for feature weights, prototypes and text: the loss, the optimizer and seeds.

In the soft nearest-neighbor loss, a row picks each reference with probability softmax(logits),
where a logit is a similarity or a negated distance. Its soft prediction is the expectation of a
value per reference: 1 for a reference of its own class and 0 for the rest, or in regression the
reference's target.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from nearkin.simd.compiling import inlined, learning_kernel

_MEAN_DECAY, _SQUARE_DECAY = 0.9, 0.99
f32 = np.float32


def draw_seed(random_state: Any) -> int:
    """Return a seed, for work that must start from the same numbers several times."""
    return check_random_state(random_state).randint(2**31 - 1)


def create_generator(random_state: Any) -> np.random.Generator:
    return np.random.default_rng(draw_seed(random_state))


class Adam:
    """Adam (Kingma and Ba, 2015) on one array. The learning rate follows a cosine down to 0.

    A step moves each entry by about `learning_rate` at most, whatever the scale of the gradient.
    """

    def __init__(self, parameters: np.ndarray, learning_rate: float, step_count: int) -> None:
        self.parameters, self.learning_rate, self.step_count = parameters, learning_rate, step_count
        self._mean, self._square = np.zeros_like(parameters), np.zeros_like(parameters)
        self._steps_taken = 0

    def step(self, gradient: np.ndarray) -> None:
        """Move the parameters, in place, against `gradient`."""
        learning_rate = (
            self.learning_rate * (1 + math.cos(math.pi * self._steps_taken / self.step_count)) / 2
        )
        self._steps_taken += 1
        learning_rate *= math.sqrt(1 - _SQUARE_DECAY**self._steps_taken) / (
            1 - _MEAN_DECAY**self._steps_taken
        )
        self._mean += (1 - _MEAN_DECAY) * (gradient - self._mean)
        self._square += (1 - _SQUARE_DECAY) * (gradient * gradient - self._square)
        self.parameters -= learning_rate * self._mean / (np.sqrt(self._square) + 1e-9)


def generate_batches(
    row_count: int, batch_size: int, step_count: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield `step_count` batches of row indices, reshuffling when too few rows are left for one."""
    batch_size = min(batch_size, row_count)
    batches_per_epoch = row_count // batch_size
    for step in range(step_count):
        start = step % batches_per_epoch * batch_size
        if start == 0:
            order = rng.permutation(row_count)
        yield order[start : start + batch_size]


def compute_soft_loss(
    logits: np.ndarray,
    targets: np.ndarray,
    reference_targets: np.ndarray,
    row_weights: np.ndarray | None = None,
    floor: float = 1e-6,
) -> tuple[float, np.ndarray]:
    """Return the batch's mean loss, and its float32 gradient with respect to `logits`.

    `logits` is (batch, references), and -inf leaves a pair out. Integer targets are classes, and
    the loss is -log(floor + probability of the right class): a larger `floor` reduces the
    gradient of a possibly mislabelled row. With float targets the loss is the squared error.
    """
    logits = np.ascontiguousarray(logits, f32)
    classify = targets.dtype.kind != "f"
    gradient, predictions = np.empty_like(logits), np.empty(len(logits), f32)
    _compute_soft_predictions(
        logits,
        logits.max(axis=1, initial=-1e30),
        targets.astype(f32),
        reference_targets.astype(f32),
        classify,
        predictions,
        gradient,
    )
    if classify:
        losses, derivatives = -np.log(predictions + floor), -1 / (predictions + floor)
    else:
        losses, derivatives = (predictions - targets) ** 2, 2 * (predictions - targets)
    fractions = np.ones(len(logits), f32) if row_weights is None else row_weights
    fractions = fractions / (fractions.sum() or 1)
    gradient *= (derivatives * fractions).astype(f32)[:, None]
    return float(losses @ fractions), gradient


@inlined
def _approximate_exp(x: f32) -> f32:
    """Return exp(x) for x <= 0 to about five digits, in arithmetic that the compiler vectorises."""
    t = (x if x > f32(-40) else f32(-40)) * f32(1 / 64)
    power = f32(1 / 6) + t * (f32(1 / 24) + t * f32(1 / 120))
    power = f32(1) + t * (f32(1) + t * (f32(1 / 2) + t * power))
    for _ in range(6):
        power *= power
    return power if x > f32(-40) else f32(0)


@learning_kernel
def _compute_soft_predictions(
    logits: np.ndarray,
    max_logits: np.ndarray,
    targets: np.ndarray,
    reference_targets: np.ndarray,
    classify: bool,
    predictions: np.ndarray,
    derivatives: np.ndarray,
) -> None:
    """Fill in each row's soft prediction, and its derivative by each logit."""
    for row in range(len(logits)):
        row_logits, out, max_logit, target = (
            logits[row],
            derivatives[row],
            max_logits[row],
            targets[row],
        )
        total, prediction = f32(1e-30), f32(0)
        for j in range(len(row_logits)):
            value = f32(reference_targets[j] == target) if classify else reference_targets[j]
            exponential = _approximate_exp(row_logits[j] - max_logit)
            out[j] = exponential
            total += exponential
            prediction += exponential * value
        scale = f32(1) / total
        prediction *= scale
        predictions[row] = prediction
        for j in range(len(row_logits)):
            value = f32(reference_targets[j] == target) if classify else reference_targets[j]
            out[j] *= scale * (value - prediction)
