"""The pure decisions, against numbers worked out on paper."""

import math
from dataclasses import replace
from random import Random
from statistics import fmean

import pytest

from _pawl_control.release import cap_scales, run_weights
from _pawl_control.release.canary_rules import Action, Span, Trial, has_slipped, judge_canary, judge_challenge
from _pawl_control.release.guardrails import Reading, guardrails_of
from _pawl_control.release.rater_caps import arm_of, arms_of, errors_of, summed
from _pawl_control.release.statistics import Arm, Arms, Tally, effective_count
from _pawl_core.config import GateConfig, GuardrailsConfig, RatersConfig
from _pawl_store import TrafficRow, Trust
from benchmarks._canaries import Crowd, Regulars, Strangers, canary
from benchmarks.gate import decision
from tests.support.records import rating

ANYONE, GATE = Trust(None, {}, []), GateConfig()


def strangers(ups, downs):
    return summed([Arm.of_rater(1, 1)] * ups + [Arm.of_rater(1, 0)] * downs)


def rater(own, live):
    """Takes the conversations that they liked and disliked on each side."""
    return Arms.of_rater(*(Tally(ups + downs, ups + downs, ups) for ups, downs in (own, live)))


def verdict(raters):
    return judge_canary(Trial(Arms.summed(raters), Arms()), GATE).action


def action(own, live, judge=judge_canary, errors=None, **facts):
    return judge(Trial(Arms(strangers(*own), strangers(*live)), errors or Arms(), **facts), GATE).action


def test_the_interval():
    # Scatter: 25 + 84, and 2 imagined, over 506. The variance is that times 1/100 + 1/400.
    gap = Arms(strangers(50, 50), strangers(280, 120)).gap(alpha=0.05)
    assert (gap.value, gap.error**2) == pytest.approx((-0.2, 0.0027421), abs=1e-7)
    # The ratio is 0.01 / 0.0027421 = 3.6468, so the radius is the root of 0.0027421 * 1.27421 * (1.5362 + 5.9915).
    assert (gap.low, gap.high) == pytest.approx((-0.3622, -0.0378), abs=1e-4)


def test_raters_count_and_not_clicks():
    assert [effective_count(count) for count in (1, 6, 10**9)] == pytest.approx([1, 3, 5])
    angry = summed([strangers(21, 9), Arm.of_rater(10_000, 0)])
    assert angry.mean == pytest.approx(21 / 35, abs=1e-3)
    assert Arms(angry, strangers(280, 120)).gap(0.05).high > 0
    assert Arms(summed([Arm.of_rater(500, 0)] * 2), strangers(280, 120)).gap(0.05) is None


def test_three_raters_are_enough_even_if_they_are_slightly_doubted():
    def standing(trust):
        raters = [Arms.of_rater(Tally(1, 1, 1), Tally(1, 1, 0), trust)] * 3
        return judge_canary(Trial(Arms.summed(raters), Arms()), GATE).reason

    assert standing(0.97).startswith("its approval is 100% in 3 ratings from 3 raters, against 0%")
    assert "too few to compare, since each needs 3 raters of full weight" in standing(0.7)


def test_many_who_rate_one_reply_count_as_one():
    pile = [rating("i", str(number), 0) for number in range(50)]
    assert arm_of([*pile, rating("j", "other", 1)], ANYONE, RatersConfig()).mean == pytest.approx(0.5)


def test_each_rater_is_compared_with_themself():
    # Each has 41 conversations, which are worth 41 / (1 + 40 / 40) = 20.5, times 10/41 * 31/41 for the split: 3.7805.
    gaps = [2 / 10 - 12 / 31, 5 / 10 - 22 / 31, 8 / 10 - 31 / 31]
    gap = Arms.summed([rater((2, 8), (12, 19)), rater((5, 5), (22, 9)), rater((8, 2), (31, 0))]).gap(0.05)
    assert gap.value == pytest.approx(fmean(gaps))
    # Their gaps have a scatter of 0.0002567. With the prior: (3 * 3.7805² * 0.0002567 + 2 * 11.3415) / 10 / 11.3415².
    assert gap.error**2 == pytest.approx(0.017643, abs=1e-6)


def test_the_harshness_of_busy_raters_is_no_difference_between_versions():
    busy, casual = [rater((0, 20), (0, 80))] * 30, [rater((1, 0), (0, 0))] * 40 + [rater((0, 0), (1, 0))] * 160
    arms = Arms.summed(busy + casual)
    assert (arms.gap(0.05).value, arms.canary.mean) == pytest.approx((0, arms.live.mean))


def test_a_conversation_counts_once_however_long():
    def talk(name, user, approvals):
        return [replace(rating(f"{name} {n}", user, each), conversation=name) for n, each in enumerate(approvals)]

    own = talk("long", "ann", [0] * 50) + talk("short", "ann", [1])
    arms = arms_of(own, talk("other", "ann", [1, 0]), ANYONE, RatersConfig())
    assert (arms.canary.size, arms.canary.mean, arms.live.mean) == (51, 0.5, 0.5)
    replies = [TrafficRow("v", ("k", "ann"), bool(each.approval), 1, 1, frozenset(), each.conversation) for each in own]
    assert errors_of(replies, []).canary.mean == 0.5


def test_one_user_can_neither_promote_a_version_nor_shield_it():
    fans = [rater((own, 0), (0, live)) for own in (1, 30, 10_000) for live in (0, 1, 30, 10_000)]
    for others in range(12):
        for each in (rater((1, 0), (1, 0)), rater((0, 1), (0, 0)), rater((7, 3), (28, 12)), rater((1, 1), (4, 4))):
            assert {verdict([fan, *[each] * others]) for fan in fans} == {Action.WAIT}
    assert {verdict([fan, *[rater((10, 10), (56, 24))] * 19]) for fan in fans} == {Action.ROLL_BACK}
    assert verdict([rater((0, 10_000), (10_000, 0))]) is Action.WAIT


@pytest.mark.parametrize("before_upgrade", [0, 300])
def test_an_equal_version_is_seldom_decided_whoever_rates_and_however_often_it_is_looked_at(before_upgrade):
    """Raters differ in harshness, in taste and in how much they rate. Earlier, a user stayed on one side."""
    rng, misses = Random(0), 0
    for _ in range(60):
        size = rng.choice([1, 3, 8, 20, 300])
        rates, tastes = sorted(rng.uniform(0.3, 0.8) for _ in range(size)), [rng.random() < 0.2 for _ in range(size)]
        sides, ratings, gaps = [rng.random() < 0.2 for _ in range(size)], Regulars(size), []
        for number, who in enumerate(rng.choices(range(size), [1 / (1 + n) for n in range(size)], k=900)):
            is_early = number < before_upgrade
            tries_it = sides[who] if is_early else rng.random() < 0.2
            taste = tries_it * (0.16 if tastes[who] else -0.04)
            ratings.add(who, tries_it, rng.random() < rates[who] + taste - 0.2 * is_early)
            gaps.append(ratings.arms().gap(0.05) if tries_it else None)
        misses += any(gap and not gap.low < 0 < gap.high for gap in gaps)
    assert misses <= 3


@pytest.mark.parametrize("raters", [None, 7])
def test_the_benchmark_adds_ratings_up_as_the_product_does(raters):
    rng, simulated, sides = Random(0), Regulars(raters) if raters else Strangers(), ([], [])
    for number in range(100):
        who, tries_it, up = rng.randrange(raters or 1), rng.random() < 0.3, rng.random() < 0.7
        simulated.add(who, tries_it, up)
        sides[not tries_it].append(rating(str(number), raters and str(who), up))
        if number % 3 == 0:
            assert sum(simulated.arms(), ()) == pytest.approx(sum(arms_of(*sides, ANYONE, RatersConfig()), ()))


@pytest.mark.parametrize(("crowd", "caught", "promoted"), [(None, 0.95, 0.9), (Crowd(20), 0.85, 0.75)])
def test_simulated_canaries_are_decided_rightly(crowd, caught, promoted):
    rng = Random(0)

    def share(effect, limit, wanted):
        return fmean(decision(canary(rng, effect, limit, crowd)).action is wanted for _ in range(40))

    assert share(-0.2, 200, Action.ROLL_BACK) >= caught
    assert share(0.1, 500, Action.PROMOTE) >= promoted
    assert share(0, 300, Action.ROLL_BACK) <= 0.05


def test_with_few_ratings_the_offline_gate_decides_unless_they_speak_against_it():
    assert action((2, 1), (7, 3)) is Action.WAIT
    assert action((2, 1), (7, 3), quiet=True) is action((2, 1), (7, 3), favoured=True) is Action.WAIT
    assert action((2, 1), (7, 3), quiet=True, favoured=True) is Action.PROMOTE
    assert action((1, 5), (7, 3), quiet=True, favoured=True) is Action.WAIT
    assert action((2, 1), (7, 3), quiet=True, favoured=True, guardrails=[Reading("open", "")]) is Action.WAIT


def test_an_undecided_canary_gives_way_only_to_a_successor_and_after_its_turn():
    assert action((350, 150), (1400, 600)) is action((35, 15), (140, 60), successor=True) is Action.WAIT
    assert action((350, 150), (1400, 600), successor=True) is Action.GIVE_WAY
    assert action((35, 15), (140, 60), successor=True, days=7) is Action.GIVE_WAY
    assert action((365, 135), (1400, 600), successor=True) is Action.WAIT  # It is ahead.


def test_errors_and_guardrails_outweigh_thumbs():
    liked = (200, 0), (560, 240)
    assert action(*liked) is Action.PROMOTE
    assert action(*liked, errors=Arms(strangers(40, 160), strangers(8, 792))) is Action.ROLL_BACK
    assert action(*liked, guardrails=[Reading("broken", "")]) is Action.ROLL_BACK
    assert action(*liked, guardrails=[Reading("open", "")]) is Action.WAIT


def test_a_slip_is_grounds_for_a_challenge_which_the_earlier_version_must_win():
    best = Span("v1", strangers(800, 200))
    assert has_slipped(strangers(790, 210), best) is None
    assert has_slipped(strangers(680, 320), best) == "approval has fallen to 68%, from 80% under v1"
    assert action((400, 100), (340, 160), judge_challenge) is Action.PROMOTE
    assert action((340, 160), (340, 160), judge_challenge) is Action.GIVE_WAY


@pytest.mark.parametrize(
    ("own", "live", "status"),
    [
        ((29, 29), (0, 100), "open"),
        ((30, 30), (0, 100), "broken"),
        ((2, 100), (0, 100), "kept"),
        ((11, 100), (0, 100), "open"),
        ((30, 300), (0, 100), "kept"),
        ((30, 100), (50, 100), "kept"),  # It is a step back towards the limit.
        ((80, 100), (50, 100), "broken"),
    ],
)
def test_a_guardrail(own, live, status):
    def replies(calls, count):
        return [TrafficRow("v", ("k", "u"), False, 1, 1, frozenset(["refund"] * (n < calls))) for n in range(count)]

    (guardrail,) = guardrails_of(GuardrailsConfig(max_call_rate={"refund": 0.1}))
    assert guardrail.read(replies(*own), replies(*live)).status == status


def test_each_kind_of_guardrail_reads_its_own_figure():
    limits = GuardrailsConfig(min_call_rate={"lookup": 0.5}, max_error_rate=0.1, max_seconds=2, max_tokens=50)
    good, bad = TrafficRow("v", (), False, 1, 40, frozenset(["lookup"])), TrafficRow("v", (), True, 3, 60, frozenset())
    for reply, status in [(good, "kept"), (bad, "broken")]:
        assert [each.read([reply] * 30, [good] * 30).status for each in guardrails_of(limits)] == [status] * 4


def test_a_cap_is_a_share_of_what_results():
    # 20 raters with 9 each are 180, and a tenth of the whole is then 20.
    assert cap_scales({"loud": 250} | dict.fromkeys(range(20), 9), 0.1) == {"loud": 0.08} | dict.fromkeys(range(20), 1)
    assert cap_scales({"alone": 250}, 0.1) == {"alone": 1}
    rng = Random(0)
    for _ in range(200):
        weights = {who: 70 * math.exp(rng.uniform(0, 6)) for who in range(rng.randint(2, 30))}
        capped = [weights[who] * scale for who, scale in cap_scales(weights, 0.1).items()]
        assert max(capped) / sum(capped) <= max(0.1, 1.5 / len(weights)) + 1e-9


@pytest.mark.parametrize("count", [32, 64, 256])
def test_equally_busy_raters_are_hardly_ever_capped_by_chance(count):
    rng, lost = Random(0), 0
    for _ in range(300):
        run = [rating(str(number), f"user {rng.randrange(20)}", 1) for number in range(count)]
        lost += count - sum(run_weights(run, ANYONE, RatersConfig()).values())
    assert lost / 300 < 0.01


def test_a_loud_rater_keeps_what_an_ordinary_one_might_have_had():
    # The others have 4 each, so chance allows 4 + 4 * 2 + 1.
    run = [rating(f"{user} {number}", str(user), 1) for user in range(20) for number in range(4 if user else 130)]
    assert run_weights(run, ANYONE, RatersConfig())["0 0"] == pytest.approx(13 / 130)


def test_one_key_with_no_users_is_not_capped_and_a_loud_key_is():
    app = [rating(str(number), None, 1) for number in range(100)]
    assert set(run_weights(app, ANYONE, RatersConfig()).values()) == {1}
    loud = [rating(f"x{number}", f"alias {number}", 0, key="other") for number in range(900)]
    weights = run_weights(app + loud, ANYONE, RatersConfig())
    assert (weights["0"], weights["x0"]) == pytest.approx((1, 1 / 3))
    assert arm_of(app + loud, ANYONE, RatersConfig()).mean == pytest.approx(0.25)
    live = [rating(f"live {number}", None, 1) for number in range(900)]
    assert arms_of(app + loud, live, ANYONE, RatersConfig()).canary.mean == pytest.approx(0.25)
