"""Preparing a fitted model to serve, by querying it with some of its own rows."""

import warnings
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from nearkin.estimators.series import unpack_series
from nearkin.estimators.trees import BallTree
from nearkin.search import enter_phase
from nearkin.search.arrays import sample_row_indices

_QUERY_COUNT = 64
_QUERY_METHODS = "predict", "transform", "predict_proba", "explain", "kneighbors", "score_novelty"


def warm_up_model[Model](model: Model) -> Model:
    """Compile every kernel and build every search structure that a model's queries could need.

    Call it when a server starts, so that its first requests are as fast as later ones. The kernels
    stay in the cache for later processes; the structures are built anew in each. No answer changes.

    Parameters
    ----------
    model : fitted estimator
        One of nearkin's estimators or trees, or a `Pipeline` that has some.

    Returns
    -------
    model : the same model
    """
    if isinstance(model, Pipeline):
        for _, step in model.steps:
            if type(step).__module__.startswith("nearkin."):
                warm_up_model(step)
        return model
    if isinstance(model, BallTree):
        warm_up_model(model._model)
        return model
    check_is_fitted(model)
    with enter_phase("warm-up"), warnings.catch_warnings(action="ignore"):
        _run_queries(model)
    return model


def _run_queries(model: Any) -> None:
    if hasattr(model, "_create_donors"):  # an imputer
        rows = model._rows[sample_row_indices(len(model._rows), _QUERY_COUNT)]
        model._create_donors().fill(np.where(np.eye(*rows.shape), np.nan, rows))
    elif hasattr(model, "training_rows") and model._space.encoder.sparse_:
        _run_queries(model.estimator_)  # decoding would make the rows dense
    elif (queries := _sample_queries(model)) is not None:
        methods = [getattr(model, name) for name in _QUERY_METHODS if hasattr(model, name)]
        for position, method in enumerate(methods):
            # Not every model can explain or list neighbors: prototypes have no rows, for example.
            with suppress(ValueError) if position else nullcontext():
                method(queries)


def _sample_queries(model: Any) -> Any:
    """Return some of a model's rows as its methods take them, or None if it answers no queries."""
    if hasattr(model, "documents_"):
        return model.documents_[:_QUERY_COUNT] or None
    if hasattr(model, "training_rows"):  # a self-tuning model
        if not model._has_training_rows():
            return model.training_rows([0])
        indices = sample_row_indices(model.estimator_.n_samples_fit_, _QUERY_COUNT)
        kept = model._kept_indices
        return model.training_rows(indices if kept is None else kept[indices])
    for name in "prototypes_", "centroids_":
        if hasattr(model, name):
            return getattr(model, name)[:_QUERY_COUNT]
    index = getattr(model, "_series", getattr(model, "_index", None))
    if not index:
        return None
    rows = index.take_rows(sample_row_indices(len(index), _QUERY_COUNT))
    return unpack_series(rows, model.n_channels_in_) if index.traits.is_series else rows
