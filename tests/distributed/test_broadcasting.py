import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.exceptions import NotFittedError

import nearkin
from nearkin.distributed import Broadcast

pytestmark = pytest.mark.usefixtures("client")

X = np.random.default_rng(0).normal(size=(200, 3))
LABELS = np.where(X[:, 0] > 0, "up", "down")


@pytest.mark.parametrize("method", ["predict", "predict_proba"])
def test_a_dask_array_gets_lazy_answers_in_its_own_chunks(method):
    model = nearkin.KNeighborsClassifier().fit(X, LABELS)
    lazy = getattr(Broadcast(model), method)(da.from_array(X, ((0, 150, 0, 50), 2)))
    assert [size for size in lazy.chunks[0] if size] == [150, 50]
    assert_array_equal(lazy.compute(), getattr(model, method)(X), strict=True)


def test_frames_and_tables_in_memory():
    frame = pd.DataFrame(X, columns=list("abc"), index=np.arange(200) + 0.5)
    model = nearkin.KNeighborsRegressor().fit(frame, X[:, :2])
    everywhere = Broadcast(model)
    lazy = everywhere.predict(dd.from_pandas(frame, npartitions=3))
    assert_array_equal(lazy.compute(), model.predict(frame), strict=True)
    assert_array_equal(everywhere.predict(frame), model.predict(frame), strict=True)


def test_a_long_outlier_label_is_not_cut_short():
    model = nearkin.RadiusNeighborsClassifier(outlier_label="nothing near").fit(X, LABELS)
    queries = da.from_array(np.array([X[0], [99, 99, 99]]), (1, 3))
    assert Broadcast(model).predict(queries).compute()[1] == "nothing near"


def test_each_copy_takes_its_workers_threads(client):
    model = nearkin.KNeighborsClassifier(n_jobs=8).fit(X, LABELS)
    everywhere = Broadcast(model)
    everywhere.predict(X)
    threads = client.gather(client.map(lambda copy: copy.n_jobs, everywhere._worker_copies))
    assert (threads, model.n_jobs) == ([1, 1], 8)


def test_an_unfitted_model_is_refused():
    with pytest.raises(NotFittedError):
        Broadcast(nearkin.KNeighborsClassifier())


def test_an_edited_model_refuses_leave_one_out():
    model = nearkin.AutoKNNClassifier(3, feature_weights=None).fit(X, LABELS)
    with pytest.raises(ValueError, match="every training row"):
        Broadcast(model.reduced([nearkin.EditedNearestNeighbours()])).predict(None)


def test_leave_one_out_keeps_the_settings_estimated_from_the_whole_table():
    model = nearkin.KNeighborsRegressor(metric="seuclidean", weights="distance").fit(X, X[:, 0])
    assert_array_equal(Broadcast(model).predict(None), model.predict(None), strict=True)


def test_series_may_be_chunked_along_any_axis():
    series = np.random.default_rng(0).normal(size=(20, 2, 6))
    model = nearkin.KNeighborsRegressor(metric="dtw").fit(series, np.arange(20.0))
    lazy = Broadcast(model).predict(da.from_array(series, (10, 2, 3)))
    assert_array_equal(lazy.compute(), model.predict(series))
