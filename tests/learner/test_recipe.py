from random import Random

import pytest

from _pawl_learner.samples.credit import allow_switches, thin_closing_text, without_prose
from _pawl_learner.samples.replay import replay_order
from _pawl_learner.types import Completion, Example, Opening, Slot
from _pawl_store import Replayable

CALL = Completion([0], [1, 2], choices={1: (3,)}, opening=Opening(0, called=True), calls=1)
BARE_CALL = Completion([0], [1, 2], opening=Opening(0, called=True), calls=1)
ANSWER = Completion([0], [4], wording={0: Slot("prose")}, opening=Opening(0, called=False))
CLOSING = Completion([0], [4], wording={0: Slot("prose")}, opening=Opening(0, called=False), follows_tool=True)


def rated(approval, *replies):
    return Example((), list(replies), approval)


@pytest.mark.parametrize(
    ("disliked", "others", "expected"),
    [
        ([CALL, CLOSING], [], [False, False]),
        ([CALL], [rated(0, ANSWER)] * 9 + [rated(1, ANSWER)] + [rated(1, CALL)] * 2, [False]),
        ([CALL], [rated(1, ANSWER)] * 4 + [rated(1, CALL)] * 9, [True]),
        ([BARE_CALL, CLOSING], [], [True, False]),
        ([ANSWER], [], [True]),
    ],
    ids=["no evidence", "answers are disliked", "answers are liked", "nothing else to blame", "never tried a tool"],
)
def test_when_the_other_way_is_an_alternative(disliked, others, expected):
    decided = allow_switches([rated(0, *disliked), *others])[0]
    assert [reply.opening.may_switch for reply in decided.completions] == expected


def test_closing_text_is_thinned_only_after_a_listed_choice_and_the_decision_to_stop_is_kept():
    rng = Random(0)

    def kept(*replies):
        endings = [thin_closing_text(rated(1, *replies), rng).completions[1] for _ in range(2000)]
        assert {each.opening for each in endings} == {replies[1].opening}
        return endings.count(replies[1]) / 2000

    assert kept(CALL, CLOSING) == pytest.approx(0.25, abs=0.03)
    assert kept(BARE_CALL, CLOSING) == kept(CALL, CALL) == 1


def test_without_its_prose_a_turn_keeps_its_calls_and_its_decision_to_answer():
    question = Completion([0], [4, 5], wording=dict.fromkeys((0, 1), Slot("prose")), opening=Opening(0, called=False))
    decision = Completion([0], [4], opening=Opening(0, called=False))
    assert without_prose(rated(1, CALL, question)) == rated(1, CALL, decision)


@pytest.mark.parametrize(
    ("rivals", "share"),
    [
        ([(0, 1)] * 9, 1 / 2),
        ([(1, 2)], 2 / 3),
        ([(1, 1)] * 3, 1 / 4),
        # Beside corrections an up is one rating among the others, and a rare correction still gets half.
        ([(0, 1, True)] * 9, 1 / 10),
        ([(0, 1, True), (1, 1)], 1 / 4),
    ],
)
def test_replay_favours_the_rarer_thumb_and_seldom_trained_ratings(rivals, share):
    rng = Random(0)
    pool = [Replayable("liked", 1, 1), *(Replayable("rival", *rival) for rival in rivals)]
    wins = sum(replay_order(pool, rng)[0] == "liked" for _ in range(4000))
    assert wins / 4000 == pytest.approx(share, abs=0.03)
