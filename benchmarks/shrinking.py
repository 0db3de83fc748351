"""Prototypes against full kNN, and the samplers against imbalanced-learn.

python -m benchmarks.shrinking [SECTION ...]. The "plot" section redraws docs/shrinking.png.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import imblearn.under_sampling as imblearn
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn import neighbors
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

import nearkin
from benchmarks.harness import DATA, measure_best_time, print_table, run_sections
from benchmarks.tables import TWELVE
from nearkin import KNeighborsClassifier, PrototypeClassifier

TABLES = "letter", "satimage", "magic", "spambase"
FRACTIONS = 0.002, 0.005, 0.01, 0.02, 0.05
PLOT = Path(__file__).parents[1] / "docs" / "shrinking.png"
# imbalanced-learn refits its model for each row that it keeps, and keeps many of magic's.
CONDENSED_ROWS = {"magic": 2000}


class TrainTestData(NamedTuple):
    rows: np.ndarray
    labels: np.ndarray
    queries: np.ndarray
    query_labels: np.ndarray

    def score(self, model: Any, kept: Any = slice(None)) -> float:
        """Return the per cent of queries that a model fitted on the `kept` rows gets right."""
        return 100 * model.fit(self.rows[kept], self.labels[kept]).score(
            self.queries, self.query_labels
        )


def load_split(name: str) -> TrainTestData:
    """Return a stratified 80/20 split, standardised by its training rows."""
    frame, y = TWELVE[name]()
    codes = np.unique(y, return_inverse=True)[1]
    rows, queries, labels, query_labels = train_test_split(
        frame.to_numpy(float), codes, test_size=0.2, stratify=codes, random_state=0
    )
    scaler = StandardScaler().fit(rows)
    return TrainTestData(scaler.transform(rows), labels, scaler.transform(queries), query_labels)


def load_fashion_mnist() -> TrainTestData:
    with np.load(DATA / "fashion_mnist.npz") as data:
        X, y, count = data["X"].astype(np.float32), data["y"], int(data["n_train"])
    return TrainTestData(X[:count], y[:count], X[count:], y[count:])


def measure_fashion() -> None:
    data = load_fashion_mnist()
    PrototypeClassifier(600).fit(data.rows[:2000], data.labels[:2000])  # compile
    models = {
        "scikit-learn 5-NN": neighbors.KNeighborsClassifier(5, n_jobs=-1),
        "nearkin 5-NN": KNeighborsClassifier(5),
        "1%, not refined": PrototypeClassifier(0.01, refine=False),
        "1%": PrototypeClassifier(0.01),
    }

    def measure_rows() -> Iterator[list[str]]:
        peer = 0.0
        for name, model in models.items():
            fit_seconds, _ = measure_best_time(partial(model.fit, data.rows, data.labels), runs=1)
            seconds, predicted = measure_best_time(partial(model.predict, data.queries), budget=10)
            peer = peer or seconds
            yield [
                name,
                f"{len(getattr(model, 'prototypes_', data.rows)):,}",
                f"{100 * np.mean(predicted == data.query_labels):.1f}",
                f"{fit_seconds:.1f}",
                f"{1000 * seconds:,.0f}",
                f"{peer / seconds:.0f}",
            ]

    print_table(
        ["Model", "Rows kept", "Accuracy", "Fit, s", "Predict, ms", "Speed-up"], measure_rows()
    )


def measure_tables() -> None:
    def measure_row(name: str) -> list[str]:
        data, auto = load_split(name), PrototypeClassifier()
        models = (
            KNeighborsClassifier(5),
            PrototypeClassifier(0.05, False),
            PrototypeClassifier(0.05),
        )
        scores = [f"{data.score(model):.1f}" for model in (*models, auto)]
        return [name, *scores, f"{len(auto.prototypes_):,} of {len(data.rows):,}"]

    header = ["Table", "Full 5-NN", "5%, not refined", "5%", '"auto"', '"auto" keeps']
    print_table(header, map(measure_row, TABLES))


def _mark_tie_free_rows(rows: np.ndarray, k: int) -> np.ndarray:
    """Mark the rows with no copy and no near-tie at rank k, whose nearest row has none either."""
    distances, indices = nearkin.NearestNeighbors(n_neighbors=k + 1).fit(rows).kneighbors()
    is_tie_free = (distances[:, 0] > 0) & (distances[:, k] - distances[:, k - 1] > 1e-6)
    return is_tie_free & is_tie_free[indices[:, 0]]


def _compare_sampler(name: str, data: TrainTestData, sampler: str, k: int) -> list[str]:
    """Time a sampler that asks k neighbours. With k = 0 the two follow different rules."""
    count = None if k else CONDENSED_ROWS.get(name)
    rows, labels = data.rows[:count], data.labels[:count]
    ours = getattr(nearkin, sampler)()
    settings = [{"n_jobs": None}, {"n_jobs": -1}] if k else [{"random_state": 0}]
    peers = [getattr(imblearn, sampler)(**setting) for setting in settings]
    peer_seconds = min(
        measure_best_time(partial(peer.fit_resample, rows, labels))[0] for peer in peers
    )
    ours.fit(rows, labels)  # compile
    seconds, _ = measure_best_time(partial(ours.fit_resample, rows, labels), runs=10)
    kept = [np.isin(np.arange(len(rows)), model.sample_indices_) for model in (peers[0], ours)]
    agreement = "another rule"
    if k:
        is_tie_free = _mark_tie_free_rows(rows, k)
        agreement = f"{(kept[0] == kept[1])[is_tie_free].sum():,} of {is_tie_free.sum():,}"
    times = f"{1000 * peer_seconds:,.0f}", f"{1000 * seconds:.1f}", f"{peer_seconds / seconds:,.1f}"
    return [sampler, name, f"{len(rows):,}", *times, agreement]


def _compare_samplers(*samplers: tuple[str, int]) -> None:
    header = ["Sampler", "Table", "Rows", "imbalanced-learn, ms", "nearkin, ms", "Speed-up"]
    measure_rows = (
        _compare_sampler(name, load_split(name), *sampler)
        for sampler in samplers
        for name in ("letter", "magic")
    )
    print_table([*header, "Same result, of rows with no tie"], measure_rows)


def measure_label_noise() -> None:
    def measure_row(name: str) -> list[str]:
        clean, rng = load_split(name), np.random.default_rng(0)
        class_count, count = clean.labels.max() + 1, len(clean.labels)
        shifts = rng.integers(1, class_count, count) * (rng.permutation(count) < count // 5)
        noisy = clean._replace(labels=(clean.labels + shifts) % class_count)
        editing = nearkin.EditedNearestNeighbours(sampling_strategy="all", kind_sel="mode")
        kept, model = editing.fit(noisy.rows, noisy.labels).sample_indices_, KNeighborsClassifier(1)
        scores = clean.score(model), noisy.score(model), noisy.score(model, kept)
        return [name, *(f"{score:.1f}" for score in scores)]

    print_table(["Table", "1-NN", "20% of labels flipped", "Then edited"], map(measure_row, TABLES))


def _draw_panel(axes: Axes, name: str, data: TrainTestData) -> None:
    kept = 100 * np.array(FRACTIONS)
    order = np.random.default_rng(0).permutation(len(data.rows))
    curves: dict[str, Callable[[float], float]] = {
        "Refined prototypes": lambda fraction: data.score(PrototypeClassifier(fraction)),
        "k-means centres": lambda fraction: data.score(PrototypeClassifier(fraction, refine=False)),
        "Random rows, 1-NN": lambda fraction: data.score(
            KNeighborsClassifier(1), order[: round(fraction * len(order))]
        ),
    }
    for (label, score), marker in zip(curves.items(), "os^", strict=True):
        axes.plot(kept, list(map(score, FRACTIONS)), marker=marker, markersize=4, label=label)
    axes.axhline(data.score(KNeighborsClassifier(5)), color="0.3", ls="--", label="All rows, 5-NN")
    axes.set(xscale="log", title=f"{name} ({len(data.rows):,} rows)")
    axes.set(xlabel="Rows kept, %", ylabel="Test accuracy, %")
    axes.set_xticks(kept, [f"{fraction:g}" for fraction in kept])
    axes.minorticks_off()
    axes.grid(color="0.9")


def draw_plot() -> None:
    figure = Figure((10, 5.8), layout="constrained")
    first, *panels, legend_axes = figure.subplots(2, 3).flat
    _draw_panel(first, "Fashion-MNIST", load_fashion_mnist())
    for axes, name in zip(panels, TABLES, strict=True):
        _draw_panel(axes, name, load_split(name))
    legend_axes.legend(
        *first.get_legend_handles_labels(), loc="center", frameon=False, fontsize="large"
    )
    legend_axes.axis("off")
    figure.savefig(PLOT, dpi=100)
    print(f"Drew {PLOT}")


SECTIONS: dict[str, Callable[[], None]] = {
    "fashion": measure_fashion,
    "tables": measure_tables,
    "editing": partial(_compare_samplers, ("EditedNearestNeighbours", 3), ("TomekLinks", 1)),
    "condensing": partial(_compare_samplers, ("CondensedNearestNeighbour", 0)),
    "noise": measure_label_noise,
    "plot": draw_plot,
}


if __name__ == "__main__":
    run_sections(**SECTIONS)
