"""The page that --report writes."""

import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

import nearkin

SPECIAL_LABELS = ["<script>alert(1)</script>", "[red]", "=1+1", "$x^$", "猫", "قطة"]


class Page(HTMLParser):
    """A page's tags, the addresses that it refers to, and its visible text."""

    def __init__(self, source):
        super().__init__()
        self.tags, self.addresses, self.pieces = [], re.findall(r"url\((.*?)\)", source), []
        self.feed(source)
        self.text = " ".join("".join(self.pieces).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.addresses += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        if self.lasttag != "style":
            self.pieces.append(data)


def render_report(shell, *arguments):
    shell.run("evaluate", *arguments, "--report", "report.html")
    page = Page(Path("report.html").read_text("utf-8"))
    assert all(address.startswith(("#", "data:")) for address in page.addresses)
    assert not re.search(r"\bnan\b", page.text)
    return page


@pytest.fixture
def special_characters_file(shell):
    """Two features, and one row of the last class that lies among the first."""
    path = Path(shell.write_clusters("data.csv", SPECIAL_LABELS))
    lines = path.read_text("utf-8").splitlines()[1:]
    return shell.write(
        "data.csv", "<img src=x>,宽度,<b>kind", *lines, f"0.1,0.1,{SPECIAL_LABELS[-1]}"
    )


@pytest.fixture
def browser(tmp_path):
    """Return a function from a file to its DOM and console messages in headless Chromium."""
    program = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update"),
        *("--enable-logging=stderr", "--dump-dom", f"--user-data-dir={tmp_path / 'profile'}"),
        *(["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []),
    ]

    def visit(path):
        command = [program, *flags, Path(path).resolve().as_uri()]
        result = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300)
        return result.stdout, [line for line in result.stderr.splitlines() if "CONSOLE" in line]

    return visit


def test_a_tuned_classifier_has_every_section(shell, iris):
    page, result = render_report(shell, iris), shell.evaluate(iris)
    low, high = result["interval"]
    for part in (
        f"Accuracy {result['accuracy']:.1%} 95% confidence interval {low:.1%} to {high:.1%}",
        "Majority class (setosa) 33.3%",
        "setosa 50 0 0 0 of 50 0.0%",
        *("Accuracy against k", "Feature weights", "Map of the data", "Most confident mistakes"),
        *(
            "Scatter matrix",
            "ROC curve",
            "Calibration",
            f"AUC {result['auc']:.3f}",
            "setosa 100.0% 100.0% 1.000",
        ),
    ):
        assert part in page.text
    assert page.tags.count("svg") == 5


@pytest.mark.parametrize("protocol", [[], ["--folds", 5]])
def test_a_mistake_is_shown_with_neighbours_other_than_itself(
    shell, special_characters_file, protocol
):
    page = render_report(shell, special_characters_file, "--k", 3, *protocol)
    mistake = page.text.partition("Row 61 is قطة, but was predicted ")[2].partition("Method")[0]
    assert mistake.startswith(f"{SPECIAL_LABELS[0]} with 100.0% of the vote")
    neighbours = [int(number) for number in re.findall(r"Row (\d+)", mistake)]
    assert len(neighbours) == 3
    assert max(neighbours) <= 10
    assert ("fitted without this row, voted: k = 3" in mistake) == bool(protocol)


def test_each_regression_mistake_names_the_tuned_model_that_voted(shell, curve):
    options = ["--folds", 3, "--metric", "euclidean", "--weights", "uniform", "--scale", "none"]
    page = render_report(shell, curve, *options)
    mistakes = re.split(r"Row \d+ is ", page.text.partition("Method")[0])[1:]
    assert len(mistakes) == 5
    for mistake in mistakes:
        voter = re.search(r"fold [1-3], fitted without this row, voted: k = (\d+)", mistake)
        assert len(set(re.findall(r"Row (\d+)", mistake))) == int(voter[1])


def test_labels_and_column_names_stay_text(shell, special_characters_file):
    page = render_report(shell, special_characters_file, "--k", 3)
    assert not {"script", "img"} & set(page.tags)
    assert all(text in page.text for text in [*SPECIAL_LABELS, "<img src=x>", "宽度", "<b>kind"])
    assert "Decision regions" in page.text


def test_a_browser_has_nothing_to_complain_of_or_fetch(shell, special_characters_file, browser):
    render_report(shell, special_characters_file, "--k", 3)
    dom, messages = browser("report.html")
    assert "猫" in Page(dom).text
    assert messages == []
    # The page's policy turns any request into a console message, so silence means there was none.
    source = Path("report.html").read_text("utf-8")
    _, messages = browser(shell.write("other.html", source, '<img src="picture.png">'))
    assert "picture.png" in "".join(messages)


def test_a_browser_shows_notebook_tables_as_text(shell, special_characters_file, browser):
    table = nearkin.read_table(special_characters_file)
    result = nearkin.evaluate_model(nearkin.KNeighborsClassifier(3), table, "<b>kind")
    displays = result, result.curve, result.model.explain(table[:1, :2])
    html = [display._repr_html_() for display in displays]
    page = Page(browser(shell.write("cells.html", '<meta charset="utf-8">', *html))[0])
    assert not {"script", "img", "b"} & set(page.tags)
    assert all(text in page.text for text in [*SPECIAL_LABELS, "<img src=x>", "<b>kind"])


def test_chart_text_takes_the_colors_of_the_theme(shell, special_characters_file):
    options = ["--k", 3, "--charts", "charts", "--chart-format", "svg"]
    render_report(shell, special_characters_file, *options)
    styles = re.findall(r'<text style="([^"]*)"', Path("report.html").read_text("utf-8"))
    assert {re.search("fill: ([^;]*)", style)[1] for style in styles} == {
        "var(--ink)",
        "var(--muted)",
    }
    texts = ElementTree.parse("charts/decision_regions.svg").getroot().itertext()
    assert {*SPECIAL_LABELS, "<img src=x>"} <= set(texts)


def test_regression_has_its_equivalents(shell, curve):
    text = render_report(shell, curve, "--k", 3).text
    for part in ("Always the mean", "Predicted against actual", "RMSE against k", "Largest errors"):
        assert part in text


@pytest.mark.parametrize("options", [[], ["--k", 3]])
def test_documents_have_their_equivalents(shell, reviews, options):
    with open(reviews, "a", encoding="utf-8") as file:
        file.write("good\tthe food was cold and stale and awful\n")
    text = render_report(shell, reviews, *options).text
    assert "tasty" in text.partition("Telling terms")[2].partition("Map of the data")[0]
    assert "Row 41 is good, but was predicted 差评" in text
    assert "the food was cold and stale and awful" in text


def test_a_score_on_the_training_rows_carries_a_warning(shell, iris):
    assert (
        "These scores are optimistic" in render_report(shell, iris, "--k", 1, "--on-training").text
    )


@pytest.mark.parametrize("options", [["--prototypes", 3], ["--edit"]])
def test_a_shrunk_model_shows_what_it_saves(shell, iris, options):
    text = render_report(shell, iris, "--k", 5, "--holdout", 0.5, *options).text
    assert "Rows kept Predictions/s" in text
    assert ("Centre " in text) == ("--prototypes" in options)


@pytest.mark.parametrize(
    "lines",
    [
        ["x,label", "1.5,a", "2.5,b"],
        ["x,y,z,label", *["1.5,1.5,1.5,a", "1.5,1.5,1.5,b"] * 3],
        ["x,y,label", "1.5,,a", "1.5,2.5,a", "1.5,7.5,b", ",8.5,b"],
        ["colour,x,price", *["red,1.5,2.5", "blue,2.5,2.5"] * 3],
        ["x,label", *(f"{n // 2}.5,c{n // 3}" for n in range(120))],
    ],
    ids=["two rows", "equal rows", "gaps", "constant target", "forty classes"],
)
def test_unusual_tables_still_get_a_page(shell, lines):
    assert "Method" in render_report(shell, shell.write("data.csv", *lines), "--k", 1).text
