"""What `pawl up` prints once it is ready."""

import os

from pawl_core._config import Config


def welcome(config: Config) -> str:
    agent = next(iter(config.agents))
    variable = next((name for name in ("PAWL_API_KEY", "PAWL_ADMIN_KEY") if os.environ.get(name)), None)
    imports, key = ("import os\n    ", f'os.environ["{variable}"]') if variable else ("", '"none"')
    header = ' -H "Authorization: Bearer $PAWL_ADMIN_KEY"' if variable else ""
    return f"""
Pawl is ready at {config.url}. Agents: {", ".join(config.agents)}. Paste this into Python:

    {imports}from openai import OpenAI
    client = OpenAI(base_url="{config.url}/v1", api_key={key})
    reply = client.chat.completions.create(
        model="{agent}", messages=[{{"role": "user", "content": "My card has not arrived."}}])
    print(reply.choices[0].message.content)
    client.post("/feedback", cast_to=object, body={{"id": reply.id, "rating": "up"}})

The learner's schedule is "{config.learner.schedule}". To train now:

    curl -X POST{header} {config.url}/admin/agents/{agent}/train

Ctrl-C stops everything.""".replace("\n    ", "\n")  # Python refuses pasted code that is indented.
