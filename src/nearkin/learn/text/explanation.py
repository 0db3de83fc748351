"""The documents and terms behind a prediction."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.sparse as sp

from nearkin.estimators.explanation import Explanation, Explanations
from nearkin.estimators.training_set import RowIds
from nearkin.estimators.voting import get_query_indices
from nearkin.learn.text.model import TextModel
from nearkin.learn.text.space import prepare_centroid_input
from nearkin.search import Neighbors

RankedTerms = list[tuple[str, float]]


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class TextExplanation(Explanation):
    """One document's prediction, and every vote that led to it.

    A class's probability is its neighbours' `vote_shares` plus its entry in `centre_shares`.

    Attributes
    ----------
    prediction : label
    probabilities : ndarray of shape (n_classes,)
    indices, labels, distances : ndarray of shape (n_neighbours,)
        The nearest training documents' positions, classes and cosine distances, nearest first.
    row_ids : ndarray of shape (n_neighbours,)
    documents : list of str
        Their text.
    vote_shares : ndarray of shape (n_neighbours,)
        Their shares of the whole vote. The centres have the rest.
    matched_terms : list of lists of (str, float)
        For each neighbour, the terms it shares with the query and their parts of the similarity,
        largest first. The lists are empty with an encoder.
    centre_shares : ndarray of shape (n_classes,)
        Each class centre's share of the whole vote.
    rival : label
        The class with the next most votes.
    centre_terms : list of (str, float)
        How far each term moves the centres towards the prediction (+) or the rival (-), strongest
        first. Empty with an encoder, or if the centres have no vote.
    centre_lean : float
        How far they lean that way whatever the terms. Without an encoder, it sums with the values
        of `centre_terms` to the logarithm of the ratio between the two centres' shares.
    from_priors : bool
        Whether the class priors answered because no document could vote, as when the query is
        empty or has no known term. There are then no shares.
    """

    probabilities: np.ndarray
    documents: list[str]
    matched_terms: list[RankedTerms]
    centre_shares: np.ndarray
    rival: Any
    centre_terms: RankedTerms
    centre_lean: float
    from_priors: bool


def explain_texts(
    model: TextModel,
    rows: Any,
    tie_break: str,
    documents: list[str],
    terms: list[str],
    row_ids: RowIds,
) -> list[TextExplanation]:
    """Return an explanation for each of `rows`, given the training documents and their terms."""
    votes, classes = model.compute_votes(rows), model.labels.classes
    neighbors, probabilities, predicted = (
        votes.neighbors,
        votes.compute_probabilities(),
        votes.select_classes(tie_break),
    )
    runners_up = np.where(np.arange(len(classes)) == predicted[:, None], -1, probabilities).argmax(
        axis=1
    )
    centre_shares = votes.class_votes * ~votes.from_priors[:, None]
    matched = _find_matched_terms(model, rows, neighbors, terms)
    term_margins, bias_margins = _split_centroid_margins(model, rows, predicted, runners_up, terms)
    return Explanations(
        TextExplanation(
            prediction=classes[predicted[query]],
            probabilities=probabilities[query],
            indices=neighbors.indices[start:end],
            row_ids=row_ids[neighbors.indices[start:end]],
            labels=classes[votes.codes[start:end]],
            distances=neighbors.distances[start:end],
            documents=[documents[row] for row in neighbors.indices[start:end].tolist()],
            vote_shares=votes.document_votes[start:end],
            matched_terms=matched[start:end],
            centre_shares=centre_shares[query],
            rival=classes[runners_up[query]],
            centre_terms=term_margins[query] if centre_shares[query].any() else [],
            centre_lean=float(bias_margins[query]) if centre_shares[query].any() else 0.0,
            from_priors=bool(votes.from_priors[query]),
        )
        for query, (start, end) in enumerate(pairwise(neighbors.offsets.tolist()))
    )


def _find_matched_terms(
    model: TextModel, rows: Any, neighbors: Neighbors, terms: list[str]
) -> list[RankedTerms]:
    """Return, for each neighbor, the shared terms and their parts of the similarity."""
    if not terms:
        return [[] for _ in neighbors.indices]
    products = model.space.transform(rows)[get_query_indices(neighbors)] * model.index.take_rows(
        neighbors.indices
    )
    products.data /= np.repeat(products.sum(axis=1), np.diff(products.indptr))
    return list(_rank_terms(products, terms))


def _split_centroid_margins(
    model: TextModel, rows: Any, towards: np.ndarray, against: np.ndarray, terms: list[str]
) -> tuple[list[RankedTerms], np.ndarray]:
    """Split each row's margin between two centroids' scores into its terms and the biases."""
    centroids, sharpness = model.space.centroids, model.settings.sharpness
    rows, bias_scales = prepare_centroid_input(rows, model.space.term_weights)
    bias_margins = sharpness * bias_scales * (centroids.biases[towards] - centroids.biases[against])
    if not terms:
        return [[] for _ in bias_margins], bias_margins
    term_rows, sizes = centroids.term_rows[rows.indices], np.diff(rows.indptr)
    differences = (
        centroids.coefficients[term_rows, towards.repeat(sizes)]
        - centroids.coefficients[term_rows, against.repeat(sizes)]
    )
    rows.data *= sharpness * differences
    return list(_rank_terms(rows, terms)), bias_margins


def _rank_terms(values: sp.csr_array, terms: list[str]) -> Iterator[RankedTerms]:
    names, weights = [terms[column] for column in values.indices.tolist()], values.data.tolist()
    for start, end in pairwise(values.indptr.tolist()):
        pairs = zip(names[start:end], weights[start:end], strict=True)
        yield sorted(pairs, key=lambda pair: (-abs(pair[1]), pair[0]))
