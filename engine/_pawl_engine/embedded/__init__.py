"""A small model server that speaks vLLM's protocol."""

from _pawl_engine.embedded.app import create_app
from _pawl_engine.embedded.engine import Engine
