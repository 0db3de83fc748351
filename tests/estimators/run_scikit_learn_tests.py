"""Run the installed scikit-learn's own neighbour and imputer tests on nearkin's classes.

    python tests/estimators/run_scikit_learn_tests.py [pytest options]

The tests run where they are installed. Each that must fail is listed here with its reason, and any
other failure makes the exit status 1. This is slow, so it is no part of the default test run.
"""

import os
import sys
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import sklearn
import sklearn.impute
import sklearn.neighbors

import nearkin
from nearkin.estimators.base import KNeighborsMixin

FILES = [
    "neighbors/tests/test_neighbors.py",
    "neighbors/tests/test_graph.py",
    "neighbors/tests/test_nearest_centroid.py",
    "neighbors/tests/test_neighbors_pipeline.py",
    "neighbors/tests/test_lof.py",
    "neighbors/tests/test_nca.py",
    "neighbors/tests/test_neighbors_tree.py",
    "neighbors/tests/test_ball_tree.py",
    "neighbors/tests/test_kd_tree.py",
    "impute/tests/test_knn.py",
]
NOT_IN_KD_TREE = ["braycurtis", "canberra", "haversine", "mahalanobis", "minkowski", "seuclidean"]
ORDERED_BY_LAYOUT = [
    *("euclidean", "minkowski", "chebyshev", "jaccard", "dice"),
    *("rogerstanimoto", "russellrao", "sokalmichener", "sokalsneath"),
]
# reason: patterns of test names
EXPECTED_FAILURES = {
    "reads the private _fit_method": [
        "test_auto_algorithm*",
        "test_neighbors_minkowski_semimetric_algo_warn*",
    ],
    "matches the wording of a message": [
        "test_nearest_neighbors_validate_params",
        "test_KNeighborsClassifier_raise_on_all_zero_weights",
        "test_lof_error_n_neighbors_too_large",
        "test_lof_duplicate_samples",
    ],
    "expects a tree to refuse a metric or sparse input, where algorithm is only a hint": [
        "test_neighbors_minkowski_semimetric_algo_error*",
        "test_predict_sparse_ball_kd_tree*",
        *(f"test_neighbors_metrics*-{metric}]" for metric in NOT_IN_KD_TREE),
    ],
    "expects X=None to drop the first neighbour, where a row is left out by its number": [
        "test_precomputed_sparse_invalid*"
    ],
    "expects fit to accept three columns for haversine, and predict to refuse them": [
        "test_neighbors_validate_parameters*"
    ],
    "expects another order among equally distant rows": ["test_k_and_radius_neighbors_duplicates*"],
    "expects the order of one tree's layout, among equal distances or within a radius": [
        f"test_*_tree_numerical_consistency*-{metric}]" for metric in ORDERED_BY_LAYOUT
    ],
    "calls a tree method other than query and query_radius": [
        "test_kernel_density*",
        "test_gaussian_kde*",
        "test_*two_point*",
        "test_thread_safety*",
        "test_stats_deprecated",
    ],
    "gives haversine a latitude beyond a pole": ["test_query_haversine?BallTree-*"],
    "expects a tree to call its metric function before the first query": [
        "test_bad_pyfunc_metric?BallTree]"
    ],
}


class Substitute:
    """A pytest plugin that puts nearkin's names where the tests import scikit-learn's."""

    def pytest_collection(self):
        # scikit-learn's other estimators use private parts of its neighbours, so they bind first.
        sklearn.utils.all_estimators()
        for home in (sklearn.neighbors, sklearn.impute):
            for name in set(nearkin.__all__) & set(home.__all__):
                setattr(home, name, getattr(nearkin, name))
        # The tree tests import from private modules. Each 32-bit class stays scikit-learn's.
        for module, name in ("_ball_tree", "BallTree"), ("_kd_tree", "KDTree"):
            for alias in name, f"{name}64":
                setattr(getattr(sklearn.neighbors, module), alias, getattr(nearkin, name))
        # One test asks this private class whether an estimator takes k or a radius.
        sklearn.neighbors._base.KNeighborsMixin = KNeighborsMixin

    def pytest_collection_modifyitems(self, items):
        for item in items:
            for reason, patterns in EXPECTED_FAILURES.items():
                if any(fnmatchcase(item.name, pattern) for pattern in patterns):
                    item.add_marker(pytest.mark.xfail(reason=reason, strict=True))


if __name__ == "__main__":
    root = Path(sklearn.__file__).parent
    options = ["-q", "-p", "no:cacheprovider", "-c", os.devnull, f"--rootdir={root}"]
    files = [str(root / name) for name in FILES]
    sys.exit(pytest.main([*options, *files, *sys.argv[1:]], plugins=[Substitute()]))
