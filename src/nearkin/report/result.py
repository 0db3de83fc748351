"""`evaluate_model`, and its result as tables, frames, JSON and a page."""

from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

import polars as pl
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted

from nearkin.display.blocks import format_blocks, render_blocks
from nearkin.estimators.curve import Curve
from nearkin.evaluation import decisions
from nearkin.evaluation.dataset import create_dataset, infer_dependence, set_aside_identifiers
from nearkin.evaluation.protocols import ProtocolChoice, choose_protocol
from nearkin.evaluation.scores import ClassificationScores
from nearkin.evaluation.study import find_curve, run_study
from nearkin.evaluation.validation import Evaluation, Recipe
from nearkin.io.output import PathLike, check_output, replace_atomically
from nearkin.report import frames, summary


def evaluate_model(
    model: Any,
    X: Any,
    y: Any,
    *,
    X_test: Any = None,
    y_test: Any = None,
    holdout: float | None = None,
    folds: int | None = None,
    leave_one_out: bool = False,
    on_training: bool = False,
    prefit: bool = False,
    groups: Any = None,
    timestamps: Any = None,
    row_ids: Any = None,
    n_neighbors: Any = None,
    cost_matrix: Any = None,
    coverage: float | None = None,
    random_state: int = 0,
) -> "EvaluationResult":
    """Measure how well a model predicts rows that it has not seen, as `nearkin evaluate` does.

    Copies of the model are fitted inside each split, so `model` itself does not change. By default
    a kNN with fixed settings is scored by leave-one-out, and any other model by five folds.

    Parameters
    ----------
    model : classifier or regressor
        Any scikit-learn estimator with one output, pipelines included.
    X : frame, array-like, sparse matrix or list of documents
    y : array-like of shape (n_samples,) or str
        The target, or the name of its column in `X`.
    X_test, y_test : default=None
        Fit on `X`, and score these rows.
    holdout : float, default=None
        Score this fraction of the rows, shuffled and stratified.
    folds : int, default=None
        Cross-validate with this many folds.
    leave_one_out : bool, default=False
        Score each row, or each group, against all the others.
    on_training : bool, default=False
        Score the rows that were fitted, which is optimistic.
    prefit : bool, default=False
        Score the fitted `model` on `X` as it is.
    groups : array-like of shape (n_samples,) or str, default=None
        Rows of one group are held out together. A string names a column, which is then no feature.
    timestamps : array-like of shape (n_samples,), str or False, default=None
        Score later rows from earlier ones. None does so, with a notice, if a date column orders
        serially correlated targets. False never does.
    row_ids : array-like of shape (n_samples,) or str, default=None
        The rows' names, for the report and `to_frame("rows")`. A string is as in `groups`.
    n_neighbors : array-like of int, default=None
        Also score each of these values of k, as the result's `curve`.
    cost_matrix : dict or array-like of shape (n_classes, n_classes), default=None
        Predict the class of least expected cost, and compare with ignoring the costs. A dict is
        {(actual, predicted): cost}, in which any other error costs 1.
    coverage : float, default=None
        Calibrate on a quarter of each split's training rows, and score label sets or intervals.
    random_state : int, default=0
        Seeds the splits.

    Returns
    -------
    result : EvaluationResult
    """
    if (
        not hasattr(model, "fit")
        or isinstance(model, type)
        or not (is_classifier(model) or is_regressor(model))
    ):
        raise ValueError(f"model must be a classifier or a regressor, not {model!r:.60}.")
    if get_tags(model).input_tags.pairwise:
        raise ValueError("evaluate_model needs rows of features, not a precomputed matrix.")
    given = {
        "X_test": X_test is not None,
        "holdout": holdout is not None,
        "folds": folds is not None,
        "leave_one_out": leave_one_out,
        "on_training": on_training,
        "prefit": prefit,
    }
    if len(chosen := [name for name, is_given in given.items() if is_given]) > 1:
        raise ValueError(f"{' and '.join(chosen)} each say which rows to score. Choose one.")
    if folds is not None and not (isinstance(folds, Integral) and folds >= 2):
        raise ValueError(f"folds must be an integer from 2 up, not {folds!r}.")
    if prefit:
        check_is_fitted(model)
    dataset, train_count = create_dataset(
        model, X, y, X_test, y_test, groups, timestamps, row_ids, is_fitted=prefit
    )
    subject = None
    if prefit:
        recipe, train_count = Recipe(model, is_fitted=True), 0
    else:
        left_out: dict[str, Any] = {}
        if getattr(model, "drop_identifiers", False):  # decided once, from all the training rows
            dataset, left_out = set_aside_identifiers(dataset, train_count)
            model = clone(model).set_params(drop_identifiers=False)
        dataset, subject = infer_dependence(dataset, train_count, left_out, timestamps is None)
        recipe = Recipe.create(model)
    if coverage is not None:
        decisions.check_coverage(model, coverage)
    costs = None if cost_matrix is None else decisions.check_cost_matrix(cost_matrix, dataset)
    recipe = recipe._replace(costs=costs, coverage=coverage, seed=random_state)
    has_test_rows = prefit or X_test is not None
    choice = ProtocolChoice(
        train_count if has_test_rows else None,
        holdout,
        folds,
        leave_one_out,
        on_training,
        random_state,
    )
    protocol = choose_protocol(dataset, choice, recipe.allows_single_search)
    return EvaluationResult(run_study(recipe, dataset, choice, protocol, subject, n_neighbors))


class EvaluationResult:
    """The result of `evaluate_model`. It prints as tables, in a notebook too.

    Attributes
    ----------
    model : estimator
        Fitted on all the rows or, if there is a single split, on its training rows.
    rows : ndarray of shape (n_scored,)
        The indices of the scored rows in `X` or `X_test`, ascending.
    actual, predicted : ndarray of shape (n_scored,)
    accuracy, balanced_accuracy, auc : float
        For a classifier. A regressor has `rmse`, `mae` and `r2`.
    interval : (float, float)
        The 95% confidence interval of the accuracy or the RMSE.
    classes, error_rates, precision, recall, f1 : ndarray of shape (n_classes,)
    confusion : ndarray of shape (n_classes, n_classes)
        Row counts by actual class and predicted class.
    curve : Curve or None
        The scores of `n_neighbors`, or else the model's `curve_` or its leave-one-out curve.
    """

    def __init__(self, evaluation: Evaluation) -> None:
        self._evaluation = evaluation
        self.model = evaluation.model
        self.rows = evaluation.dataset.row_numbers[evaluation.rows]
        self.actual = evaluation.actual
        self.predicted = evaluation.outcome.predicted

    def _list_score_names(self) -> tuple[str, ...]:
        if not isinstance(self._evaluation.outcome.scores, ClassificationScores):
            return "interval", "rmse", "mae", "r2"
        by_class = "classes", "error_rates", "precision", "recall", "f1", "confusion"
        return "interval", "accuracy", "balanced_accuracy", "auc", *by_class

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._list_score_names():
            raise AttributeError(f"This EvaluationResult has no attribute {name!r}.")
        return getattr(self._evaluation.outcome.scores, name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._list_score_names()]

    @cached_property
    def curve(self) -> Curve | None:
        return find_curve(self._evaluation)

    def to_dict(self) -> dict[str, Any]:
        """Return the object that `nearkin evaluate --json` prints."""
        return summary.convert_to_json(self._evaluation)

    def to_frame(self, table: str = "scores") -> pl.DataFrame:
        """Return one table as a Polars frame: "scores", "classes", "confusion" or "rows"."""
        if table not in frames.TABLES:
            raise ValueError(f"table must be one of {', '.join(frames.TABLES)}, not {table!r}.")
        return frames.TABLES[table](self._evaluation)

    def to_html(self, path: PathLike | None = None, *, source: str = "") -> str | None:
        """Write the report as one page, or return it if `path` is None. `source` names the data."""
        from nearkin.report.page import render_page  # Matplotlib is slow to import

        if path is None:
            return render_page(self._evaluation, source)
        check_output(path, content="web page")
        page = render_page(self._evaluation, source).encode()
        with replace_atomically(path) as temporary:
            temporary.write_bytes(page)
        return None

    def save_charts(self, directory: PathLike, format: str = "png") -> list[Path]:
        """Write each of the report's charts as a "png" or "svg" file, and return their paths."""
        from nearkin.report.charts import save_charts

        return save_charts(self._evaluation, directory, format)

    def __repr__(self) -> str:
        return format_blocks(summary.list_blocks(self._evaluation))

    def _repr_html_(self) -> str:
        return render_blocks(summary.list_blocks(self._evaluation))
