"""Neighbourhood components analysis (Goldberger et al., 2004), in memory linear in the rows."""

import math
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from sklearn import neighbors
from sklearn.base import clone
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.utils import check_random_state
from sklearn.utils.validation import validate_data

from nearkin.columns import SCALES
from nearkin.estimators.labels import encode_labels
from nearkin.estimators.snapshots import atomic_update
from nearkin.learn.optimization import Adam, compute_soft_loss, create_generator, generate_batches
from nearkin.search.threads import limit_blas_threads

f32 = np.float32
# Up to here the matrix of all pairs takes 2 MB, so scikit-learn's own solver gives its own answer.
MAX_FULL_BATCH_ROWS = 500
_STEPS_PER_ITERATION = 10
_BATCH_SIZE = 256
_REFERENCE_COUNT = 2048
_LEARNING_RATE = 0.1  # relative to the root mean square of the initial coefficients
# A larger floor brings the loss nearer to the expected accuracy, which is scikit-learn's objective.
_PROBABILITY_FLOOR = 0.1
# The initial map is scaled to this mean squared distance from a row to its fifth nearest, less
# that to its nearest, so that a few neighbors share each row's probability.
_INITIAL_CONTRAST = 1.0


class NeighborhoodComponentsAnalysis(neighbors.NeighborhoodComponentsAnalysis):
    """Learn a linear map under which each row's nearest neighbours have its class.

    Up to 500 rows, this is scikit-learn's solver. More rows are learned in batches.

    Parameters
    ----------
    n_components : int, default=None
        The number of output columns. None keeps the number of features.
    init : {"auto", "pca", "lda", "identity", "random"} or ndarray, default="auto"
        The map to start from, as in scikit-learn.
    warm_start : bool, default=False
        Whether a later `fit` starts from `components_`.
    max_iter : int, default=50
        In batches, an iteration is ten gradient steps, and all of them are run.
    tol : float, default=1e-5
        The solver's tolerance. Batches ignore it.
    callback : callable, default=None
        Called after each iteration with the flattened map and the iteration's number.
    verbose : int, default=0
    random_state : int, RandomState or None, default=None
        Seeds the initial map and the batches. With None the batches are the same in every fit.

    Attributes
    ----------
    components_ : ndarray of shape (n_components, n_features)
    n_iter_, n_features_in_, feature_names_in_, random_state_
        As in scikit-learn.
    """

    components_: np.ndarray

    @atomic_update
    def fit(self, X: Any, y: Any) -> Self:
        """Learn `components_`.

        Parameters
        ----------
        X : {array-like, sparse matrix} of shape (n_samples, n_features)
        y : array-like of shape (n_samples,)

        Returns
        -------
        self
        """
        self._validate_params()
        rows, labels = validate_data(self, X, y, accept_sparse="csr", ensure_min_samples=2)
        classes, codes = encode_labels(labels)
        if len(codes) <= MAX_FULL_BATCH_ROWS:
            return super().fit(X, codes)
        self.random_state_ = check_random_state(self.random_state)
        is_warm = self.warm_start and hasattr(self, "components_")
        components = self.components_ if is_warm else self.init
        # scikit-learn checks the parameters' shapes in its own fit, which is instant on two rows.
        init = "identity" if isinstance(components, str) else components
        clone(self).set_params(init=init, callback=None, verbose=0).fit(rows[:2], [0, 1])
        if isinstance(components, str):
            components = self._create_initial_components(rows, codes, len(classes))
        with limit_blas_threads():
            self.components_ = self._descend_gradient(rows, codes, components, is_warm)
        self.n_iter_ = self.max_iter
        return self

    def _create_initial_components(
        self, rows: Any, codes: np.ndarray, class_count: int
    ) -> np.ndarray:
        init, (row_count, feature_count) = self.init, rows.shape
        count = self.n_components or feature_count
        if init == "auto" and count < class_count and not sp.issparse(rows):
            init = "lda"
        elif init == "auto":
            init = "pca" if count < min(feature_count, row_count) else "identity"
        if init == "identity":
            return np.eye(count, feature_count)
        if init == "random":
            return self.random_state_.standard_normal((count, feature_count))
        if init == "pca":
            return PCA(count, random_state=self.random_state_).fit(rows).components_
        return LinearDiscriminantAnalysis(n_components=count).fit(rows, codes).scalings_.T[:count]

    def _descend_gradient(
        self, rows: Any, codes: np.ndarray, components: np.ndarray, is_warm: bool
    ) -> np.ndarray:
        """Return the map after descending the soft nearest-neighbor loss from `components`."""
        # Adam's steps have one size for all coefficients, so it works on standardized columns.
        scaling = SCALES["standard"](rows)
        rows = scaling.apply(rows).astype(f32)
        weights = (components * scaling.scales).T.astype(np.float64, order="C")
        rng = create_generator(0 if self.random_state is None else self.random_state_)
        step_count = self.max_iter * _STEPS_PER_ITERATION
        # The first rows of each batch are its queries, and all of them are references.
        batch_size = min(_REFERENCE_COUNT, len(codes))
        own = np.arange(_BATCH_SIZE)

        def compute_logits(points: np.ndarray) -> np.ndarray:
            """Return the negated squared distances, less a constant for each query."""
            logits = (2 * points[own]) @ points.T
            logits -= np.einsum("ij,ij->i", points, points)
            logits[own, own] = -np.inf
            return logits

        if not is_warm:
            logits = np.sort(
                compute_logits(rows[rng.permutation(len(codes))[:batch_size]] @ weights)
            )
            weights *= math.sqrt(_INITIAL_CONTRAST / ((logits[:, -1] - logits[:, -5]).mean() or 1))
        unit = math.sqrt(np.mean(weights**2)) or 1.0
        parameters = (weights / unit).astype(f32)
        optimizer = Adam(parameters, _LEARNING_RATE / (10 if is_warm else 1), step_count)
        for step, batch in enumerate(generate_batches(len(codes), batch_size, step_count, rng), 1):
            batch_rows = rows[batch]
            points = batch_rows @ (f32(unit) * parameters)
            loss, gradient = compute_soft_loss(
                compute_logits(points), codes[batch[own]], codes[batch], floor=_PROBABILITY_FLOOR
            )
            # Each row of the gradient sums to 0, which removes the query's own term.
            point_gradients = gradient.T @ points[own] - gradient.sum(axis=0)[:, None] * points
            point_gradients[own] += gradient @ points
            optimizer.step(batch_rows.T @ point_gradients * f32(2 * unit))
            if step % _STEPS_PER_ITERATION == 0:
                components = parameters.T * (unit / scaling.scales)
                if self.verbose:
                    print(f"[{type(self).__name__}] step {step} of {step_count}: loss {loss:.4f}")
                if self.callback is not None:
                    self.callback(components.ravel(), step // _STEPS_PER_ITERATION)
        return np.ascontiguousarray(components)
