"""The settings of the learner and the gate, and of where agents practise."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from _pawl_core.config.times import check_schedule
from _pawl_core.config.types import Device, HttpUrl, Interval, Location, Section, Share, regular_expression

# In place of an environment's name, this and a name stand for a set that `pawl freeze` made.
FROZEN_PREFIX = "frozen:"
BUNDLED_ENVIRONMENTS = ("helpdesk", "sql", "code", "search", "browser")


class LearnerConfig(Section):
    schedule: Annotated[str, AfterValidator(check_schedule)] = "15m"
    """An interval (`s`, `m`, `h` or `d`), a cron line in local time, or `"manual"`."""
    promote: Literal["gated", "always", "manual"] = "gated"
    """A version must pass [the gate](gate.md). `"always"` serves any that passes the learner's own
    [checks](learning.md#checks), and `"manual"` waits for the operator."""
    original_model: Location = ""
    """The Hugging Face name or folder of the weights to train on, where `engine.model` is
    [quantised](learner.md#quantised-models). Empty: the learner dequantises it, or else goes by its model card."""
    device: Device = "auto"
    """As `engine.device`."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`"float32"` or `"bfloat16"`. By default bf16 on a CUDA device that has it, and on a CPU that has it if the model
    is stored so. The adapter is always float32."""
    base_weights: Literal["auto", "whole", "sharded", "4bit", "4bit-sharded"] = "auto"
    """How each training process [holds the frozen model](deploy.md#large-models): `"whole"`, `"sharded"` over the
    processes, `"4bit"` or `"4bit-sharded"`. By default, the first of these that fits."""
    memory_share: float | None = Field(None, gt=0, le=1)
    """Caps the learner's share of a CUDA device. With a share, on any device, the model is unloaded between runs.
    Unset: all, or 0.45 with `engine.vllm_command`."""
    micro_batch_tokens: int | None = Field(None, ge=1)
    """Tokens in one pass. A longer sample gets a pass of its own. It does not change the update. Unset: 1024 on a CPU,
    and else 4096."""
    nice: int = Field(10, ge=0, le=19)
    """The learner's Unix niceness, from 0 to 19. A higher one gives way more to other processes."""
    lease_seconds: float = Field(30, gt=0)
    """A learner that is silent for this long loses its run to the next."""
    keep_versions: int = Field(50, ge=1)
    """Older adapters are [pruned](operations.md#old-adapters)."""
    cache_mb: int = Field(512, ge=0)
    """Memory for [what the layers below `depth` computed](learner.md#depth), on a CPU with one training process.

    As much again is for what a [vision tower](images.md#learning) computed, on any device.
    """
    rank: int = Field(16, ge=1)
    """LoRA rank. To change it later, or to lower `depth`, first roll back to `base`."""
    depth: float = Field(1.0, gt=0, le=1)
    """The share of the model's layers, from the top, that get an adapter. [A shallow one](learner.md#depth) is
    quicker to train, and learns less."""
    max_kl: float = Field(0.25, gt=0)
    """How far one run may move the model, in nats per sampled token. A shorter reply counts as 16 tokens."""
    max_new: int = Field(128, ge=1)
    """The most newly rated interactions in one run, and the most new unrated replies of a teacher."""
    rating_wait: Interval = "10m"
    """How long a teacher's reply waits for a rating before it is [learned without one](hosted.md#a-student)."""
    replay: int | None = Field(None, ge=0)
    """The most earlier interactions that a run trains on again. Unset: as many as are new, and at least 32, or 96
    for thumbs on [listed choices](learning.md#a-run)."""
    batch_size: int = Field(4, ge=1)
    """Samples in one gradient step."""
    rating_noise: float = Field(0.1, gt=0, lt=0.5)
    """The share of thumbs taken to be wrong."""
    max_sample_tokens: int | None = Field(None, ge=1)
    """A longer turn, prompt included, is left out. Unset: [what fits](learner.md#long-turns) in the model's context
    and the learner's memory."""

    _relative_to: Path = Path()

    @property
    def original_source(self) -> str:
        """The folder or Hub name that `original_model` stands for, or "" if it is not set."""
        folder = self._relative_to / Path(self.original_model).expanduser()
        return str(folder) if self.original_model and folder.is_dir() else self.original_model


class GateConfig(Section):
    held_out: float = Field(0.125, ge=0, le=0.5)
    """The share of rated conversations that the [offline gate](gate.md#the-offline-gate) keeps from training."""
    held_out_ratings: int = Field(64, ge=1)
    """How many held-out ratings the gate keeps. Older ones go to replay."""
    tasks: int = Field(32, ge=0)
    """Test tasks that the gate runs in each environment that the agent practises."""
    max_ability_drop: Share = 0.05
    """How far general ability may be below the base model's."""
    rehearsal: int = Field(1, ge=0)
    """The base model's own answers that are added to each gradient step."""
    canary_share: float = Field(0.2, gt=0, le=0.5)
    """The share of conversations that a [canary](gate.md#the-canary) gets, up to a half."""
    canary_ratings: int = Field(500, ge=1)
    """After this many ratings, an undecided canary gives way to a newer version."""
    canary_days: float = Field(7, gt=0)
    """After this many days, an undecided canary gives way to a newer version."""
    quiet_ratings: int = Field(1000, ge=0)
    """With fewer ratings in `canary_days`, [offline evidence is enough](gate.md#with-little-traffic). `0`: never."""
    max_loss: Share = 0.05
    """How much worse than its teacher alone an agent may get as a student [takes over](takeover.md), as a share of
    all requests. `0`: no student answers."""
    shadow_judge_calls: int = Field(200, ge=0)
    """The most calls in a UTC day in which an agent's teacher [judges replies in shadow](takeover.md#in-shadow)."""
    approve_by_hand: bool = False
    """A version that has passed the offline gate waits for `pawl promote`."""
    webhook: HttpUrl | None = Field(None, repr=False)
    """A URL that is [sent each decision](versions.md#the-webhook)."""


class PromptsConfig(Section):
    learn: bool = False
    """Whether [prompts are learned](prompts.md) unasked, as feedback comes. A hosted model bills for that."""
    every: int = Field(32, ge=1, le=256)
    """With `learn`, an agent has a run after this many new ratings."""
    raters: Literal["trusted", "all"] = "trusted"
    """Whose feedback a prompt may be drawn from. Or `"all"`."""
    daily_calls: int = Field(1000, ge=0)
    """The most calls of a model in a UTC day, for all agents' prompts together."""


class RatersConfig(Section):
    max_share: float = Field(0.1, gt=0, le=1)
    """The most that [one rater](gate.md#bad-raters) may weigh in a run, beyond what chance explains."""
    max_key_share: float = Field(0.5, gt=0, le=1)
    """The most that one key may weigh, in a run or a canary."""


class PrivacyConfig(Section):
    erase_within: Interval = "24h"
    """The deadline for [erasure](privacy.md#erasure) to reach the weights."""
    retention: Interval | None = None
    """Such as `"90d"`: older interactions are deleted. Unset: they are kept for ever."""
    filter: bool = True
    """Keeps [secrets and personal details](privacy.md#the-filter) out of the loss and of lessons."""
    name_model: str = "dslim/bert-base-NER-uncased"
    """The learner [finds names and addresses](personal-data.md#names-and-addresses) with this model or folder. `""`: by
    their capitals alone."""
    patterns: list[Annotated[str, AfterValidator(regular_expression)]] = []
    """Regular expressions for more secrets and personal details to filter."""


class SandboxConfig(Section):
    backend: Literal["auto", "docker", "bubblewrap"] = "auto"
    """`"docker"` or `"bubblewrap"`. See [Sandboxes](environments.md#sandboxes)."""
    image: str = Field("python:3.13-slim", min_length=1)
    """The Docker image. It needs `python3` and `sh`."""
    warm: int = Field(2, ge=0)
    """Sandboxes that are kept started, once one has been needed."""
    seconds: float = Field(10, gt=0)
    """The time limit for one command."""
    memory_mb: int = Field(512, ge=1)
    """The memory limit for one command."""
    processes: int = Field(64, ge=1)
    """The most processes that one command may have."""
    disk_mb: int = Field(64, ge=1)
    """The disk space for a sandbox's whole life. Its files are held in memory."""
    output_bytes: int = Field(16_000, ge=1)
    """The most output that is kept from one command."""


class SimulatedUserConfig(Section):
    url: HttpUrl | None = None
    """An OpenAI-compatible base URL, whose model plays environments' users in place of their scripts."""
    model: str = ""
    """The model's name at that URL."""

    @model_validator(mode="after")
    def _has_both_or_neither(self) -> Self:
        if bool(self.url) != bool(self.model):
            raise ValueError("needs both url and model")
        return self


class GymnasiumConfig(Section):
    id: str = Field(min_length=1)
    """A [Gymnasium environment](environments.md#gymnasium), such as `"Taxi-v4"` or `"package:Name-v0"`."""
    arguments: dict[str, Any] = {}
    """Keyword arguments for `gymnasium.make`."""
    actions: list[str] = []
    """A name for each discrete action, in order. Unset: their numbers."""
    worst_return: float = 0
    """The sum of an episode's rewards that scores 0."""
    passing_return: float | None = None
    """The sum that scores 1, and passes. Unset: the environment's `reward_threshold`, or else 1."""
    seeds: int = Field(1000, ge=1, le=100_000)
    """How many tasks there are. Task n starts from seed n."""


class EnvironmentConfig(Section):
    file: Location = ""
    """A [Python file, a JSONL of cases or a job's folder](environments.md). A bundled name needs none."""
    mcp_servers: list[str] = []
    """Names from `mcp.json`, of servers with no real effects."""
    system: str | None = None
    """The system prompt. Unset: the environment's, or else the agent's."""
    max_steps: int | None = Field(None, ge=1)
    """Engine calls in one episode. Unset: the environment's, or 8."""
    max_tokens: int | None = Field(None, ge=1)
    """Tokens sampled between two messages of the user. Unset: the environment's, or 512."""
    thought_tokens: int | None = Field(None, ge=0)
    """Tokens that are added to those where the agent thinks. Unset: the environment's, or 2048."""
    view: Literal["tree", "screenshot", "both"] | None = None
    """What the agent sees of a page in [`browser`](environments.md#the-browser). Unset: the accessibility tree."""
    gymnasium: GymnasiumConfig | None = None

    @property
    def is_bundled(self) -> bool:
        return not (self.file or self.gymnasium)
