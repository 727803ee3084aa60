"""Reads a file of conversations into the store, as interactions and feedback."""

from _pawl_dataio.importing.columns import ColumnNames
from _pawl_dataio.importing.files import InputFile
from _pawl_dataio.importing.importer import import_rows
from _pawl_dataio.importing.rows import RowReader

__all__ = ["ColumnNames", "InputFile", "RowReader", "import_rows"]
