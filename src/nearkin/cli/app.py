"""The commands, as `--help` shows them."""

import io
import signal
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from nearkin import __version__
from nearkin.cli.cluster import Scheduler, connect_scheduler
from nearkin.cli.messages import report_errors
from nearkin.cli.options import (
    AuditOptions,
    ColumnOptions,
    Coverage,
    DecisionOptions,
    Device,
    ExplainOptions,
    ImputeOptions,
    ModelOptions,
    NoveltyOptions,
    ProtocolOptions,
    ReadingOptions,
    ResultOptions,
    TargetRecall,
    Task,
    Verbatim,
    expand_option_groups,
)
from nearkin.cli.startup import enable_lazy_imports, reduce_garbage_collection
from nearkin.io.output import limit_permissions


class _Command(TyperCommand):
    def invoke(self, ctx: Any) -> Any:
        # Models, reports and output tables all hold rows of the data, and explanations the model's.
        names = ["data", "test", *["model"] * (self.name == "explain")]
        with report_errors(), limit_permissions(*map(ctx.params.get, names)):
            return super().invoke(ctx)

    def get_help_option(self, ctx: Any) -> Any:
        return _hide_metavar(super().get_help_option(ctx))


class _Group(TyperGroup):
    def get_help_option(self, ctx: Any) -> Any:
        return _hide_metavar(super().get_help_option(ctx))


def _hide_metavar(option: Any) -> Any:
    """Typer shows "<bool>" beside its own --help, as though it took a value."""
    option.metavar = ""
    return option


app = typer.Typer(
    name="nearkin",
    cls=_Group,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)

_FORMATS = "CSV, TSV, Excel, Parquet, JSON Lines, ARFF, LIBSVM, NumPy, SPSS, Stata or SAS"
Data = Annotated[str, typer.Argument(metavar="DATA", help=f"{_FORMATS}; - is standard input.")]
Model = Annotated[str, typer.Argument(metavar="MODEL", help="A file written by nearkin fit.")]
Mmap = Annotated[
    bool,
    typer.Option(
        "--mmap", metavar="", help="Map the model's rows, for a model larger than memory."
    ),
]
Output = Annotated[
    str,
    typer.Option(
        "--output",
        "-o",
        metavar="OUT",
        help="A .csv, .xlsx or .parquet file; - is standard output.",
    ),
]


def main() -> None:
    """Run the command line."""
    reduce_garbage_collection()
    enable_lazy_imports()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a console may lack a label's script
    # Unwind on SIGTERM, so that a half-written temporary file is removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    app(prog_name="nearkin")


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"nearkin {__version__}")
        raise typer.Exit


@app.callback()
def handle_global_options(
    version: Annotated[
        bool,
        typer.Option("--version", metavar="", callback=_show_version, help="Show the version."),
    ] = False,
) -> None:
    """Predict one column of a table from the most similar rows.

    Start with: nearkin evaluate DATA --target COLUMN
    """


@app.command(cls=_Command)
@expand_option_groups
def evaluate(
    data: Annotated[
        str, typer.Argument(metavar="DATA", help=f"{_FORMATS}; or a model, with --test.")
    ],
    columns: ColumnOptions,
    model: ModelOptions,
    reading: ReadingOptions,
    protocol: ProtocolOptions,
    results: ResultOptions,
    decisions: DecisionOptions,
    scheduler: Scheduler = None,
) -> None:
    """Measure how well a column can be predicted from the others.

    Example: nearkin evaluate iris.csv --target species --report iris.html
    """
    from nearkin.cli.evaluate import run

    with connect_scheduler(scheduler) as deploy:
        run(data, columns, protocol, results, decisions, model, reading, deploy)


@app.command(cls=_Command)
@expand_option_groups
def fit(
    data: Data,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="MODEL", help="The model file to write.")
    ],
    columns: ColumnOptions,
    model: ModelOptions,
    novelty_options: NoveltyOptions,
    reading: ReadingOptions,
    coverage: Coverage = None,
) -> None:
    """Learn from every labelled row and save the model.

    Example: nearkin fit iris.csv --target species -o iris.nearkin
    """
    from nearkin.cli.fit import run

    run(data, output, columns, model, reading, coverage, novelty_options)


@app.command(cls=_Command)
@expand_option_groups
def predict(
    model: Model,
    data: Data,
    decisions: DecisionOptions,
    novelty_options: NoveltyOptions,
    reading: ReadingOptions,
    output: Output = "-",
    proba: Annotated[
        bool, typer.Option("--proba", metavar="", help="Add each class's probability.")
    ] = False,
    novelty: Annotated[
        bool | None,
        typer.Option(
            "--novelty/--no-novelty",
            metavar="",
            help="Add each row's novelty score, or do not even count the novel rows.",
            show_default=False,
        ),
    ] = None,
    verbatim: Verbatim = False,
    mmap: Mmap = False,
    device: Device = None,
    target_recall: TargetRecall = None,
    scheduler: Scheduler = None,
) -> None:
    """Copy a table and add a column of predictions.

    Example: nearkin predict iris.nearkin new.xlsx -o answers.xlsx --proba
    """
    from nearkin.cli.predict import run

    with connect_scheduler(scheduler) as deploy:
        run(
            model,
            data,
            output,
            reading,
            deploy,
            decisions=decisions,
            proba=proba,
            novelty=novelty,
            novelty_options=novelty_options,
            verbatim=verbatim,
            mmap=mmap,
            device=device,
            target_recall=target_recall,
        )


@app.command(cls=_Command)
@expand_option_groups
def explain(
    model: Model,
    data: Data,
    options: ExplainOptions,
    reading: ReadingOptions,
    mmap: Mmap = False,
) -> None:
    """Show the neighbours behind a prediction.

    Example: nearkin explain iris.nearkin new.xlsx --row 3,10-12
    """
    from nearkin.cli.explain import run

    run(model, data, options, reading, mmap)


@app.command(cls=_Command)
@expand_option_groups
def audit(data: Data, options: AuditOptions, reading: ReadingOptions) -> None:
    """Find likely label errors, outliers and duplicates.

    Example: nearkin audit iris.csv --target species -o audited.xlsx
    """
    from nearkin.cli.audit import run

    run(data, options, reading)


@app.command(cls=_Command)
@expand_option_groups
def impute(
    data: Data,
    output: Output,
    options: ImputeOptions,
    reading: ReadingOptions,
    verbatim: Verbatim = False,
) -> None:
    """Fill a table's missing values from the most similar rows.

    Example: nearkin impute survey.csv --target outcome -o complete.csv
    """
    from nearkin.cli.impute import run

    run(data, output, options, reading, verbatim)


@app.command(cls=_Command)
@expand_option_groups
def schema(
    data: Data,
    columns: ColumnOptions,
    reading: ReadingOptions,
    task: Task = None,
    as_json: Annotated[
        bool, typer.Option("--json", metavar="", help="Print the result as one JSON object.")
    ] = False,
) -> None:
    """Show each column's type and role, and why.

    Example: nearkin schema survey.csv --type zip=categorical
    """
    from nearkin.cli.schema import run

    run(data, columns, reading, task, as_json)


@app.command(cls=_Command)
def info(model: Model) -> None:
    """Describe a saved model.

    Example: nearkin info iris.nearkin
    """
    from nearkin.cli.info import run

    run(model)


@app.command(cls=_Command)
def warm_up(model: Model) -> None:
    """Compile what a saved model needs, so that its first use does not wait.

    Example, in a container image: nearkin warm-up iris.nearkin
    """
    from nearkin import load, warm_up_model

    warm_up_model(load(model, mmap=True))
    print(f"The kernels for {model} are compiled for this CPU.")
