"""What a team could do with the same feedback in place of Pawl's learner. Each is served by a bare engine."""

import asyncio
import json
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from io import StringIO
from pathlib import Path
from random import Random

import httpx2
import tomli_w
from datasets import Dataset
from openai import AsyncOpenAI
from openai.types.chat import ChatCompletion
from peft import PeftModel
from transformers import set_seed
from trl.trainer.kto_config import KTOConfig
from trl.trainer.kto_trainer import KTOTrainer
from trl.trainer.sft_config import SFTConfig
from trl.trainer.sft_trainer import SFTTrainer

from _pawl_control.lessons.retrieval import TfidfIndex
from _pawl_core import BASE, MAX_NGRAM_CHARACTERS, Json, Lesson, text_of
from _pawl_core.chat import render_prompt
from _pawl_core.config import Config, load_config
from _pawl_core.models import load_model, release_memory
from _pawl_learner.model.onednn import use_onednn
from _pawl_learner.model.policy import Policy
from _pawl_learner.training import checkpoints
from benchmarks._contestants import Contestant, complete, message_of
from benchmarks._jobs import Row
from benchmarks._trl import one_pass, pack_batches, scoring_replies_only
from pawl_cli._supervision.children import ChildGroup
from pawl_cli._supervision.supervisor import free_port, wait_for_engine

RATES = {"sft": 3e-4, "kto": 3e-5}
_BATCH = 4
_REPLAY = 32
_EXAMPLES = 3


class _Baseline:
    """Keeps the labelled replies in a file for each run, so that a benchmark can resume."""

    def __init__(self, config: Config, home: Path) -> None:
        self._config = config
        self._home = home
        self._engine = AsyncOpenAI(base_url=f"{config.engine.replicas[0]}/v1", api_key="none", timeout=1800)

    async def hear(self, row: Row, reply: ChatCompletion, feedback: Json, user: str) -> None:
        labelled = [(message_of(reply), feedback["rating"] == "up")]
        labelled += [(feedback["correction"], True)] if "correction" in feedback else []
        with self._log(self._runs() + 1).open("a") as log:
            for message, liked in labelled:
                print(
                    json.dumps({"messages": row.messages, "tools": row.tools, "reply": message, "liked": liked}),
                    file=log,
                )

    def _runs(self) -> int:
        return len(list(self._home.glob("v*/")))

    def _log(self, run: int) -> Path:
        return self._home / f"feedback-{run}.jsonl"

    def _heard(self, runs: range) -> list[Json]:
        return [json.loads(line) for run in runs for line in self._log(run).read_text().splitlines()]


class Retrieval(_Baseline):
    """No training: the most alike liked or corrected replies go into the system prompt."""

    async def answer(self, row: Row, version: str | None, **fields: object) -> ChatCompletion:
        runs = self._runs() if version is None else 0 if version == BASE else int(version[1:])
        liked = [each for each in self._heard(range(1, runs + 1)) if each["liked"]]
        index = TfidfIndex([Lesson("", "", 0, 0, _request(each["messages"]), _shown(each["reply"])) for each in liked])
        if examples := index.search(_request(row.messages))[:_EXAMPLES]:
            shown = "".join(f"\n\nConversation: {each.request}\nReply: {each.text}" for each in examples)
            system = "".join(f"{text_of(each)}\n\n" for each in row.messages if each["role"] == "system")
            others = [each for each in row.messages if each["role"] != "system"]
            row = replace(
                row, messages=[{"role": "system", "content": f"{system}Replies that users liked:{shown}"}, *others]
            )
        return await complete(self._engine, self._config.engine.model, row, fields)

    async def train(self) -> Json:
        (folder := self._home / f"v{self._runs() + 1}").mkdir()
        return {"live": folder.name}


class FineTuning(_Baseline):
    """The adapter has the shape of Pawl's. Each run trains it further, on the new replies and some earlier ones."""

    def __init__(self, config: Config, home: Path, method: str, rate: float, seed: int) -> None:
        super().__init__(config, home)
        self._method, self._rate, self._seed = method, rate, seed
        self._loading: dict[str, asyncio.Task[object]] = {}

    async def answer(self, row: Row, version: str | None, **fields: object) -> ChatCompletion:
        version = version or (f"v{runs}" if (runs := self._runs()) else BASE)
        if version != BASE:
            if version not in self._loading:
                body = {"lora_name": version, "lora_path": str(self._home / version)}
                loading = self._engine.post("/load_lora_adapter", cast_to=httpx2.Response, body=body)
                self._loading[version] = asyncio.create_task(loading)
            await self._loading[version]
        return await complete(self._engine, self._config.engine.model if version == BASE else version, row, fields)

    async def train(self) -> Json:
        figures = await asyncio.to_thread(self._train, self._runs() + 1)
        release_memory()
        return figures

    def _train(self, run: int) -> Json:
        set_seed(self._seed)
        learner = self._config.learner
        base, tokenizer = load_model(self._config.engine.source, learner.device, learner.dtype)
        policy = Policy(base, tokenizer, learner.rank, learner.depth)
        base.activation_checkpointing_disable()
        use_onednn(base)
        pack_batches(policy)
        if run > 1:
            checkpoints.load_weights(policy, self._home / f"v{run - 1}")
        new, earlier = (
            [each for each in self._heard(runs) if each["liked"] or self._method == "kto"]
            for runs in (range(run, run + 1), range(1, run))
        )
        rows = []
        for each in new + Random(f"{self._seed} {run}").sample(earlier, min(len(earlier), _REPLAY)):
            prompt = render_prompt(tokenizer, each["messages"], each["tools"])
            whole = render_prompt(tokenizer, [*each["messages"], each["reply"]], each["tools"], for_reply=False)
            completion = tokenizer.decode(whole[len(prompt) :]).partition(tokenizer.eos_token)[0]
            rows.append({"prompt": tokenizer.decode(prompt), "completion": completion, "label": each["liked"]})
        # KTO compares each reply with another of its batch.
        if len(rows) > (self._method == "kto"):
            with redirect_stdout(StringIO()), scoring_replies_only():
                self._trainer(policy.model, tokenizer, Dataset.from_list(rows)).train()
        checkpoints.save(policy, None, self._home / f"v{run}")
        return {"live": f"v{run}", "trained_on": len(rows)}

    def _trainer(self, model: PeftModel, tokenizer: object, rows: Dataset) -> SFTTrainer | KTOTrainer:
        settings = one_pass(model) | {"learning_rate": self._rate, "per_device_train_batch_size": _BATCH}
        settings |= {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr_rate": 0.2}}
        settings |= {"max_length": None, "seed": self._seed}
        output = str(self._home / "trl")
        if self._method == "sft":
            config = SFTConfig(output, **settings)
            return SFTTrainer(model, config, train_dataset=rows.remove_columns("label"), processing_class=tokenizer)
        # KTO's authors advise weights under which the two labels count about alike.
        liked = sum(rows["label"])
        balanced = KTOConfig(output, desirable_weight=max(len(rows) - liked, 1) / max(liked, 1), **settings)
        return KTOTrainer(model, args=balanced, train_dataset=rows, processing_class=tokenizer)


def _request(messages: list[Json]) -> str:
    return " / ".join(text_of(each) for each in messages if each["role"] != "system")[-MAX_NGRAM_CHARACTERS:]


def _shown(reply: Json) -> str:
    calls = (f"{call['function']['name']} with {call['function']['arguments']}" for call in reply.get("tool_calls", []))
    return "; ".join(f"a call of {each}" for each in calls) or reply["content"]


@contextmanager
def running_baseline(
    name: str, home: Path, settings: Json, rate: float | None, seed: int
) -> Iterator[tuple[ChildGroup, Contestant]]:
    config_file = home / "pawl.toml"
    config_file.write_text(tomli_w.dumps(settings | {"engine": settings.get("engine", {}) | {"port": free_port()}}))
    config = load_config(config_file)
    with (home / "pawl.log").open("ab") as log, ChildGroup(config, config_file, log) as family:
        family.start("engine", "engine")
        wait_for_engine(family)
        yield (
            family,
            Retrieval(config, home)
            if name == "retrieval"
            else FineTuning(config, home, name, rate or RATES[name], seed),
        )
