"""`pawl.toml`, checked in full at start-up."""

import os
import re
import shlex
import tomllib
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from pawl_core._errors import PawlError, describe_invalid
from pawl_core._schedule import check_schedule, interval_seconds

DEFAULT_FILE = Path("pawl.toml")
ENGINE_KEY = "PAWL_ENGINE_KEY"
USER_KEY = "PAWL_SIMULATED_USER_KEY"
WEBHOOK_SECRET = "PAWL_WEBHOOK_SECRET"
_KEYS = ("PAWL_API_KEY", "PAWL_ADMIN_KEY", ENGINE_KEY, USER_KEY, WEBHOOK_SECRET)

_SHARE_BESIDE_VLLM = 0.45

Model = TypeVar("Model", bound=BaseModel)


def _http_url(url: str) -> str:
    if not re.match(r"https?://[^/\s]+", url):
        raise ValueError("should be a URL that starts with http:// or https://")
    return url


def _origin(origin: str) -> str:
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+/?", origin, re.IGNORECASE):
        raise ValueError('should be "*", or an origin with no path, such as "https://app.example.com"')
    return origin.rstrip("/").lower()


def _engine_root(url: str) -> str:
    return url.rstrip("/").removesuffix("/v1")


def _postgres_url(url: str) -> str:
    if url and not re.match(r"postgres(ql)?://", url):
        raise ValueError('should start with postgresql://, or be "" for SQLite in data_dir')
    return url


def _words(command: Any) -> Any:
    return shlex.split(command) if isinstance(command, str) else command


def _interval(text: str) -> str:
    interval_seconds(text)
    return text


def _regular_expression(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"not a regular expression ({error})") from None
    return pattern


def _name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", name):
        raise ValueError("a name is up to 64 letters, digits, dots, dashes and underscores")
    return name


def _header_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]+", name):
        raise ValueError("should be a header's name: letters, digits, dots, dashes and underscores")
    return name.lower()


def _not_the_key(header: str) -> str:
    if header == "authorization":
        raise ValueError('authorization holds Pawl\'s own key; rename another, as in {x-token = "authorization"}')
    return header


def _each_as_itself(names: Any) -> Any:
    return {str(name): name for name in names} if isinstance(names, list) else names


def _switch_as_weight(weight: Any) -> Any:
    return float(weight) if isinstance(weight, bool) else weight


HeaderName = Annotated[str, AfterValidator(_header_name)]
ClientHeader = Annotated[HeaderName, AfterValidator(_not_the_key)]
HttpUrl = Annotated[str, AfterValidator(_http_url)]
Interval = Annotated[str, AfterValidator(_interval)]
Share = Annotated[float, Field(ge=0, le=1)]
Weight = Annotated[Share, BeforeValidator(_switch_as_weight)]
Name = Annotated[str, AfterValidator(_name)]
Port = Annotated[int, Field(ge=1, le=65535)]
Device = Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]
RecipeName = Literal[
    "anchored-grpo", "grpo", "dr-grpo", "dapo", "cispo", "lite-ppo", "nsr", "w-reinforce", "nft", "rl-zvp"
]
MethodName = Literal[
    "success-replay",
    "self-imitation",
    "void-filter",
    "gated-steps",
    "over-turn-mask",
    "entropy-control",
    "task-choice",
    "growing-turn-cap",
    "branching",
]
BUNDLED_ENVIRONMENTS = ("helpdesk", "sql", "code", "search")


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class GatewayConfig(_Section):
    host: str = "127.0.0.1"
    port: Port = 8400
    workers: int = Field(1, ge=1, le=256)
    max_requests: int = Field(4096, ge=1)
    slow_client_seconds: float = Field(60, gt=0)
    drain_seconds: int = Field(10, ge=1)
    cors_origins: list[Annotated[str, AfterValidator(_origin)]] = []


class StoreConfig(_Section):
    url: Annotated[str, AfterValidator(_postgres_url)] = Field("", repr=False)
    ledger: str = ""


class EngineConfig(_Section):
    model: str = Field("ibm-granite/granite-4.0-350m", min_length=1)
    urls: list[Annotated[HttpUrl, AfterValidator(_engine_root)]] = []
    vllm_command: Annotated[list[str], BeforeValidator(_words)] = []
    host: str = "127.0.0.1"
    port: Port = 8401
    device: Device = "auto"
    context_tokens: int = Field(16384, ge=16)
    max_lora_rank: int = Field(16, ge=1)
    max_adapters: int = Field(8, ge=1)
    adapter_dir: str = ""
    logprobs_mode: Literal["raw", "processed"] = "raw"
    reply_timeout: float = Field(1800, gt=0)
    stall_timeout: float = Field(120, gt=0)

    _relative_to: Path = Path()

    @property
    def source(self) -> str:
        """What to load. `model` stays as written, because it names the model in the log and on an engine."""
        folder = self._relative_to / Path(self.model).expanduser()
        return str(folder) if folder.is_dir() else self.model

    @property
    def replicas(self) -> list[str]:
        return list(dict.fromkeys(self.urls)) or [_local_url(self.host, self.port)]


class HeadersConfig(_Section):
    user: ClientHeader = "x-pawl-user"
    conversation: ClientHeader = "x-pawl-conversation"
    external_id: ClientHeader = "x-pawl-external-id"
    background: ClientHeader = "x-pawl-background"


class ForwardConfig(_Section):
    user: bool = False
    # By the name that the client gives each, the name that the server gets.
    headers: Annotated[dict[ClientHeader, HeaderName], BeforeValidator(_each_as_itself)] = {}


class McpConfig(_Section):
    config: str = "mcp.json"
    call_timeout: float = Field(60, gt=0)
    allowed_urls: list[HttpUrl] = []
    forward: dict[str, ForwardConfig] = {}


class LearnerConfig(_Section):
    schedule: Annotated[str, AfterValidator(check_schedule)] = "15m"
    promote: Literal["gated", "always", "manual"] = "gated"
    device: Device = "auto"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    memory_share: float | None = Field(None, gt=0, le=1)
    micro_batch_tokens: int | None = Field(None, ge=1)
    nice: int = Field(10, ge=0, le=19)
    lease_seconds: float = Field(30, gt=0)
    keep_versions: int = Field(50, ge=1)
    cache_mb: int = Field(512, ge=0)
    rank: int = Field(16, ge=1)
    depth: float = Field(0.125, gt=0, le=1)
    max_kl: float = Field(0.25, gt=0)
    max_new: int = Field(128, ge=1)
    replay: int = Field(64, ge=0)
    batch_size: int = Field(8, ge=1)
    rating_noise: float = Field(0.1, gt=0, lt=0.5)
    max_sample_tokens: int = Field(4096, ge=1)


class GateConfig(_Section):
    held_out: float = Field(0.125, ge=0, le=0.5)
    held_out_ratings: int = Field(64, ge=1)
    tasks: int = Field(32, ge=0)
    max_ability_drop: Share = 0.05
    rehearsal: int = Field(1, ge=0)
    canary_share: float = Field(0.2, gt=0, le=0.5)
    canary_ratings: int = Field(500, ge=1)
    canary_days: float = Field(7, gt=0)
    quiet_ratings: int = Field(1000, ge=0)
    approve_by_hand: bool = False
    webhook: HttpUrl | None = Field(None, repr=False)


class RatersConfig(_Section):
    max_share: float = Field(0.1, gt=0, le=1)
    max_key_share: float = Field(0.5, gt=0, le=1)


class PrivacyConfig(_Section):
    erase_within: Interval = "24h"
    retention: Interval | None = None
    filter: bool = True
    patterns: list[Annotated[str, AfterValidator(_regular_expression)]] = []


class TelemetryConfig(_Section):
    log_format: Literal["text", "json"] = "text"
    traces_url: HttpUrl | None = Field(None, repr=False)
    trace_content: bool = False


class SandboxConfig(_Section):
    backend: Literal["auto", "docker", "bubblewrap"] = "auto"
    image: str = Field("python:3.13-slim", min_length=1)
    warm: int = Field(2, ge=0)
    seconds: float = Field(10, gt=0)
    memory_mb: int = Field(512, ge=1)
    processes: int = Field(64, ge=1)
    disk_mb: int = Field(64, ge=1)
    output_bytes: int = Field(16_000, ge=1)


class SimulatedUserConfig(_Section):
    url: HttpUrl | None = None
    model: str = ""

    @model_validator(mode="after")
    def _has_both_or_neither(self) -> Self:
        if bool(self.url) != bool(self.model):
            raise ValueError("needs both url and model")
        return self


class EndpointConfig(_Section):
    url: HttpUrl = Field(repr=False)
    model: str = Field(min_length=1)
    timeout: float = Field(120, gt=0)


class JudgeConfig(EndpointConfig):
    daily_calls: int = Field(200, ge=0)


class EnvironmentConfig(_Section):
    file: str = ""
    mcp_servers: list[str] = []
    system: str | None = None
    max_steps: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)


class PracticeConfig(_Section):
    environments: list[str] = []
    requests: bool = False
    copies: list[str] = []
    recipe: RecipeName = "anchored-grpo"
    methods: list[MethodName] = []
    episodes: int = Field(384, ge=1)
    group_size: int = Field(2, ge=1)
    groups_per_batch: int = Field(4, ge=1)
    updates_per_batch: int = Field(1, ge=1)
    max_staleness: int = Field(1, ge=0)
    concurrency: int = Field(32, ge=1, le=1024)
    seed: int = 0
    judges_share: Share = 0

    @model_validator(mode="after")
    def _can_be_carried_out(self) -> Self:
        if not (self.environments or self.requests):
            raise ValueError("there is nothing to practise; list environments, or set requests = true")
        if self.episodes < self.group_size:
            raise ValueError(f"episodes is {self.episodes}, which is less than one group of {self.group_size}")
        if self.recipe in ("nsr", "w-reinforce", "nft") and (
            needless := {"branching", "gated-steps"}.intersection(self.methods)
        ):
            raise ValueError(f"{self.recipe} asks only whether an episode passed, so {min(needless)} would do nothing")
        if self.group_size == 1 and self.recipe not in ("nsr", "w-reinforce"):
            raise ValueError(f"{self.recipe} compares a task's episodes, so group_size should be 2 or more")
        return self


class GuardrailsConfig(_Section):
    max_call_rate: dict[str, Share] = {}
    min_call_rate: dict[str, Share] = {}
    max_error_rate: Share | None = None
    max_seconds: float | None = Field(None, gt=0)
    max_tokens: float | None = Field(None, gt=0)


class SignalsConfig(_Section):
    """Each one's weight, beside a thumb's 1. Those that guess at what a user meant are off unless asked for."""

    correction: Weight = 1
    comment: Weight = 1
    denial: Weight = 1
    outcome: Weight = 1
    judge: Weight = 0.5
    regenerated: Weight = 0
    next_message: Weight = 0
    tool_error: Weight = 0


class LessonsConfig(_Section):
    raters: Literal["trusted", "all", "none"] = "trusted"
    per_request: int = Field(4, ge=0, le=64)


class AgentConfig(_Section):
    system: str = ""
    mcp_servers: list[str] = []
    allow_tools: list[str] = ["*"]
    deny_tools: list[str] = []
    require_approval: list[str] = []
    search_tools_above: int = Field(40, ge=1)
    summarise: bool = True
    always_store: bool = False
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, gt=0, le=1)
    max_tokens: int | None = Field(None, ge=1)
    max_steps: int = Field(8, ge=1)
    must_pass: list[str] = []
    guardrails: GuardrailsConfig = Field(default_factory=GuardrailsConfig)
    practice: PracticeConfig | None = None
    signals: SignalsConfig = Field(default_factory=SignalsConfig)
    lessons: LessonsConfig = Field(default_factory=LessonsConfig)
    rubric: list[Annotated[str, Field(pattern=r"\S")]] = Field([], max_length=32)
    judges: list[str] = []
    teacher: EndpointConfig | None = None

    @model_validator(mode="after")
    def _judging_is_complete(self) -> Self:
        if bool(self.rubric) != bool(self.judges):
            raise ValueError("needs both rubric and judges, or neither")
        if self.practice and self.practice.judges_share and not self.judges:
            raise ValueError("practice.judges_share needs a rubric and judges")
        return self


STARTER_AGENT = AgentConfig(system="Route every ticket with the route_ticket tool.", mcp_servers=["helpdesk"])


class Config(_Section):
    data_dir: str = "data"
    store: StoreConfig = Field(default_factory=StoreConfig)
    gateway: GatewayConfig = Field(default_factory=GatewayConfig)
    headers: HeadersConfig = Field(default_factory=HeadersConfig)
    engine: EngineConfig = Field(default_factory=EngineConfig)
    mcp: McpConfig = Field(default_factory=McpConfig)
    learner: LearnerConfig = Field(default_factory=LearnerConfig)
    gate: GateConfig = Field(default_factory=GateConfig)
    raters: RatersConfig = Field(default_factory=RatersConfig)
    privacy: PrivacyConfig = Field(default_factory=PrivacyConfig)
    telemetry: TelemetryConfig = Field(default_factory=TelemetryConfig)
    sandbox: SandboxConfig = Field(default_factory=SandboxConfig)
    simulated_user: SimulatedUserConfig = Field(default_factory=SimulatedUserConfig)
    environments: dict[str, EnvironmentConfig] = {}
    judges: dict[Name, JudgeConfig] = {}
    agents: dict[Name, AgentConfig] = Field({"support": STARTER_AGENT}, min_length=1)

    _file: Path = DEFAULT_FILE

    @model_validator(mode="after")
    def _engine_can_serve_the_rank(self) -> Self:
        if self.learner.rank > self.engine.max_lora_rank:
            raise ValueError(
                f"learner.rank is {self.learner.rank}, but engine.max_lora_rank is {self.engine.max_lora_rank}; "
                "lower the first, or raise the second (and vLLM's --max-lora-rank)"
            )
        return self

    @model_validator(mode="after")
    def _environments_exist(self) -> Self:
        for name, environment in self.environments.items():
            if not environment.file and name not in BUNDLED_ENVIRONMENTS:
                raise ValueError(f"environments.{name}.file: name its Python file, or its JSONL of cases")
        known = dict.fromkeys([*self.environments, *BUNDLED_ENVIRONMENTS])
        for agent, settings in self.agents.items():
            practised = settings.practice.environments if settings.practice else []
            for key, names in {"practice.environments": practised, "must_pass": settings.must_pass}.items():
                if unknown := [name for name in names if name not in known]:
                    problem = f"no environment named {unknown[0]!r}; there are {', '.join(known)}"
                    raise ValueError(f"agents.{agent}.{key}: {problem}")
        return self

    @model_validator(mode="after")
    def _safeguards_have_a_gate(self) -> Self:
        for agent, settings in self.agents.items():
            if self.learner.promote == "always" and (settings.must_pass or settings.guardrails != GuardrailsConfig()):
                raise ValueError(f'agents.{agent}: learner.promote = "always" would ignore its must_pass or guardrails')
            if self.learner.promote == "always" and settings.teacher:
                raise ValueError(f'agents.{agent}: learner.promote = "always" would replace its teacher untested')
        return self

    @model_validator(mode="after")
    def _judges_exist(self) -> Self:
        for agent, settings in self.agents.items():
            if unknown := [name for name in settings.judges if name not in self.judges]:
                raise ValueError(f"agents.{agent}.judges: there is no section [judges.{unknown[0]}]")
        return self

    @property
    def file(self) -> Path:
        """Where it was read from, or would have been."""
        return self._file

    @property
    def gated(self) -> bool:
        return self.learner.promote == "gated"

    @property
    def url(self) -> str:
        """Where a program on this machine reaches the gateway."""
        return _local_url(self.gateway.host, self.gateway.port)

    @property
    def learner_memory_share(self) -> float | None:
        """None: the learner has its device to itself. vLLM, if Pawl starts it, gets what the learner does not."""
        return self.learner.memory_share or (_SHARE_BESIDE_VLLM if self.engine.vllm_command else None)

    @property
    def ledger_path(self) -> Path:
        named = self.store.ledger
        return self.file.parent / Path(named).expanduser() if named else Path(self.data_dir, "ledger.jsonl")

    def adapter_path(self, adapter: str) -> Path:
        return Path(self.data_dir, "adapters", adapter)

    def adapter_path_on_engine(self, adapter: str) -> PurePath:
        return PurePath(self.engine.adapter_dir or self.adapter_path(""), adapter)


def _local_url(host: str, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def engine_key() -> str:
    return os.environ.get(ENGINE_KEY, "").strip()


def key_variable(role: Literal["judge", "teacher"], name: str) -> str:
    """`name` is the judge's, or that of the teacher's agent."""
    return re.sub(r"[.-]", "_", f"pawl_{role}_{name}_key").upper()


def holds_a_key(variable: str) -> bool:
    return variable in _KEYS or bool(re.fullmatch(r"PAWL_(JUDGE|TEACHER)_.+_KEY", variable))


def load_config(path: Path | None) -> Config:
    """With no path: `pawl.toml` in the working folder if there is one, or else the defaults."""
    settings = read_file(path or DEFAULT_FILE, tomllib.loads) if path or DEFAULT_FILE.exists() else {}
    path = path or DEFAULT_FILE
    config = validated(Config, settings, path)
    config._file = path.absolute()
    folder = config.file.parent
    config.data_dir = str(folder / Path(config.data_dir).expanduser())
    config.mcp.config = str(folder / Path(config.mcp.config).expanduser())
    config.engine._relative_to = folder
    for environment in config.environments.values():
        environment.file = environment.file and str(folder / Path(environment.file).expanduser())
    return config


def read_file(path: Path, parse: Callable[[str], Any]) -> Any:
    try:
        return parse(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise PawlError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise PawlError(f"{path}: not UTF-8 text; save it as UTF-8") from error
    except ValueError as error:
        raise PawlError(f"{path}: {error}") from error


def validated(model: type[Model], settings: Any, path: Path, within: str = "") -> Model:
    try:
        return model.model_validate(settings)
    except ValidationError as error:
        key, problem = describe_invalid(error.errors())
        raise PawlError(f"{path}: {within}{within and ('.' if key else ': ')}{problem}") from None
