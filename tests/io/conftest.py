import logging

import pytest


@pytest.fixture
def write(tmp_path):
    """Return a function that saves text or bytes in a new file, and returns its path."""

    def save(content, name="data.csv", encoding="utf-8"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return path

    return save


@pytest.fixture
def log(caplog, monkeypatch):
    """Capture the log, whatever an earlier run of the command line did to the logger."""
    monkeypatch.setattr(logging.getLogger("nearkin"), "propagate", True)
    caplog.set_level(logging.INFO, logger="nearkin")
    return caplog


@pytest.fixture
def small_blocks(monkeypatch):
    """Make a short file span many batches."""
    monkeypatch.setattr("nearkin.io.sources.BLOCK_BYTES", 256)
    monkeypatch.setattr("nearkin.io.formats.parquet.BATCH_SIZE", 1)
