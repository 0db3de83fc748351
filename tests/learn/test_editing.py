import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from sklearn.utils.estimator_checks import parametrize_with_checks

from nearkin import (
    CondensedNearestNeighbour,
    EditedNearestNeighbours,
    KNeighborsClassifier,
    TomekLinks,
)
from tests import oracle

SAMPLERS = [EditedNearestNeighbours, TomekLinks, CondensedNearestNeighbour]
each_sampler = pytest.mark.parametrize("sampler", SAMPLERS)


def make_overlapping_classes(count=600, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.choice(3, count, p=[0.3, 0.5, 0.2])
    return rng.normal(size=(count, 3)) + 1.5 * np.eye(3)[y], y


def make_tied_rows(count=700):
    X, y = make_overlapping_classes(count)
    return np.rint(2 * X).astype(int), y


def get_kept_indices(sampler, X, y):
    return sampler.fit(np.reshape(X, (len(y), -1)), y).sample_indices_.tolist()


@parametrize_with_checks([sampler() for sampler in SAMPLERS])
def test_scikit_learn_contract(estimator, check):
    check(estimator)


@pytest.mark.imblearn
@each_sampler
@pytest.mark.parametrize(
    "check",
    [
        "check_target_type",
        "check_samplers_one_label",
        "check_samplers_fit",
        "check_samplers_sparse",
        "check_samplers_pandas",
        "check_samplers_pandas_sparse",
        "check_samplers_list",
        "check_samplers_multiclass_ova",
        "check_samplers_preserve_dtype",
        "check_samplers_2d_target",
        "check_sampler_get_feature_names_out",
        "check_sampler_get_feature_names_out_pandas",
    ],
)
def test_imbalanced_learn_contract(sampler, check):
    from imblearn.utils import estimator_checks as peer_checks

    getattr(peer_checks, check)(sampler.__name__, sampler())


@pytest.mark.imblearn
@pytest.mark.parametrize(
    "strategy", ["auto", "all", "majority", "not majority", "not minority", [0, 2]]
)
@pytest.mark.parametrize(
    ("sampler", "settings"),
    [
        (EditedNearestNeighbours, {}),
        (EditedNearestNeighbours, {"kind_sel": "mode"}),
        (EditedNearestNeighbours, {"kind_sel": "mode", "n_neighbors": 6}),
        (TomekLinks, {}),
    ],
)
def test_agrees_with_imbalanced_learn_without_ties(sampler, settings, strategy):
    import imblearn.under_sampling as peer

    X, y = make_overlapping_classes()
    actual = sampler(sampling_strategy=strategy, **settings)
    expected = getattr(peer, sampler.__name__)(sampling_strategy=strategy, **settings)
    expected.fit_resample(X, y)
    assert get_kept_indices(actual, X, y) == sorted(expected.sample_indices_) != list(range(len(y)))
    assert actual.sampling_strategy_.keys() == expected.sampling_strategy_.keys()


def test_duplicates_of_two_classes_are_a_tomek_link():
    links = TomekLinks(sampling_strategy="all")
    assert get_kept_indices(links, [0, 0, 10, 11, 30, 31], [0, 1, 0, 0, 1, 1]) == [2, 3, 4, 5]


def test_a_row_is_evaluated_by_its_duplicate_not_by_itself():
    editing = EditedNearestNeighbours(sampling_strategy="all", n_neighbors=1)
    assert get_kept_indices(editing, [0, 0, 10, 11, 30, 31], [0, 1, 0, 0, 1, 1]) == [2, 3, 4, 5]


@pytest.mark.parametrize("sampler", [EditedNearestNeighbours, TomekLinks])
def test_one_odd_label_among_many_copies_removes_only_itself(sampler):
    X, y = [0] * 1000 + [9] * 5, [1] + [0] * 999 + [1] * 5
    assert get_kept_indices(sampler(sampling_strategy="all"), X, y) == list(range(1, 1005))


def test_editing_with_ties_matches_the_oracle():
    X, y = make_tied_rows()
    expected = []
    for row in range(len(y)):
        distances, rows = oracle.find_neighbors(X, X[row], 3, ties=True, exclude=row)
        last = distances == distances[-1]
        votes = np.where(last, (3 - (~last).sum()) / last.sum(), 1)
        if votes[y[rows] != y[row]].sum() < 0.4999:
            expected.append(row)
    assert get_kept_indices(EditedNearestNeighbours(sampling_strategy="all"), X, y) == expected


def test_tomek_links_with_ties_match_the_oracle():
    X, y = make_tied_rows()
    nearest = [
        oracle.find_neighbors(X, X[row], 1, ties=True, exclude=row)[1] for row in range(len(y))
    ]
    expected = [
        row
        for row, others in enumerate(nearest)
        if np.mean([y[other] != y[row] and row in nearest[other] for other in others]) < 0.5
    ]
    assert get_kept_indices(TomekLinks(sampling_strategy="all"), X, y) == expected


@pytest.mark.parametrize(
    "sampler",
    [
        EditedNearestNeighbours(),
        EditedNearestNeighbours(kind_sel="mode", tie_break="nearest"),
        TomekLinks(),
    ],
)
def test_row_order_does_not_matter(sampler):
    X, y = make_tied_rows()
    order = np.argsort(y, kind="stable")
    assert sorted(order[get_kept_indices(sampler, X[order], y[order])]) == get_kept_indices(
        sampler, X, y
    )


@pytest.mark.parametrize("sampler", [EditedNearestNeighbours, TomekLinks])
def test_no_class_is_emptied(sampler):
    X, y = [0, 1, 2, 3, 3.1, 5, 6, 7, 8, 9, 20, 20.1, 21, 22], ["a"] * 14
    y[4] = y[11] = "b"
    rows = get_kept_indices(sampler(sampling_strategy="all"), X, y)
    assert {4, 11} <= set(rows)
    assert 3 not in rows


@pytest.mark.parametrize("strategy", ["all", "auto"])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
@pytest.mark.parametrize("table", [make_overlapping_classes, make_tied_rows])
def test_condensed_rows_classify_every_row(table, metric, strategy):
    X, y = table(1500)
    sampler = CondensedNearestNeighbour(sampling_strategy=strategy, metric=metric)
    X_kept, y_kept = sampler.fit_resample(X, y)
    assert len(y_kept) < 0.85 * len(y)
    for row, label in zip(X, y, strict=True):
        duplicate_labels = y[(row == X).all(axis=1)]
        nearest = oracle.find_neighbors(X_kept, row, 1, ties=True, metric=getattr(oracle, metric))[
            1
        ]
        if (duplicate_labels == label).all():
            assert (y_kept[nearest] == label).all()
        else:
            assert sorted(y_kept[nearest]) == sorted(duplicate_labels)


def test_condensing_keeps_only_the_seeds_of_distant_classes():
    X, y = make_overlapping_classes()
    sampler = CondensedNearestNeighbour(sampling_strategy=[0, 1], n_seeds_S=2)
    _, y_kept = sampler.fit_resample(X + 100 * y[:, None], y)
    assert np.bincount(y_kept).tolist() == [2, 2, (y == 2).sum()]


def test_condensing_follows_its_seed():
    X, y = make_overlapping_classes()
    runs = [
        get_kept_indices(CondensedNearestNeighbour(random_state=seed, n_jobs=n_jobs), X, y)
        for seed, n_jobs in [(1, 1), (1, 3), (2, 1)]
    ]
    assert runs[0] == runs[1] != runs[2]


@pytest.mark.imblearn
def test_editing_undoes_flipped_labels():
    from imblearn.pipeline import make_pipeline

    X, y = make_overlapping_classes(3000)
    X += 2 * np.eye(3)[y]
    noisy = np.where(np.arange(3000) % 5 == 0, (y + 1) % 3, y)[:2000]
    editing = EditedNearestNeighbours(sampling_strategy="all", kind_sel="mode")
    unedited, edited = KNeighborsClassifier(1), make_pipeline(editing, KNeighborsClassifier(1))
    assert unedited.fit(X[:2000], noisy).score(X[2000:], y[2000:]) < 0.83
    assert edited.fit(X[:2000], noisy).score(X[2000:], y[2000:]) > 0.92


@each_sampler
@pytest.mark.parametrize("container", [sp.csr_array, sp.csc_matrix, sp.coo_array])
def test_sparse_stays_sparse(sampler, container):
    X, y = make_tied_rows(300)
    X_kept, _ = sampler().fit_resample(container(X), y)
    assert type(X_kept) is container
    np.testing.assert_array_equal(X_kept.toarray(), X[get_kept_indices(sampler(), X, y)])


@each_sampler
def test_frames_stay_frames(sampler):
    X, y = make_tied_rows(300)
    columns, labels = {"a": X[:, 0].astype(int), "b": X[:, 1]}, np.array(["x", "y", "z"])[y]
    rows = get_kept_indices(sampler(), X[:, :2], labels)

    frame = pd.DataFrame(columns, index=np.arange(300)[::-1])
    series = pd.Series(labels, frame.index, "category", name="kind")
    X_kept, y_kept = sampler().fit_resample(frame, series)
    pd.testing.assert_frame_equal(X_kept, frame.iloc[rows])
    pd.testing.assert_series_equal(y_kept, series.iloc[rows])

    X_kept, y_kept = sampler().fit_resample(pl.DataFrame(columns), pl.Series("kind", labels))
    assert X_kept.equals(pl.DataFrame(columns)[rows])
    assert y_kept.equals(pl.Series("kind", labels[rows]), check_names=True)


@each_sampler
def test_strategy_may_be_a_function_or_name_no_class(sampler):
    X, y = make_overlapping_classes(200)
    by_function = sampler(sampling_strategy=lambda y: {1: 0})
    assert get_kept_indices(by_function, X, y) == get_kept_indices(
        sampler(sampling_strategy=[1]), X, y
    )
    assert len(get_kept_indices(sampler(sampling_strategy=[]), X, y)) == 200


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        (TomekLinks(sampling_strategy=[7]), "names 7"),
        (TomekLinks(sampling_strategy="minority"), "sampling_strategy"),
        (TomekLinks(metric="precomputed"), "needs rows and a distance"),
        (EditedNearestNeighbours(n_neighbors=20), "20 neighbours among 19"),
        (CondensedNearestNeighbour(n_neighbors=3), "n_neighbors"),
    ],
)
def test_bad_settings_are_named(sampler, message):
    with pytest.raises(ValueError, match=message):
        sampler.fit_resample(*make_overlapping_classes(20))


@pytest.mark.imblearn
@pytest.mark.parametrize("sampler", [TomekLinks(), EditedNearestNeighbours()])
def test_samplers_work_in_balanced_bagging(sampler):
    from imblearn.ensemble import BalancedBaggingClassifier

    X = np.random.default_rng(0).normal(size=(200, 2))
    y = X[:, 0] > 0.8
    assert BalancedBaggingClassifier(sampler=sampler, random_state=0).fit(X, y).score(X, y) > 0.9
