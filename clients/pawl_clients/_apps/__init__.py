"""The programs behind `pawl chat`, `simulate`, `demo` and `sync-open-webui`."""

from pawl_clients._apps.api import GatewayClient, connected
from pawl_clients._apps.chat import TerminalChat
from pawl_clients._apps.demo_job import DEMO_SYSTEM, Shopkeepers
from pawl_clients._apps.scenarios import demonstration, simulation
from pawl_clients._apps.simulator import Simulator, Ticket
from pawl_clients._apps.sync import sync_ratings
