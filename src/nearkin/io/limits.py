"""The stated limits, which docs/files.md lists. Each is checked before the memory is taken."""

MAX_COLUMNS = 100_000
MAX_CLASSES = 10_000
MAX_CELLS = 500_000_000  # held in memory at once
MAX_SHEET_CELLS = 50_000_000  # the Excel reader takes 32 bytes for each, empty or not
MAX_ROW_BYTES = 32 << 20
MAX_MODEL_HEADER_BYTES = 32 << 20
MAX_MODEL_FEATURES = 100_000_000  # a sparse model can claim any width at no cost in size
MIN_DENSE_LIMIT = 10_000_000  # a sparse file may always expand to this many values
MAX_DENSE_RATIO = 500  # and otherwise to this many for each value that it stores
MAX_UNPACKED_BYTES = 256 << 20
MAX_UNPACKED_RATIO = 50  # tables compress 3 to 20 times; a zip bomb about 1,000 times


def check_shape(source: str, rows: int, columns: int, max_cells: int | None = None) -> None:
    """Refuse a table with too many columns or cells."""
    if columns > MAX_COLUMNS:
        raise ValueError(f"{source} has {columns:,} columns, and the limit is {MAX_COLUMNS:,}.")
    max_cells = max_cells or MAX_CELLS
    if rows * columns > max_cells:
        raise ValueError(
            f"{source} spans {rows:,} rows by {columns:,} columns, and the limit is "
            f"{max_cells:,} cells. Remove stray cells or unused columns, or split the file."
        )


def get_dense_limit(stored_count: int) -> int:
    return max(MIN_DENSE_LIMIT, MAX_DENSE_RATIO * stored_count)


def check_density(source: str, rows: int, columns: int, stored_count: int) -> None:
    """Refuse a sparse file whose dense table would be out of proportion to its content."""
    check_shape(source, rows, columns)
    if rows * columns > get_dense_limit(stored_count):
        raise ValueError(
            f"{source} stores {stored_count:,} of {rows * columns:,} values, and the limit for a "
            f"dense table is 1 in {MAX_DENSE_RATIO}. In Python, pass it to fit as a sparse matrix."
        )


def check_unpacked(source: str, packed: int, unpacked: int) -> None:
    """Refuse a compressed file that grows out of proportion."""
    if unpacked > max(MAX_UNPACKED_BYTES, MAX_UNPACKED_RATIO * packed):
        raise ValueError(
            f"{source} unpacks to more than the limit: {MAX_UNPACKED_BYTES >> 20} MB or "
            f"{MAX_UNPACKED_RATIO} times its own size. If you trust it, save it uncompressed."
        )
