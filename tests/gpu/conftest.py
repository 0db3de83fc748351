"""These tests need the `gpu` extra: `make test-gpu`. With no GPU, Triton interprets the kernels."""

import os

import pytest
import torch

from tests.search.conftest import plan_steps  # noqa: F401

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def _use_large_tiles_in_the_interpreter(monkeypatch):
    """The interpreter takes as long for a small tile as for a large one."""
    if not torch.cuda.is_available():
        monkeypatch.setattr("nearkin.search.backends.gpu._QUANTIZE_TILE", 128)
        monkeypatch.setattr("nearkin.search.backends.gpu._REFINE_TILE", 512)
