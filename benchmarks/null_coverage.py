"""How often the 95% interval of `nearkin evaluate` covers chance when nothing can be learned.

python -m benchmarks.null_coverage [RUN_COUNT [EVALUATE_OPTION ...]]

Every table has two equally likely classes, so chance is 50%.
"""

import json
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import polars as pl
from typer.testing import CliRunner

from benchmarks.harness import print_table
from nearkin.cli.app import app

CHANCE = 0.5


def make_independent_rows(rng: np.random.Generator, row_count: int = 200) -> pl.DataFrame:
    frame = pl.DataFrame(rng.normal(size=(row_count, 4)).round(4), schema=list("abcd"))
    return frame.with_columns(label=rng.choice(["no", "yes"], row_count))


def make_repeated_rows(rng: np.random.Generator) -> pl.DataFrame:
    """Enter a quarter of the rows twice."""
    return make_independent_rows(rng)[rng.permutation(np.append(np.arange(200), np.arange(50)))]


def make_oversampled_rows(rng: np.random.Generator) -> pl.DataFrame:
    """Repeat a class of one row in five until the classes are equally large."""
    frame = make_independent_rows(rng).with_columns(label=np.repeat(["yes", "no"], [40, 160]))
    return frame[rng.permutation(np.append(np.arange(200), np.tile(np.arange(40), 3)))]


def make_random_walk(rng: np.random.Generator) -> pl.DataFrame:
    """Label 600 daily prices by whether the price is higher 20 days later."""
    prices = 100 + rng.normal(size=620).cumsum()
    columns = {"date": np.datetime64("2022-01-01") + np.arange(600), "price": prices[:600].round(2)}
    return pl.DataFrame(columns | {"label": np.where(prices[20:] > prices[:600], "up", "down")})


def make_incomplete_rows(rng: np.random.Generator) -> pl.DataFrame:
    """Leave 30% of the features missing."""
    frame = make_independent_rows(rng)
    return frame.with_columns(
        pl.when(pl.Series(rng.random(200) > 0.3)).then(name) for name in "abcd"
    )


NULL_TABLES: dict[str, Callable[[np.random.Generator], pl.DataFrame]] = {
    "independent": make_independent_rows,
    "repeated": make_repeated_rows,
    "oversampled": make_oversampled_rows,
    "random walk": make_random_walk,
    "imputed": make_incomplete_rows,
}


def run_command(*arguments: object) -> str:
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    if result.exit_code:
        raise RuntimeError(result.output)
    return result.stdout


def evaluate_null(name: str, run_count: int, options: Sequence[object] = ()) -> np.ndarray:
    """Return the accuracy and the interval's two ends for each seed, of shape (run_count, 3)."""
    results = []
    with tempfile.TemporaryDirectory() as directory:
        for seed in range(run_count):
            path = Path(directory, f"{seed}.csv")
            NULL_TABLES[name](np.random.default_rng(seed)).write_csv(path)
            if name == "imputed":
                run_command("impute", path, "-o", path := path.with_stem(f"{seed}-imputed"))
            result = json.loads(run_command("evaluate", path, "--json", *options))
            results.append([result["accuracy"], *result["interval"]])
    return np.array(results)


def measure_coverage(run_count: int, options: Sequence[str]) -> Iterator[list[str]]:
    for name in NULL_TABLES:
        accuracy, low, high = evaluate_null(name, run_count, options).T
        counts = ((low <= CHANCE) & (high >= CHANCE)).sum(), (low > CHANCE).sum()
        yield [name, *map(str, counts), f"{accuracy.mean():.1%}", f"{(high - low).mean():.1%}"]


if __name__ == "__main__":
    run_count = int(sys.argv[1]) if sys.argv[1:] else 100
    header = [
        "Rows",
        f"Covers chance, of {run_count}",
        "Above chance",
        "Mean accuracy",
        "Mean width",
    ]
    print_table(header, measure_coverage(run_count, sys.argv[2:]))
