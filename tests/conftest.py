import os
from pathlib import Path

import pytest

from benchmarks.harness import DATA

# A socket timeout must fit in an int32 of milliseconds; a larger one raises OverflowError.
os.environ["HF_HUB_ETAG_TIMEOUT"] = str(
    min(int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 10)), 1_500_000)
)
# Otherwise a test of a back end that is not compiled yet would pass on brute force.
os.environ["NEARKIN_BACKGROUND_COMPILE"] = "0"


@pytest.fixture(scope="session")
def data_file():
    """Return a function from a file name to its path in the public data directory."""

    def find(name):
        if not (DATA / name).exists():
            pytest.skip(f"{name} is not in the data directory; set NEARKIN_DATA")
        return DATA / name

    return find


@pytest.fixture(scope="session")
def inputs():
    """The directory of small synthetic files, each saved in an awkward way."""
    return Path(__file__).parent / "io" / "inputs"
