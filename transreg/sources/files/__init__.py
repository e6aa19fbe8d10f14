"""File-backed sources. Nothing is imported here, so that constructing a `DataFile` loads no reader library.

- `options` and `paths` specify which files to read, and how. `batch` has the types that all readers share.
- `typed_reader` serves formats that declare column types: `arrow_files` (Parquet, Feather) and `statistical`.
- `cell_reader` serves formats that yield text cells: `delimited`, and `workbook` with `sheet_markup`.
- For text cells, `layout` locates the header, `totals` the total rows, `cells` parses values, and `hints` names the
  option that would fix a column.
- `scan` is the first pass, whose batches `spool` caches for later passes, and `source` serves them as blocks.
"""
