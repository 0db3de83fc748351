"""A model's predictions together with its probabilities, for about the cost of one search."""

from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse as sp

from nearkin.columns.messages import format_count
from nearkin.estimators import KNeighborsClassifier, KNeighborsRegressor
from nearkin.estimators.leave_one_out import average_left_out, find_representatives
from nearkin.estimators.sklearn_internals import take_rows
from nearkin.evaluation.dataset import LabeledDataset
from nearkin.learn.splitting import Splitter
from nearkin.learn.tabular.auto import AutoKNNClassifier, AutoKNNRegressor
from nearkin.learn.tabular.kriging import KRIGING
from nearkin.search import Neighbors, allow_rows
from nearkin.search.threads import split_range

# Probabilities are dense until they are stored, so many classes are predicted in batches.
_MAX_BATCH_PROBABILITIES = 4_000_000


class Predictions(NamedTuple):
    """`probabilities` is sparse, with a column per class of the dataset. None in regression."""

    values: np.ndarray
    probabilities: Any = None


def predict_with_probabilities(
    model: Any, inputs: Any, predictor: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Read the predictions off the probabilities, and search again only where those do not decide.

    `predictor` does the searching. It is `model` itself, or its copy on a cluster.
    """
    if not hasattr(model, "predict_proba"):
        predicted = predictor.predict(inputs)
        return predicted, (predicted[:, None] == model.classes_).astype(np.float64)
    probabilities = predictor.predict_proba(inputs)
    predicted = model.classes_[probabilities.argmax(axis=1)]
    # Tied classes have exactly equal probabilities, and a row with no voter has only zeros.
    top = probabilities.max(axis=1)
    is_undecided = ((probabilities == top[:, None]).sum(axis=1) > 1) | (top == 0)
    is_undecided |= not _predicts_top_class(model)
    if len(undecided := np.flatnonzero(is_undecided)):
        decided = predictor.predict(take_rows(inputs, undecided))
        # The label for a row with no neighbors may be longer than any class's.
        predicted = predicted.astype(np.result_type(predicted, decided))
        predicted[undecided] = decided
    return predicted, probabilities


def _predicts_top_class(model: Any) -> bool:
    """Return whether `predict` is known to give the class of the highest probability."""
    return (
        type(model).__module__.startswith("nearkin.")
        and not hasattr(model, "centroids_")
        and all(getattr(model, name, None) is None for name in ("cost_matrix", "novelty_threshold"))
    )


def predict_rows(
    model: Any, predictor: Any, dataset: LabeledDataset, rows: np.ndarray
) -> Predictions:
    """Predict these rows of the dataset. `predictor` is as in `predict_with_probabilities`."""
    if dataset.regression:
        values = np.ravel(predictor.predict(dataset.get_inputs(rows)))
        if count := int(np.isnan(values).sum()):
            raise ValueError(
                f"The model predicts NaN for {format_count(count, 'row')}, which cannot be scored. "
                "If it has a radius, make that larger."
            )
        return Predictions(values)
    columns = np.searchsorted(dataset.classes, model.classes_)
    labels, blocks = [], []
    for batch in split_range(len(rows), max(1, _MAX_BATCH_PROBABILITIES // len(columns))):
        inputs = dataset.get_inputs(rows[batch])
        predicted, dense = predict_with_probabilities(model, inputs, predictor)
        block, shape = sp.csr_array(dense), (len(dense), len(dataset.classes))
        labels.append(predicted)
        blocks.append(sp.csr_array((block.data, columns[block.indices], block.indptr), shape))
    return Predictions(np.concatenate(labels), sp.vstack(blocks, "csr"))


def supports_single_search(model: Any) -> bool:
    """Return whether `predict_left_out` applies: the model uses the labels only for its votes."""
    if getattr(model, "novelty_threshold", None) is not None:
        return False
    if type(model) in (KNeighborsClassifier, KNeighborsRegressor):
        is_mean = getattr(model, "average", "mean") == "mean"
        return is_mean and bool(model.share_ties) and not callable(model.weights)
    return (
        type(model) in (AutoKNNClassifier, AutoKNNRegressor)
        and isinstance(model.n_neighbors, Integral)
        and "auto" not in (model.metric, model.scale, model.weights)
        and model.feature_weights is None
        and model.weights != KRIGING
        and not callable(model.weights)
        and not getattr(model, "reducers", ())
    )


def predict_left_out(
    model: Any, predictor: Any, dataset: LabeledDataset, splitter: Splitter
) -> Predictions:
    """Predict each row that a model was fitted on, from the rows that `splitter` allows."""
    if predictor is not model and splitter.groups is None:
        probabilities = None if dataset.regression else sp.csr_array(predictor.predict_proba(None))
        return Predictions(predictor.predict(None), probabilities)
    estimator = getattr(model, "estimator_", model)
    search, vote = estimator._prepare_vote(None, None, None)
    index, keys = search.index, [splitter.groups, dataset.row_weights]
    # Rows of weight 0 could fill a query's k and leave it no vote.
    voting = None
    if dataset.row_weights is not None and not dataset.row_weights.all():
        voting = allow_rows(dataset.row_weights > 0)
    if dataset.regression:
        ((_, row_filter),) = splitter.generate_filters(np.arange(len(dataset)))
        representatives, targets = find_representatives(index, keys), dataset.target[:, None]
        means = average_left_out(index, vote, row_filter & voting, targets, representatives)
        return Predictions(means[:, 0])

    def count_votes(neighbors: Neighbors) -> tuple[np.ndarray, np.ndarray]:
        voters = vote, neighbors, vote.compute_votes(neighbors)
        return estimator._aggregate_votes(*voters), estimator._compute_probabilities(*voters)

    representatives = find_representatives(index, [*keys, dataset.encoded_target])
    searched, positions = np.unique(representatives, return_inverse=True)
    labels, blocks = [], []
    batch_size = max(1, _MAX_BATCH_PROBABILITIES // len(dataset.classes))
    for batch in split_range(len(searched), batch_size):
        ((_, row_filter),) = splitter.generate_filters(searched[batch])
        queries = index.take_rows(searched[batch])
        codes, probabilities = index.search(queries, vote.request, row_filter & voting, count_votes)
        labels.append(estimator._decode_predictions(codes))
        blocks.append(sp.csr_array(probabilities))
    return Predictions(np.concatenate(labels)[positions], sp.vstack(blocks, "csr")[positions])
