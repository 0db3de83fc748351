"""The migration from format 1 to the current format.

It works on plain data and imports none of the saved classes, so no refactoring can break it.
Format 1 stored each object's attributes under their Python names in nearkin 0.1.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from nearkin.estimators.curve import name_scores


@dataclass(frozen=True, eq=False)
class Record:
    """A saved object as plain data. Values in `state` are arrays, builtins and other records."""

    type_name: str
    state: dict[str, Any]

    @staticmethod
    def replace_all(value: Any, convert: Callable[["Record"], Any]) -> Any:
        """Return `value` with each record in it replaced by convert(record), innermost first."""
        if type(value) is Record:
            return convert(Record(value.type_name, Record.replace_all(value.state, convert)))
        if type(value) is dict:
            return {key: Record.replace_all(item, convert) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)([Record.replace_all(item, convert) for item in value])
        return value


# Every constructor parameter of nearkin 0.1. Any other attribute was not part of the model.
_PARAMETERS = frozenset(
    """add_indicator algorithm average categorical_features centre_share class_weight copy
    cost_matrix drop_identifiers encoder feature_weights keep_empty_features kind_sel leaf_size
    method metric metric_params missing_values mode n_jobs n_neighbors n_prototypes n_seeds_S
    outlier_label p priors radius random_state reducers refine sampling_strategy scale scoring
    share_ties shrink_threshold task tie_break weights""".split()  # noqa: SIM905
)

# The tables below map a format 1 attribute to its name in the current format.
_ESTIMATOR = {
    "n_features_in_": "feature_count",
    "feature_names_in_": "feature_names",
    "_sklearn_output_config": "output_config",
}
_NEIGHBORS = {
    "_index": "index",
    "effective_metric_": "effective_metric",
    "effective_metric_params_": "effective_metric_params",
}
_CLASSIFIER = _NEIGHBORS | {"_outputs": "labels", "_row_weight": "row_weights"}
_REGRESSOR = _NEIGHBORS | {"_y": "targets", "_row_weight": "row_weights"}
_AUTO = {
    "_space": "space",
    "estimator_": "estimator",
    "n_neighbors_": "n_neighbors",
    "weights_": "weights",
    "feature_weights_": "feature_weights",
    "feature_importances_": "feature_importances",
    "curve_": "curve",
    "_calibration": "calibration",
}
_SAMPLER = {"sample_indices_": "sample_indices", "sampling_strategy_": "kept_counts"}
_ESTIMATOR_FIELDS = {
    "NearestNeighbors": _NEIGHBORS,
    "KNeighborsTransformer": _NEIGHBORS,
    "RadiusNeighborsTransformer": _NEIGHBORS,
    "KNeighborsClassifier": _CLASSIFIER,
    "RadiusNeighborsClassifier": _CLASSIFIER | {"outlier_label_": "outlier_labels"},
    "KNeighborsRegressor": _REGRESSOR,
    "RadiusNeighborsRegressor": _REGRESSOR,
    "NearestCentroid": {
        "classes_": "classes",
        "class_prior_": "class_priors",
        "centroids_": "centroids",
        "deviations_": "deviations",
        "within_class_std_dev_": "within_class_std_dev",
    },
    "KNNImputer": {"_rows": "rows", "_categories": "categories", "_gap_counts": "missing_counts"},
    "AutoKNNClassifier": _AUTO | {"_kept": "kept_indices"},
    "AutoKNNRegressor": _AUTO,
    "FeatureWeighter": {"weights_": "weights"},
    "PrototypeClassifier": {"classes_": "classes", "_centres": "prototypes"},
    "EditedNearestNeighbours": _SAMPLER,
    "TomekLinks": _SAMPLER,
    "CondensedNearestNeighbour": _SAMPLER,
    "TextClassifier": {
        "_model": "model",
        "_vocabulary": "vocabulary",
        "documents_": "documents",
        "_groups": "groups",
        "encoder_": "encoder",
        "curve_": "curve",
        "_n_tuned": "tuned_document_count",
    },
    "ColumnEncoder": {
        "sparse_": "is_sparse",
        "set_aside_": "set_aside",
        "positions_": "column_indices",
        "columns_": "column_names",
        "kinds_": "column_types",
        "medians_": "medians",
        "scaling_": "scaling",
        "categories_": "categories",
    },
}
# For each other class: its current type name, and the fields whose names changed.
_COMPONENTS: dict[str, tuple[str, dict[str, str]]] = {
    "Additive": ("AdditiveModel", {}),
    "Blend": ("TextVote", {"centre_share": "centroid_fraction"}),
    "Centres": ("Prototypes", {}),
    "ClassCentres": (
        "TextCentroids",
        {
            "table": "coefficients",
            "places": "term_rows",
            "leans": "biases",
            "voting": "has_documents",
        },
    ),
    "Curve": ("Curve", {"plain": "default_scores"}),
    "Index": ("Index", {}),
    "Output": ("Labels", {"declared": "declared_classes", "multipliers": "class_weights"}),
    "Scaling": ("Scaling", {"centres": "offsets", "spreads": "scales"}),
    "Space": ("FeatureSpace", {"stretch": "learned_scaling"}),
    "Stretch": ("LearnedScaling", {"centres": "offsets", "spreads": "scales"}),
    "TermWeights": ("TermWeights", {"rarity": "idf"}),
    "TextModel": ("TextModel", {"blend": "vote"}),
    "TextSpace": ("TextSpace", {"centres": "centroids", "terms": "term_weights"}),
    "Vocabulary": ("Vocabulary", {"keys": "hashes"}),
}


def migrate_format_1(record: Record) -> Record:
    """Return a format 1 record in the current format. The records inside it are already so."""
    type_name = record.type_name
    if type_name in _ESTIMATOR_FIELDS:
        names = _ESTIMATOR | _ESTIMATOR_FIELDS[type_name]
        state = {names[name]: value for name, value in record.state.items() if name in names}
        state["params"] = {
            name: value for name, value in record.state.items() if name in _PARAMETERS
        }
    elif type_name in _COMPONENTS:
        type_name, names = _COMPONENTS[type_name]
        state = {names.get(name, name): value for name, value in record.state.items()}
    else:
        raise ValueError(f"it names {type_name!r}, which is not one of nearkin's classes")
    if type_name in _UPGRADES:
        _UPGRADES[type_name](state)
    _name_curve_scores(state, type_name != "AutoKNNRegressor")
    return Record(type_name, state)


def _upgrade_index(state: dict[str, Any]) -> None:
    # Format 1 rounded large integers to float64 in each search. An index now refuses them.
    rows = state["rows"]
    if rows.dtype.kind in "iu" and rows.dtype.itemsize == 8 and rows.size:  # noqa: SIM102
        if max(-int(rows.min()), int(rows.max())) > 2**53:
            state["rows"] = rows.astype(np.float64)


def _create_default_ids(row_count: int) -> Record:
    return Record("RowIds", {"ids": None, "next_default_id": row_count})


def _upgrade_neighbors_model(state: dict[str, Any]) -> None:
    if "index" in state:
        index = state.pop("index")
        training_set = {
            "index": index,
            "row_ids": _create_default_ids(index.state["rows"].shape[0]),
            "labels": tuple(state.pop("labels", ())),
            "targets": state.pop("targets", None),
            "weights": state.pop("row_weights", None),
        }
        state["training_set"] = Record("TrainingSet", training_set)


def _upgrade_auto_model(state: dict[str, Any]) -> None:
    if "estimator" in state:
        # An edited model did not record how many rows it started with, and prototypes have none.
        training_set = state["estimator"].state.get("training_set")
        has_all_rows = state.setdefault("kept_indices", None) is None and training_set is not None
        state["row_ids"] = training_set.state["row_ids"] if has_all_rows else None
        state["input_rows"] = state["second_voter"] = None
        if (scores := state.get("calibration")) is not None:
            absent = dict.fromkeys(["novelty_distances", "codes", "spread_offset"])
            state["calibration"] = Record("Calibration", {"scores": scores, **absent})


def _name_curve_scores(state: dict[str, Any], is_classification: bool) -> None:
    if (curve := state.get("curve")) is not None:
        scoring, class_weight = map(state["params"].get, ("scoring", "class_weight"))
        is_weighted = class_weight is not None and scoring is None
        curve.state["scoring"], curve.state["measure"] = name_scores(
            scoring, is_classification, is_weighted
        )


def _upgrade_space(state: dict[str, Any]) -> None:
    state["embedding"] = None


def _upgrade_text_classifier(state: dict[str, Any]) -> None:
    if "model" in state:
        state.update(state.pop("model").state)  # index, labels, space and vote
        state["row_ids"] = _create_default_ids(len(state["documents"]))
        state["time_steps"] = state["encoder_settings"] = None


def _upgrade_vocabulary(state: dict[str, Any]) -> None:
    state["tokenizer_version"] = 1
    state["has_prefixes"] = False


def _upgrade_nearest_centroid(state: dict[str, Any]) -> None:
    if "centroids" in state:
        state["statistics"] = None


def _upgrade_encoder(state: dict[str, Any]) -> None:
    # Format 1 called durations numeric, and recorded no units: "*" accepts any.
    if "column_types" in state:
        types = state["column_types"]
        state["column_types"] = ["numeric:*" if name == "numeric" else name for name in types]
        state["is_mostly_zeros"] = False
        state["text_columns"] = []


def _upgrade_imputer(state: dict[str, Any]) -> None:
    if "categories" in state:
        types = ["numeric:*" if known is None else "categorical" for known in state["categories"]]
        state["column_types"] = types


# By current type name: a function that changes the renamed state in place, where it needs more
# than new names. The state of an unfitted estimator, such as a reducer, has only "params".
_UPGRADES: dict[str, Callable[[dict[str, Any]], None]] = {
    **{
        name: _upgrade_neighbors_model
        for name, fields in _ESTIMATOR_FIELDS.items()
        if "_index" in fields
    },
    "AutoKNNClassifier": _upgrade_auto_model,
    "AutoKNNRegressor": _upgrade_auto_model,
    "TextClassifier": _upgrade_text_classifier,
    "FeatureSpace": _upgrade_space,
    "Vocabulary": _upgrade_vocabulary,
    "Index": _upgrade_index,
    "NearestCentroid": _upgrade_nearest_centroid,
    "ColumnEncoder": _upgrade_encoder,
    "KNNImputer": _upgrade_imputer,
}
