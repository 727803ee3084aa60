"""Writes the store's contents out as a dataset, a table or an adapter."""

from _pawl_dataio.exporting.exporter import export_adapter, export_data

__all__ = ["export_adapter", "export_data"]
