"""Generates load with wrk. Every request has the same system prompt, and a question that no other has."""

import os
import secrets
import shutil
import subprocess
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile

import orjson

from _pawl_core import Json, PawlError
from benchmarks._instant import OWN_TOKENS, SHARED_TOKENS

_SCRIPT = """
local sent = 0
function request()
  sent = sent + 1
  return wrk.format("POST", nil, {["Content-Type"] = "application/json"}, string.format([==[%s]==], sent))
end
function done(summary, latency)
  local e = summary.errors
  print(string.format("[%%d, %%d, %%d, %%d, %%d]", summary.requests, summary.duration,
    latency:percentile(50), latency:percentile(99), e.connect + e.read + e.write + e.status + e.timeout))
end
"""


@dataclass(frozen=True)
class Load:
    requests: int
    per_second: float
    p50_ms: float
    p99_ms: float


def chat_request(model: str, question: str, *, stream: bool = False) -> Json:
    system = {"role": "system", "content": " rule" * SHARED_TOKENS}
    user = {"role": "user", "content": question + " word" * (OWN_TOKENS - 4)}
    return {"model": model, "messages": [system, user], "stream": stream}


def load(url: str, model: str, *, stream: bool, connections: int, seconds: int, core: int) -> Load:
    if not shutil.which("wrk"):
        raise PawlError("this benchmark needs wrk; install it, as with `apt-get install wrk`")
    body = orjson.dumps(chat_request(model, f"{secrets.token_hex(4)} %d", stream=stream)).decode()
    with NamedTemporaryFile(suffix=".lua") as script:
        Path(script.name).write_text(_SCRIPT % body)
        command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}", "--timeout=60", "-s", script.name, url]
        output = subprocess.check_output(command, preexec_fn=partial(os.sched_setaffinity, 0, [core]))
    requests, duration, p50, p99, errors = orjson.loads(output.splitlines()[-1])
    if errors or not requests:
        raise PawlError(f"{url} answered {requests} requests, with {errors} errors")
    return Load(requests, 1e6 * requests / duration, p50 / 1000, p99 / 1000)
