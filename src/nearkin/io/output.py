"""Writing a file so that no failure, kill or mistyped name destroys an existing one."""

import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path

PathLike = str | os.PathLike[str]

_EXTENSIONS = {
    "table": (".csv", ".tsv", ".csv.gz", ".tsv.gz", ".xlsx", ".parquet"),
    "model": (".nearkin",),
    "web page": (".html", ".htm"),
    "JSON explanation": (".json",),
}
_data_sources: ContextVar[tuple[PathLike, ...]] = ContextVar("data_sources", default=())


def check_output(
    path: PathLike, inputs: Iterable[PathLike | None] = (), content: str | None = None
) -> None:
    """Refuse a path that cannot be written, or that is one of the inputs under any name.

    `content` is a key of _EXTENSIONS. The path must suit it, and hold no file of another type.
    """
    if os.fspath(path) == "-":
        return
    target = Path(os.path.realpath(Path(path).expanduser()))
    if target.is_dir():
        raise ValueError(f"{path} is a directory. Name a file to write.")
    if not target.parent.is_dir():
        raise ValueError(f"Cannot write {path}: there is no directory {Path(path).parent}.")
    if not os.access(target if target.exists() else target.parent, os.W_OK):
        raise ValueError(f"Cannot write {path}: it is read-only.")
    for source in inputs:
        if source is not None and _is_read_from(target, source):
            raise ValueError(f"{path} is also an input. Write to another file.")
    if content and (target.is_file() or not target.exists()):
        _check_content(path, target, content)


def _check_content(path: PathLike, target: Path, content: str) -> None:
    name = os.fspath(path).lower()
    named = next((key for key, ends in _EXTENSIONS.items() if name.endswith(ends)), None)
    advice = f"End its name in {', '.join(_EXTENSIONS[content])}."
    if named not in (None, content) or (name.endswith(".xls") and content != "table"):
        raise ValueError(f"{path} is named like a {named or 'table'}, not a {content}. {advice}")
    if named is None and content != "model" and (content == "table" or target.suffix):
        raise ValueError(f"Cannot write a {content} to {path}. {advice}")
    if target.is_file() and target.stat().st_size:
        with target.open("rb") as file:
            head = file.read(100)
        is_page = head.lower().startswith(b"<!doctype html")
        if named == "JSON explanation" and not head.startswith(b'{"explanations"'):
            named = None
        existing = "model" if is_model_file(target) else "web page" if is_page else named
        if existing != content:
            raise ValueError(f"{path} exists and is not a {content}. Use another name.")


def is_model_file(path: PathLike) -> bool:
    """Return whether `path` is a regular file that starts as a model does."""
    if not (path := Path(path).expanduser()).is_file():
        return False
    with path.open("rb") as file:
        head = file.read(100)
    # The header's length comes first, as 8 bytes. No text has the zeros of its high bytes.
    return b'"nearkin_format"' in head and head[7:8] == b"\0"


def _is_read_from(target: Path, source: PathLike) -> bool:
    if not target.is_file():
        return False
    try:
        if os.fspath(source) == "-":
            return os.path.samestat(target.stat(), os.fstat(sys.stdin.fileno()))
        resolved = Path(source).expanduser()
        is_inside = resolved.resolve() in target.parents
        is_part = is_inside and target.suffix.lower() in (".txt", ".parquet")
        return is_part or target.samefile(resolved)
    except OSError:  # an input that is absent gets its own error when it is read
        return False


@contextmanager
def limit_permissions(*sources: PathLike | None) -> Iterator[None]:
    """Let no other user read or write a file from this block who cannot do so to all `sources`."""
    token = _data_sources.set(tuple(source for source in sources if source is not None))
    try:
        yield
    finally:
        _data_sources.reset(token)


@contextmanager
def replace_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block succeeds.

    A pipe, a device or "-" cannot be replaced, so it receives a copy of the finished file.
    """
    target = Path(path).expanduser()
    in_place = os.fspath(path) == "-" or (target.exists() and not target.is_file())
    if not in_place or target.is_dir():
        check_output(path)
        target = Path(os.path.realpath(target))  # write through a link
    try:
        # A private directory keeps others from reading the file before it has its permissions.
        parent = None if in_place else target.parent
        with tempfile.TemporaryDirectory(prefix=".nearkin-", dir=parent) as directory:
            temporary = Path(directory) / target.name
            yield temporary
            if in_place:
                _copy_to_stream(temporary, None if os.fspath(path) == "-" else target)
            else:
                _replace_file(temporary, target)
    except OSError as error:
        if isinstance(error, BrokenPipeError | FileNotFoundError | PermissionError):
            raise  # these name their own cause, which may be an input that the block was reading
        raise OSError(f"Cannot write {path}: {error.strerror or error}.") from error


def _copy_to_stream(temporary: Path, target: Path | None) -> None:
    sink = nullcontext(sys.stdout.buffer) if target is None else target.open("wb")
    with temporary.open("rb") as file, sink as stream:
        shutil.copyfileobj(file, stream)
        stream.flush()


def _replace_file(temporary: Path, target: Path) -> None:
    with temporary.open("rb+") as file:
        os.fsync(file.fileno())  # or a power cut could leave the new name on an empty file
    if target.exists():
        shutil.copymode(target, temporary)
    if sources := _data_sources.get():
        output = temporary.stat()
        mode = stat.S_IMODE(output.st_mode)
        for source in _iterate_statuses(sources):
            # Members of another group may be mere "others" to the source.
            group_bits = source.st_mode if source.st_gid == output.st_gid else source.st_mode << 3
            mode &= stat.S_IRWXU | source.st_mode & (group_bits & stat.S_IRWXG | stat.S_IRWXO)
        if mode != stat.S_IMODE(output.st_mode):
            temporary.chmod(mode)
    temporary.replace(target)


def _iterate_statuses(sources: Iterable[PathLike]) -> Iterator[os.stat_result]:
    """Yield the status of each file and directory in `sources`. A pipe's mode says nothing."""
    for source in sources:
        path = Path(source).expanduser()
        with suppress(OSError, ValueError):  # such as a standard input with no descriptor
            status = os.fstat(sys.stdin.fileno()) if os.fspath(source) == "-" else path.stat()
            if stat.S_ISDIR(status.st_mode):
                yield status
                yield from (entry.stat() for entry in path.rglob("*") if entry.exists())
            elif stat.S_ISREG(status.st_mode):
                yield status
