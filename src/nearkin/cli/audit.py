"""nearkin audit"""

from pathlib import Path

import numpy as np
import polars as pl

from nearkin.cli.columns import (
    drop_identifiers,
    find_column,
    find_columns,
    load_data,
    read_row_ids,
)
from nearkin.cli.messages import show_progress
from nearkin.cli.options import AuditOptions, ColumnOptions, ReadingOptions
from nearkin.cli.outputs import append_columns, get_summary_stream
from nearkin.cli.reading import has_documents, read_labeled_data
from nearkin.cli.recipes import log_inferred_task
from nearkin.columns.schema import CATEGORICAL
from nearkin.display.blocks import print_blocks
from nearkin.display.formatting import join_phrases
from nearkin.evaluation.dataset import convert_to_inputs
from nearkin.io.output import check_output, replace_atomically
from nearkin.io.table import RawTable
from nearkin.io.writing import write_table
from nearkin.learn.audit import run_audit
from nearkin.report.audit import (
    AuditedRows,
    list_audit_facts,
    list_audit_sections,
    list_section_blocks,
)

_PRINTED_COUNT, _REPORTED_COUNT = 5, 50


def run(data: str, options: AuditOptions, reading: ReadingOptions) -> None:
    if options.output == options.report == "-":
        raise ValueError("--output and --report cannot both be standard output.")
    for path, content in (options.output, "table"), (options.report, "web page"):
        if path is not None:
            check_output(path, [data], content)
    read_rows = _read_unlabeled_rows if options.no_target else _read_labeled_rows
    table, rows, identifiers, task = read_rows(data, options, reading)
    if len(rows.features) < 2:
        raise ValueError(f"{table.source} needs at least 2 rows to compare with each other.")
    identifier_codes = np.zeros(len(rows.features), np.intp)
    if identifiers:
        hashes = table.frame[rows.row_numbers - 1, identifiers].hash_rows()
        identifier_codes = hashes.rank("dense").to_numpy()
    inputs = convert_to_inputs(rows.features, rows.has_documents)
    with show_progress("Auditing"):
        audit = run_audit(
            inputs, rows.target, task, options.k, options.seed, None, identifier_codes
        )
    facts = [
        *([] if rows.target is None else [("Target", f"{rows.target.name} ({task})")]),
        ("Features", join_phrases(rows.features.columns, 12)),
        ("Rows", f"{len(rows.features):,}"),
        *list_audit_facts(audit),
    ]
    sections = list_audit_sections(
        audit, rows, _PRINTED_COUNT if options.top is None else options.top
    )
    stream = get_summary_stream(options.output, options.report)
    print_blocks([facts, *list_section_blocks(sections)], stream)
    if options.output is not None:
        frame = append_columns(table.frame, _list_columns(audit.frame, rows, len(table)))
        write_table(frame, options.output, verbatim=options.verbatim, source=table)
    if options.report is not None:
        from nearkin.report.page import render_template

        sections = list_audit_sections(
            audit, rows, _REPORTED_COUNT if options.top is None else options.top
        )
        source = Path(table.source).name
        page = render_template("audit.html", source=source, facts=facts, sections=sections)
        with replace_atomically(options.report) as temporary_path:
            temporary_path.write_bytes(page.encode())


def _read_labeled_rows(
    data: str, options: AuditOptions, reading: ReadingOptions
) -> tuple[RawTable, AuditedRows, list[str], str]:
    """Return the table, its rows that have a label, its identifier columns and the task."""
    columns = ColumnOptions(
        target=options.target,
        features=options.features,
        ignore=options.ignore,
        text=options.text,
        id=options.id,
        label_case=options.label_case,
    )
    labeled = read_labeled_data(
        data, columns, reading, options.task, keep_raw=options.output is not None
    )
    dataset = labeled.dataset
    log_inferred_task(dataset)
    target = pl.Series(dataset.target_name, dataset.target.tolist())
    rows = AuditedRows(dataset.features, dataset.text, dataset.row_numbers, dataset.row_ids, target)
    identifiers = [*labeled.identifiers, *([dataset.id_name] if dataset.id_name else [])]
    return labeled.parts[0].table, rows, identifiers, dataset.task


def _read_unlabeled_rows(
    data: str, options: AuditOptions, reading: ReadingOptions
) -> tuple[RawTable, AuditedRows, list[str], str]:
    if options.target is not None or options.task is not None:
        raise ValueError("--no-target cannot be combined with --target or --task.")
    table = load_data(data, reading)
    id_names = [] if options.id is None else [find_column(table, options.id, "--id")]
    if options.text is not None:
        features = table.parse_columns({find_column(table, options.text, "--text"): CATEGORICAL})
        names = features.columns
    else:
        excluded = {*id_names, *find_columns(table, options.ignore, "--ignore")}
        names = find_columns(table, options.features, "--features") or table.columns
        if not (names := [name for name in names if name not in excluded]):
            raise ValueError(f"{table.source} has no column left to audit.")
        features = table.parse_columns(dict.fromkeys(names))
    is_text = options.text is not None or has_documents(features)
    if not is_text:
        constant_target = pl.Series(np.zeros(len(table), int))
        features = drop_identifiers(features, constant_target, bool(options.features))
        features = convert_to_inputs(features, False)
    row_ids = read_row_ids(table, id_names[0]).to_numpy() if id_names else None
    rows = AuditedRows(features, is_text, np.arange(1, len(table) + 1), row_ids, None)
    return table, rows, [*id_names, *(name for name in names if name not in features)], "auto"


def _list_columns(frame: pl.DataFrame, rows: AuditedRows, row_count: int) -> list[pl.Series]:
    """Return the audit's columns for every row of the file. They are null where it has no label."""
    names = rows.row_numbers if rows.row_ids is None else rows.row_ids.tolist()
    frame = frame.with_columns(duplicate_of=pl.Series(names).gather(frame["duplicate_of"]))
    if rows.target is None:
        frame = frame.select("row", "novelty_score", "duplicate_of")
    positions = pl.Series([None] * row_count, dtype=pl.Int64).scatter(
        rows.row_numbers - 1, frame["row"]
    )
    numbers = pl.int_range(1, row_count + 1, eager=True).alias("row")
    return [numbers, *(column.gather(positions) for column in frame.drop("row"))]
