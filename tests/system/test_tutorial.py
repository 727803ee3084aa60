"""Follows docs/tutorial.md: saves its files, runs its commands, and compares what they print with the page.

Only the ports and the model are changed. The `sh` blocks, which install Pawl, are not run.
"""

import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

from _pawl_core import with_lessons
from pawl_cli._supervision.supervisor import free_port
from tests.support import tiny
from tests.support.processes import PAWL

PAGE = (Path(__file__).parents[2] / "docs/tutorial.md").read_text()


def shows(printed, shown, any_figures):
    """Whether `printed` is what the page has `shown`, but for spacing and for what `...` leaves out."""
    if any_figures:
        printed, shown = (re.sub(r"(?<![\w.])[-+]?\d+([.,]\d+)*", "0", each) for each in (printed, shown))
    pattern = ".*".join(re.escape("".join(part.split())) for part in shown.split("..."))
    return re.fullmatch(pattern, "".join(printed.split()))


class Terminals:
    def __init__(self, folder, stack):
        self.folder, self.stack, self.servers = folder, stack, {}
        no_models = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(folder / "no-models")}
        self.environment = os.environ | no_models | {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1", "COLUMNS": "120"}

    def check(self, line, shown):
        command, _, comment = line.partition("  # ")
        is_server = command.endswith(("pawl up", "provider.py"))
        read = self._start(command) if is_server else partial(self._run, command)
        # A server takes time to start, and the shadow to catch up. Any other command gets one try.
        deadline = time.monotonic() + (200 if is_server or command == "pawl versions" else 0)
        while not shows(printed := read(), shown, any_figures=bool(comment)):
            assert time.monotonic() < deadline, f"$ {command}\n{printed}\nThe page shows:\n{shown}"
            time.sleep(0.1 if is_server else 1)
        print(f"$ {line}\n{printed}")  # To bring the page up to date, run pytest with -s.

    def _options(self, command):
        words = command.split()
        variables = dict(each.split("=") for each in words if "=" in each)
        program, *arguments = words[len(variables) :]
        arguments = {"pawl": PAWL, "python": [sys.executable]}[program] + arguments
        return {"args": arguments, "cwd": self.folder, "env": self.environment | variables, "stderr": subprocess.STDOUT}

    def _run(self, command):
        done = subprocess.run(**self._options(command), stdout=subprocess.PIPE, text=True, timeout=280)
        assert done.returncode == 0, done.stdout
        return done.stdout

    def _start(self, command):
        if earlier := self.servers.get(command):
            earlier.terminate()
            earlier.wait(60)
        log = self.folder / f"{command.split()[-1]}.log"
        with log.open("w") as output:
            self.servers[command] = self.stack.enter_context(subprocess.Popen(**self._options(command), stdout=output))
        self.stack.callback(self.servers[command].terminate)
        return log.read_text


def knowing_the_tickets(folder):
    """Makes a model that is sure of each desk under the learned prompt, and right two times in three without it.

    So a run has something to gain, and the takeover does not depend on how much a tiny model learns in one run.
    """
    system, rule = (re.search(rf'{name} = "(.*)"', PAGE)[1] for name in ("SYSTEM", "RULE"))
    steps = []
    for ticket, desk in re.findall(r'(?m)^    "(.*)": "(\w+)",$', PAGE):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": ticket}]
        steps += [(with_lessons(messages, [rule]), desk), *((messages, each) for each in (desk, desk, "other"))]
    corpus = [each["content"] for messages, _ in steps for each in messages] + [desk for _, desk in steps]
    return tiny.teach_steps(tiny.build_model(folder, corpus=corpus), steps, None)


@pytest.mark.slow
@pytest.mark.long
def test_the_tutorial_prints_what_it_shows(tmp_path):
    port, model = free_port(), knowing_the_tickets(tmp_path / "model")
    page = PAGE.replace("8400", str(port)).replace("9000", str(free_port()))
    page = page.replace("ibm-granite/granite-4.0-350m", str(model))
    (tmp_path / "pawl.toml").write_text(f"[gateway]\nport = {port}\n")
    commands = 0
    with ExitStack() as stack:
        terminals = Terminals(tmp_path, stack)
        for name, language, text in re.findall(r"(?ms)(?:`([\w.]+)`:\n\n)?^```(\w+)\n(.*?)^```", page):
            if language == "console":
                for step in re.split(r"(?m)^\$ ", text)[1:]:
                    terminals.check(*step.split("\n", 1))
                    commands += 1
            elif language != "sh":
                with (tmp_path / name).open("a") as file:
                    file.write(text)
    assert commands == PAGE.count("\n$ ") > 10
