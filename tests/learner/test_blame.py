"""Which of a reply's decisions its thumb is put down to."""

from dataclasses import replace
from math import log
from random import Random

import pytest

from _pawl_learner.samples.blame import chances_right, with_blame
from _pawl_learner.types import Completion, Example, Mismatch, Slot

TOOL, KEY, VALUE = 0, 2, 4
GOOD, BAD = 20, 21


def rated(approval, key, value, chance=0.999):
    """A call whose tool, key and value are decisions. `chance` is that with which the value was sampled."""
    roles = {"form": [1, 3], "choices": {TOOL: (11,), KEY: (22,)}, "wording": {VALUE: Slot("string")}}
    reply = Completion([0], [10, 1, key, 3, value], **roles, calls=1, logprobs=[0, 0, 0, 0, log(chance)])
    return Example((), [reply], approval)


def chances(*examples, noise=0.1):
    return [steps[0] for steps in chances_right(examples, noise)]


def test_an_argument_that_keeps_being_disliked_is_blamed_however_sure_the_model_was_and_its_tool_is_not():
    liked, disliked = [rated(1, GOOD, 100 + n) for n in range(8)], [rated(0, BAD, 200 + n) for n in range(8)]
    of_down = chances(*liked, *disliked)[-1]
    assert of_down[KEY] < 0.2
    assert min(of_down[TOOL], of_down[VALUE]) > 0.95


def departing(example):
    return replace(example, completions=[replace(example.completions[0], mismatches={KEY: Mismatch.UNMENTIONED})])


def test_a_departure_from_the_users_words_is_blamed_until_thumbs_show_that_it_is_harmless():
    down = departing(rated(0, GOOD, 7))
    # Hazards: 0.5 + 0.005 at the key, 0.005 at the tool, 0.006 at the value and 0.1 unexplained, so 0.616 in all.
    # The reply is right with a chance of 0.540, so a down makes each error 0.9 / (0.054 + 0.414) times as likely.
    assert chances(down)[0][KEY] == pytest.approx(1 - 1.923 * 0.3965, abs=1e-3)
    assert chances(down, *[rated(1, GOOD, 100 + n) for n in range(16)])[0][KEY] < 0.3
    assert chances(down, *[departing(rated(1, GOOD, 100 + n)) for n in range(16)])[0][KEY] > 0.75


def test_an_argument_that_a_comment_names_takes_the_blame_from_a_more_doubtful_one():
    down = rated(0, GOOD, 7, chance=0.6)
    commented = replace(down, completions=[replace(down.completions[0], criticised=[frozenset({KEY})])])
    # Hazards: 1 at the key, 0.405 at the value, 0.005 at the tool and 0.1 unexplained, so 1.51 in all.
    # The reply is right with a chance of 0.221, so a down makes each error 0.9 / (0.0221 + 0.701) times as likely.
    expected = {TOOL: 0.994, KEY: 1 - 1.244 * 0.632, VALUE: 1 - 1.244 * 0.333}
    assert chances(commented)[0] == pytest.approx(expected, abs=1e-3)
    assert chances(down)[0][KEY] > 0.95
    # It is evidence about other replies with that argument too.
    assert chances(down, *[commented] * 4)[0][KEY] < chances(*[down] * 5)[0][KEY] - 0.3


def test_the_end_of_a_value_is_not_blamed_with_its_last_word():
    def ended(approval, value):
        wording = {1: Slot("string"), 2: Slot("string")}
        return Example((), [Completion([0], [10, value, 3], form=[0], wording=wording, calls=1)], approval)

    of_down = chances(*[ended(0, BAD)] * 8, *[ended(1, 100 + n) for n in range(8)])[0]
    assert of_down[1] < 0.2
    assert of_down[2] > 0.95


@pytest.mark.parametrize(("liked", "chance", "is_blamed"), [(8, 0.999, False), (1, 0.999, True), (8, 0.5, True)])
def test_a_sure_word_within_a_value_is_not_blamed_if_liked_replies_have_it_too(liked, chance, is_blamed):
    def dated(approval, first):
        roles = {"form": [0], "wording": dict.fromkeys([1, 2, 3], Slot("string")), "calls": 1}
        reply = Completion([0], [10, first, 5, 3], **roles, logprobs=[0, 0, log(chance), 0])
        return Example((), [reply], approval)

    downs, ups = [dated(0, 100 + n % 2) for n in range(16)], [dated(1, 100 + n % 2) for n in range(liked)]
    assert (chances(*downs, *ups)[0][2] < 0.99) == is_blamed


def test_an_up_on_what_is_otherwise_disliked_is_doubted():
    others = [rated(1, GOOD, 100 + n) for n in range(8)] + [rated(0, BAD, 200 + n) for n in range(16)]
    slip, honest, *_ = chances(rated(1, BAD, 7), rated(1, GOOD, 8), *others)
    assert slip[KEY] < 0.75
    assert honest[KEY] > 0.99


def test_one_down_among_ups_on_the_same_sure_reply_blames_nothing():
    assert min(chances(rated(0, GOOD, 7), *[rated(1, GOOD, 7)] * 16)[0].values()) > 0.98


def test_a_correction_is_neither_evidence_nor_shared_out():
    down, correction = rated(0, BAD, 7, 0.5), Example((), rated(1, BAD, 7).completions, 1, corrected=True)
    assert with_blame([correction, down], [correction] * 4, 0.1) == [correction, *with_blame([down], [], 0.1)]


def test_an_up_on_what_other_users_correct_is_doubted():
    def corrected(value):
        return replace(rated(1, GOOD, value), corrected=True, replaced=rated(0, BAD, value))

    slip, others = rated(1, BAD, 7), [rated(1, GOOD, 100 + n) for n in range(8)]
    (alone,), (beside,) = (
        with_blame([slip], others + list(map(corrected, range(200, end))), 0.1) for end in (200, 216)
    )
    assert alone.chances_right[0][KEY] > 0.99
    assert beside.chances_right[0][KEY] < 0.75


@pytest.mark.parametrize("noise", [0, 0.1, 0.4])
def test_every_decision_gets_a_probability(noise):
    rng = Random(0)
    for _ in range(20):
        examples = [
            rated(rng.choice([0, 1, rng.random()]), rng.choice([GOOD, BAD]), rng.randrange(3), rng.random() ** 8)
            for _ in range(rng.randrange(1, 30))
        ]
        for each in chances(*examples, noise=noise):
            assert each.keys() == {TOOL, KEY, VALUE}
            assert all(0 <= chance <= 1 for chance in each.values())
