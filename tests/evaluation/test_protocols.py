import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import StratifiedKFold, train_test_split

from nearkin import AutoKNNClassifier, AutoKNNRegressor
from nearkin.evaluation import protocols
from nearkin.evaluation.dataset import LabeledDataset
from nearkin.evaluation.predictions import predict_left_out
from nearkin.learn.splitting import Splitter

LABELS = np.repeat(["a", "b", "c"], 50)
GROUPS = np.arange(150) // 5


def make_dataset(target, groups=None, features=None):
    if features is None:
        features = np.random.default_rng(0).normal(size=(len(target), 2))
    numbers, is_regression = np.arange(len(target)), target.dtype.kind == "f"
    return LabeledDataset(
        pl.DataFrame(features), target, "y", numbers, is_regression, groups=groups
    )


def list_scored_rows(protocol):
    return np.sort(np.concatenate([split.test for split in protocol.splits])).tolist()


def test_folds_are_those_of_scikit_learn():
    splits = protocols.split_into_folds(make_dataset(LABELS), 5, seed=3).splits
    expected = StratifiedKFold(5, shuffle=True, random_state=3).split(LABELS, LABELS)
    for split, (train, test) in zip(splits, expected, strict=True):
        assert split.train.tolist() == train.tolist()
        assert split.test.tolist() == test.tolist()


def test_holdout_is_that_of_scikit_learn():
    (split,) = protocols.hold_out(make_dataset(LABELS), 0.25, seed=0).splits
    _, test = train_test_split(np.arange(150), stratify=LABELS, random_state=0)
    assert split.test.tolist() == sorted(test)


@pytest.mark.parametrize("target", [LABELS, np.linspace(0, 1, 150)])
@pytest.mark.parametrize(
    "make_protocol",
    [
        lambda dataset: protocols.split_into_folds(dataset, 4, seed=0),
        lambda dataset: protocols.hold_out(dataset, 0.3, seed=0),
        lambda dataset: protocols.leave_one_out(dataset, allow_single_search=True),
    ],
)
def test_a_group_is_never_on_both_sides(make_protocol, target):
    for split in make_protocol(make_dataset(target, GROUPS)).splits:
        assert len(split.train) + len(split.test) == 150
        assert not set(GROUPS[split.train]) & set(GROUPS[split.test])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("labels", ["aaaaaaaaab", "aabbccddee", "abcdefghij"])
def test_classes_too_small_to_stratify_are_still_split(labels):
    dataset = make_dataset(np.array(list(labels)))
    assert list_scored_rows(protocols.split_into_folds(dataset, 5, seed=0)) == list(range(10))
    assert len(list_scored_rows(protocols.hold_out(dataset, 0.2, seed=0))) == 2


def test_leave_one_out_refits_unless_one_search_suffices():
    dataset = make_dataset(np.arange(9) % 2)
    assert len(protocols.leave_one_out(dataset, allow_single_search=True).splits) == 1
    refitted = protocols.leave_one_out(dataset, allow_single_search=False)
    assert [split.test.tolist() for split in refitted.splits] == [[row] for row in range(9)]


@pytest.mark.parametrize("weights", ["uniform", "distance", "triangular"])
@pytest.mark.parametrize("model_class", [AutoKNNClassifier, AutoKNNRegressor])
def test_searching_equal_rows_once_gives_leave_one_out(model_class, weights):
    rng = np.random.default_rng(0)
    is_regression = model_class is AutoKNNRegressor
    target = rng.normal(size=200) if is_regression else rng.integers(3, size=200)
    dataset = make_dataset(target, features=rng.poisson(1.5, (200, 2)))
    model = model_class(6, metric="euclidean", scale="none", weights=weights, feature_weights=None)
    model.fit(dataset.features, target)
    values, probabilities = predict_left_out(model, model, dataset, Splitter(200))
    if is_regression:
        assert_allclose(values, model.predict(None), atol=1e-12)
    else:
        assert_array_equal(values, model.predict(None))
        assert_allclose(probabilities.toarray(), model.predict_proba(None))


@pytest.mark.parametrize(
    ("row_count", "groups", "make_protocol", "arguments", "message"),
    [
        (3, None, protocols.split_into_folds, (5, 0), "5 folds from 3 rows"),
        (4, np.zeros(4), protocols.split_into_folds, (2, 0), "one group"),
        (10, None, protocols.hold_out, (20, 0), "between 0 and 1"),
        (10, None, protocols.hold_out, (0, 0), "between 0 and 1"),
        (10_000, None, protocols.leave_one_out, (False,), "10,000 models"),
    ],
)
def test_impossible_splits_name_the_cause(row_count, groups, make_protocol, arguments, message):
    with pytest.raises(ValueError, match=message):
        make_protocol(make_dataset(np.arange(row_count) % 2, groups), *arguments)
