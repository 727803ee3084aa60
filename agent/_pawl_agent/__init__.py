"""The agent loop, its MCP tools and its engines."""

from _pawl_agent.agent import Agent, permitted_tools, warn_unmatched_patterns
from _pawl_agent.context import Summaries
from _pawl_agent.engines.chunks import Delta, StepAssembler
from _pawl_agent.engines.client import NEUTRAL_SAMPLING, EngineClient
from _pawl_agent.engines.doctor import NEEDS_LEARN, EngineDoctor, Finding, finding
from _pawl_agent.engines.guest_pool import GuestPool
from _pawl_agent.engines.hosted import HostedModel
from _pawl_agent.engines.outages import Outage
from _pawl_agent.engines.parser_checks import KnownModel
from _pawl_agent.engines.pool import EngineCall, OnChunk
from _pawl_agent.engines.replica import Replica
from _pawl_agent.judges import Judges, NoVerdictError
from _pawl_agent.loop import AgentLoop, OnEvent
from _pawl_agent.runtime import Runtime
from _pawl_agent.tools.hub import McpHub, failed_result, tools_by_name
from _pawl_agent.tools.tool import NO_CALLER, Caller, ServerTool
from _pawl_agent.turn import Event, ToolFinished, ToolStarted, Turn
