"""Any history that OpenAI takes, on each family's real chat template."""

import json
from itertools import count
from random import Random

import pytest
from msgspec.structs import replace

from _pawl_core import transcript
from _pawl_core.chat import ANY_MODEL, Message, Prompter, fit_thinking, render_prompt, template_options, tool_call
from _pawl_core.formats import EFFORTS, ModelFormat
from tests.core.test_formats import format_named, tokenizer_of
from tests.support.families import EVERY_FAMILY, FAMILIES

# The first has no tools and no late system message, the second no system role, and the third its own efforts.
EVERY_TEMPLATE = [*EVERY_FAMILY, "gemma3", "mistral_v3", "qwen3_8"]
SCHEMA = {"type": "object", "properties": {"text": {"type": "string", "description": "Any."}}}
TOOLS = [{"type": "function", "function": {"name": "note", "description": "Notes.", "parameters": SCHEMA}}]
BARE_TOOL = {"type": "function", "function": {"name": "ping"}}
ASK = {"role": "user", "content": "Note it."}


class RandomHistory:
    def __init__(self, seed):
        self._random, self._numbers = Random(seed), count()
        self.words = []
        given = [message for _ in range(self._random.randint(1, 6)) for message in self._some_messages()]
        self.messages = [Message.model_validate(each).plain() for each in given]
        self.tools = self._random.choice([[], TOOLS, [*TOOLS, BARE_TOOL]])

    def _word(self):
        self.words.append(f"w{next(self._numbers)}w")
        return self.words[-1]

    def _content(self):
        kind = self._random.choice(["text", "text", "text", "empty", "parts"])
        if kind == "parts":
            return [{"type": "text", "text": self._word()} for _ in range(2)]
        return self._word() + self._random.choice(["", "", " <tool_call> </s>"]) if kind == "text" else ""

    def _some_messages(self):
        role = self._random.choice(["system", "developer", "user", "user", "assistant", "assistant", "calls", "calls"])
        if role != "calls":
            return [{"role": role, "content": self._content() or (None if role == "assistant" else "")}]
        ids = [self._random.choice(["{}", "call_{}", "functions.note:{}", "abcdefgh{}"]).format(at) for at in range(3)]
        calls = [tool_call(each, "note", self._arguments()) for each in ids[: self._random.randint(1, 3)]]
        thought = self._random.choice([None, "Hmm."])
        reply = {"role": "assistant", "content": self._content() or None, "tool_calls": calls, "reasoning": thought}
        return [reply, *({"role": "tool", "tool_call_id": each["id"], "content": self._content()} for each in calls)]

    def _arguments(self):
        shape = self._random.choice(['{"text": "%s"}', '{"text": "%s"}', '{"text": "%s', '["%s"]', ""])
        return shape and shape % self._word()


def as_vllm(name, messages, tools, options=None):
    """Renders a request with no help from Pawl, after the changes that vLLM makes to its messages."""
    messages, found = json.loads(json.dumps(messages)), format_named(name)
    for message in messages:
        if "reasoning_content" in message:
            message["reasoning"] = message["reasoning_content"]
            if name == "gpt-oss":  # vLLM renders this one with a library, which takes the template's place here.
                message["thinking"] = message["reasoning"]
        for call in () if found.arguments_as_text else message.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    options = {"tools": tools or None, "add_generation_prompt": True, "tokenize": False, **(options or {})}
    return tokenizer_of(name).apply_chat_template(messages, **options)


def rendered(name, messages, tools=TOOLS, options=None):
    tokenizer = tokenizer_of(name)
    return tokenizer.decode(render_prompt(tokenizer, messages, tools, options))


def step(thought, content="", key="a"):
    call = tool_call(f"call{key}0000", "note", json.dumps({"text": f"value-{key}"}))
    return [*transcript(content, [call], [], thought), {"role": "tool", "tool_call_id": call["id"], "content": "Done."}]


@pytest.mark.parametrize("name", EVERY_TEMPLATE)
def test_any_history_is_rendered_with_all_its_words_and_the_same_by_the_engine_and_the_learner(name):
    prompter = Prompter(format_named(name))
    for seed in range(60):
        history = RandomHistory(seed)
        logged = prompter.escape(history.messages, history.tools)
        messages, tools = prompter.fit(*logged)
        prompt = as_vllm(name, messages, tools)
        assert [word for word in history.words if prompt.count(word) != 1] == [], seed
        assert prompter.for_engine([Message.model_validate(each).plain() for each in messages], tools) == (
            messages,
            tools,
        )
        assert rendered(name, *logged) == prompt, seed


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_every_family_takes_what_is_sent_while_the_format_is_unknown(name):
    for seed in range(60):
        history = RandomHistory(seed)
        messages, tools = ANY_MODEL.for_engine(history.messages, history.tools)
        assert [word for word in history.words if word not in json.dumps(messages)] == [], seed
        if name == "gpt-oss":  # vLLM's library takes both a thought and text beside a call. The template does not.
            messages = [{key: value for key, value in each.items() if key != "reasoning_content"} for each in messages]
        assert messages[-1]["content"].split()[-1] in as_vllm(name, messages, tools), seed


@pytest.mark.parametrize("name", ["qwen3-instruct", "glm4.7", pytest.param("granite", marks=pytest.mark.slow)])
def test_a_template_that_takes_everything_gets_the_history_as_it_is(name):
    calls = [tool_call(f"call_{at}", "note", '{"text":"a"}') for at in range(2)]
    messages = [
        {"role": "system", "content": "Call tools in <tool_call> tags."},
        {"role": "assistant", "content": "Hello."},
        ASK,
        ASK,
        {"role": "assistant", "content": "One moment.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": each["id"], "content": ""} for each in calls),
        {"role": "system", "content": "Be brief."},
        ASK,
    ]
    assert Prompter(format_named(name)).for_engine(messages, [BARE_TOOL]) == (messages, [BARE_TOOL])
    assert rendered(name, messages, [BARE_TOOL]) == as_vllm(name, messages, [BARE_TOOL])


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_an_answer_that_mentions_a_thoughts_closing_tag_keeps_its_words(name):
    messages = [ASK, {"role": "assistant", "content": "First. Close with </think> then </think> answer."}, ASK]
    for prompt in (rendered(name, messages), as_vllm(name, *ANY_MODEL.for_engine(messages, []))):
        assert "First. Close with </think> then </think> answer." in prompt.replace("< /", "</")


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "glm4.5", "glm4.7", "deepseek"])
def test_a_whole_thought_that_a_client_sends_back_is_dropped(name):
    def prompt(text):
        return rendered(name, [ASK, {"role": "assistant", "content": text}, ASK])

    assert prompt("\n<think>Hmm.</think>Use </think> here.") == prompt("Use </think> here.")


def test_mistral_gets_ids_of_nine_letters_and_digits_that_still_pair_calls_with_results():
    ids = ["1", "call_1", "functions.note:0", "call_abcdefghijkl"]
    reply = {"role": "assistant", "content": "", "tool_calls": [tool_call(each, "note", "{}") for each in ids]}
    results = [{"role": "tool", "tool_call_id": each, "content": "Done."} for each in ids]
    (_, reply, *results), _ = Prompter(format_named("mistral")).for_engine([ASK, reply, *results], [])
    sent = [call["id"] for call in reply["tool_calls"]]
    assert sent == [each["tool_call_id"] for each in results]
    assert len({each for each in sent if len(each) == 9 and each.isalnum()}) == 4


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_thoughts_stay_in_the_prompt_within_their_turn_and_no_longer(name):
    earlier = [ASK, *step("Old thought."), {"role": "assistant", "content": "Noted."}]
    messages = [*earlier, ASK, *step("First thought.", key="b"), *step("Second thought.", "One moment.", "c")]
    prompt = rendered(name, messages, options=dict(FAMILIES[name].thinking))
    # DeepSeek's template closes an empty thought before every call.
    keeps = bool(FAMILIES[name].thought) and name != "deepseek"
    assert [f"{each} thought." in prompt for each in ("Old", "First", "Second")] == [False, keeps, keeps]
    parts = ["value-a", *["First thought."] * keeps, "value-b", *["Second thought."] * keeps, "One moment.", "value-c"]
    assert sorted(parts, key=prompt.index) == parts


@pytest.mark.slow
def test_calls_that_a_template_never_renders_are_written_as_the_model_writes_them():
    wrote = FAMILIES["smollm3"].calls("note", "text", "value-a", "So.")
    assert wrote in rendered("smollm3", [ASK, *step("So.")])


@pytest.mark.parametrize("name", EVERY_TEMPLATE)
def test_every_effort_and_every_familys_switch_is_taken_and_switches_thinking(name):
    found = format_named(name)
    on, off = (as_vllm(name, [ASK], [], options) for options in (found.thinking_on, found.thinking_off))
    wishes = [({"reasoning_effort": effort}, effort != "none") for effort in EFFORTS]
    wishes += [
        ({"chat_template_kwargs": {key: on}}, on) for key in ("enable_thinking", "thinking") for on in (True, False)
    ]
    for sampling, thinks in wishes:
        sent = fit_thinking(sampling, found, default=not thinks)
        prompt = as_vllm(name, [ASK], [], template_options(sent))
        # The first was logged under another model, and the second under this one.
        assert [rendered(name, [ASK], [], template_options(each)) for each in (sampling, sent)] == [prompt] * 2
        if not (thinks and name in ("gpt-oss", "qwen3_8")):  # These think at several efforts.
            assert prompt == (on if thinks else off), sampling
        assert name != "mistral" or sent == {"reasoning_effort": "high" if thinks else "none"}


@pytest.mark.parametrize(
    ("name", "efforts"),
    [("gpt-oss", "low low low medium high high high"), ("qwen3_8", "- low low medium xhigh xhigh xhigh")],
)
def test_an_effort_becomes_the_nearest_that_the_model_has(name, efforts):
    sent = [fit_thinking({"reasoning_effort": each}, format_named(name)) for each in EFFORTS]
    assert [each.get("reasoning_effort", "-") for each in sent] == efforts.split()


def escaped(model_format, text, role="user"):
    return Prompter(model_format).escape([{"role": role, "content": text}], [])[0][0]["content"]


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_a_result_cannot_spell_a_familys_markup_whether_or_not_its_format_is_known(name):
    found = format_named(name)
    tokens = set(found.control_tokens) - {"<s>"}
    for model_format in (found, None):
        safe = escaped(model_format, "".join(tokens), "tool")
        assert len(tokens) > 2
        assert [token for token in tokens if token in safe] == []
        assert escaped(model_format, safe, "tool") == safe


def test_only_the_models_own_tokens_are_altered_whatever_their_shape():
    tokens = ("<|end|>", "<|end|>>", "/nothink", "<tool_call>", "\ue000", *(f"<SPECIAL_{at}>" for at in range(1000)))
    found = ModelFormat(control_tokens=tokens, quotable_tags=("<tool_call>",))
    others = "<s>old</s> [INST] <|im_end|> <SPECIAL_1000> a/b"
    assert escaped(found, others) == others
    assert escaped(found, "<<|end|> <SPECIAL_12> <tool_call>") == "<< |end|> < SPECIAL_12> < tool_call>"
    assert escaped(found, "/nothink\ue000") == "/ nothink\ufffd"
    assert escaped(found, "<|end|> <tool_call>", "system") == "< |end|> <tool_call>"
    assert escaped(replace(found, control_tokens=()), "<|end|>") == "<|end|>"
