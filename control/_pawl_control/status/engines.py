"""Whether the engines and the MCP servers answer, as the running gateways last found them."""

from _pawl_control.status.model import is_only_hosted
from _pawl_core import Json
from _pawl_core.config import Config
from _pawl_store import Store


def engine_state(config: Config, store: Store, agent: str) -> Json:
    """`state` is "up", "starting", "down" if any engine is, or "unknown". `summary` is None unless one is not up."""
    gateways = [] if is_only_hosted(config, agent) else [each for each in store.gateways.present() if each.proven]
    problems = {name: problem for each in gateways for name, problem in each.problems.items()}
    starting = sorted({name for each in gateways for name in each.starting})
    if down := [problem for name, problem in sorted(problems.items()) if name not in starting]:
        return {"state": "down", "summary": " ".join(down)}
    if starting:
        summary = f"The engine at {', '.join(starting)} has not answered yet. Loading a model can take some minutes."
        return {"state": "starting", "summary": summary}
    return {"state": "up" if gateways else "unknown", "summary": None}


def engines_are_loading(store: Store) -> bool:
    """Whether the gateways have engines, and every one is still loading its model."""
    loading = [name in each.starting for each in store.gateways.present() for name in each.proven]
    return bool(loading) and all(loading)


def servers_down(config: Config, store: Store, agent: str) -> list[str]:
    down = {name for each in store.gateways.present() for name in each.servers_down}
    return [name for name in config.agents[agent].mcp_servers if name in down]
