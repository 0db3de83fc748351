"""The scikit-learn estimators over the search, and voting.

A model holds an immutable `TrainingSet`, and `snapshots` makes its updates atomic. To predict, its
`Index` finds `Neighbors`, and `voting` turns them into probabilities, classes, means or medians.
"""

from nearkin.estimators.centroids import NearestCentroid
from nearkin.estimators.classification import KNeighborsClassifier, RadiusNeighborsClassifier
from nearkin.estimators.explanation import Explanation
from nearkin.estimators.imputing import KNNImputer
from nearkin.estimators.outliers import LocalOutlierFactor
from nearkin.estimators.regression import KNeighborsRegressor, RadiusNeighborsRegressor
from nearkin.estimators.trees import BallTree, KDTree
from nearkin.estimators.unsupervised import (
    KNeighborsTransformer,
    NearestNeighbors,
    RadiusNeighborsTransformer,
    kneighbors_graph,
    radius_neighbors_graph,
)

__all__ = [
    "BallTree",
    "Explanation",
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
]
