"""Standard error: notices, progress, and failures as one line instead of a traceback."""

import json
import logging
import re
import shlex
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import typer

from nearkin.display.formatting import escape_control_characters

INVALID_INPUT_STATUS = 2

logger = logging.getLogger("nearkin")

# The library's messages name the parameters of `read_table`, as in `sheet` or `ignore=["id"]`.
_PARAMETER = re.compile(
    r"`(sheet|header|encoding|missing|decimal|date_order|ignore|types|invalid_as_missing|verbatim"
    r"|leave_one_out)"
    r'(?:=(True|(?:[][{}:, ]|"(?:[^"\\]|\\.)*")+))?`'
)


def quote_argument(text: str) -> str:
    """Return `text` so that a shell passes it on as one argument."""
    if re.fullmatch(r"[\w=.-]+", text):
        return text
    return shlex.quote(text) if re.search(r'[$`\\!"]', text) else f'"{text}"'


def format_options(message: str) -> str:
    """Rewrite the Python parameters in a message as command-line options."""

    def format_option(match: re.Match[str]) -> str:
        option = "--" + match[1].replace("_", "-").replace("types", "type")
        try:
            value = json.loads(match[2] or "")
        except ValueError:  # a flag, or a bare name
            return option
        if isinstance(value, dict):
            value = [f"{key}={item}" for key, item in value.items()]
        values = value if isinstance(value, list) else [value]
        return " ".join(f"{option} {quote_argument(str(item))}" for item in values)

    return _PARAMETER.sub(format_option, message).replace("`timestamps=False`", "--time none")


class _LogHandler(logging.Handler):
    """Shows each notice, or each `topic` given as an extra, once for all the folds or batches."""

    def __init__(self) -> None:
        super().__init__()
        self.shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if hasattr(record, "ignore"):  # a column that the notice advises leaving out
            message += f" To do so, pass --ignore {shlex.quote(record.ignore)}."
        topic = getattr(record, "topic", message)
        # A fit logs its steps too, but a command shows a progress bar for them.
        if topic not in self.shown and record.name != "nearkin.progress":
            self.shown.add(topic)
            print(escape_control_characters(format_options(message)), file=sys.stderr)


@contextmanager
def report_errors() -> Iterator[None]:
    """Show notices and warnings while a command runs, and turn invalid input into exit status 2."""
    handler, level = _LogHandler(), logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: logger.warning("%s", message)
            yield
    except BrokenPipeError:
        raise  # as in `nearkin predict ... | head`; Typer exits quietly
    except (ValueError, OSError, MemoryError) as error:
        print(
            f"Error: {escape_control_characters(format_options(_describe_error(error)))}",
            file=sys.stderr,
        )
        raise typer.Exit(INVALID_INPUT_STATUS) from error
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def defer_logging() -> Iterator[None]:
    """Defer the block's log records, and show them only if it succeeds."""
    deferred: list[logging.LogRecord] = []
    defer: Any = deferred.append  # a filter that returns None stops the record
    logger.addFilter(defer)
    try:
        yield
    finally:
        logger.removeFilter(defer)
    for record in deferred:
        logger.handle(record)


@contextmanager
def show_progress(
    action: str, total: int | None = None, hidden: bool = False
) -> Iterator[Callable[..., None]]:
    """Show a bar if standard error is a terminal. Yields a function that advances it by n steps."""
    if hidden or not sys.stderr.isatty():
        yield lambda steps=1: None
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (action, bars.BarColumn(), "{task.fields[count]}", bars.TimeElapsedColumn())
    console = Console(stderr=True)
    with bars.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(action, total=total, count="")

        def advance(steps: int = 1) -> None:
            done = int(bar.tasks[0].completed) + steps
            bar.update(task, completed=done, count=f"{done}/{total}" if total else f"{done:,} rows")

        yield advance


def _describe_error(error: Exception) -> str:
    if isinstance(error, MemoryError) and not error.__cause__:  # else it has its own advice
        return "There is not enough memory for this. Try fewer rows or columns."
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else error.strerror
    return " ".join(str(error).split("\n"))
