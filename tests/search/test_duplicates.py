import numpy as np
import pytest
from numba import njit

from nearkin.search import Index, Request
from nearkin.search.duplicates import _hash_row, find_distinct_rows, has_many_duplicates
from tests.search.checks import assert_matches_oracle
from tests.search.tables import create_table


def test_distinct_rows_agree_with_numpy():
    rows, _ = create_table("ties", 3000, 0, 5)
    first_indices, inverse = find_distinct_rows(rows)
    assert first_indices.tolist() == sorted(np.unique(rows, axis=0, return_index=True)[1])
    assert np.array_equal(rows[first_indices[inverse]], rows)


def test_binary_rows_do_not_collide():
    @njit
    def hash_all(rows, hashes):
        for number in range(len(rows)):
            hashes[number] = _hash_row(rows[number])

    rows = (np.arange(1 << 16)[:, None] >> np.arange(16) & 1).astype(float)
    hashes = np.empty(len(rows), np.uint64)
    hash_all(rows, hashes)
    assert len(np.unique(hashes >> 24)) == len(rows)


@pytest.mark.parametrize("request_", [Request(3), Request(130, ties=True), Request(radius=1.5)])
def test_a_table_of_copies_gives_the_same_answers(request_):
    rows, queries = create_table("duplicates", 4000, 100, 3)
    assert has_many_duplicates(rows)
    assert_matches_oracle(Index(rows), queries + 0.01, request_, every=5)
    assert_matches_oracle(Index(rows), rows[:100], request_, np.arange(100), every=5)
