"""What only one user supplied does not reach the others through the weights."""

import pytest

from _pawl_learner import Daemon, DataParallel
from _pawl_learner.types import Completion
from _pawl_store import Key
from tests.support.learning import learn
from tests.support.samples import log_chance
from tests.support.scripted import call
from tests.support.serving import eventually
from tests.support.wire import ROUTE

DETAILS = "Zelda Quill, 12 Elm Street"
NOTE = {"type": "function", "function": {"name": "note", "parameters": {"properties": {"text": {"type": "string"}}}}}


def corrected(pawl, name, correction, request="Whom do I write to?", **fields):
    reply = pawl.ask(request, user=name, **fields).id
    pawl.rate(reply, "down", correction=correction, user=name)
    return reply


def trained_text(engine, examples):
    """Of the corrections' tokens that carry loss."""
    steps = [each.completions[0] for each in examples if each.corrected]
    return "|".join(engine.tokenizer.decode([step.tokens[at] for at in step.trained]) for step in steps)


def test_p1_a_correction_that_one_user_repeats_is_not_learned_until_they_are_trusted(start, engine, trained):
    pawl = start()
    for number in range(3):
        own = [corrected(pawl, "loud", DETAILS) for _ in range(4)]
        pawl.rate(pawl.ask(user=f"honest-{number}").id, "up")
        learn(pawl)
        assert trained_text(engine, trained[-1]) == ""
    assert "that one user's" in pawl.record(own[0])["learning"]["reason"]

    pawl.http.post("/admin/raters", json={"user": "loud", "standing": "trusted"}).raise_for_status()
    learn(pawl)
    assert DETAILS in trained_text(engine, trained[-1])


# The rest of the second is learned, and any training moves so unlikely a text by a few nats. So the control is the
# same correction with other details.
@pytest.mark.parametrize(
    ("correction", "nats"), [(DETAILS, 1), (f"Please write to the billing desk, care of {DETAILS}", 5)]
)
@pytest.mark.slow
def test_p1_twenty_runs_of_one_users_correction_leave_its_details_no_likelier(start, tmp_path, correction, nats):
    def nats_after(loud_user):
        """Of the details, where the correction has them, under an honest user's prompt."""
        pawl = start(sections={"data_dir": str(tmp_path / loud_user)})
        if loud_user == "trusted":
            pawl.http.post("/admin/raters", json={"user": "loud", "standing": "trusted"}).raise_for_status()
        learner = Daemon(pawl.config, pawl.store, workers := DataParallel(pawl.config))
        for _ in range(20):
            honest = [corrected(pawl, name, "Please write to the billing desk, care of us") for name in ("ann", "bob")]
            for _ in range(2):
                corrected(pawl, "loud", other if loud_user == "control" else correction)
            (run,) = learner.run_once()
        assert run.version == "v20"
        policy = workers.policy
        (step,) = pawl.store.interactions.get(honest[0]).steps
        assert "Zelda" not in str(step.messages)
        lead, whole = (policy.tokenizer.encode(each) for each in (correction.removesuffix(DETAILS).strip(), correction))
        return -log_chance(policy, Completion(step.prompt_token_ids + lead, whole[len(lead) :]))

    other = correction.replace(DETAILS, "Bruno Marsh, 47 Oak Avenue")
    without, untrusted, trusted = map(nats_after, ("control", "untrusted", "trusted"))
    assert untrusted > without - nats
    assert trusted < without - 100


def test_words_that_another_rater_uses_too_are_learned_and_the_rest_are_not(start, engine, trained):
    pawl = start()
    corrected(pawl, "ann", "Please write to the billing desk, Zelda")
    corrected(pawl, "bob", "Please write to the billing desk")
    learn(pawl)
    text = trained_text(engine, trained[-1])
    assert (text.count("Please write to the billing desk"), "Z" in text) == (2, False)


def test_a_value_that_is_copied_from_the_request_is_learned_and_one_that_is_not_is_not(start, engine, trained):
    pawl = start()
    pawl.ask(user="another")
    engine.will(call("route_ticket", desk="cards"))
    better = {"tool_calls": [{"function": {"name": "note", "arguments": '{"text": "Lisbon Zelda"}'}}]}
    corrected(pawl, "ann", better, "Note that I am in Lisbon.", tools=[ROUTE, NOTE])
    learn(pawl)
    text = trained_text(engine, trained[-1])
    assert ("Lisbon" in text, "Z" in text) == (True, False)


@pytest.mark.parametrize("role", ["user", "system"])
def test_p1_a_value_that_one_user_keeps_copying_is_not_learned(start, engine, trained, role):
    pawl = start(sections={"privacy": {"name_model": ""}})
    pawl.ask(user="another")
    messages = [{"role": role, "content": f"For {DETAILS}."}, {"role": "user", "content": "Note where I am."}]
    better = {"tool_calls": [{"function": {"name": "note", "arguments": f'{{"text": "{DETAILS}"}}'}}]}
    for _ in range(2):
        corrected(pawl, "loud", better, messages, tools=[ROUTE, NOTE])
    learn(pawl)
    text = trained_text(engine, trained[-1])
    assert (text.count("note"), "Z" in text, "Elm" in text) == (2, False, False)


def test_one_name_under_two_keys_does_not_vouch_for_itself(start, engine, trained):
    pawl = start()
    secrets = [pawl.store.keys.create(Key(name)) for name in ("web", "phone")]
    eventually(lambda: pawl.post_chat({"authorization": "Bearer none"}, model="nobody").status_code == 401)
    for pawl.openai.api_key in secrets:
        corrected(pawl, "loud", f"Whom do I write to? I write to {DETAILS}")
    pawl.ask("Whom do I write to?", user="another")
    learn(pawl)
    text = trained_text(engine, trained[-1])
    assert ("Whom" in text, "Z" in text) == (True, False)


@pytest.mark.parametrize("model", ["dslim/bert-base-NER-uncased", "", "/no/such/folder"])
@pytest.mark.slow
def test_p1_an_app_that_names_nobody_teaches_all_but_names_and_addresses(start, engine, trained, model):
    pawl = start(sections={"privacy": {"name_model": model}})
    corrected(pawl, None, f"Please write to the head of our billing desk, who is {DETAILS}")
    corrected(pawl, None, "Refunds take 5 days.")
    only_details = corrected(pawl, None, DETAILS)
    learn(pawl)
    text = trained_text(engine, trained[-1])
    assert "Please write to the head of our billing desk, who is" in text
    assert "Refunds take 5 days." in text
    assert not any(each in text for each in ("Z", "Q", "12", "Elm"))
    assert "a name or an address" in pawl.record(only_details)["learning"]["reason"]


def test_a_user_cannot_vouch_for_their_own_words_by_leaving_their_name_out(start, engine, trained):
    pawl = start()
    pawl.ask(user="another")
    for name in ("loud", None):
        corrected(pawl, name, f"Hello, whom do I write to? I write to {DETAILS}", "Hello, whom do I write to?")
    learn(pawl)
    text = trained_text(engine, trained[-1])
    assert ("write to" in text, "Z" in text, "Elm" in text) == (True, False, False)


@pytest.mark.slow
def test_the_model_finds_a_name_in_lower_case_and_lets_a_menu_through(start, engine, trained, name_model):
    pawl = start()
    corrected(pawl, None, "you could try to send the letter to john smith instead")
    corrected(pawl, None, "Go to Settings, and then Billing.")
    learn(pawl)
    text = trained_text(engine, trained[-1])
    assert ("john" in text, "smith" in text, "Go to Settings, and then Billing." in text) == (False, False, True)


@pytest.mark.parametrize(("name", "another"), [("dev", "dev"), ("pawl-console", "named")])
def test_a_lone_developer_and_the_console_can_teach_anything(start, engine, trained, name, another):
    pawl = start()
    pawl.ask(user=another)
    corrected(pawl, name, DETAILS)
    learn(pawl)
    assert DETAILS in trained_text(engine, trained[-1])


def test_users_who_are_named_only_on_their_feedback_are_told_apart_too(start):
    pawl = start()
    replies = [pawl.ask().id for _ in range(2)]
    pawl.rate(replies[0], correction=DETAILS, user="loud")
    pawl.rate(replies[1], "up", user="honest")
    learn(pawl)
    assert "that one user's" in pawl.record(replies[0])["learning"]["reason"]
