"""The reward model, its test, and how rewards are combined: on paper and on made-up ratings."""

import json
import math
from random import Random

import pytest

from _pawl_core import Step
from _pawl_core.chat import tool_call
from _pawl_learner.rewards.features import confidence_of, features_of
from _pawl_learner.rewards.ranking import share_of_wins
from _pawl_learner.rewards.reward_model import Rated, auc_interval, fit, held_out_accuracy
from tests.support.wire import ROUTE, user

BOOK = {"function": {"name": "book", "parameters": {"properties": {"city": {}, "seats": {}}}}}


def turn(request, tool=None, content="", **arguments):
    calls = [tool_call("c", tool["function"]["name"], json.dumps(arguments))] if tool else []
    return features_of(Step("", "", "", {}, user(request), [tool] if tool else [], content=content, tool_calls=calls))


def test_an_attempt_wins_only_if_no_reward_prefers_the_other():
    judge, model = ([0.9, 0.5, 0.1], 0), ([0.2, 0.6, 0.18], 0.05)
    assert share_of_wins([judge], 3) == [1, 0.5, 0]
    # They differ on the first two, and the model cannot tell the first from the last.
    assert share_of_wins([judge, model], 3) == [0.75, 0.75, 0]
    assert share_of_wins([([0.2, 0.18], 0.05)], 2) == [0.5, 0.5]


def test_the_fit_and_the_interval_on_paper():
    # With a ridge of 10, two opposite ratings give each of their features ±0.5 / (1 + 10).
    model = fit([Rated("a", "a", {"x": 1}, 1), Rated("b", "b", {"y": 1}, 0)])
    assert [model.score({name: 1}) for name in "xyz"] == pytest.approx([1 / 22, -1 / 22, 0])
    # At an AUC of a half, the variance is Mann and Whitney's (m + n + 1) / 12mn.
    assert auc_interval(0.5, 20, 30)[1] == pytest.approx(0.5 + 1.96 * math.sqrt(51 / 7200), abs=1e-4)


def test_it_ranks_attempts_at_requests_that_it_has_not_seen():
    rng, rated = Random(0), []
    for number in range(160):
        if number % 2:
            city = rng.choice([f"town{number}", "Paris"])
            features, right = turn(f"Fly to town{number}", BOOK, city=city), city != "Paris"
        else:
            (word, wanted), desk = rng.choice([("lost", "cards"), ("stolen", "fraud")]), rng.choice(["cards", "fraud"])
            features, right = turn(f"It is {word}", ROUTE, desk=desk), desk == wanted
        rated.append(Rated("", str(number), features, right != (rng.random() < 0.1)))
    score = fit(rated).score
    assert held_out_accuracy(rated).fault is None
    assert score(turn("Go to Oslo", BOOK, city="Oslo")) > score(turn("Go to Oslo", BOOK, city="Rome")) + 0.2
    for word, right, wrong in (("lost", "cards", "fraud"), ("stolen", "fraud", "cards")):
        assert score(turn(f"Mine was {word}", ROUTE, desk=right)) > score(turn(f"Mine was {word}", ROUTE, desk=wrong))


def test_confidence_is_in_the_calls_alone_so_a_short_answer_gains_nothing():
    def step(*chances, calls=True):
        made = [tool_call("c", "book", "{}")] * calls
        return Step("", "", "", {}, user(""), [BOOK], tool_calls=made, logprobs=list(map(math.log, chances)))

    assert confidence_of([step(0.5, 0.4), step(0.8), step(0.1, calls=False)]) == {"confidence": pytest.approx(3 * 0.5)}
    assert confidence_of([step(1, calls=False)]) == {}
    assert confidence_of([step()]) == {"confidence unknown": 1}


def test_too_little_evidence_is_no_pass():
    def plain(conversations):
        return [Rated("", name, {number % 2: 1}, number % 2) for number, name in enumerate(conversations)]

    assert held_out_accuracy(plain(map(str, range(32)))).fault is None
    assert "has 15 liked and 16 disliked" in held_out_accuracy(plain(map(str, range(31)))).fault
    assert "has 3 liked and 3 disliked" in held_out_accuracy(plain("abcdef" * 20)).fault


def test_ratings_that_cannot_be_predicted_are_no_pass_however_well_they_can_be_remembered():
    for seed in range(20):
        rng = Random(seed)
        likes = [rng.random() < 0.5 for _ in range(60)]
        rated = [Rated("", str(number), {number: 3, rng.randrange(3): 1}, likes[number]) for number in [*range(60)] * 2]
        assert "that interval must be above 0.6" in held_out_accuracy(rated).fault


def test_it_fails_soon_after_a_rule_has_changed():
    rated = [Rated("", str(number), {number % 2: 1}, number % 2 == (number < 600)) for number in range(730)]
    assert [held_out_accuracy(rated[:count]).fault is None for count in (600, 730)] == [True, False]


@pytest.mark.parametrize("arguments", ["[1]", "not JSON", '{"city": {"a": [null]}}', ""])
def test_odd_calls_and_schemas_have_features(arguments):
    tool = {"function": {"name": "book", "parameters": {"properties": {"city": True}}}}
    calls = [{"id": "c", "function": {"name": name, "arguments": arguments}} for name in ("book", "unknown")]
    assert features_of(Step("", "", "", {}, user(""), [tool], tool_calls=calls))["calls", 2] == 1
