"""Class labels as integer codes, and the weight of each class."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import assert_all_finite
from sklearn.utils.multiclass import check_classification_targets

from nearkin.columns.table import is_missing
from nearkin.estimators.row_array import RowArray
from nearkin.estimators.validation import check_multipliers, warn_user
from nearkin.estimators.voting import Vote
from nearkin.search import Neighbors


class Labels(NamedTuple):
    """One output's training labels. A class exists while it has a row or is declared."""

    classes: np.ndarray  # sorted
    row_codes: RowArray  # each row's index in `classes`
    counts: np.ndarray  # rows in each class
    declared_classes: np.ndarray | None = None  # sorted
    class_weights: np.ndarray | None = None  # a multiplier for each class's votes

    @staticmethod
    def encode(y: np.ndarray, declared_classes: Any = None) -> "Labels":
        """Return the labels of a 1-D `y`. `declared_classes` stay even when they have no rows."""
        labels = Labels.from_codes(*encode_labels(y))
        if declared_classes is None:
            return labels
        declared, _ = encode_labels(np.ravel(declared_classes))
        labels = labels._recode(merge_classes(labels.classes, declared))
        return labels._replace(declared_classes=declared)

    @staticmethod
    def from_codes(
        classes: np.ndarray,
        codes: np.ndarray,
        declared_classes: np.ndarray | None = None,
        class_weights: np.ndarray | None = None,
    ) -> "Labels":
        counts = np.bincount(codes, minlength=len(classes))
        return Labels(classes, RowArray(codes), counts, declared_classes, class_weights)

    @property
    def codes(self) -> np.ndarray:
        """All rows' codes. After a removal this copies them, so index `row_codes` for a few."""
        return self.row_codes.values

    def append(self, added: "Labels") -> "Labels":
        """Return these labels followed by `added`, with no class weights."""
        classes = merge_classes(self.classes, added.classes)
        held, added = self._recode(classes), added._recode(classes)
        declared = self.declared_classes
        if added.declared_classes is not None:
            new = added.declared_classes
            declared = new if declared is None else merge_classes(declared, new)
        row_codes = held.row_codes.append(added.codes)
        return Labels(classes, row_codes, held.counts + added.counts, declared)

    def remove(self, indices: np.ndarray) -> "Labels":
        """Return the labels without the rows at these indices, with no class weights."""
        counts = self.counts - np.bincount(self.row_codes[indices], minlength=len(self.classes))
        rest = Labels(self.classes, self.row_codes.remove(indices), counts, self.declared_classes)
        is_kept = counts > 0
        if self.declared_classes is not None:
            is_kept[np.searchsorted(self.classes, self.declared_classes)] = True
        return rest if is_kept.all() else rest._recode(self.classes[is_kept])

    def with_class_weights(self, class_weight: Any, row_weights: RowArray | None) -> "Labels":
        """Return the labels with the multipliers that the `class_weight` parameter asks for."""
        totals = self.counts
        if row_weights is not None and isinstance(class_weight, str):
            # Running totals would drift from those of a fresh fit.
            totals = np.bincount(self.codes, row_weights.values, len(self.classes))
        weights = compute_class_weights(class_weight, self.classes, totals)
        return self._replace(class_weights=weights)

    def apply_class_weights(
        self, neighbors: Neighbors, votes: np.ndarray, vote: Vote
    ) -> np.ndarray:
        """Return the `votes` that `vote` computed, each multiplied by its class's weight."""
        if self.class_weights is None:
            return votes
        multipliers = self.class_weights[self.row_codes[neighbors.indices]]
        if self.class_weights.all() or callable(vote.weights):
            return votes * multipliers
        # An exact match in a class of weight 0 may have set the other votes to 0.
        return vote.compute_votes(neighbors, multipliers)

    def _recode(self, classes: np.ndarray) -> "Labels":
        """Return the same labels over `classes`: a superset, or a subset that has every row's."""
        if len(classes) == len(self.classes):
            return self._replace(classes=classes)
        if not len(self.row_codes):
            return Labels.from_codes(classes, np.empty(0, np.intp), self.declared_classes)
        new_codes = np.searchsorted(classes, self.classes)
        return Labels.from_codes(classes, new_codes[self.codes], self.declared_classes)


def encode_labels(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted classes of 1-D labels, and each label's code (intp).

    Labels are refused as scikit-learn refuses them: missing, fractional or of mixed types.
    """
    if not len(y):
        return y.copy(), np.empty(0, np.intp)
    if y.dtype.kind in "iu" and y.min() >= 0 and y.max() < max(len(y), 256):
        values = y.astype(np.intp, copy=False)
        present = np.bincount(values) > 0
        return np.flatnonzero(present).astype(y.dtype), (np.cumsum(present) - 1)[values]
    if y.dtype.kind == "O":
        return _encode_objects(y)
    classes = np.unique(y)
    if y.dtype.kind not in "iubUS":
        assert_all_finite(classes, input_name="y")
        if y.dtype.kind != "f" or (classes % 1).any():
            check_classification_targets(y)
    return classes, np.searchsorted(classes, y)


def _encode_objects(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    # Hashing each label is many times faster than sorting Python objects.
    labels = y.tolist()
    try:
        distinct = set(labels)
    except TypeError:
        raise ValueError(
            "Unknown label type: y holds lists or dicts. Give one label a row."
        ) from None
    first_type = next((_classify_label(label) for label in labels if not is_missing(label)), None)
    if any(is_missing(label) or _classify_label(label) != first_type for label in distinct):
        row = next(
            row
            for row, label in enumerate(labels)
            if is_missing(label) or _classify_label(label) != first_type
        )
        raise ValueError(
            f"Unknown label type: y is an array of objects, and row {row} holds {labels[row]!r}. "
            "Drop rows with no label, and give all labels one type."
        )
    if first_type is Real:
        return encode_labels(np.array(labels))
    code_by_label = {label: code for code, label in enumerate(sorted(distinct))}
    codes = np.fromiter(map(code_by_label.__getitem__, labels), np.intp, len(labels))
    return np.array(list(code_by_label), object), codes


def _classify_label(label: Any) -> type:
    return next((base for base in (str, Real) if isinstance(label, base)), type(label))


class LabelScoreMixin(ClassifierMixin):
    """A `score` for every label that `encode_labels` takes, such as the bins of `pandas.cut`."""

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the fraction of the rows of X whose prediction equals y."""
        from sklearn.metrics import accuracy_score  # slow to import

        predicted: Any = self.predict(X)
        if getattr(self, "novelty_threshold", None) is not None:
            # accuracy_score refuses an outlier_label of another type than the classes.
            is_equal = predicted.astype(object) == np.asarray(y, object).reshape(predicted.shape)
            return float(
                np.average(is_equal.reshape(len(predicted), -1).all(axis=1), 0, sample_weight)
            )
        if getattr(y, "ndim", 0) == 1 and getattr(getattr(y, "dtype", None), "kind", "") == "O":
            labels = np.asarray(y)
            if labels.dtype == object and not isinstance(labels[0], str):
                codes = encode_labels(np.concatenate([labels, predicted.astype(object)]))[1]
                y, predicted = np.split(codes, [len(labels)])
        return accuracy_score(y, predicted, sample_weight=sample_weight)


def find_class_indices(labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return each label's index in the sorted `classes`, or -1."""
    if object in (labels.dtype, classes.dtype):  # an outlier label may not sort with the classes
        index_by_label = {label: index for index, label in enumerate(classes.tolist())}
        return np.array([index_by_label.get(label, -1) for label in labels.tolist()], np.intp)
    indices = np.searchsorted(classes, labels).clip(max=len(classes) - 1)
    return np.where(classes[indices] == labels, indices, -1)


def merge_classes(known: np.ndarray, added: np.ndarray) -> np.ndarray:
    """Return the sorted union of two sets of classes, which must both be text or both numbers."""
    if not len(known) or not len(added):
        return known if len(known) else added
    if (known.dtype.kind in "USO") != (added.dtype.kind in "USO"):
        raise ValueError(
            f"Cannot mix text and numbers as labels: {known.tolist()[0]!r} and "
            f"{added.tolist()[0]!r}. Give all labels one type."
        )
    if (known.take(np.searchsorted(known, added), mode="clip") == added).all():
        return known
    return np.union1d(known, added)


def compute_class_weights(
    class_weight: str | Mapping[Any, float], classes: np.ndarray, totals: np.ndarray
) -> np.ndarray:
    """Return each class's vote multiplier, given its total row weight (or its number of rows).

    "balanced" gives every class the same total. A mapping gives 1 to the classes it leaves out.
    """
    if isinstance(class_weight, Mapping):
        names = classes.tolist()
        known = set(names)
        unknown = [label for label in class_weight if label not in known]
        # A fold or a first batch may lack a class. A misspelled one looks the same, unless every
        # class has its own entry or the label has the wrong type.
        if unknown and not known <= class_weight.keys():
            message = f"class_weight names {unknown[0]!r}, but the classes are {names}."
            if isinstance(unknown[0], str) != isinstance(names[0], str):
                raise ValueError(message)
            warn_user(message)
        multipliers = np.array([class_weight.get(name, 1) for name in names], np.float64)
        check_multipliers(multipliers, "class_weight")
        return multipliers
    if class_weight != "balanced":
        raise ValueError(f"class_weight must be 'balanced' or a dict, not {class_weight!r}.")
    mean_total = totals.sum() / max(1, np.count_nonzero(totals))
    return np.divide(mean_total, totals, out=np.zeros(len(totals)), where=totals > 0)


def is_labelled_by_class(costs: Any, classes: np.ndarray) -> bool:
    """Return whether `costs` is a pandas frame whose index and columns name all the `classes`."""
    return hasattr(costs, "loc") and {*classes.tolist()} <= {*costs.index} & {*costs.columns}


def check_costs(cost_matrix: Any, classes: np.ndarray) -> np.ndarray:
    """Return costs[true, predicted] of `classes` as float64. Other classes may have costs too."""
    names = classes.tolist()
    if isinstance(cost_matrix, Mapping):
        if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in cost_matrix):
            raise ValueError("A cost_matrix dict needs (true, predicted) pairs as its keys.")
        cost_matrix = [[cost_matrix.get((a, b), float(a != b)) for b in names] for a in names]
    elif is_labelled_by_class(cost_matrix, classes):
        cost_matrix = cost_matrix.loc[names, names]
    costs = np.asarray(cost_matrix, np.float64)
    size = len(costs) if costs.ndim == 2 else 0
    if costs.shape == (size, size) and size > len(names) > 0 and classes.dtype.kind in "iufb":
        # A fold lacks a class. Only a 0, or a label equal to the size, shows where numbers start.
        indices = classes.astype(np.intp) - (names[0] != 0 and names[-1] == size)
        if (names[0] == 0 or names[-1] == size) and 0 <= indices[0] <= indices[-1] < size:
            costs = costs[np.ix_(indices, indices)]
    if costs.shape != (len(classes), len(classes)):
        raise ValueError(
            f"cost_matrix has shape {costs.shape}, but needs a row and a column for each of the "
            f"{len(classes)} classes {classes}. If y may lack a class, as a fold can, give the "
            "costs by label, as {(true, predicted): cost}."
        )
    if not np.isfinite(costs).all():
        raise ValueError("cost_matrix must hold finite numbers.")
    return costs
