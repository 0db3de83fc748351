"""Data files and model files.

A reader in `formats` yields `RawTable` batches, which hold the values as the file wrote them.
`RawTable.infer_types` and `parse_columns` then convert them, by the rules of `columns.schema`. The
command line needs both: it learns from parsed values, but copies raw ones to its output.
"""
