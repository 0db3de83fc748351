"""The text classifier's scikit-learn interface."""

import os
import sys
from collections.abc import Iterable, Mapping, Set
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import narwhals as nw
import numpy as np
from sklearn.utils import Tags, column_or_1d
from sklearn.utils.validation import check_is_fitted

from nearkin.estimators.base import RECALL_CONSTRAINTS, Constraints, Search
from nearkin.estimators.conformal import LabelSetMixin, TargetSearch
from nearkin.estimators.labels import Labels, LabelScoreMixin
from nearkin.estimators.novelty import THRESHOLD_CONSTRAINTS, NoveltyQuery
from nearkin.estimators.sklearn_internals import AutoRequestMixin, Interval, StrOptions
from nearkin.estimators.snapshots import atomic_update, snapshot_query
from nearkin.estimators.training_set import RowIds
from nearkin.estimators.validation import check_parameters, check_targets
from nearkin.estimators.voting import SCALE_FREE_RULES, TIE_BREAKS, Weights
from nearkin.learn.optimization import create_generator
from nearkin.learn.splitting import encode_groups, encode_timestamps
from nearkin.learn.text.encoders import (
    Encoder,
    EncoderSettings,
    embed_documents,
    read_encoder_settings,
    resolve_encoder_path,
)
from nearkin.learn.text.explanation import RankedTerms, TextExplanation, explain_texts
from nearkin.learn.text.model import TextModel, TextVotes, VoteSettings, compute_class_totals
from nearkin.learn.text.selection import (
    create_label_objective,
    get_default_settings,
    select_vote_settings,
)
from nearkin.learn.text.space import TextSpace
from nearkin.learn.text.terms import Vocabulary
from nearkin.learn.tuning import Curve
from nearkin.search import Index, Request, exclude_own_rows
from nearkin.search.threads import get_thread_count

# Small classes lack most forms of their words, so word prefixes become terms too. In larger classes
# prefixes only slow the search, and in a handful of documents they match by accident.
_SMALL_CLASS_SIZE, _MIN_PREFIX_DOCUMENTS = 50, 30


class TextClassifier(AutoRequestMixin, LabelScoreMixin, LabelSetMixin):
    """Classify strings, in any script, by their nearest documents and the class centres.

    Documents are compared by the cosine of their TF-IDF rows, with term weights learned from the
    labels. The k nearest share the vote with one learned centre per class. Whatever is left as
    None is chosen on held-out documents. A document with no known term gets the class priors.

    Parameters
    ----------
    n_neighbors : int, default=None
        If it is given, those documents alone vote, unless `centre_share` is given too.
    weights : str or float, default=None
        The documents' vote rule or a power of 1/distance, as in `KNeighborsClassifier`.
    centre_share : float from 0 to 1, default=None
        The part of the vote that the class centres cast.
    encoder : str, path or callable, default=None
        Compare sentence embeddings instead of terms. Give a directory that holds an ONNX model and
        its tokenizer.json, the name of such a model on the Hugging Face Hub, which is downloaded
        once, or a function from a list of strings to an array of shape (n_documents, n_dimensions).
    tie_break : {"nearest", "lowest"}, default="nearest"
    class_weight : "balanced" or dict, default=None
        As in `KNeighborsClassifier`. It weighs the centres' training and the priors too.
    novelty_threshold, outlier_label
        As in `KNeighborsClassifier`.
    random_state : int, RandomState or None, default=0
        Seeds the folds and the order of the gradient steps.
    n_jobs : int, default=None
        The number of threads. None uses every core.
    target_recall : float, default=None
        As in `NearestNeighbors`. It speeds up the embeddings of an `encoder`. Terms are searched
        exactly.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    n_neighbors_, weights_, centre_share_
        The settings in use.
    curve_ : Curve or None
        Held-out scores of the documents' vote, for each k and rule. None if nothing was tuned.
    documents_ : list of str
        The training documents, which the model keeps for `explain` and `partial_fit`.
    encoder_ : str, callable or None
        The encoder in use, a directory as its absolute path. Set it if the directory moves.
    n_samples_fit_ : int
    row_ids_ : ndarray of shape (n_samples_fit_,)
        The id of each training document.
    terms_ : list of str
        The columns of `transform`. Empty with an encoder.
    term_weights_ : ndarray of shape (n_terms,)
    """

    _parameter_constraints: ClassVar[Constraints] = {
        "n_neighbors": [Interval(Integral, 1, None, closed="left"), None],
        "weights": [
            StrOptions(set(SCALE_FREE_RULES)),
            Interval(Real, 0, None, closed="left"),
            None,
        ],
        "centre_share": [Interval(Real, 0, 1, closed="both"), None],
        "encoder": [str, os.PathLike, callable, None],
        "tie_break": [StrOptions(set(TIE_BREAKS))],
        "class_weight": [StrOptions({"balanced"}), dict, None],
        "random_state": ["random_state"],
        "n_jobs": [Integral, None],
        **RECALL_CONSTRAINTS,
        **THRESHOLD_CONSTRAINTS,
    }
    documents_: list[str]
    encoder_: Encoder | None
    curve_: Curve | None
    _labels: Labels
    _row_ids: RowIds
    _groups: np.ndarray | None
    _time_steps: np.ndarray | None
    _encoder_settings: EncoderSettings | None
    _tuned_count: int  # how many documents there were when the vote settings were chosen
    # These are None while no document has a term or an embedding.
    _index: Index | None
    _space: TextSpace | None
    _vocabulary: Vocabulary | None  # also None with an encoder
    _vote_settings: VoteSettings

    def __init__(
        self,
        n_neighbors: int | None = None,
        *,
        weights: Weights = None,
        centre_share: float | None = None,
        encoder: Encoder | None = None,
        tie_break: str = "nearest",
        class_weight: Any = None,
        novelty_threshold: float | None = None,
        outlier_label: Any = None,
        random_state: Any = 0,
        n_jobs: int | None = None,
        target_recall: float | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.weights = weights
        self.centre_share = centre_share
        self.encoder = encoder
        self.tie_break = tie_break
        self.class_weight = class_weight
        self.novelty_threshold = novelty_threshold
        self.outlier_label = outlier_label
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.target_recall = target_recall

    @atomic_update
    def fit(
        self, X: Any, y: Any, groups: Any = None, timestamps: Any = None, *, row_ids: Any = None
    ) -> Self:
        """Learn the terms, their weights and the centres, and choose the settings left as None.

        Parameters
        ----------
        X : sequence, series or one-column table of str, of shape (n_documents,)
            A missing value counts as an empty document.
        y : array-like of shape (n_documents,)
        groups : array-like of shape (n_documents,), default=None
            Documents of one group, such as one author's, are held out together.
        timestamps : array-like of shape (n_documents,), default=None
            Dates or numbers. Validation then predicts later documents from earlier ones.
        row_ids : array-like of int or str, of shape (n_documents,), default=None
            A distinct, stable id for each document. None numbers them in order of arrival.

        Returns
        -------
        self
        """
        documents, labels = self._check_batch(X, y, None, allow_empty=row_ids is not None)
        self._start_model(documents, labels, row_ids)
        self._groups = encode_groups(groups, len(documents))
        self._time_steps = encode_timestamps(timestamps, len(documents))
        self._learn_model(self._embed_batch(documents))
        if documents and self._index is None:
            cause = (
                "No document holds a word" if self.encoder is None else "Every document is blank"
            )
            raise ValueError(f"{cause}. Check that X is the column of text.")
        return self

    @atomic_update
    def partial_fit(self, X: Any, y: Any, classes: Any = None, *, row_ids: Any = None) -> Self:
        """Add documents, with their new terms and classes.

        Term weights and centres are learned afresh from all the documents, so add them in
        batches. The settings are chosen again each time the documents have doubled.

        Parameters
        ----------
        X, y
            As in `fit`.
        classes : array-like, default=None
            Classes that keep a column in `predict_proba` even while they have no documents.
        row_ids : array-like of int or str, default=None
            As in `KNeighborsClassifier.partial_fit`: a known id replaces that document.

        Returns
        -------
        self
        """
        documents, labels = self._check_batch(X, y, classes, allow_empty=True)
        if not self.__sklearn_is_fitted__():
            self._start_model(documents, labels, row_ids)
            return self._learn_model(self._embed_batch(documents))
        self._row_ids, replaced = self._row_ids.append(row_ids, len(documents))
        self._labels = self._labels.append(labels)
        embeddings = self._embed_batch(documents)
        if embeddings is not None and self._index is not None:
            embeddings = np.vstack([self._index.rows, embeddings])
        elif embeddings is not None:  # every earlier document is blank
            embeddings = np.pad(embeddings, [(len(self.documents_), 0), (0, 0)])
        self.documents_ = self.documents_ + documents
        # Each added document is a group of its own, and later than all before it.
        self._groups = _append_new_codes(self._groups, len(documents))
        self._time_steps = _append_new_codes(self._time_steps, len(documents))
        return self._learn_without(replaced, embeddings)

    @atomic_update
    def remove(self, indices: Any = None, *, row_ids: Any = None) -> Self:
        """Remove documents, and learn the terms, weights and centres afresh from the rest.

        Parameters
        ----------
        indices, row_ids
            As in `KNeighborsClassifier.remove`.

        Returns
        -------
        self
        """
        check_is_fitted(self)
        indices = self._row_ids.select(indices, row_ids)
        if not len(indices):
            return self
        embeddings = None if self.encoder_ is None or self._index is None else self._index.rows
        return self._learn_without(indices, embeddings)

    def _check_batch(
        self, X: Any, y: Any, classes: Any, *, allow_empty: bool
    ) -> tuple[list[str], Labels]:
        check_parameters(self)
        documents = check_documents(X, allow_empty=allow_empty)
        y = check_targets(self, y, len(documents))
        return documents, Labels.encode(column_or_1d(y, warn=True), classes)

    def _start_model(self, documents: list[str], labels: Labels, row_ids: Any) -> None:
        self.documents_ = documents
        self._labels = labels
        self._row_ids = RowIds.create(row_ids, len(documents))
        self.encoder_ = resolve_encoder_path(self.encoder)
        self._encoder_settings = read_encoder_settings(self.encoder_)
        self._groups = self._time_steps = self._index = None
        self._tuned_count = 0

    def _embed_batch(self, documents: list[str]) -> np.ndarray | None:
        """Return the documents' embeddings, or None without an encoder."""
        if self.encoder_ is None:
            return None
        dimension_count = 0 if self._index is None else self._index.feature_count
        thread_count = get_thread_count(self.n_jobs)
        return embed_documents(
            self.encoder_, documents, thread_count, dimension_count, self._encoder_settings
        )

    def _learn_without(self, indices: np.ndarray, embeddings: np.ndarray | None) -> Self:
        """Remove the documents at these sorted indices, if any, and learn from the rest."""
        if len(indices):
            kept = np.delete(np.arange(len(self.documents_)), indices)
            self.documents_ = [self.documents_[index] for index in kept.tolist()]
            self._labels = self._labels.remove(indices)
            self._row_ids = self._row_ids.remove(indices)
            self._groups, self._time_steps, embeddings = (
                None if array is None else array[kept]
                for array in (self._groups, self._time_steps, embeddings)
            )
            self._tuned_count = min(self._tuned_count, len(kept))
        return self._learn_model(embeddings)

    def _learn_model(self, embeddings: np.ndarray | None) -> Self:
        """Learn everything that follows from the documents, their labels and any embeddings."""
        documents, self._calibration = self.documents_, None
        if self.class_weight is not None:
            self._labels = self._labels.with_class_weights(self.class_weight, None)
            if documents and not compute_class_totals(self._labels).any():
                raise ValueError("class_weight is 0 for every document. Give some class a weight.")
        fraction = 0.0 if self.n_neighbors and self.centre_share is None else self.centre_share
        given = self.n_neighbors and int(self.n_neighbors), self.weights, fraction
        rows, class_count = embeddings, int(np.count_nonzero(self._labels.counts))
        has_prefixes = _MIN_PREFIX_DOCUMENTS <= len(documents) < _SMALL_CLASS_SIZE * class_count
        self._index = self._space = self._vocabulary = None
        if (
            self.encoder_ is None
            and documents
            and (vocabulary := Vocabulary.build(documents, has_prefixes)).terms
        ):
            self._vocabulary = vocabulary
            rows = vocabulary.compute_frequencies(documents, get_thread_count(self.n_jobs))
        if rows is None or 0 in rows.shape:
            self._vote_settings = get_default_settings(given, 1)
            self.curve_ = None
            self._tuned_count = 0
            return self
        final_rng, tuning_rng = create_generator(self.random_state).spawn(2)
        if len(documents) >= 2 * self._tuned_count:
            self._vote_settings, self.curve_ = select_vote_settings(
                rows, self._labels, self._groups, given, tuning_rng, self.n_jobs, self._time_steps
            )
            self._tuned_count = len(documents)
        self._space = TextSpace.learn(rows, create_label_objective(self._labels), final_rng)
        self._index = Index(self._space.transform(rows), "cosine", n_jobs=self.n_jobs)
        self._prepare_index()
        return self

    def _prepare_index(self) -> None:
        """Build and calibrate what `target_recall` needs."""
        if self.target_recall is not None and getattr(self, "_index", None) is not None:
            index, space = self._get_learned_parts()
            index.prepare_search(Request(self._vote_settings.k, space.max_distance))

    def _get_learned_parts(self) -> tuple[Index, TextSpace]:
        if "_index" not in vars(self):
            check_is_fitted(self)
        if self._index is None or self._space is None:
            raise ValueError("The model holds no document with a word. Add some with partial_fit.")
        # set_params may have changed these since the fit.
        index = self._index.with_resources(self.n_jobs).with_target_recall(self.target_recall)
        return index, self._space

    def _vectorize_queries(self, X: Any) -> Any:
        """Return term frequencies or embeddings."""
        documents = check_documents(X)
        if self._vocabulary is None:
            return self._embed_batch(documents)
        return self._vocabulary.compute_frequencies(documents, get_thread_count(self.n_jobs))

    def _prepare_novelty_query(self, X: Any) -> NoveltyQuery:
        space = self._get_learned_parts()[1]
        assert self._index is not None
        query = NoveltyQuery(self._index, None, lambda: self._labels.codes)
        if X is None:
            return query
        documents = check_documents(X)
        rows = self._vectorize_queries(documents)
        if self._vocabulary is None:
            known_fractions = rows.any(axis=1).astype(np.float64)
        else:
            unknown_counts = self._vocabulary.count_unknown_terms(documents)
            known_fractions = space.compute_known_fractions(rows, unknown_counts)

        def count_unknown_terms(distances: np.ndarray) -> np.ndarray:
            adjusted = distances + (1 - known_fractions) * (1 - distances)
            return np.where(known_fractions > 0, adjusted, np.inf)

        return query._replace(queries=space.transform(rows), adjust=count_unknown_terms)

    def _prepare_target_search(self, X: Any) -> TargetSearch:
        return TargetSearch(self._get_learned_parts()[0], self.transform(X), self._labels.row_codes)

    def _prepare_model(self, row_filter: Any, row_ids: Any) -> TextModel:
        index, space = self._get_learned_parts()
        row_filter, allowed_count = self._row_ids.build_filter(row_filter, row_ids)
        labels, k = self._labels, self._vote_settings.k
        if row_filter is not None:
            allowed = row_filter.indices if row_filter.mask is None else row_filter.mask
            counts = np.bincount(labels.codes[allowed], minlength=len(labels.classes))
            labels = labels._replace(counts=counts)
            if not compute_class_totals(labels).any():
                raise ValueError("No document of non-zero weight passes row_filter or row_ids.")
        if row_filter is not None or self.n_neighbors is None:  # a chosen k follows removals
            k = min(k, allowed_count)
        k = Search(index, None).check_k(k)
        return TextModel(index, labels, space, self._vote_settings._replace(k=k), row_filter)

    @snapshot_query
    def predict(self, X: Any, *, row_filter: Any = None, row_ids: Any = None) -> np.ndarray:
        """Predict each document's class.

        Parameters
        ----------
        X
            As in `fit`.
        row_filter, row_ids
            As in `KNeighborsClassifier.predict`. Only the centres of the allowed documents' classes
            vote. Term weights and centres stay those learned from all the documents.

        Returns
        -------
        y : ndarray of shape (n_documents,)
        """
        model = self._prepare_model(row_filter, row_ids)
        documents = check_documents(X)
        rows = self._vectorize_queries(documents)
        codes = model.aggregate_votes(rows, lambda votes: votes.select_classes(self.tie_break))
        return self._label_novel_rows(documents, self.classes_[codes])

    @snapshot_query
    def predict_proba(self, X: Any, *, row_filter: Any = None, row_ids: Any = None) -> np.ndarray:
        """Return each class's share of the vote, of shape (n_documents, n_classes).

        The arguments are those of `predict`.
        """
        model = self._prepare_model(row_filter, row_ids)
        return model.aggregate_votes(self._vectorize_queries(X), TextVotes.compute_probabilities)

    @snapshot_query
    def explain(
        self, X: Any, *, row_filter: Any = None, row_ids: Any = None
    ) -> list[TextExplanation]:
        """Return, for each document, the neighbours, terms and centres behind its prediction.

        The arguments are those of `predict`.
        """
        model = self._prepare_model(row_filter, row_ids)
        rows = self._vectorize_queries(X)
        return explain_texts(
            model, rows, self.tie_break, self.documents_, self.terms_, self._row_ids
        )

    @snapshot_query
    def kneighbors(
        self,
        X: Any = None,
        n_neighbors: int | None = None,
        return_distance: bool = True,
        *,
        row_filter: Any = None,
        row_ids: Any = None,
    ) -> Any:
        """Find each document's nearest training documents, by cosine distance.

        One that shares no term with the query is at distance 1.

        Parameters
        ----------
        X : as in `fit`, default=None
            None asks about every training document, leaving out the document itself.
        n_neighbors : int, default=None
            How many to find. None uses `n_neighbors_`.
        return_distance, row_filter, row_ids
            As in `NearestNeighbors.kneighbors`.

        Returns
        -------
        distances : ndarray of shape (n_documents, n_neighbors)
            Only with `return_distance`.
        indices : ndarray of shape (n_documents, n_neighbors)
            Positions in `documents_`.
        """
        index, space = self._get_learned_parts()
        row_filter, allowed_count = self._row_ids.build_filter(row_filter, row_ids)
        search = Search(index, None, row_filter, X is None, row_filter and allowed_count)
        if n_neighbors is None:
            n_neighbors = self.n_neighbors or max(
                1, min(self.n_neighbors_, len(index) - (X is None))
            )
        k = search.check_k(n_neighbors)
        if X is None:
            row_filter = exclude_own_rows(np.arange(len(index))) & row_filter
        queries = index.rows if X is None else space.transform(self._vectorize_queries(X))
        distances, indices = index.find_nearest(queries, k, row_filter)
        return (distances, indices) if return_distance else indices

    @snapshot_query
    def measure_recall(self, X: Any, *, row_filter: Any = None, row_ids: Any = None) -> float:
        """Return the fraction of the queries' true neighbours that this model finds.

        The arguments are those of `predict`. See `NearestNeighbors.measure_recall`.
        """
        model = self._prepare_model(row_filter, row_ids)
        request = Request(model.settings.k, model.space.max_distance)
        return model.index.measure_recall(self.transform(X), request, model.row_filter)

    def set_output(self, *, transform: str | None = None) -> Self:
        """Do nothing, since `transform` may be sparse. `Pipeline.set_output` calls this."""
        return self

    @snapshot_query
    def transform(self, X: Any) -> Any:
        """Return the unit rows that are searched: sparse (n_documents, n_terms), or embeddings."""
        _, space = self._get_learned_parts()
        return space.transform(self._vectorize_queries(X))

    @snapshot_query
    def top_terms(self, n: int = 10) -> dict[Any, RankedTerms]:
        """Return, for each class, the `n` terms that weigh most in its centre, with their weights.

        Word prefixes are left out. The lists are empty with an encoder.
        """
        centroids = self._get_learned_parts()[1].centroids
        terms = self.terms_
        is_whole = np.array([term[-1] != "*" or not term[0].isalnum() for term in terms], bool)
        top_terms = {}
        for label, centroid in zip(self.classes_.tolist(), centroids.coefficients.T, strict=True):
            weights = centroid[centroids.term_rows[: len(terms)]] * is_whole
            best = np.argsort(-weights, kind="stable")[:n]
            top_terms[label] = [
                (terms[term], float(weights[term])) for term in best if weights[term] > 0
            ]
        return top_terms

    @property
    def classes_(self) -> np.ndarray:
        return self._labels.classes

    @property
    def n_neighbors_(self) -> int:
        return self._vote_settings.k

    @property
    def weights_(self) -> Weights:
        return self._vote_settings.weights

    @property
    def centre_share_(self) -> float:
        return self._vote_settings.centroid_fraction

    @property
    def n_samples_fit_(self) -> int:
        return len(self.documents_)

    @property
    def row_ids_(self) -> np.ndarray:
        return self._row_ids.to_array()

    @property
    def terms_(self) -> list[str]:
        vocabulary = self._vocabulary
        return [] if vocabulary is None else vocabulary.terms

    @property
    def term_weights_(self) -> np.ndarray:
        space = self._space
        if space is None or space.term_weights is None:
            return np.empty(0, np.float32)
        return space.term_weights.learned

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_labels")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.string, tags.input_tags.one_d_array = True, True
        tags.input_tags.two_d_array = False
        return tags


def _append_new_codes(codes: np.ndarray | None, count: int) -> np.ndarray | None:
    return None if codes is None else np.append(codes, codes.max(initial=-1) + 1 + np.arange(count))


def check_documents(X: Any, *, allow_empty: bool = False) -> list[str]:
    """Return the strings of a sequence, series or one-column table. A missing one is empty."""
    values = _list_values(X)
    if not values and not allow_empty:
        raise ValueError("There are no documents. Give at least one string.")
    return [
        value if type(value) is str else _convert_document(value, row)
        for row, value in enumerate(values)
    ]


def _list_values(X: Any) -> list[Any]:
    if len(getattr(X, "shape", ())) == 2:
        if X.shape[1] != 1:
            raise ValueError(f"X has {X.shape[1]} columns. Give only the one that holds the text.")
        X = nw.from_native(X, eager_only=True, pass_through=True)[:, 0]
    elif isinstance(X, str | bytes | Mapping | Set) or not isinstance(X, Iterable):
        raise ValueError(
            f"Expected a list of strings, one for each document, not one {type(X).__name__}."
        )
    X = nw.from_native(X, series_only=True, pass_through=True)
    return X.to_list() if isinstance(X, nw.Series) else list(X)


def _convert_document(value: Any, row: int) -> str:
    if isinstance(value, str):
        return str(value)
    is_nan = isinstance(value, float | np.floating) and np.isnan(value)
    if value is None or is_nan or value is getattr(sys.modules.get("pandas"), "NA", None):
        return ""
    raise ValueError(
        f"Document {row} is of type {type(value).__name__}, not a string. Convert it to one."
    )
