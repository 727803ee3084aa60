"""The HTTP server: chat, feedback and admin."""

from _pawl_gateway.app import create_app
from _pawl_gateway.auth.keyring import EnvironmentKeys
from _pawl_gateway.telemetry.counters import MULTIPROC_DIR_VARIABLE
