"""One-row updates and filtered queries on 1,000,000 x 128 Gaussian rows, Euclidean, k = 10."""

import time
from collections.abc import Callable, Iterator

import numpy as np

import nearkin
from benchmarks.cases import create_gaussian
from benchmarks.harness import print_table
from tests import oracle

ROW_COUNT = 1_000_000
STEP_COUNT = 1000
K = 10


def measure_mean_seconds(step: Callable[[int], object], count: int = STEP_COUNT) -> float:
    started = time.perf_counter()
    for number in range(count):
        step(number)
    return (time.perf_counter() - started) / count


def measure_model(name: str, format_id: Callable[[int], object] | None) -> list[str]:
    """Time a query alone, after an addition, after a removal, and among 100 rows named by id."""
    rng = np.random.default_rng(0)
    rows, queries = create_gaussian(ROW_COUNT + STEP_COUNT, 128, STEP_COUNT)
    labels = rng.integers(10, size=len(rows))
    ids = np.array(list(map(format_id or int, range(len(rows)))), object if format_id else int)
    model = nearkin.KNeighborsClassifier(K)
    model.fit(rows[:ROW_COUNT], labels[:ROW_COUNT], row_ids=ids[:ROW_COUNT] if format_id else None)
    removed = rng.choice(ROW_COUNT, STEP_COUNT, replace=False)
    allowed = ids[rng.choice(np.delete(np.arange(ROW_COUNT), removed), (STEP_COUNT, 100))].tolist()

    def query(step: int, **options: object) -> np.ndarray:
        return model.predict(queries[step : step + 1], **options)

    def add_and_query(step: int) -> None:
        batch = slice(ROW_COUNT + step, ROW_COUNT + step + 1)
        model.partial_fit(rows[batch], labels[batch], row_ids=ids[batch] if format_id else None)
        query(step)

    def remove_and_query(step: int) -> None:
        model.remove(row_ids=ids[removed[step : step + 1]])
        query(step)

    measure_mean_seconds(query, 200)  # repeated queries make the planner build an index
    alone = measure_mean_seconds(query, 200)
    adding = measure_mean_seconds(add_and_query)
    removing = measure_mean_seconds(remove_and_query)
    query(0, row_ids=allowed[0])
    filtered = measure_mean_seconds(lambda step: query(step, row_ids=allowed[step]))
    check_neighbors(model, rows, np.delete(np.arange(len(rows)), removed), rows[-1:] + 0.1)
    ratios = (f"{seconds / alone:.2f}" for seconds in (adding, removing, filtered))
    return [name, f"{alone * 1e3:.2f}", *ratios]


def check_neighbors(model: object, rows: np.ndarray, kept: np.ndarray, query: np.ndarray) -> None:
    chunks = np.array_split(kept, 100)
    distances = np.concatenate(
        [oracle.euclidean(rows[chunk].astype(float), query[0]) for chunk in chunks]
    )
    expected = np.argsort(distances, kind="stable")[:K]
    if not np.array_equal(model.kneighbors(query)[1][0], expected):
        raise SystemExit("nearkin's neighbours differ from the oracle's.")


def measure_models() -> Iterator[list[str]]:
    yield measure_model("Default", None)
    yield measure_model("Strings", "customer-{}".format)


if __name__ == "__main__":
    header = [
        "Row ids",
        "Query, ms",
        "Add a row and query",
        "Remove a row and query",
        "Query 100 ids",
    ]
    print_table(header, measure_models())
    print(
        f"\nThe last three are multiples of the query's time, averaged over {STEP_COUNT:,} steps."
    )
