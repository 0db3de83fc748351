from pathlib import Path

import matplotlib
import pytest

import nearkin


@pytest.fixture(scope="session")
def iris():
    return nearkin.read_table(Path(__file__).parents[2] / "examples" / "iris.csv")


@pytest.fixture(autouse=True)
def close_figures():
    matplotlib.use("agg")
    yield
    from matplotlib import pyplot

    pyplot.close("all")
