import time

import pytest

from _pawl_core import Step
from _pawl_core.chat import render_prompt, template_options, thinking_settings, tool_call
from _pawl_core.models import stop_token_ids
from _pawl_learner.model.vocabulary import Vocabulary
from _pawl_learner.rl.trajectories import is_void
from _pawl_learner.samples.thinking import after_thought, neutral_thought, will_think
from _pawl_learner.samples.token_roles import read_step
from _pawl_learner.samples.tokenize import imported, reply_tokens, syntax_of
from _pawl_learner.types import UnlearnableError
from tests.support import tiny
from tests.support.families import EVERY_FAMILY, FAMILIES, build_family
from tests.support.wire import user

PROPERTIES = {
    "desk": {"type": "string", "enum": ["cards", "fraud"], "description": "Where to."},
    "note": {"type": "string", "description": "Why."},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "", "parameters": {"properties": PROPERTIES}}}
    for name in ("route_ticket", "lookup")
]


@pytest.fixture(scope="module", params=EVERY_FAMILY)
def family(request):
    return FAMILIES[request.param]


@pytest.fixture(scope="module")
def vocabulary(family, tmp_path_factory):
    model, tokenizer = tiny.load(build_family(tmp_path_factory.mktemp("family"), family))
    return Vocabulary(tokenizer, stop_token_ids(model, tokenizer), len(tokenizer))


def step_of(family, vocabulary, text, arguments=None):
    options = dict(family.thinking)
    step = Step("tiny", "base", "", {"chat_template_kwargs": options}, user("My card is lost."), TOOLS)
    step.prompt_token_ids = render_prompt(vocabulary.tokenizer, step.messages, TOOLS, options)
    step.token_ids = vocabulary.encode(text)
    step.logprobs = [-float(at) for at in range(len(step.token_ids))]
    step.tool_calls = [tool_call("abcdefghi", "route_ticket", arguments)] if arguments else []
    return step


def first_difference(vocabulary, text, other):
    pairs = zip(vocabulary.encode(text), vocabulary.encode(other), strict=False)
    return next((at, theirs) for at, (ours, theirs) in enumerate(pairs) if ours != theirs)


def test_the_choices_are_the_tokens_at_which_another_reply_would_differ(family, vocabulary):
    thought = "It is about a card. " * 100
    text = family.calls("route_ticket", "desk", "cards", thought)
    step = step_of(family, vocabulary, text, '{"desk": "cards"}')
    reply = read_step(step, vocabulary)
    skipped = len(reply.prompt) - len(step.prompt_token_ids)
    assert reply.sequence == step.prompt_token_ids + step.token_ids
    assert reply.tokens == vocabulary.encode(family.calls("route_ticket", "desk", "cards"))
    assert reply.logprobs[0] == -skipped
    for other in [("route_ticket", "desk", "fraud"), ("lookup", "desk", "cards"), ("route_ticket", "note", "cards")]:
        at, token = first_difference(vocabulary, text, family.calls(*other, thought))
        assert token in reply.choices[at - skipped]
    assert not reply.wording
    at, _ = first_difference(vocabulary, text, family.says("Hello", thought))
    assert (reply.opening.position, reply.opening.called) == (at - skipped, True)


def test_a_free_value_and_an_answer_are_wording(family, vocabulary):
    def words(reply):
        return vocabulary.tokenizer.decode([reply.tokens[at] for at, slot in list(reply.wording.items())[:-1]])

    text = family.calls("route_ticket", "note", "My card is lost", "So.")
    called = read_step(step_of(family, vocabulary, text, '{"note": "My card is lost"}'), vocabulary)
    assert words(called) == "My card is lost"
    ending = max(called.wording)
    assert vocabulary.fits(called.tokens[ending], called.wording[ending - 1], called.tokens[ending - 1])
    assert not vocabulary.fits(called.tokens[ending], called.wording[min(called.wording)], called.tokens[ending - 1])

    answered = read_step(step_of(family, vocabulary, family.says("Hello there!", "So.")), vocabulary)
    assert words(answered) == "Hello there!"
    at, token = first_difference(vocabulary, family.says("Hello there!"), family.calls("route_ticket", "desk", "a"))
    assert (answered.opening.position, answered.opening.called, vocabulary.call_opener) == (at, False, token)


def test_a_call_that_the_engine_left_in_the_text_is_not_learned_as_an_answer(family, vocabulary):
    with pytest.raises(UnlearnableError, match="did not pass on a tool call"):
        read_step(step_of(family, vocabulary, family.calls("route_ticket", "desk", "cards", "So.")), vocabulary)


def test_another_models_reply_is_written_in_this_ones_format(family, vocabulary):
    step = step_of(family, vocabulary, "", '{"desk":"cards"}')
    step = imported(step, "tiny", vocabulary)
    thought = neutral_thought(step.prompt_token_ids, step.sampling, vocabulary)
    assert bool(thought) == bool(family.thought)
    reply = read_step(after_thought(step, thought), vocabulary)
    written = vocabulary.format.read(vocabulary.tokenizer.decode(reply.tokens[:-1]), {})
    assert [(call.name, call.arguments) for call in written.calls] == [("route_ticket", {"desk": "cards"})]
    assert vocabulary.tokenizer.decode(reply.tokens[-1]) == family.stops[-1]

    step.tool_calls, step.content = [], f"Yes{family.stops[0]}no"
    with pytest.raises(UnlearnableError, match="control token"):
        imported(step, "tiny", vocabulary)


def test_a_correction_is_written_in_the_syntax_that_the_model_used(family, vocabulary):
    logged = step_of(family, vocabulary, family.calls("route_ticket", "desk", "cards", "So."), '{"desk": "fraud"}')
    written = reply_tokens(logged, vocabulary, syntax_of(logged, vocabulary))
    assert vocabulary.decode(written) == family.calls("route_ticket", "desk", "fraud")


def test_no_thought_is_due_where_thinking_is_off(family, vocabulary):
    settings = thinking_settings(vocabulary.format, thinks=False)
    prompt = render_prompt(vocabulary.tokenizer, user("Hi"), TOOLS, template_options(settings))
    cannot_stop = family in (FAMILIES["qwen3-thinking"], FAMILIES["gpt-oss"])
    assert will_think(prompt, settings, vocabulary) == cannot_stop


def test_a_prompt_is_rendered_again_with_the_date_on_which_it_was_served(family, vocabulary):
    step, served = step_of(family, vocabulary, ""), time.mktime((1987, 6, 5, 12, 0, 0, 0, 0, -1))
    step.content = "Hello"
    prompt = vocabulary.decode(imported(step, "tiny", vocabulary, served).prompt_token_ids)
    assert ("1987" in prompt) == ("strftime_now" in family.template)


def test_a_call_that_was_left_in_the_text_is_void(family, vocabulary):
    step = step_of(family, vocabulary, "")
    step.content = family.calls("route_ticket", "desk", "cards").removesuffix(family.stops[-1])
    assert is_void(step, vocabulary.format)
    step.content = "Sent to the desk."
    assert not is_void(step, vocabulary.format)
