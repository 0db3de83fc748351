"""The options that several commands share, in groups that reach a command as one object each."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

if TYPE_CHECKING:
    from nearkin.io.table import ReadOptions


_SCORING_PANEL = "Which rows are scored (choose one)"
# The order in `--help`, after any option that is in none of these panels.
_PANELS = ("Common", "Columns", _SCORING_PANEL, "Decisions", "Output", "Model", "Reading")


def _create_panel(title: str) -> Callable[..., Any]:
    def create_option(name: str, metavar: str, text: str, **rest: Any) -> Any:
        return typer.Option(
            name, metavar=metavar, help=text, rich_help_panel=title, show_default=False, **rest
        )

    return create_option


_common_option, _decision_option = _create_panel("Common"), _create_panel("Decisions")
_columns_option, _model_option, _reading_option = (
    _create_panel("Columns"),
    _create_panel("Model"),
    _create_panel("Reading"),
)
_scoring_option, _output_option = (
    _create_panel(_SCORING_PANEL),
    _create_panel("Output"),
)


Id = Annotated[
    str | None, _columns_option("--id", "COL", "Name rows by this column. It is not a feature.")
]
Features = Annotated[
    list[str] | None, _common_option("--features", "COL,...", "Use exactly these columns.")
]
Ignore = Annotated[
    list[str] | None, _columns_option("--ignore", "COL,...", "Leave these columns out.")
]
LabelCase = Annotated[
    Literal["merge", "keep"] | None,
    _columns_option("--label-case", "merge|keep", "What to do with labels such as Yes and yes."),
]


@dataclass(frozen=True)
class ColumnOptions:
    target: Annotated[
        str | None,
        _common_option(
            "--target", "COL", "What to predict: a name or position. Default: the last."
        ),
    ] = None
    features: Features = None
    ignore: Ignore = None
    text: Annotated[
        str | None, _columns_option("--text", "COL", "Classify the documents in this column.")
    ] = None
    id: Id = None
    group: Annotated[
        str | None,
        _columns_option("--group", "COL", "Rows that share this value are held out together."),
    ] = None
    time: Annotated[
        str | None,
        _columns_option(
            "--time", "COL|none", "Validate later rows from earlier ones, in this order."
        ),
    ] = None
    label_case: LabelCase = None

    @property
    def time_column(self) -> str | None:
        """The column that --time names. "none" names no column, and turns off the inference."""
        return None if self.time == "none" else self.time


Task = Annotated[
    Literal["classification", "regression"] | None,
    _model_option("--task", "NAME", "classification or regression. Default: as the target looks."),
]


Device = Annotated[
    str | None, _model_option("--device", "NAME", "Search on a GPU: cuda, or cuda:1 for another.")
]


def _check_target_recall(value: float | None) -> float | None:
    if value is not None and not 0 < value <= 1:
        raise typer.BadParameter(f"{value:g} is not a fraction above 0, such as 0.95.")
    return value


TargetRecall = Annotated[
    float | None,
    _model_option(
        "--target-recall",
        "R",
        "Search a large table faster, finding this fraction of the neighbours, such as 0.95.",
        callback=_check_target_recall,
    ),
]


@dataclass(frozen=True)
class ModelOptions:
    k: Annotated[
        str | None,
        _common_option(
            "--k",
            "N[,N...]",
            "Plain kNN with N neighbours, or the best of a list. Default: self-tuning.",
        ),
    ] = None
    metric: Annotated[
        str | None,
        _model_option("--metric", "NAME", "The distance: euclidean, manhattan, cosine, ..."),
    ] = None
    scale: Annotated[
        Literal["none", "standard", "minmax", "rank", "blend"] | None,
        _model_option(
            "--scale", "NAME", "How to scale numbers: none, standard, minmax, rank or blend."
        ),
    ] = None
    weights: Annotated[
        str | None,
        _model_option("--weights", "NAME", "How neighbours vote: uniform, distance, ..."),
    ] = None
    series: Annotated[
        bool | None,
        _model_option(
            "--series/--no-series",
            "",
            "Compare the columns as time steps. Default: in the UCR archive's .ts and .tsv files.",
        ),
    ] = None
    window: Annotated[
        str | None,
        _model_option("--window", "N|P%", "How far a time step may shift: steps, or a percentage."),
    ] = None
    tie_break: Annotated[
        Literal["nearest", "lowest"],
        _model_option("--tie-break", "NAME", "Who wins a split vote: nearest (default) or lowest."),
    ] = "nearest"
    task: Task = None
    balanced: Annotated[
        bool, _model_option("--balanced", "", "Give small classes as much weight as large ones.")
    ] = False
    prototypes: Annotated[
        str | None,
        _model_option(
            "--prototypes", "N", "Keep only N learned centres: a count, a fraction or auto."
        ),
    ] = None
    edit: Annotated[
        bool, _model_option("--edit", "", "Drop the training rows that their neighbours outvote.")
    ] = False
    seed: Annotated[
        int,
        _model_option("--seed", "N", "Seed for shuffling and tuning. Default: 0.", min=0),
    ] = 0
    device: Device = None
    target_recall: TargetRecall = None

    @property
    def ks(self) -> list[int]:
        """The distinct values of --k, ascending."""
        try:
            return sorted(set(map(int, self.k.split(",")))) if self.k is not None else []
        except ValueError:
            raise ValueError(
                f'--k takes whole numbers, as in 5 or 1,3,5, not "{self.k}".'
            ) from None

    @property
    def uses_series(self) -> bool | None:
        """Whether the options say that the rows are time series. None leaves it to the file."""
        is_implied = self.window is not None or self.metric == "dtw"
        if is_implied and self.series is False:
            raise ValueError("--window and --metric dtw compare series. Leave out --no-series.")
        return is_implied or self.series


@dataclass(frozen=True)
class ReadingOptions:
    sheet: Annotated[
        str | None, _reading_option("--sheet", "SHEET", "The Excel sheet: a name or position.")
    ] = None
    header: Annotated[
        str | None, _reading_option("--header", "N|none", "The line that holds the column names.")
    ] = None
    encoding: Annotated[
        str | None,
        _reading_option("--encoding", "NAME", "The text encoding, such as gbk or cp1252."),
    ] = None
    missing: Annotated[
        list[str] | None,
        _reading_option(
            "--missing",
            "[COL=]TOKEN,...",
            'What else means missing, besides NA and ?. "" turns those off.',
        ),
    ] = None
    decimal: Annotated[
        Literal[".", ","] | None, _reading_option("--decimal", ".|,", "The decimal mark.")
    ] = None
    date_order: Annotated[
        Literal["dmy", "mdy", "ymd"] | None,
        _reading_option("--date-order", "dmy|mdy|ymd", "How to read a date such as 01/02/03."),
    ] = None
    types: Annotated[
        list[str] | None,
        _reading_option(
            "--type",
            "COL=TYPE",
            "Read a column as numeric, categorical, boolean, date, time or duration.",
        ),
    ] = None
    invalid_as_missing: Annotated[
        bool,
        _reading_option(
            "--invalid-as-missing", "", "Treat a value that does not fit its column as missing."
        ),
    ] = False

    def to_read_options(self) -> "ReadOptions":
        from nearkin.io.table import ReadOptions  # --help must not wait for Polars

        missing: dict[str | None, list[str]] = {}
        for entry in self.missing or ():
            for item in entry.split(","):
                name, _, token = item.rpartition("=")
                missing.setdefault(name.strip() or None, []).append(token.strip())
        types = {}
        for entry in self.types or ():
            for item in entry.split(",") if entry.count("=") > 1 else [entry]:
                name, _, type_name = item.rpartition("=")
                if not name:
                    raise ValueError(f'--type takes COL=TYPE, as in zip=categorical, not "{item}".')
                types[name] = type_name.strip().lower()
        return ReadOptions(
            self.sheet,
            self.header,
            self.encoding,
            missing,
            self.decimal,
            self.date_order,
            types,
            self.invalid_as_missing,
        )


@dataclass(frozen=True)
class ImputeOptions:
    k: Annotated[int, _model_option("--k", "N", "How many rows to consult. Default: 5.", min=1)] = 5
    target: Annotated[
        str | None,
        _columns_option(
            "--target", "COL", "The labels: never filled or compared. Default: the last."
        ),
    ] = None
    no_target: Annotated[
        bool, _columns_option("--no-target", "", "The table has no labels: use every column.")
    ] = False
    fill: Annotated[
        list[str] | None, _columns_option("--fill", "COL,...", "Fill only these columns.")
    ] = None
    ignore: Annotated[
        list[str] | None,
        _columns_option("--ignore", "COL,...", "Neither fill these columns nor compare by them."),
    ] = None
    mark: Annotated[
        bool, _columns_option("--mark", "", "Add a column COL_filled that marks each filled value.")
    ] = False


@dataclass(frozen=True)
class ProtocolOptions:
    test: Annotated[
        str | None,
        _scoring_option(
            "--test", "FILE", "Score this file, after learning from DATA or with a model."
        ),
    ] = None
    holdout: Annotated[
        float | None,
        _scoring_option("--holdout", "FRACTION", "Score a shuffled fraction, such as 0.25."),
    ] = None
    folds: Annotated[
        int | None,
        _scoring_option("--folds", "N", "Cross-validate. The default without --k is 5.", min=2),
    ] = None
    leave_one_out: Annotated[
        bool,
        _scoring_option(
            "--leave-one-out", "", "Score each row by the others. The default with --k."
        ),
    ] = False
    on_training: Annotated[
        bool, _scoring_option("--on-training", "", "Score the rows that were learned (optimistic).")
    ] = False
    test_sheet: Annotated[
        str | None, _reading_option("--test-sheet", "SHEET", "--sheet for the --test file alone.")
    ] = None
    test_header: Annotated[
        str | None,
        _reading_option("--test-header", "N|none", "--header for the --test file alone."),
    ] = None


Verbatim = Annotated[
    bool,
    _output_option("--verbatim", "", "In CSV, do not put ' before values that look like formulas."),
]


@dataclass(frozen=True)
class ResultOptions:
    json: Annotated[bool, _common_option("--json", "", "Print the result as one JSON object.")] = (
        False
    )
    rows: Annotated[
        str | None,
        _output_option("--rows", "OUT.csv", "Write each scored row with its probabilities."),
    ] = None
    report: Annotated[
        str | None,
        _common_option("--report", "OUT.html", "Write a self-contained page with charts."),
    ] = None
    charts: Annotated[
        str | None, _output_option("--charts", "DIR", "Save the report's charts as images.")
    ] = None
    chart_format: Annotated[
        Literal["png", "svg"] | None, _output_option("--chart-format", "png|svg", "Default: png.")
    ] = None
    verbatim: Verbatim = False


Coverage = Annotated[
    float | None,
    _decision_option(
        "--coverage",
        "FRACTION",
        "Label sets or intervals that hold the truth this often, such as 0.9.",
    ),
]


@dataclass(frozen=True)
class DecisionOptions:
    costs: Annotated[
        list[str] | None,
        _decision_option(
            "--cost",
            "CLASS=N",
            "Missing CLASS costs N, and other errors 1. Also ACTUAL:PREDICTED=N.",
        ),
    ] = None
    coverage: Coverage = None


@dataclass(frozen=True)
class NoveltyOptions:
    novelty_threshold: Annotated[
        float | None,
        _decision_option(
            "--novelty-threshold",
            "FRACTION",
            "Give no class to a row with a higher novelty score, such as 0.95.",
        ),
    ] = None
    outlier_label: Annotated[
        str | None,
        _decision_option(
            "--outlier-label", "LABEL", "What to predict for such a row. Default: unknown."
        ),
    ] = None


@dataclass(frozen=True)
class AuditOptions:
    target: Annotated[
        str | None,
        _common_option("--target", "COL", "The labels: a name or position. Default: the last."),
    ] = None
    no_target: Annotated[
        bool, _common_option("--no-target", "", "The table has no labels: use every column.")
    ] = False
    top: Annotated[
        int | None,
        _common_option(
            "--top", "N", "Rows to show of each type. Default: 5, and 50 in a report.", min=0
        ),
    ] = None
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            metavar="OUT",
            help="Copy the table and add each row's scores.",
            rich_help_panel="Common",
        ),
    ] = None
    report: Annotated[
        str | None, _common_option("--report", "OUT.html", "Write a self-contained page.")
    ] = None
    features: Features = None
    ignore: Ignore = None
    text: Annotated[
        str | None, _columns_option("--text", "COL", "Compare the documents in this column.")
    ] = None
    id: Id = None
    label_case: LabelCase = None
    task: Task = None
    k: Annotated[
        int, _model_option("--k", "N", "The k of the Shapley values. Default: 5.", min=1)
    ] = 5
    seed: Annotated[
        int, _model_option("--seed", "N", "Seed for the sampled rows. Default: 0.", min=0)
    ] = 0
    verbatim: Verbatim = False


@dataclass(frozen=True)
class ExplainOptions:
    rows: Annotated[
        list[str] | None,
        _common_option(
            "--row",
            "N,N-N",
            "Rows of DATA, from 1. Default: the first five; all with --json or -o.",
        ),
    ] = None
    id: Annotated[
        str | None,
        _common_option("--id", "COL", "Name DATA's rows by this column. Default: that of fit."),
    ] = None
    json: Annotated[bool, _output_option("--json", "", "Give the result as one JSON object.")] = (
        False
    )
    output: Annotated[
        str | None,
        typer.Option(
            "--output",
            "-o",
            metavar="OUT",
            help="Write a table with a line for each neighbour, or a .json file.",
            rich_help_panel="Output",
        ),
    ] = None
    verbatim: Verbatim = False


def expand_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer each field of a dataclass parameter as an option, and rebuild the dataclass."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: parameter.annotation
        for name, parameter in parameters.items()
        if dataclasses.is_dataclass(parameter.annotation)
    }
    flattened = [
        member.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, parameter in parameters.items()
        for member in (
            inspect.signature(groups[name]).parameters.values() if name in groups else [parameter]
        )
    ]
    flattened.sort(key=_get_panel_rank)

    @functools.wraps(command)
    def run_command(**given: Any) -> None:
        for name, group in groups.items():
            fields = {field.name: given.pop(field.name) for field in dataclasses.fields(group)}
            given[name] = group(**fields)
        command(**given)

    run_command.__signature__ = inspect.Signature(flattened)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in flattened}
    return run_command


def _get_panel_rank(parameter: inspect.Parameter) -> int:
    """Typer shows the panels in the order of their first options."""
    title = getattr(parameter.annotation.__metadata__[0], "rich_help_panel", None)
    return _PANELS.index(title) if title in _PANELS else -1
