"""Makes what an engine is checked with: a version's probe, and a random adapter for `pawl doctor`."""

from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from safetensors.torch import save_file
from torch import Tensor

from _pawl_core import Json, Probe
from _pawl_core.config import Config
from _pawl_core.modeling import read_skeleton
from _pawl_learner.model.policy import Policy, adapter_targets
from _pawl_learner.types import Completion

# Fixed, so that a version's record holds no user's words. Short, since an engine may share no work between prompts.
_TEXTS = (
    "Thank you for writing to us about the order that you placed last week.",
    "To find out, I will first call the tool and then read what it returns.",
    "No, that is not something I can do, but here is what you could try.",
    "The answer depends on how many of them were sold in each of the years.",
    "Please send this ticket to the desk that deals with lost cards and fraud.",
    "If the test still fails after that change, look at the line above it.",
    "She opened the door and saw that nobody had been there for a long time.",
    "Let me think about what the user wants before I decide what to say next.",
)
# Each text gives a prompt of each of these lengths, in tokens.
_LENGTHS = range(2, 10)
# Of the likeliest tokens after a prompt, the probe keeps those that the adapter raises most and lowers most.
_CANDIDATES, _KEPT_EACH_WAY = 10, 3
_QUESTION = "Tell me, what should happen next to the order that I placed on Tuesday, please?"
_MESSAGES: list[Json] = [{"role": "user", "content": _QUESTION}]


@torch.no_grad()
def make_probe(policy: Policy) -> Probe:
    tokenizer = policy.tokenizer
    rendered, runs = _render(tokenizer)
    # After any other first token than its template's, even its BOS, a model can be far more sensitive to rounding.
    start = rendered[:1]
    texts = [tokenizer.encode(text, add_special_tokens=False)[: _LENGTHS.stop] for text in _TEXTS]
    completions = [Completion(start + text[: _LENGTHS.start], text[_LENGTHS.start :]) for text in texts]

    def next_logprobs() -> Tensor:
        """[prompts, vocabulary]"""
        logprobs = policy.logits(completions).log_softmax(1)
        return logprobs.maximum(logprobs.topk(Probe.TOP_LOGPROBS).values[:, -1:])

    # Rounding in bf16 moves logprobs by more than a young adapter does, and would pass for its effect.
    with policy.in_float32():
        with policy.as_base():
            base = next_logprobs()
        adapted = next_logprobs()
    likeliest = adapted.maximum(base).topk(_CANDIDATES).indices  # [prompts, candidates]
    by_effect = likeliest.gather(1, (adapted - base).gather(1, likeliest).argsort(dim=1, stable=True))
    tokens = torch.cat([by_effect[:, :_KEPT_EACH_WAY], by_effect[:, -_KEPT_EACH_WAY:]], dim=1)  # [prompts, kept]

    def kept(logprobs: Tensor) -> list[float]:
        return [round(value, 6) for value in logprobs.gather(1, tokens).flatten().tolist()]

    prompts = [start + text[:length] for text in texts for length in range(_LENGTHS.start, len(text))]
    return Probe(_MESSAGES, rendered, kept(adapted), kept(base), prompts, tokens.tolist(), runs, policy.four_bit)


def _render(tokenizer: Any) -> tuple[list[int], list[list[int]]]:
    """Returns the messages' tokens, and two runs of them: the control token before the question, and its inner words.

    A date or a template's argument may change all the rest, and text beside the question may merge with its ends.
    """
    text = tokenizer.apply_chat_template(_MESSAGES, add_generation_prompt=True, tokenize=False)
    encoding = tokenizer.backend_tokenizer.encode(text, add_special_tokens=False)
    if (at := text.find(_QUESTION)) < 0:
        return encoding.ids, []
    first, last = at + _QUESTION.index(","), at + _QUESTION.rindex(",")
    placed = list(zip(encoding.ids, encoding.offsets, strict=True))
    words = [token for token, (start, end) in placed if first < start and end <= last]
    controls = tokenizer.added_tokens_decoder
    openers = [[token] for token, (_, end) in placed if end <= at and token in controls]
    return encoding.ids, [*openers[-1:], words]


def write_trial_adapter(config: Config, folder: Path) -> None:
    rank = config.learner.rank
    model = read_skeleton(config.engine.source)
    targets = adapter_targets(model, config.learner.depth)
    generator, weights = torch.Generator().manual_seed(0), {}
    for name in targets:
        outputs, inputs = model.get_submodule(name).weight.shape
        for half, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
            # Each layer then adds a tenth of its input's size, which no rounding hides.
            weight = torch.randn(shape, generator=generator) * (0.1 / shape[1]) ** 0.5
            weights[f"base_model.model.{name}.lora_{half}.weight"] = weight
    LoraConfig(r=rank, lora_alpha=rank, target_modules=targets, task_type="CAUSAL_LM").save_pretrained(str(folder))
    save_file(weights, folder / "adapter_model.safetensors")
