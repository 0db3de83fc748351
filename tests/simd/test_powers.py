import numpy as np
import pytest

from nearkin.simd.compiling import kernel
from nearkin.simd.memory import load, store
from nearkin.simd.powers import power


@kernel
def _compute_powers(bases, exponent, by_vectors, by_scalars):
    for start in range(0, len(bases), 8):
        store(by_vectors, start, power(load(bases, start, 8), exponent))
    for start in range(len(bases)):
        by_scalars[start] = power(bases[start], exponent)


@pytest.mark.parametrize("exponent", [0.01, 1 / 3, 1.0, 2.5, 8.0, 100.0])
def test_power(exponent):
    bases = np.concatenate([[0, 1, 1e-300, 1e300], np.geomspace(0.01, 100, 996)])
    by_vectors, by_scalars = np.empty((2, len(bases)))
    _compute_powers(bases, exponent, by_vectors, by_scalars)
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(by_vectors, bases**exponent, rtol=2e-13)
    assert by_vectors[:2].tolist() == [0, 1]
    assert np.array_equal(by_vectors, by_scalars)
