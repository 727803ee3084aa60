"""The HTTP server: chat, feedback and admin."""

from _pawl_gateway.app import create_app
from _pawl_gateway.auth.keyring import GivenKeys
from _pawl_gateway.telemetry.counters import SHARED_FOLDER
