"""The classes that a model file can hold: the named state of each, and its validation.

The type names and field names in `_SAVED_TYPES` are the file format. Python classes and attributes
can be renamed freely, by updating their side of the table. A change to the saved side also needs a
step in `migration`.

Compiled kernels do not check their indices. Whatever a kernel indexes by, or with, is therefore
validated here: a checksum shows that a file is complete, not that its contents are consistent.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator, is_classifier, is_regressor

from nearkin.estimators.labels import Labels
from nearkin.estimators.row_array import RowArray
from nearkin.estimators.snapshots import take_snapshot
from nearkin.estimators.training_set import RowIds, TrainingSet
from nearkin.io import limits
from nearkin.io.models.container import LazyTable
from nearkin.io.models.migration import Record
from nearkin.search import Index
from nearkin.search.approximate import IvfState, RecallCalibration
from nearkin.search.backends.ivf import (
    LEVEL_COUNTS,
    LIST_MULTIPLE,
    MAX_LIST_COUNT,
    Clustering,
    ListGrid,
    Probing,
)


class SavedType(NamedTuple):
    """How one class is saved.

    An estimator is restored by calling its constructor with the saved "params", so that a parameter
    which the file lacks takes its default, and then setting the attributes in `fields`. Any other
    class is called with those attributes as keywords, unless it has a `restore` function.
    """

    class_path: str  # below `nearkin`
    fields: dict[str, str]  # saved name: attribute name
    validate: Callable[[Any], None] | None = None  # for a fitted object; raises ValueError
    restore: Callable[..., Any] | None = None  # takes the fields by saved name
    extract: Callable[[Any], dict[str, Any]] | None = None  # returns them, instead of attributes
    optional_fields: tuple[str, ...] = ()  # those that only `extract` and `restore` know


# Any estimator may have these.
_OPTIONAL_FIELDS = {
    "feature_count": "n_features_in_",
    "feature_names": "feature_names_in_",
    "channel_count": "n_channels_in_",
    "output_config": "_sklearn_output_config",
    "calibration": "_calibration",
    "column_ranges": "_column_ranges",
    "prototype_distances": "_prototype_distances",
}


def extract_record(value: Any) -> Record | None:
    """Return the named state of an object, or None unless its exact class is in the table."""
    type_name = _TYPE_NAMES.get(type(value).__name__)
    if type_name is None or _import_class(type_name) is not type(value):
        return None
    saved_type = _SAVED_TYPES[type_name]
    if saved_type.extract:
        state = saved_type.extract(value)
    elif not isinstance(value, BaseEstimator):
        state = {name: getattr(value, field) for name, field in saved_type.fields.items()}
    else:
        value = take_snapshot(value)
        if hasattr(value, "_prepare_index"):  # so that a load does not rebuild it after an update
            value._prepare_index()
        attributes = vars(value)
        state = {"params": value.get_params(deep=False)}
        state["params"].pop("device", None)  # the machine that loads the model may have no GPU
        if state["params"].get("cost_matrix") is not None and "_training_set" in attributes:
            state["params"]["cost_matrix"] = value._export_cost_matrix()
        for name, field in (_OPTIONAL_FIELDS | saved_type.fields).items():
            if field in attributes:
                state[name] = attributes[field]
    _validate_object(value, saved_type, state)  # never write what cannot be loaded
    return Record(type_name, state)


def restore_object(record: Record) -> Any:
    """Build and validate the object that a record of the current format describes."""
    if record.type_name not in _SAVED_TYPES:
        raise ValueError(f"it names {record.type_name!r}, which is not one of nearkin's classes")
    saved_type = _SAVED_TYPES[record.type_name]
    cls = _import_class(record.type_name)
    state = dict(record.state)
    is_estimator = issubclass(cls, BaseEstimator)
    params = state.pop("params") if is_estimator else {}
    fields = (_OPTIONAL_FIELDS if is_estimator else {}) | saved_type.fields
    fields |= _map_fields(*saved_type.optional_fields)
    if unknown := sorted(state.keys() - fields.keys()):
        raise ValueError(f"its {record.type_name} has the unknown field {unknown[0]!r}")
    missing = sorted(saved_type.fields.keys() - state.keys())
    # An unfitted estimator, such as a reducer, has none of the fields.
    if missing and not (is_estimator and len(missing) == len(saved_type.fields)):
        raise ValueError(f"its {record.type_name} lacks the field {missing[0]!r}")
    attributes = {fields[name]: item for name, item in state.items()}
    if is_estimator:
        value = cls(**params)
        vars(value).update(attributes)
    else:
        value = saved_type.restore(**state) if saved_type.restore else cls(**attributes)
    _validate_object(value, saved_type, state)
    return value


def _import_class(type_name: str) -> Any:
    module, _, name = _SAVED_TYPES[type_name].class_path.rpartition(".")
    return getattr(import_module(f"nearkin.{module}"), name)


def _validate_object(value: Any, saved_type: SavedType, state: dict[str, Any]) -> None:
    if hasattr(value, "_parameter_constraints"):
        value._validate_params()
    check_feature_count(state.get("feature_count", 0))
    if saved_type.validate and saved_type.fields.keys() <= state.keys():
        saved_type.validate(value)


def check_feature_count(feature_count: int) -> None:
    """Refuse a claimed number of features past the limit."""
    if not 0 <= feature_count <= limits.MAX_MODEL_FEATURES:
        raise ValueError(
            f"{feature_count:,} features are past the limit, {limits.MAX_MODEL_FEATURES:,}"
        )


def check_indices(indices: Any, count: int, description: str, length: int | None = None) -> None:
    """Require a 1-D array of integers from 0 to `count` - 1."""
    _check_array(indices, "i", (length,), description)
    _require(not len(indices) or 0 <= indices.min() <= indices.max() < count, description)


def check_offsets(offsets: Any, total: int, description: str) -> None:
    """Require integers that rise from 0 to no more than `total`."""
    check_indices(offsets, total + 1, description)
    _require(offsets[0] == 0 and (offsets[1:] >= offsets[:-1]).all(), description)


def _require(condition: Any, description: str) -> None:
    if not condition:
        raise ValueError(f"its {description} do not fit the rest of the model")


def _check_array(array: Any, kinds: str, shape: tuple[int | None, ...], description: str) -> None:
    """None in `shape` allows any size."""
    _require(isinstance(array, np.ndarray) and array.dtype.kind in kinds, description)
    _require(array.ndim == len(shape), description)
    _require(
        all(size in (None, actual) for size, actual in zip(shape, array.shape, strict=True)),
        description,
    )


def _count_rows(index: Any) -> int:
    _require(type(index) is Index, "training rows")
    return len(index)


def _extract_index(index: Index) -> dict[str, Any]:
    if index.is_sparse:
        rows = index.rows
    else:  # after an update, `index.rows` would copy them all
        dtype = index.take_rows(np.empty(0, np.intp)).dtype.newbyteorder("<")
        rows = LazyTable((len(index), index.feature_count), dtype, index.take_rows)
    state = {"rows": rows, "metric": index.metric, "params": index.given_params}
    if segments := index.export_ivf_segments():
        state["ivf_segments"] = segments
    return state


def _restore_index(rows: Any, metric: Any, params: Any, ivf_segments: Any = ()) -> Index:
    for row_count, state in ivf_segments:
        _require(type(row_count) is int and row_count > 0, "segments")
        if state is not None:
            _check_ivf_state(state, row_count, rows.shape[1])
    total = sum(row_count for row_count, _ in ivf_segments)
    _require(not ivf_segments or total == rows.shape[0], "segments")
    return Index(rows, metric, params, ivf_segments=ivf_segments)


def _check_ivf_state(state: Any, row_count: int, feature_count: int) -> None:
    _require(type(state) is IvfState and type(state.clustering) is Clustering, "lists")
    grid, centroids, variances, sizes, labels = state.clustering
    _require(type(grid) is ListGrid, "lists")
    centers, scale, level_count = grid
    _require(type(level_count) is int and 1 < level_count <= max(LEVEL_COUNTS), "lists")
    _check_array(centroids, "i", (None, feature_count), "centroids")
    list_count = len(centroids)
    _require(centroids.itemsize == 1 and list_count % LIST_MULTIPLE == 0, "centroids")
    _require(0 < list_count <= min(row_count, MAX_LIST_COUNT), "centroids")
    _check_array(centers, "f", (feature_count,), "lists")
    _check_array(variances, "f", (list_count,), "lists")
    check_indices(labels, list_count, "lists", row_count)
    check_indices(sizes, 2**30, "lists", list_count)
    _require((np.bincount(labels, minlength=list_count) <= sizes).all(), "lists")
    numbers = [scale, *np.abs(centers), *variances]
    for calibration in state.calibrations:
        _require(type(calibration) is RecallCalibration, "probe counts")
        _require(type(calibration.probing) is Probing, "probe counts")
        numbers += [*calibration.probing, calibration.scanned_fraction]
    _require(all(isinstance(one, float) and 0 <= one < np.inf for one in numbers), "lists")


def _restore_labels(classes: Any, codes: Any, declared_classes: Any, class_weights: Any) -> Labels:
    _require(np.ndim(classes) == 1, "classes")
    check_indices(codes, len(classes), "class codes")
    if class_weights is not None:
        _check_array(class_weights, "f", (len(classes),), "class weights")
    return Labels.from_codes(classes, codes, declared_classes, class_weights)


def _restore_row_ids(ids: Any, next_default_id: Any) -> RowIds:
    if next_default_id is None:
        return RowIds.create(np.asarray(ids), len(ids))
    _require(type(next_default_id) is int and next_default_id >= 0, "row ids")
    if ids is not None:
        check_indices(ids, next_default_id, "row ids")
        _require((ids[1:] > ids[:-1]).all(), "row ids")
    return RowIds(None if ids is None else RowArray(ids), next_default_id)


def _check_training_set(training_set: TrainingSet) -> None:
    index, row_ids, outputs, targets, weights = training_set
    row_count = _count_rows(index)
    _require(type(row_ids) is RowIds and len(row_ids) == row_count, "row ids")
    for labels in outputs:
        _require(type(labels) is Labels and len(labels.row_codes) == row_count, "class codes")
    if targets is not None:
        shape = (row_count, None)[: max(1, np.ndim(targets.stored))]
        _check_array(targets.values, "f", shape, "targets")
    if weights is not None:
        _check_array(weights.values, "f", (row_count,), "row weights")


def _check_neighbors_model(model: Any) -> None:
    training_set = model._training_set
    _require(type(training_set) is TrainingSet, "training rows")
    _require(bool(training_set.labels) == is_classifier(model), "labels")
    _require((training_set.targets is not None) == is_regressor(model), "targets")


def _restore_input_rows(values: Any, categories: Any) -> Any:
    _check_array(values, "fiu", (None, None), "input rows")
    return _import_class("InputRows")(RowArray(values), categories)


def _check_imputer(model: Any) -> None:
    _check_array(model._rows, "f", (None, len(model._categories)), "training rows")
    for codes, encoded, known in zip(model._rows.T, model._schema, model._categories, strict=True):
        count = 2 if encoded == "boolean" else len(known or ())
        _require(not (count and ((codes < 0) | (codes >= count)).any()), "category codes")


def _check_prototypes(model: Any) -> None:
    if hasattr(model, "_prototypes"):
        centres = model._prototypes
        _require(
            type(centres) is _import_class("Prototypes") and np.ndim(centres.temperature) == 0,
            "centres",
        )
        n_centres = _count_rows(centres.index)
        check_indices(centres.codes, len(model.classes_), "class codes", n_centres)
        _check_array(centres.weights, "f", (n_centres,), "centre weights")


def _check_text(model: Any) -> None:
    labels, space, document_count = model._labels, model._space, len(model.documents_)
    _require(type(labels) is Labels and len(labels.row_codes) == document_count, "class codes")
    _require(type(model._row_ids) is RowIds and len(model._row_ids) == document_count, "row ids")
    settings = model._vote_settings
    _require(type(settings) is _import_class("TextVote"), "vote settings")
    _require(type(settings.k) is int and settings.k > 0, "vote settings")
    if model._index is None:
        return
    _require(_count_rows(model._index) == document_count, "documents")
    _require(type(space) is _import_class("TextSpace"), "term weights")
    centroids, class_count = space.centroids, len(labels.classes)
    _require(type(centroids) is _import_class("TextCentroids"), "centroids")
    _check_array(centroids.coefficients, "f", (None, class_count), "centroids")
    _check_array(centroids.biases, "f", (class_count,), "centroids")
    _check_array(centroids.has_documents, "b", (class_count,), "centroids")
    feature_count = model._index.feature_count
    check_indices(centroids.term_rows, len(centroids.coefficients), "centroids", feature_count)


def _check_series(model: Any) -> None:
    labels, row_count = model._labels, _count_rows(model._series)
    _require(type(labels) is Labels and len(labels.row_codes) == row_count, "class codes")
    _require(type(model._row_ids) is RowIds and len(model._row_ids) == row_count, "row ids")
    _require(len(model.voters_) == len(model._indexes) > 0, "voters")
    for voter, index in zip(model.voters_, model._indexes, strict=True):
        _require(type(voter) is _import_class("SeriesVoter") and 0 < voter.fraction <= 1, "voters")
        _require(type(voter.distance) is _import_class("SeriesDistance"), "voters")
        _require(
            voter.distance.derivative in range(3) and _count_rows(index) == row_count, "voters"
        )
        _require(index.params.get("n_channels") == getattr(model, "n_channels_in_", 0), "channels")


def _check_additive(curves: Any) -> None:
    _check_array(curves.knots, "f", (None,), "knots")
    _check_array(curves.heights, "f", (len(curves.knots), None), "curves")
    check_offsets(curves.offsets, len(curves.knots), "curves")
    _require((np.diff(curves.offsets) > 0).all(), "curves")


def _check_embedding(embedding: Any) -> None:
    curves, hidden_weights, output_weights, decoder = embedding
    _require(type(curves) is _import_class("AdditiveModel"), "curves")
    row_count = curves.heights.shape[1] + 1
    _check_array(hidden_weights, "f", (row_count, None), "layers")
    _check_array(output_weights, "f", (row_count + hidden_weights.shape[1], None), "layers")
    _check_array(decoder, "f", (output_weights.shape[1] + 1, len(curves.offsets) - 1), "layers")


def _check_auto(model: Any) -> None:
    if (second := model._second_voter) is not None:
        _require(type(second) is _import_class("SecondVoter") and 0 < second.fraction < 1, "votes")
        _require(second.estimator.n_samples_fit_ == model.estimator_.n_samples_fit_, "votes")


def _check_calibration(calibration: Any) -> None:
    distances, scores, codes, _ = calibration
    for values in distances, scores:
        if values is not None:
            _check_array(values, "f", (None,), "calibration scores")
    if codes is not None:
        _check_array(codes, "i", np.shape(scores), "calibration classes")


def _check_column_ranges(ranges: Any) -> None:
    _require(type(ranges.encoder) is _import_class("ColumnEncoder"), "column ranges")
    for extremes in ranges.minimums, ranges.maximums:
        _check_array(extremes, "f", ranges.encoder.medians_.shape, "column ranges")


def _map_fields(*same: str, **renamed: str) -> dict[str, str]:
    """Return saved name: attribute name, given the names that are equal and those that differ."""
    return {name: name for name in same} | renamed


_NEIGHBORS = _map_fields(
    training_set="_training_set",
    effective_metric="effective_metric_",
    effective_metric_params="effective_metric_params_",
)
_AUTO = _map_fields(
    space="_space",
    estimator="estimator_",
    second_voter="_second_voter",
    n_neighbors="n_neighbors_",
    weights="weights_",
    feature_weights="feature_weights_",
    feature_importances="feature_importances_",
    curve="curve_",
    kept_indices="_kept_indices",
    row_ids="_row_ids",
    input_rows="_input_rows",
)
_SAMPLER = _map_fields(sample_indices="sample_indices_", kept_counts="sampling_strategy_")

_SAVED_TYPES = {
    # Plain estimators
    **{
        name: SavedType(f"estimators.{name}", _NEIGHBORS, _check_neighbors_model)
        for name in (
            *("NearestNeighbors", "KNeighborsTransformer", "RadiusNeighborsTransformer"),
            *("KNeighborsClassifier", "KNeighborsRegressor", "RadiusNeighborsRegressor"),
        )
    },
    "RadiusNeighborsClassifier": SavedType(
        "estimators.RadiusNeighborsClassifier",
        _NEIGHBORS | _map_fields(outlier_labels="outlier_label_"),
        _check_neighbors_model,
    ),
    "LocalOutlierFactor": SavedType(
        "estimators.LocalOutlierFactor",
        _NEIGHBORS
        | _map_fields(
            n_neighbors="n_neighbors_",
            offset="offset_",
            scores="negative_outlier_factor_",
            kth_distances="_kth_distances",
            densities="_densities",
        ),
        _check_neighbors_model,
    ),
    "NearestCentroid": SavedType(
        "estimators.NearestCentroid",
        _map_fields(
            classes="classes_",
            class_priors="class_prior_",
            centroids="centroids_",
            deviations="deviations_",
            within_class_std_dev="within_class_std_dev_",
            statistics="_statistics",
        ),
    ),
    "Index": SavedType(
        "search.Index",
        _map_fields("rows", "metric", params="given_params"),
        restore=_restore_index,
        extract=_extract_index,
        optional_fields=("ivf_segments",),
    ),
    "IvfState": SavedType("search.approximate.IvfState", _map_fields("clustering", "calibrations")),
    "IvfClustering": SavedType(
        "search.backends.ivf.Clustering",
        _map_fields("grid", "centroids", "variances", "sizes", "labels"),
    ),
    "IvfGrid": SavedType(
        "search.backends.ivf.ListGrid", _map_fields("centers", "scale", "level_count")
    ),
    "IvfCalibration": SavedType(
        "search.approximate.RecallCalibration",
        _map_fields("k", "radius", "target_recall", "probing", "scanned_fraction"),
    ),
    "IvfProbing": SavedType(
        "search.backends.ivf.Probing", _map_fields("spread_weight", "probe_scale", "exponent")
    ),
    "TrainingSet": SavedType(
        "estimators.training_set.TrainingSet",
        _map_fields("index", "row_ids", "labels", "targets", "weights"),
        _check_training_set,
        TrainingSet.create,
    ),
    "RowIds": SavedType(
        "estimators.training_set.RowIds",
        _map_fields("ids", "next_default_id"),
        restore=_restore_row_ids,
    ),
    "Labels": SavedType(
        "estimators.labels.Labels",
        _map_fields("classes", "codes", "declared_classes", "class_weights"),
        restore=_restore_labels,
    ),
    "Calibration": SavedType(
        "estimators.novelty.Calibration",
        _map_fields("novelty_distances", "scores", "codes", "spread_offset"),
        _check_calibration,
    ),
    "ClassStatistics": SavedType(
        "estimators.centroids.ClassStatistics",
        _map_fields("classes", "counts", "centroids", "squared_deviations"),
    ),
    # Columns and imputing
    "KNNImputer": SavedType(
        "estimators.KNNImputer",
        _map_fields(
            rows="_rows",
            column_types="_schema",
            categories="_categories",
            missing_counts="_missing_counts",
        ),
        _check_imputer,
    ),
    "ColumnEncoder": SavedType(
        "columns.encoder.ColumnEncoder",
        _map_fields(
            is_sparse="sparse_",
            is_mostly_zeros="is_mostly_zeros_",
            set_aside="set_aside_",
            column_indices="positions_",
            column_names="columns_",
            column_types="schema_",
            medians="medians_",
            scaling="scaling_",
            categories="categories_",
            text_columns="text_columns_",
        ),
    ),
    "Scaling": SavedType("columns.scaling.Scaling", _map_fields("curves", "offsets", "scales")),
    # Self-tuning models
    "AutoKNNClassifier": SavedType("learn.tabular.auto.AutoKNNClassifier", _AUTO, _check_auto),
    "AutoKNNRegressor": SavedType("learn.tabular.auto.AutoKNNRegressor", _AUTO, _check_auto),
    "InputRows": SavedType(
        "learn.tabular.input_rows.InputRows",
        _map_fields("values", "categories"),
        restore=_restore_input_rows,
    ),
    "ColumnRanges": SavedType(
        "learn.tabular.novelty.ColumnRanges",
        _map_fields("encoder", "minimums", "maximums", "tolerance"),
        _check_column_ranges,
    ),
    "FeatureWeighter": SavedType(
        "learn.tabular.weighting.FeatureWeighter", _map_fields(weights="weights_")
    ),
    "NeighborhoodComponentsAnalysis": SavedType(
        "learn.components.NeighborhoodComponentsAnalysis",
        _map_fields(components="components_", iteration_count="n_iter_"),
    ),
    "FeatureSpace": SavedType(
        "learn.tabular.spaces.Space",
        _map_fields("encoder", "metric", "learned_scaling", "embedding"),
    ),
    "Embedding": SavedType(
        "learn.tabular.embedding.Embedding",
        _map_fields("curves", "hidden_weights", "output_weights", "decoder"),
        _check_embedding,
    ),
    "SecondVoter": SavedType(
        "learn.tabular.mixture.SecondVoter", _map_fields("space", "estimator", "fraction")
    ),
    "KrigingRegressor": SavedType(
        "learn.tabular.kriging.KrigingRegressor", _NEIGHBORS, _check_neighbors_model
    ),
    "LearnedScaling": SavedType(
        "learn.tabular.spaces.LearnedScaling",
        _map_fields("additive", "weights", "offsets", "scales"),
    ),
    "AdditiveModel": SavedType(
        "learn.tabular.additive.AdditiveModel",
        _map_fields("offsets", "knots", "heights"),
        _check_additive,
    ),
    "Curve": SavedType(
        "estimators.curve.Curve",
        _map_fields("ks", "votes", "scores", "scoring", "measure", default_scores="plain"),
    ),
    # Reducers
    "PrototypeClassifier": SavedType(
        "learn.prototypes.PrototypeClassifier",
        _map_fields(classes="classes_", prototypes="_prototypes"),
        _check_prototypes,
    ),
    "Prototypes": SavedType(
        "learn.prototypes.training.Prototypes",
        _map_fields("index", "codes", "weights", "temperature"),
    ),
    "EditedNearestNeighbours": SavedType("learn.editing.EditedNearestNeighbours", _SAMPLER),
    "TomekLinks": SavedType("learn.editing.TomekLinks", _SAMPLER),
    "CondensedNearestNeighbour": SavedType("learn.editing.CondensedNearestNeighbour", _SAMPLER),
    # Time series
    "TimeSeriesClassifier": SavedType(
        "learn.series.TimeSeriesClassifier",
        _map_fields(
            series="_series",
            indexes="_indexes",
            labels="_labels",
            row_ids="_row_ids",
            voters="voters_",
            curve="curve_",
        ),
        _check_series,
    ),
    "SeriesVoter": SavedType(
        "learn.series.selection.Voter",
        _map_fields("distance", "n_neighbors", "weights", "fraction"),
    ),
    "SeriesDistance": SavedType(
        "estimators.series.SeriesDistance",
        _map_fields("window", "normalize", "derivative", "channel_scales"),
    ),
    # Text
    "TextClassifier": SavedType(
        "learn.text.TextClassifier",
        _map_fields(
            index="_index",
            labels="_labels",
            row_ids="_row_ids",
            space="_space",
            vote="_vote_settings",
            vocabulary="_vocabulary",
            documents="documents_",
            groups="_groups",
            time_steps="_time_steps",
            encoder_settings="_encoder_settings",
            encoder="encoder_",
            curve="curve_",
            tuned_document_count="_tuned_count",
        ),
        _check_text,
    ),
    "TextSpace": SavedType("learn.text.space.TextSpace", _map_fields("centroids", "term_weights")),
    "TermWeights": SavedType(
        "learn.text.space.TermWeights", _map_fields("idf", "learned", familiarity="bias_scales")
    ),
    "TextCentroids": SavedType(
        "learn.text.space.ClassCentroids",
        _map_fields("coefficients", "term_rows", "biases", "has_documents"),
    ),
    "TextVote": SavedType(
        "learn.text.model.VoteSettings",
        _map_fields("k", "weights", "centroid_fraction", "sharpness"),
    ),
    "Vocabulary": SavedType(
        "learn.text.terms.Vocabulary",
        _map_fields("terms", "hashes", "tokenizer_version", "has_prefixes"),
    ),
    "EncoderSettings": SavedType(
        "learn.text.encoders.EncoderSettings",
        _map_fields("max_token_count", "truncation_side", "pooling", "prompt", "lowercase"),
    ),
}
_TYPE_NAMES = {
    saved_type.class_path.rpartition(".")[2]: name for name, saved_type in _SAVED_TYPES.items()
}
