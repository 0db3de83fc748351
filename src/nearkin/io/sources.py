"""A data file's bytes and text, whether it is plain, compressed or standard input."""

import codecs
import logging
import os
import re
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import IO, NamedTuple

from nearkin.columns.messages import format_list
from nearkin.io import limits

logger = logging.getLogger("nearkin")

BLOCK_BYTES = 4 << 20
_DECOMPRESSORS = {
    rb"\x1f\x8b": "gzip",
    rb"BZh\d(1AY&SY|\x17rE)": "bz2",
    rb"\xfd7zXZ\x00": "lzma",
    rb"\x28\xb5\x2f\xfd": "compression.zstd",
}
# What spreadsheets and databases export. Rarer code pages would take short Western text for theirs.
_ENCODINGS = (
    "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1250 cp1251 "
    "cp1252 cp1253 cp1254 cp1255 cp1256 cp1257 cp874 cp932 cp949 gb18030 big5 euc-jp koi8-r koi8-u "
    "iso8859-2 mac-roman cp850"
)
_MIN_CONFIDENCE = 0.01  # below this, chardet is more often wrong than right
# With fewer distinct non-ASCII bytes, Western text such as 20°C or café passes for another script.
_MIN_DISTINCT_BYTES = 4
_ENCODING_ADVICE = "Name the encoding, such as cp1252, with --encoding (encoding= in Python)."


class Source(NamedTuple):
    """A regular file or a directory, and its name in messages."""

    name: str
    path: Path

    def read_head(self, size: int) -> bytes:
        with self.path.open("rb") as file:
            return file.read(size)

    def read_blocks(self, size: int, start: int = 0) -> Iterator[tuple[bytes, bool]]:
        """Yield about `size` bytes, up to a line feed if one is near, and whether they are last."""
        file_size, is_last = self.path.stat().st_size, False
        with self.path.open("rb", buffering=4096) as file:  # `readline` fills the whole buffer
            while not is_last:
                end = file.seek(start + size) + len(file.readline(size))
                is_last = 8 * (file_size - end) < size  # a footer needs the rows above it
                file.seek(start)
                yield file.read(-1 if is_last else end - start), is_last
                start = end


@contextmanager
def open_source(path: str | os.PathLike[str], unpack: bool = False) -> Iterator[Source]:
    """Find a file. A pipe, "-" or, with `unpack`, compressed content goes to a temporary file."""
    name = os.fspath(path)
    source = Source("standard input" if name == "-" else name, Path(name).expanduser())
    if name != "-" and not source.path.exists():
        raise FileNotFoundError(f"{name}: no such file or directory.")
    with ExitStack() as stack:

        def create_temporary_file() -> IO[bytes]:
            directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="nearkin-"))
            return Path(directory, "input").open("wb")

        if name == "-" or not (source.path.is_file() or source.path.is_dir()):
            pipe = sys.stdin.buffer if name == "-" else stack.enter_context(source.path.open("rb"))
            with create_temporary_file() as copy:
                shutil.copyfileobj(pipe, copy)
            source = source._replace(path=Path(copy.name))
        for _ in range(2):  # a zip archive may hold a gzipped file
            if unpack and source.path.is_file() and (stream := _open_compressed(source)):
                packed_size = source.path.stat().st_size
                with stream, create_temporary_file() as copy:
                    while block := stream.read(1 << 20):  # stored sizes can be false, so count
                        copy.write(block)
                        limits.check_unpacked(source.name, packed_size, copy.tell())
                source, unpack = source._replace(path=Path(copy.name)), source.read_head(2) == b"PK"
        yield source


def _open_compressed(source: Source) -> IO[bytes] | None:
    """Open the one file inside a compressed file. Return None for any other, such as .xlsx."""
    head = source.read_head(16)
    for signature, module in _DECOMPRESSORS.items():
        if re.match(signature, head):
            return import_module(module).open(source.path)
    if not head.startswith(b"PK\x03\x04"):
        return None
    with zipfile.ZipFile(source.path) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
        # `zipfile` stops at a member's stored size, and so the sum is a bound.
        size = sum(member.file_size for member in members)
        limits.check_unpacked(source.name, source.path.stat().st_size, size)
        if any(member.flag_bits & 1 for member in members):
            raise ValueError(f"{source.name} is protected by a password. Unzip it first.")
        names = [member.filename for member in members]
        is_workbook = not {"[Content_Types].xml", "mimetype"}.isdisjoint(names)
        if is_workbook or all(name.endswith(".npy") for name in names):
            for name in names:  # other readers ignore stored sizes; a false one fails its checksum
                with archive.open(name) as stream:
                    while stream.read(1 << 20):
                        pass
            return None
        if len(names := [name for name in names if not re.search(r"(^|/)(\.|__MAC)", name)]) != 1:
            raise ValueError(f"{source.name} holds {format_list(names)}. Unzip it, and name one.")
        return archive.open(names[0])


def list_files(directory: Path, suffix: str, hidden: tuple[str, ...] = ("__MACOSX",)) -> list[Path]:
    """List the files under a directory in natural order, 2 before 10, without hidden ones."""
    files = [
        path
        for path in directory.rglob("*")
        if path.suffix.lower() == suffix
        and path.is_file()
        and not any(part.startswith((".", *hidden)) for part in path.relative_to(directory).parts)
    ]
    return sorted(files, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)))


def read_lines(source: Source, encoding: str | None) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, stripped, with its number from 1."""
    blocks = read_text_blocks(source, encoding)
    lines = (line.strip() for block in blocks for line in block.decode().split("\n")[:-1])
    return ((number, line) for number, line in enumerate(lines, 1) if line)


def read_text_blocks(source: Source, encoding: str | None, quiet: bool = False) -> Iterator[bytes]:
    """Yield the file as UTF-8, in blocks of whole lines that each end in a line feed."""
    rest = b""
    for block, is_last in _decode_blocks(source, encoding, quiet):
        block = rest + block
        if b"\n" not in block:  # Excel on a Mac may end lines with a bare carriage return
            block = block[:-1].replace(b"\r", b"\n") + block[-1:]
        if is_last and len(block) - block.rfind(b"\n") <= limits.MAX_ROW_BYTES:
            block = block.rstrip(b"\x1a")  # the end-of-file character of DOS
            block += b"\n" * (block[-1:] not in b"\n")
        end = block.rfind(b"\n") + 1
        block, rest = block[:end], block[end:]
        if len(rest) > limits.MAX_ROW_BYTES:
            raise ValueError(
                f"{source.name} has a row longer than the limit, {limits.MAX_ROW_BYTES >> 20} MB."
            )
        if block:
            yield block


def _decode_blocks(
    source: Source, encoding: str | None, quiet: bool
) -> Iterator[tuple[bytes, bool]]:
    """Yield each block as UTF-8, and whether it is the last."""
    decoder = codecs.getincrementaldecoder(encoding)() if encoding else None
    for block, is_last in source.read_blocks(BLOCK_BYTES):
        if decoder is None and b"\0" not in block and block.isascii():
            yield block, is_last
            continue
        if decoder is None:
            encoding = _detect_encoding(source.name, block)
            if not (quiet or encoding.lower().startswith("utf-8")):
                logger.info("%s: read as %s; --encoding overrides that.", source.name, encoding)
            decoder = codecs.getincrementaldecoder(encoding)()
        try:
            text = decoder.decode(block, final=is_last)
        except UnicodeError as error:
            message = f"{source.name} is not all {encoding} text ({error}). {_ENCODING_ADVICE}"
            raise ValueError(message) from None
        yield text.replace("\ufeff", "").replace("\0", "").encode(), is_last


def _detect_encoding(source: str, sample: bytes) -> str:
    """Return the encoding that chardet finds, or refuse the file if it is unsure."""
    import chardet

    if b"\0" not in sample:  # digits and repeated values would only dilute chardet's statistics
        lines = islice((line for line in sample.splitlines() if not line.isascii()), 2000)
        values = dict.fromkeys(re.split(rb'[,;"\t\n]', b"\n".join(lines)))
        sample = b"".join(value + b"\n" for value in values if not value.isascii())
    result = chardet.detect(sample, include_encodings=_ENCODINGS.split())
    if (encoding := result["encoding"]) is None:
        raise ValueError(f"{source} is not a table in a format that nearkin reads.")
    if encoding.lower().startswith(("ascii", "utf")):
        return encoding.replace("ascii", "utf-8")  # ASCII with NUL padding may go on as UTF-8
    has_few_bytes = sum(byte > 127 for byte in set(sample)) < _MIN_DISTINCT_BYTES
    if (has_few_bytes and encoding != "Windows-1252") or result["confidence"] < _MIN_CONFIDENCE:
        raise ValueError(f"{source} is in an uncertain encoding, not UTF-8. {_ENCODING_ADVICE}")
    return encoding
