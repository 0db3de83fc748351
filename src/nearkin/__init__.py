"""Exact k-nearest-neighbour classification: fast, self-tuning and explained."""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

# Each public name is imported on first use, so that `nearkin --help` loads no heavy library.
_EXPORTS_BY_MODULE = {
    "estimators": (
        "BallTree",
        "KDTree",
        "KNNImputer",
        "KNeighborsClassifier",
        "KNeighborsRegressor",
        "KNeighborsTransformer",
        "LocalOutlierFactor",
        "NearestCentroid",
        "NearestNeighbors",
        "RadiusNeighborsClassifier",
        "RadiusNeighborsRegressor",
        "RadiusNeighborsTransformer",
        "kneighbors_graph",
        "radius_neighbors_graph",
    ),
    "learn.tabular.auto": ("AutoKNNClassifier", "AutoKNNRegressor"),
    "learn.audit": ("audit_dataset",),
    "learn.components": ("NeighborhoodComponentsAnalysis",),
    "learn.editing": ("CondensedNearestNeighbour", "EditedNearestNeighbours", "TomekLinks"),
    "learn.prototypes": ("PrototypeClassifier",),
    "learn.series": ("TimeSeriesClassifier",),
    "learn.text": ("TextClassifier",),
    "learn.tabular.weighting": ("FeatureWeighter",),
    "learn.warm_up": ("warm_up_model",),
    "report.result": ("evaluate_model", "EvaluationResult"),
    "report.plots": (
        "plot_confusion_matrix",
        "plot_decision_regions",
        "plot_neighbors",
        "plot_scatter_matrix",
        "plot_validation_curve",
    ),
    "io.models": ("load", "save"),
    "io.reading": ("read_table",),
}
__all__ = [name for names in _EXPORTS_BY_MODULE.values() for name in names]


def __getattr__(name: str) -> Any:
    for module, names in _EXPORTS_BY_MODULE.items():
        if name in names:
            return globals().setdefault(name, getattr(import_module(f"nearkin.{module}"), name))
    raise AttributeError(f"module 'nearkin' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
