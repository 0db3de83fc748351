"""Excel workbooks, read as Excel shows them.

python-calamine reads the values and merged ranges. It does not report number formats or formulas,
so for .xlsx those come from a scan of the sheet's XML.
"""

import logging
import posixpath
import re
import zipfile
from collections.abc import Iterator
from datetime import timedelta
from io import BytesIO
from typing import Any
from xml.etree import ElementTree

import numpy as np
import polars as pl
from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from nearkin.columns.messages import format_list, quote_value
from nearkin.columns.schema import detect_decimal
from nearkin.io import limits
from nearkin.io.grid import TableExtractor, find_layout
from nearkin.io.sources import Source
from nearkin.io.table import RawTable, ReadOptions

logger = logging.getLogger("nearkin")

# Up to column LZ and row 99,999, a sheet is within the limit and need not be measured.
_FAR_REFERENCE = r'r="([M-Z][A-Z]|[A-Z]{3}|[A-Z]+[0-9]{6})'
_CELL = r'<(?:\w+:)?c [^>]*?\br="([A-Z]{1,9})(\d{1,9})"'
_FILLED_CELL = r"<(?:\w+:)?c [^>]*[^/>]>"
_FORMULA = r'(?![^>]*t="str")[^>]*><(?:\w+:)?f\b[^>]*(?:/>|>[^<]*<[^>]*>)(?:<(?:\w+:)?v>([^<]*))?'


def read_excel(source: Source, options: ReadOptions) -> Iterator[RawTable]:
    """Yield the table in the named sheet, or else in the one that has the largest table."""
    try:
        workbook = _Workbook(source)
        name = workbook.choose_sheet(options.sheet)
        grid = workbook.read_grid(name)
    except (CalamineError, ElementTree.ParseError, LookupError, OverflowError) as error:
        cause = "is damaged, locked with a password or not a workbook"
        raise ValueError(f"{source.name} {cause} ({error}).") from None
    layout = find_layout(grid, source.name, options)
    row_numbers = np.arange(layout.start, grid.height) + 1
    extractor = TableExtractor(grid, layout, source.name, options)
    table = extractor.extract(grid[layout.start :], row_numbers, is_last=True)
    last_row = table.row_numbers[-1] if table.margins.footers else np.inf
    for letters, row in workbook.find_uncalculated_formulas(name):
        if layout.start < int(row) <= last_row:
            raise ValueError(
                f"{source.name}, cell {letters}{row}: the workbook's formulas were never "
                "calculated. Open it in a spreadsheet program and save it again."
            )
    yield table


class _Workbook:
    def __init__(self, source: Source) -> None:
        self.source, content = source.name, source.path.read_bytes()
        self.reader = CalamineWorkbook.from_filelike(BytesIO(content))
        self.is_xls = not content.startswith(b"PK")
        self.parts: dict[str, bytes] = {}
        self.sheet_xml = dict.fromkeys(self.reader.sheet_names, "")
        if not self.is_xls:
            with zipfile.ZipFile(source.path) as archive:
                self.parts = {name: archive.read(name) for name in archive.namelist()}
        links = self._find_nodes("_rels/workbook.xml.rels", "*")
        targets = {link.get("Id"): link.get("Target", "") for link in links}
        for sheet in self._find_nodes("workbook.xml", ".//{*}sheet"):
            link = next((value for key, value in sheet.items() if key.endswith("}id")), None)
            path = posixpath.join("xl", targets[link]).lstrip("/")
            self.sheet_xml[sheet.get("name", "")] = self.parts.pop(path).decode("latin-1")

    def choose_sheet(self, requested: str | int | None) -> str:
        names = self.reader.sheet_names
        if requested is not None or len(names) == 1:
            key = str(1 if requested is None else requested).strip().casefold()
            matches = [name for name in names if name == requested]
            matches += [name for name in names if name.strip().casefold() == key]
            matches += [name for number, name in enumerate(names, 1) if str(number) == key]
            if not matches:
                problem = f"has no sheet {quote_value(requested)}"
                raise ValueError(f"{self.source} {problem}. It has {format_list(names, 20)}.")
            return matches[0]
        ranks = {}
        for sheet in self.reader.sheets_metadata:
            try:
                counts = [len(row) - row.count(None) for row in self._read_rows(sheet.name)]
            except ValueError as error:
                logger.warning("Skipping sheet %s: %s", quote_value(sheet.name), error)
                continue
            size = sum(n if n > 1 else n / 100 for n in counts)  # prose has one value a row
            ranks[sheet.name] = (size > 0, sheet.visible == SheetVisibleEnum.Visible, size)
        name = max(ranks, key=ranks.__getitem__, default=names[0])
        is_ambiguous = sum(2 * rank[2] > ranks[name][2] for rank in ranks.values()) > 1
        logger.log(
            logging.WARNING if is_ambiguous else logging.INFO,
            "%s: reading sheet %s, which has the largest table. `sheet` chooses among %s.",
            *(self.source, quote_value(name), format_list(names)),
        )
        return name

    def read_grid(self, name: str) -> pl.DataFrame:
        """Return the sheet as text."""
        rows = self._read_rows(name)
        self._pad_codes(rows, self.sheet_xml[name])
        columns = list(zip(*rows, strict=True))
        strings = [pl.Series(list(map(_format_value, v)), dtype=pl.String) for v in columns]
        if any(text.str.contains(r"^\W*[\d.]+,\d+\W*$").any() for text in strings):
            strings = list(map(_match_decimal_commas, strings, columns))
        return pl.DataFrame({str(index): text for index, text in enumerate(strings)})

    def find_uncalculated_formulas(self, name: str) -> list[tuple[str, str]]:
        """Return the (column, row) of each formula that has no result."""
        xml = self.sheet_xml[name]
        has_formulas = "<f" in xml or ":f" in xml[xml.find("sheetData") :]
        formulas = re.findall(_CELL + _FORMULA, xml) if has_formulas else []
        # XlsxWriter stores 0 for every result, and asks Excel to calculate when the file is opened.
        is_deferred = b"fullCalcOnLoad" in self.parts.get("xl/workbook.xml", b"")
        has_zeros = is_deferred and all(result == "0" for *_, result in formulas)
        return [(letters, row) for letters, row, result in formulas if has_zeros or not result]

    def _find_nodes(self, part: str, path: str) -> list[ElementTree.Element]:
        return ElementTree.fromstring(self.parts.get(f"xl/{part}", b"<none/>")).findall(path)

    def _read_rows(self, name: str) -> list[list[Any]]:
        """Return the values from cell A1 on, with None for an empty cell or an error."""
        # The reader allocates the whole rectangle up to a far-off value.
        if (xml := pl.Series([self.sheet_xml[name]])).str.contains(_FAR_REFERENCE)[0]:
            tags = xml.str.extract_all(_FILLED_CELL)[0]
            letters = tags.str.extract(r'\br="([A-Z]{1,9})').unique().drop_nulls()
            row_count: Any = tags.str.extract(r'\br="[A-Z]+(\d{1,18})').cast(pl.Int64).max()
            column_count = max(map(_parse_column_letters, letters), default=0) + 1
            limits.check_shape(self.source, row_count or 0, column_count, limits.MAX_SHEET_CELLS)
        has_merges = self.is_xls or "mergeCell" in self.sheet_xml[name]  # they take a second pass
        sheet = self.reader.get_sheet_by_name(name, load_merged_cells=has_merges)
        rows = sheet.to_python(skip_empty_area=False, empty_as_none=True)
        for (top, left), (bottom, _) in sheet.merged_cell_ranges if has_merges else ():
            for row in rows[top + 1 : bottom + 1]:  # a value merged down several rows is in each
                row[left : left + 1] = rows[top][left : left + 1]
        return rows

    def _pad_codes(self, rows: list[list[Any]], xml: str) -> None:
        """Show whole numbers with the zeros of a format such as 00000."""
        formats = self._find_nodes("styles.xml", ".//{*}numFmt")
        codes = {node.get("numFmtId"): node.get("formatCode", "") for node in formats}
        widths = {
            str(index): len(code)
            for index, node in enumerate(self._find_nodes("styles.xml", "{*}cellXfs/{*}xf"))
            if re.fullmatch("00+", code := codes.get(node.get("numFmtId"), ""))
        }
        pattern = rf'{_CELL} s="({"|".join(widths)})"(?: t="n")?>(?:<f.*?</f>)?<v>(\d{{1,25}})<'
        for letters, row, style, digits in re.findall(pattern, xml) if widths else []:
            rows[int(row) - 1][_parse_column_letters(letters)] = digits.zfill(widths[style])


def _parse_column_letters(letters: str) -> int:
    """Return the index of a column such as "AB", from 0."""
    return sum((ord(letter) - 64) * 26**power for power, letter in enumerate(letters[::-1])) - 1


def _format_value(value: Any) -> str | None:
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() and abs(value) < 1e18 else repr(value)
    if isinstance(value, timedelta) and value >= timedelta(0):
        minutes, seconds = divmod(value.total_seconds(), 60)
        return f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}".removesuffix(".000")
    return None if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _match_decimal_commas(text: pl.Series, values: tuple[Any, ...]) -> pl.Series:
    """Beside text with decimal commas, write true numbers so that none is taken for thousands."""
    numbers = (text + "0").zip_with(text.str.contains(r"^-?[1-9]\d{0,2}\.\d{3}$"), text)
    if detect_decimal([value for value in values if isinstance(value, str)][:500]) == ",":
        numbers = numbers.str.replace(".", ",", literal=True)
    return numbers.zip_with(pl.Series([isinstance(value, float) for value in values]), text)
