"""The optimizer and the soft nearest-neighbor loss."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import approx_fprime
from scipy.special import softmax

from nearkin.learn.optimization import Adam, compute_soft_loss, generate_batches


@pytest.mark.parametrize("gradient_scale", [1e-4, 1e4])
def test_finds_a_minimum_at_any_scale(gradient_scale):
    point = np.zeros(2, np.float32)
    adam = Adam(point, 0.1, 300)
    for _ in range(300):
        adam.step(gradient_scale * (point - [3, -1]))
    assert_allclose(point, [3, -1], atol=1e-3)


def test_batches_visit_every_row_once_a_pass():
    drawn = list(generate_batches(12, 4, 7, np.random.default_rng(0)))
    assert [len(batch) for batch in drawn] == [4] * 7
    assert sorted(np.concatenate(drawn[3:6])) == list(range(12))
    assert len(next(generate_batches(3, 4, 1, np.random.default_rng(0)))) == 3


@pytest.mark.parametrize("classify", [True, False])
def test_loss_and_gradient_match_the_definition(classify):
    rng = np.random.default_rng(0)
    logits, weights = rng.normal(-500, 3, (5, 37)).astype(np.float32), rng.random(5)
    logits[:, 3] = -np.inf
    targets = rng.integers(3, size=42) if classify else rng.normal(size=42)
    own, others = targets[:5], targets[5:]

    def compute_reference_loss(shift):
        probabilities = softmax(logits + shift.reshape(logits.shape), axis=1)
        if classify:
            losses = -np.log((probabilities * (own[:, None] == others)).sum(axis=1) + 1e-6)
        else:
            losses = (probabilities @ others - own) ** 2
        return np.average(losses, weights=weights)

    loss, gradient = compute_soft_loss(logits, own, others, weights)
    assert loss == pytest.approx(compute_reference_loss(np.zeros(logits.size)), rel=1e-4)
    expected = approx_fprime(np.zeros(logits.size), compute_reference_loss, 1e-6)
    assert_allclose(gradient.ravel(), expected, atol=1e-4)


def test_a_row_with_no_reference_has_no_gradient():
    loss, gradient = compute_soft_loss(np.full((1, 4), -np.inf), np.array([0]), np.arange(4))
    assert np.isfinite(loss)
    assert not gradient.any()
