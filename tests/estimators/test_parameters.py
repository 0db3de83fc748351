import numpy as np
import pytest

from nearkin import KNeighborsClassifier, NearestNeighbors

ROWS = np.eye(4)


@pytest.mark.parametrize(
    "bad", [{"n_neighbors": 1.0}, {"n_neighbors": 0}, {"algorithm": "fast"}, {"metric_params": []}]
)
def test_cached_valid_parameters_do_not_match_equal_values_of_another_type(bad):
    model = NearestNeighbors(n_neighbors=1).fit(ROWS)
    for _ in range(2):
        with pytest.raises(ValueError, match=next(iter(bad))):
            model.set_params(**bad).fit(ROWS)


def test_each_class_is_checked_by_its_own_constraints():
    class Strict(KNeighborsClassifier):
        _parameter_constraints = KNeighborsClassifier._parameter_constraints | {"p": [None]}

    KNeighborsClassifier().fit(ROWS, [0, 1, 0, 1])
    with pytest.raises(ValueError, match="'p'"):
        Strict().fit(ROWS, [0, 1, 0, 1])
