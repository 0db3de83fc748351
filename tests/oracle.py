"""A slow, obvious kNN to test against. It imports nothing from nearkin."""

import itertools
import math
from fractions import Fraction

import numpy as np


def sum_in_order(terms):
    """Sum along the last axis in the documented order: eight running sums, then the tail."""
    whole = terms.shape[-1] // 8 * 8
    lanes = np.zeros((*terms.shape[:-1], 8))
    for start in range(0, whole, 8):
        lanes = lanes + terms[..., start : start + 8]
    while lanes.shape[-1] > 1:
        lanes = lanes[..., 0::2] + lanes[..., 1::2]
    total = lanes[..., 0]
    for column in range(whole, terms.shape[-1]):
        total = total + terms[..., column]
    return total


def euclidean(rows, query):
    """A sum of squares that may have underflowed is computed again, scaled by a power of two."""
    differences = rows - query
    squares = sum_in_order(differences * differences)
    distances = np.sqrt(squares)
    scaled = differences[squares < 1e-290] * 2.0**600
    distances[squares < 1e-290] = np.sqrt(sum_in_order(scaled * scaled)) / 2.0**600
    return distances


def manhattan(rows, query):
    return sum_in_order(np.abs(rows - query))


def find_neighbors(rows, query, k=0, radius=np.inf, ties=False, exclude=None, metric=euclidean):
    """Return one query's (distances, row numbers), ordered by both."""
    distances = metric(np.asarray(rows, np.float64), np.asarray(query, np.float64))
    order = np.argsort(distances, kind="stable")
    order = order[(order != exclude) & (distances[order] <= radius)]
    if len(order) > k > 0:
        order = order[distances[order] <= distances[order[k - 1]]] if ties else order[:k]
    return distances[order], order


def kneighbors(rows, queries, k, metric=euclidean):
    """Return (distances, row numbers), each of shape (queries, k)."""
    rows = np.asarray(rows, np.float64)
    distances, numbers = zip(
        *(find_neighbors(rows, q, k, metric=metric) for q in queries), strict=True
    )
    return np.array(distances), np.array(numbers)


def inner_product(rows, query):
    return 0.0 - sum_in_order(rows * query)


def cosine(rows, query):
    squares = sum_in_order(rows * rows) * sum_in_order(query * query)
    cosines = sum_in_order(rows * query) / np.sqrt(np.where(squares > 0, squares, 1))
    return np.clip(1 - cosines, 0, 2)


def nan_euclidean(rows, query):
    differences = rows - query
    shared = np.where(
        np.isnan(differences).all(axis=1), np.nan, (~np.isnan(differences)).sum(axis=1)
    )
    return np.sqrt(
        sum_in_order(np.nan_to_num(differences * differences)) * (rows.shape[1] / shared)
    )


def gower(rows, query, categorical=False):
    ranges = np.nanmax(rows, axis=0) - np.nanmin(rows, axis=0)
    differences, matched = np.abs(rows - query), categorical | (ranges == 0)
    shared = np.where(
        np.isnan(differences).all(axis=1), np.nan, (~np.isnan(differences)).sum(axis=1)
    )
    shares = np.where(matched, differences > 0, differences / np.where(matched, 1, ranges))
    return sum_in_order(np.nan_to_num(shares)) / shared


def dtw(first, second, window=1.0):
    """The distance between two series of shape (steps,) or (channels, steps)."""
    first, second = (np.atleast_2d(series).T.astype(float).tolist() for series in (first, second))
    if isinstance(window, float):
        window = math.ceil(Fraction(str(window)) * max(len(first), len(second)))
    surplus = len(second) - len(first)
    cells = {(-1, -1): 0.0}
    for i, j in itertools.product(range(len(first)), range(len(second))):
        if min(surplus, 0) - window <= j - i <= max(surplus, 0) + window:
            cost = 0.0
            for a, b in zip(first[i], second[j], strict=True):
                cost += (a - b) * (a - b)
            predecessors = (i - 1, j - 1), (i - 1, j), (i, j - 1)
            cells[i, j] = cost + min(cells.get(cell, math.inf) for cell in predecessors)
    return math.sqrt(cells[len(first) - 1, len(second) - 1])
