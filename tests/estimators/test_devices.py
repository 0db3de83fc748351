"""`device=` where no GPU can search. tests/gpu has the searches themselves."""

import sys

import numpy as np
import pytest
import scipy.sparse as sp

from nearkin import AutoKNNClassifier, KNeighborsClassifier

X, y = np.eye(6), [0, 1] * 3


@pytest.mark.parametrize(
    ("settings", "rows", "message"),
    [
        ({"device": "gpu"}, X, "device must be 'cpu', 'cuda' or 'cuda:N', not 'gpu'"),
        ({"device": "cuda", "metric": "manhattan"}, X, "euclidean, sqeuclidean, cosine and inner"),
        ({"device": "cuda", "p": 3}, X, "euclidean, sqeuclidean, cosine and inner"),
        ({"device": "cuda:1"}, sp.csr_array(X), "dense rows"),
    ],
)
def test_fit_names_what_the_device_cannot_search(settings, rows, message):
    with pytest.raises(ValueError, match=message):
        KNeighborsClassifier(**settings).fit(rows, y)


def test_a_self_tuning_model_refuses_a_metric_that_the_gpu_lacks():
    with pytest.raises(ValueError, match="euclidean, sqeuclidean, cosine and inner"):
        AutoKNNClassifier(metric="manhattan", device="cuda").fit(X, y)


def test_a_missing_extra_is_named_at_fit_and_after_set_params(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "nearkin.search.backends.gpu", raising=False)
    with pytest.raises(ValueError, match=r"needs torch.*nearkin\[gpu\]"):
        KNeighborsClassifier(device="cuda").fit(X, y)
    model = KNeighborsClassifier(1).fit(X, y).set_params(device="cuda")
    with pytest.raises(ValueError, match="needs torch"):
        model.predict(X)
    assert model.set_params(device="cpu").predict(X).tolist() == y
