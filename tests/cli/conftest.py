import json
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from nearkin.cli.app import app


class Shell:
    """Runs commands in this process, in an empty directory."""

    def run(self, *arguments, stdin=None, status=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), stdin, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    def evaluate(self, *arguments):
        return json.loads(self.run("evaluate", *arguments, "--json").stdout)

    def run_failing(self, *arguments):
        """Return the message of a command that must fail as bad input."""
        result = self.run(*arguments, status=2)
        assert result.stdout == ""
        return result.stderr

    def write(self, name, *lines):
        Path(name).write_text("\n".join(lines) + "\n", encoding="utf-8")
        return name

    def write_clusters(self, name, labels, rows_each=10):
        """Write the columns x, y and label, with each label far from the rest."""
        noise = np.random.default_rng(0).normal(size=(len(labels), rows_each, 2))
        lines = [
            f"{20 * place + x:.3f},{20 * place + y:.3f},{label}"
            for place, label in enumerate(labels)
            for x, y in noise[place]
        ]
        return self.write(name, "x,y,label", *lines)


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Shell()


@pytest.fixture(scope="session")
def iris():
    return Path(__file__).parents[2] / "examples" / "iris.csv"


@pytest.fixture
def iris_model(shell, iris):
    shell.run("fit", iris, "--k", 5, "-o", "iris.nearkin")
    return "iris.nearkin"


@pytest.fixture
def curve(shell):
    """A regression table: height is 3 sin(x), and the other column is noise."""
    rows = np.random.default_rng(0).uniform(0, 6, (150, 2))
    lines = [f"{x:.3f},{noise:.3f},{3 * np.sin(x):.3f}" for x, noise in rows]
    return shell.write("curve.csv", "x,noise,height", *lines)


@pytest.fixture
def reviews(shell):
    """Label-tab-text lines in two languages."""
    rng = np.random.default_rng(0)
    words = {
        "good": ["tasty", "fresh", "lovely", "quick", "好吃", "很快"],
        "差评": ["cold", "stale", "awful", "slow", "难吃", "太慢"],
    }
    lines = [
        f"{label}\tthe food was {' and '.join(rng.choice(choices, 3))} on day {day}"
        for day in range(20)
        for label, choices in words.items()
    ]
    return shell.write("reviews.txt", *lines)
