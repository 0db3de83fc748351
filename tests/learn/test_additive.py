import numpy as np

from nearkin.learn.objective import create_class_objective, create_regression_objective
from nearkin.learn.tabular.additive import fit_additive_model


def test_recovers_a_sum_of_curves():
    rng = np.random.default_rng(0)
    rows = rng.uniform(-2, 2, size=(3000, 3)).astype(np.float32)
    y = np.abs(rows[:, 0]) + np.sin(2 * rows[:, 1])
    additive, held_out = fit_additive_model(rows[:2000], create_regression_objective(y[:2000]), rng)
    assert np.corrcoef(additive.compute_scores(rows[2000:])[:, 0], y[2000:])[0, 1] > 0.99
    assert np.abs(held_out - additive.compute_scores(rows[:2000])).max() < 0.05
    assert additive.measure_effects(rows)[2, 0] < 0.02


def test_held_out_scores_know_nothing_of_their_own_labels():
    rng = np.random.default_rng(0)
    rows, y = rng.normal(size=(300, 200)).astype(np.float32), rng.integers(2, size=300)
    additive, held_out = fit_additive_model(rows, create_class_objective(y), rng)
    assert abs(np.corrcoef(additive.compute_scores(rows)[:, 0], y)[0, 1]) > 0.5
    assert abs(np.corrcoef(held_out[:, 0], y)[0, 1]) < 0.2
