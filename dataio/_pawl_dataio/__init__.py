"""Reads and writes users' files, for `pawl import`, `export` and `simulate`. It needs no model library."""

from _pawl_dataio.exporting.adapter import export_adapter
from _pawl_dataio.exporting.exporter import export_data
from _pawl_dataio.importing.columns import ColumnNames
from _pawl_dataio.importing.files import InputFile
from _pawl_dataio.importing.importer import import_rows
from _pawl_dataio.importing.rows import RowReader
from _pawl_dataio.tickets import read_tickets
