"""What `pawl up` prints as it starts, and once it is ready."""

import os
from pathlib import Path

from _pawl_core.config import STARTER_AGENT, Config


def starting(config: Config) -> str:
    engine = config.engine
    may_download = not (engine.urls or Path(engine.source).is_dir())
    return f"Starting Pawl with {engine.model}." + " A first start downloads it." * may_download


def welcome(config: Config, local_key: str) -> str:
    """`local_key` is the admin key that the gateway made for itself. It is empty if any key was set."""
    agent = next(iter(config.agents))
    question = "My card has not arrived." if config.agents[agent] == STARTER_AGENT else "What can you do?"
    given = (name for name in ("PAWL_API_KEY", "PAWL_ADMIN_KEY") if os.environ.get(name))
    variable = next(given, None if local_key else "PAWL_API_KEY")
    imports, key = ("import os\n", f'os.environ["{variable}"]') if variable else ("", '"none"')
    console = f"{config.url}/console" + f"#key={local_key}" * bool(local_key)
    return f"""
Pawl is ready at {config.url}. Agents: {", ".join(config.agents)}.
Chat, rate and watch it learn in the console:

{console}

Or paste this into Python:

{imports}from openai import OpenAI
client = OpenAI(base_url="{config.url}/v1", api_key={key})
reply = client.chat.completions.create(model="{agent}", messages=[{{"role": "user", "content": "{question}"}}])
print(reply.choices[0].message.content)
client.post("/feedback", cast_to=object, body={{"id": reply.id, "rating": "up"}})  # or "down"

The learner's schedule is "{config.learner.schedule}". `pawl train` starts a run now.
Ctrl-C stops everything."""
