"""What each plot draws, read back from its axes."""

import io

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

import nearkin
from nearkin import AutoKNNClassifier, KNeighborsClassifier, KNeighborsRegressor

UNTUNED = {
    "metric": "euclidean",
    "scale": "standard",
    "weights": "uniform",
    "feature_weights": None,
}


def get_texts(artists):
    return [artist.get_text() for artist in artists]


def test_the_curve_shows_each_score(iris):
    model = KNeighborsClassifier(3).fit(iris[:, :4], iris["species"])
    curve = model.measure_curve(n_neighbors=[1, 3, 9], scoring="f1_macro")
    ax = Figure().add_subplot()
    assert nearkin.plot_validation_curve(curve, ax=ax) is ax
    assert_allclose(ax.lines[0].get_xydata(), np.transpose([curve.ks, curve.scores[0]]))
    assert ax.get_ylabel() == "f1_macro"
    assert get_texts(nearkin.plot_validation_curve(model).texts) == ["k = 3"]


def test_the_confusion_matrix_has_counts_and_error_rates():
    ax = nearkin.plot_confusion_matrix(list("aaaab"), list("aaabc"))
    counts = {text.get_position(): text.get_text() for text in ax.texts}
    assert counts == {(0, 0): "3", (1, 0): "1", (2, 1): "1"}
    assert get_texts(ax.child_axes[0].get_yticklabels()) == ["25.0%", "100.0%", "-"]


def test_the_scatter_matrix_picks_the_columns_that_separate_the_classes(iris):
    noise = pl.DataFrame(np.random.default_rng(0).normal(size=(150, 4)))
    figure = nearkin.plot_scatter_matrix(
        noise.hstack(iris.with_columns(note=pl.lit("a"))), "species"
    )
    assert [ax.get_xlabel() for ax in figure.axes if ax.get_xlabel()][1:] == iris.columns[:4]
    assert get_texts(figure.axes[-1].get_legend().texts) == ["setosa", "versicolor", "virginica"]


@pytest.mark.parametrize("convert", [lambda frame: frame, pl.DataFrame.to_pandas])
def test_regions_are_the_predictions_with_other_columns_held(convert):
    rng = np.random.default_rng(0)
    frame = pl.DataFrame(
        {"x": rng.random(200), "shift": ["no"] * 150 + ["yes"] * 50, "y": rng.random(200)}
    )
    labels = (frame["x"] > 0.5) ^ (frame["shift"] == "yes")
    model = AutoKNNClassifier(1, **UNTUNED).fit(convert(frame), labels)
    ax = nearkin.plot_decision_regions(model, convert(frame), labels, columns=["x", "y"])
    image, points = ax.images[0].get_array(), ax.collections[0]
    left, right = (
        points.get_facecolors()[
            np.argmin(np.abs(points.get_offsets()[:, 0] - x) + 9 * ~is_held(points, frame))
        ]
        for x in (0, 1)
    )
    assert_allclose([image[100, 10, :3], image[100, -10, :3]], [left[:3], right[:3]])
    assert not np.allclose(left, right)
    assert "median" in ax.get_title("left")


def is_held(points, frame):
    return np.isin(points.get_offsets()[:, 0], frame["x"][:150])


def test_an_unfitted_model_is_fitted_on_the_two_columns(iris):
    model = KNeighborsClassifier()
    ax = nearkin.plot_decision_regions(model, iris, "species")
    assert (ax.get_xlabel(), ax.get_ylabel(), ax.get_title("left")) == (
        "petal_length",
        "petal_width",
        "",
    )
    assert not hasattr(model, "classes_")


@pytest.mark.parametrize("model", [KNeighborsClassifier(3), AutoKNNClassifier(3, **UNTUNED)])
def test_lines_join_the_query_to_its_voters(iris, model):
    X = iris[:, :4]
    model.fit(X, iris["species"])
    query = X[70].with_columns(petal_length=4.83)
    ax = nearkin.plot_neighbors(model, query, columns=["sepal_length", "petal_length"])
    voters = X[model.explain(query)[0].indices].to_numpy()[:, [0, 2]]
    assert_allclose(
        [line.get_xydata() for line in ax.lines[:-1]], [[[5.9, 4.83], row] for row in voters]
    )


@pytest.mark.parametrize(
    "model",
    [
        KNeighborsRegressor(),
        nearkin.RadiusNeighborsClassifier(0.5),
        nearkin.PrototypeClassifier(6),
        AutoKNNClassifier(3, **UNTUNED, reducers=[nearkin.EditedNearestNeighbours()]),
    ],
)
def test_every_model_that_explains_has_a_neighbor_plot(iris, model):
    X, y = iris[:, :4].to_numpy(), np.arange(150) // 50
    ax = nearkin.plot_neighbors(model.fit(X, y), X[70])
    assert len(ax.lines) - 1 == len(model.explain(X[70:71])[0].indices)


def test_a_document_has_a_neighbor_plot():
    documents = [f"{word} dish number {n}" for n in range(10) for word in ("tasty", "stale")]
    model = nearkin.TextClassifier(3).fit(documents, ["good", "bad"] * 10)
    assert nearkin.plot_neighbors(model, "tasty soup").get_title("left") == "Predicted: good"


@pytest.mark.parametrize("class_count", [2, 150])
def test_labels_are_never_formulas(class_count):
    rng = np.random.default_rng(0)
    X = pl.DataFrame(rng.normal(size=(450, 2)), ["$a^$", "_b"])
    y = np.array([f"_$x^$ {index % class_count}" for index in range(450)])
    model = KNeighborsClassifier().fit(X, y)
    figures = [
        nearkin.plot_confusion_matrix(y, model.predict(X)).figure,
        nearkin.plot_scatter_matrix(X, y),
        nearkin.plot_decision_regions(model, X, y).figure,
        nearkin.plot_neighbors(model, X[0]).figure,
    ]
    for figure in figures:
        figure.savefig(image := io.StringIO(), format="svg")  # an invalid formula would raise
        assert "x^" in image.getvalue()


def test_bad_columns_are_named(iris):
    with pytest.raises(ValueError, match="no column 'petals'"):
        nearkin.plot_scatter_matrix(iris, "species", columns=["petals", 0])
    with pytest.raises(ValueError, match='"species" holds no numbers'):
        nearkin.plot_scatter_matrix(iris, columns=["species", 0])
    with pytest.raises(ValueError, match="one query, not 2"):
        nearkin.plot_neighbors(
            KNeighborsClassifier().fit(iris[:, :4], iris["species"]), iris[:2, :4]
        )
