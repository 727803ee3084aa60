"""Reads and writes users' files, for `pawl import`, `export` and `simulate`.

`importing` and `exporting` export their own names, so that an export does not wait for the agent's imports.
"""

from _pawl_dataio.tickets import read_tickets
