"""Tensors as input on the CPU. These tests are here because only this environment has PyTorch."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from nearkin import KNeighborsClassifier
from nearkin.columns import as_table


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_tensors_are_rows(dtype):
    steps = np.arange(60)
    rows = np.column_stack([steps, steps % 2]) / 4
    tensor = torch.tensor(rows, dtype=dtype, requires_grad=True)
    assert_array_equal(as_table(tensor).values, rows)
    assert_array_equal(as_table({"v": tensor, "x": steps}).get_column(0).to_list(), rows)
    assert_array_equal(KNeighborsClassifier(1).fit(tensor, steps % 3).predict(tensor), steps % 3)
