import contextlib
import pickle

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_array_equal
from sklearn.base import clone

import nearkin
from nearkin import distributed
from tests import oracle
from tests.search.tables import draw_embeddings

pytestmark = pytest.mark.usefixtures("client")

N_ROWS = 600
SHARDINGS = {
    "one": (N_ROWS,),
    "two": (300, 300),
    "seven uneven, empty and smaller than k": (2, 0, 331, 1, 0, 263, 3),
    "enough to merge on the workers": (60,) * 10,
}


def make_table(seed=0, n_rows=N_ROWS):
    """Half the rows are on a coarse grid, for copies and ties. Sorted classes miss most shards."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n_rows, 4))
    X[::2] = X[::2].round()
    return X, np.sort(rng.choice(["ash", "birch", "cedar"], n_rows))


def make_dask_array(values, chunks=SHARDINGS["two"]):
    return da.from_array(values, (chunks, *values.shape[1:]))


def fit_sharded_and_local(name, X, y=None, chunks=SHARDINGS["two"], **settings):
    sharded = getattr(distributed, name)(**settings).fit(make_dask_array(X, chunks), y)
    return sharded, getattr(nearkin, name)(**settings).fit(X, y)


def assert_same(actual, expected):
    pairs = (
        zip(actual, expected, strict=True) if isinstance(actual, tuple) else [(actual, expected)]
    )
    for ours, theirs in pairs:
        assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("chunks", SHARDINGS.values(), ids=SHARDINGS)
def test_answers_equal_the_local_ones_bit_for_bit(chunks):
    (X, y), (queries, _) = make_table(), make_table(1, 80)
    classifiers = fit_sharded_and_local(
        "KNeighborsClassifier", X, y, chunks, n_neighbors=7, weights="distance"
    )
    regressors = fit_sharded_and_local(
        "KNeighborsRegressor", X, X.sum(axis=1) ** 2, chunks, n_neighbors=7
    )
    for method in "kneighbors", "predict", "predict_proba":
        assert_same(*(getattr(model, method)(queries) for model in classifiers))
    assert_same(*(model.predict(queries) for model in regressors))
    assert_same(*(model.kneighbors() for model in classifiers))


def test_neighbours_are_the_oracles():
    (X, _), (queries, _) = make_table(), make_table(1, 20)
    model = distributed.NearestNeighbors().fit(make_dask_array(X))
    assert_array_equal(model.kneighbors(queries)[1], oracle.kneighbors(X, queries, 5)[1])


def test_a_row_is_left_out_by_index_and_not_its_duplicate_in_another_shard():
    X = np.array([[1.0], [5.0], [1.0], [1.0]])
    model = distributed.NearestNeighbors(n_neighbors=2).fit(make_dask_array(X, (1, 2, 1)))
    assert model.kneighbors()[1].tolist() == [[2, 3], [0, 2], [0, 3], [0, 2]]


def test_ties_beyond_every_first_guess_are_shared():
    X, y = np.zeros((3600, 1)), np.repeat(["a", "b", "c"], [1000, 1400, 1200])
    X[2400:, 0] = np.arange(1200) + 10
    sharded, local = fit_sharded_and_local("KNeighborsClassifier", X, y, (300,) * 12, n_neighbors=3)
    queries = np.array([[500.0], [0], [11], [-1]])
    assert sharded.predict_proba(queries)[1] == pytest.approx([5 / 12, 7 / 12, 0])
    assert_same(sharded.predict_proba(queries), local.predict_proba(queries))


def test_many_blocks_of_queries_come_back_in_order(monkeypatch):
    monkeypatch.setattr("nearkin.distributed.sharded._MAX_BLOCK_VALUES", 40)
    (X, y), (queries, _) = make_table(), make_table(1, 65)
    sharded, local = fit_sharded_and_local("KNeighborsClassifier", X, y)
    assert_same(sharded.kneighbors(queries), local.kneighbors(queries))
    assert_same(
        sharded.predict_proba(make_dask_array(queries, (25, 0, 40))), local.predict_proba(queries)
    )


def test_radius_searches_and_graphs():
    (X, _), (queries, _) = make_table(), make_table(1, 9)
    sharded, local = fit_sharded_and_local("NearestNeighbors", X, radius=2.0)
    for asked, radius in (queries, None), (None, 1.0), (queries[:2], [0.1, 3]):
        ours = sharded.radius_neighbors_graph(asked, radius, "distance", sort_results=True)
        theirs = local.radius_neighbors_graph(asked, radius, "distance", sort_results=True)
        assert_same(*((graph.indptr, graph.indices, graph.data) for graph in (ours, theirs)))


@pytest.mark.parametrize(
    "settings",
    [
        {"class_weight": "balanced", "tie_break": "nearest", "p": 1},
        {"share_ties": False, "metric": "cosine"},
        {"weights": lambda distances: 1 / (distances + distances.mean())},
        {"metric": "seuclidean", "metric_params": {"V": np.array([1.0, 2, 3, 4])}},
        {"metric": "gower", "metric_params": {"ranges": np.array([5.0, 6, 7, 8])}},
    ],
)
def test_settings_mean_what_they_do_locally(settings):
    (X, y), (queries, _) = make_table(), make_table(1, 40)
    weights = np.random.default_rng(2).random(N_ROWS)
    sharded = distributed.KNeighborsClassifier(**settings)
    sharded.fit(make_dask_array(X), make_dask_array(y, (100, 500)), make_dask_array(weights))
    local = nearkin.KNeighborsClassifier(**settings).fit(X, y, weights)
    assert_same(sharded.predict_proba(queries), local.predict_proba(queries))


def test_explanations_fetch_the_neighbours_rows():
    (X, y), (queries, _) = make_table(), make_table(1, 3)
    sharded, local = fit_sharded_and_local("KNeighborsClassifier", X, y)
    explained = sharded.explain(make_dask_array(queries, (1, 2)))
    for ours, theirs in zip(explained, local.explain(queries), strict=True):
        assert_same((ours.indices, ours.feature_shares), (theirs.indices, theirs.feature_shares))


def test_rows_can_be_added_and_removed():
    X, y = make_table()
    sharded = distributed.KNeighborsClassifier().fit(make_dask_array(X[:400], (1, 399)), y[:400])
    sharded.partial_fit(make_dask_array(X[400:], (200,)), y[400:]).remove([0, 450])
    local = nearkin.KNeighborsClassifier().fit(X, y).remove([0, 450])
    assert_same(sharded.predict_proba(None), local.predict_proba(None))


@pytest.mark.parametrize("form", [np.asarray, sp.csr_matrix, lambda X: da.from_array(X, (250, 3))])
def test_other_forms_of_table(form):
    (X, _), (queries, _) = make_table(), make_table(1, 10)
    whole = sp.csr_matrix(X) if form is sp.csr_matrix else X
    actual = distributed.NearestNeighbors().fit(form(X)).kneighbors(queries)
    assert_same(actual, nearkin.NearestNeighbors().fit(whole).kneighbors(queries))


def make_labelled_frame():
    X, y = make_table()
    return pd.DataFrame(X, columns=list("abcd")).astype({"b": int}).assign(tree=y)


def test_frames_keep_their_column_names():
    frame, names = make_labelled_frame(), list("abcd")
    parts = dd.from_pandas(frame, npartitions=4)
    parts, frame = parts[parts.tree != "ash"], frame[frame.tree != "ash"]  # empties the first
    sharded = distributed.KNeighborsClassifier().fit(parts[names], parts.tree)
    local = nearkin.KNeighborsClassifier().fit(frame[names], frame.tree)
    assert sharded.feature_names_in_.tolist() == names
    assert_same(sharded.predict(parts[names]), local.predict(frame[names]))
    assert sharded.score(parts[names], parts.tree) == local.score(frame[names], frame.tree)
    with pytest.raises(ValueError, match="same order"):
        sharded.predict(parts[names[::-1]])


def test_partitions_are_matched_by_column_name():
    frame = make_labelled_frame()
    features = frame[list("abcd")]
    chunks = [features[:300], features[300:][list("dcba")]]
    parts = dd.from_map(
        lambda part: chunks[part], [0, 1], meta=features[:0], enforce_metadata=False
    )
    sharded = distributed.KNeighborsClassifier().fit(parts, frame.tree)
    local = nearkin.KNeighborsClassifier().fit(features, frame.tree)
    assert_same(sharded.kneighbors(parts), local.kneighbors(features))
    assert_same(distributed.Broadcast(local).predict(parts).compute(), local.predict(features))
    renamed = dask.delayed(features.rename(columns={"d": "e"}))
    with pytest.raises(ValueError, match="partition has the columns"):
        sharded.predict(dd.from_delayed([renamed], meta=features[:0], verify_meta=False))


def test_score_takes_unknown_chunk_sizes():
    X, y = make_table()
    X_chunks, keep = make_dask_array(X), X[:, 0] > 0
    is_kept = X_chunks[:, 0] > 0
    for name, targets in ("KNeighborsClassifier", y), ("KNeighborsRegressor", X[:, 1]):
        sharded, local = fit_sharded_and_local(name, X, targets)
        weights = abs(X_chunks[:, 2])[is_kept]
        score = sharded.score(X_chunks[is_kept], make_dask_array(targets)[is_kept], weights)
        assert score == local.score(X[keep], targets[keep], abs(X[keep, 2]))


@pytest.mark.parametrize("use", ["unsupervised", "supervised", "query", "broadcast"])
def test_retry_annotations_are_kept(use, tmp_path):
    def fail_once(block, block_id=None):
        with contextlib.suppress(FileExistsError):
            (tmp_path / str(block_id)).touch(exist_ok=False)
            raise OSError("transient")
        return block

    X, y = make_table()
    local = nearkin.KNeighborsClassifier().fit(X, y)
    with dask.config.set({"optimization.fuse.active": False}):
        chunks = make_dask_array(X)
        with dask.annotate(retries=3):
            flaky = chunks.map_blocks(fail_once, meta=X[:0])
        if use == "unsupervised":
            assert_same(distributed.NearestNeighbors().fit(flaky).kneighbors(), local.kneighbors())
        elif use == "broadcast":
            assert_same(distributed.Broadcast(local).predict(flaky).compute(), local.predict(X))
        else:
            rows, queries = (flaky, X) if use == "supervised" else (X, flaky)
            model = distributed.KNeighborsClassifier().fit(rows, y)
            assert_same(model.predict(queries), local.predict(X))
    assert len(list(tmp_path.iterdir())) == 2


def test_row_filters_apply_in_every_shard():
    (X, y), (queries, _) = make_table(), make_table(1, 30)
    sharded, local = fit_sharded_and_local("KNeighborsClassifier", X, y, (2, 0, 331, 1, 0, 263, 3))
    for options in {"row_filter": X[:, 0] > 0}, {"row_ids": [0, 1, 5, 333, 400, 599]}:
        for asked in queries, None:
            assert_same(sharded.kneighbors(asked, **options), local.kneighbors(asked, **options))


def test_a_shuffled_frames_labels_stay_with_their_rows():
    frame = pd.DataFrame({"x": np.arange(400.0), "y": np.arange(400.0), "key": np.arange(400) % 7})
    parts = dd.from_pandas(frame, npartitions=8).shuffle("key", npartitions=2)
    model = distributed.KNeighborsRegressor(1).fit(parts[["x"]], parts.y)
    assert_array_equal(model.predict(frame[["x"]]), frame.y)


def test_training_rows_stay_on_the_workers(client, monkeypatch):
    sizes, gather = [], client.gather

    def gather_and_measure(*arguments, **settings):
        results = gather(*arguments, **settings)
        sizes.append(len(pickle.dumps(results)))
        return results

    monkeypatch.setattr(client, "gather", gather_and_measure)
    X = da.random.default_rng(0).random((4000, 50), chunks=(2000, 50))
    distributed.KNeighborsRegressor().fit(X, X[:, 0]).predict(np.ones((3, 50)))
    assert 0 < sum(sizes) < X.nbytes / 20


@pytest.mark.parametrize("metric", ["seuclidean", "mahalanobis", "gower", "precomputed"])
def test_a_metric_that_needs_the_whole_table_is_refused(metric):
    with pytest.raises(ValueError, match=f'metric="{metric}"'):
        distributed.NearestNeighbors(metric=metric).fit(make_dask_array(np.eye(4), (2, 2)))


def test_a_gpu_is_refused_at_fit():
    with pytest.raises(ValueError, match="device='cuda' cannot be sharded"):
        distributed.NearestNeighbors(device="cuda").fit(make_dask_array(np.eye(4), (2, 2)))


def test_bad_input_is_named():
    X, y = make_table()
    model = distributed.KNeighborsClassifier().fit(make_dask_array(X), y)
    spoiled = X.copy()
    spoiled[310, 2] = np.nan
    for attempt in model.predict, lambda rows: clone(model).fit(rows, y):
        with pytest.raises(ValueError, match=r"starts at row 300: .*NaN at row 10, column 2"):
            attempt(make_dask_array(spoiled))
    with pytest.raises(ValueError, match="has 3 features"):
        model.predict(make_dask_array(X[:, :3]))
    with pytest.raises(ValueError, match="n_neighbors = 601"):
        model.kneighbors(X, 601)
    with pytest.raises(ValueError, match="inconsistent numbers"):
        clone(model).fit(make_dask_array(X), y[1:])
    with pytest.raises(ValueError, match="empty"):
        clone(model).fit(make_dask_array(X)[:0], y[:0])
    with pytest.raises(ValueError, match="not 1 dimensions"):
        clone(model).fit(make_dask_array(X[:, 0]), y)


def test_a_fitted_model_cannot_be_saved_or_pickled(tmp_path):
    model = distributed.NearestNeighbors().fit(make_dask_array(make_table()[0]))
    with pytest.raises(ValueError, match=r"nearkin\.distributed\.NearestNeighbors"):
        nearkin.save(model, tmp_path / "model.nearkin")
    with pytest.raises(TypeError, match="rows are on the cluster"):
        pickle.dumps(model)


def test_each_shard_searches_approximately():
    rows, queries = np.split(draw_embeddings(40_500), [40_000])
    model = distributed.NearestNeighbors(target_recall=0.8)
    model.fit(make_dask_array(rows, (20_000, 20_000)))
    assert 0.78 <= model.measure_recall(queries) < 0.95
    distances, indices = model.kneighbors(queries)
    expected = np.linalg.norm(rows[indices] - queries[:, None].astype(float), axis=2)
    np.testing.assert_allclose(distances, expected, rtol=1e-12)


def test_a_sharded_curve_is_the_local_one():
    X = np.random.default_rng(0).normal(size=(N_ROWS, 3))
    models = fit_sharded_and_local("KNeighborsClassifier", X, X[:, 0] > 0)
    assert_array_equal(*(model.measure_curve(n_neighbors=[1, 5]).scores for model in models))


def test_series_of_another_length_can_be_added():
    rng = np.random.default_rng(0)
    short, long = rng.normal(size=(20, 2, 6)), rng.normal(size=(5, 2, 9))
    sharded, local = (
        module.KNeighborsRegressor(metric="dtw").fit(short, np.arange(20.0))
        for module in (distributed, nearkin)
    )
    for model in sharded, local:
        model.partial_fit(long, np.arange(5.0)).remove([0])
    for actual, expected in zip(sharded.explain(None), local.explain(None), strict=True):
        np.testing.assert_equal(actual.series, expected.series)


def test_a_dask_array_holds_one_channel_series_of_any_length():
    rng = np.random.default_rng(0)
    rows, queries = rng.normal(size=(20, 6)), rng.normal(size=(4, 12))
    model = distributed.NearestNeighbors(metric="dtw").fit(rng.normal(size=(20, 2, 6)))
    with pytest.raises(ValueError, match="1 channel"):
        model.kneighbors(da.from_array(queries))
    expected = nearkin.NearestNeighbors(metric="dtw").fit(rows).kneighbors(queries)
    assert_same(model.fit(da.from_array(rows)).kneighbors(da.from_array(queries)), expected)
