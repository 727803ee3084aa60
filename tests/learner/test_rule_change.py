"""A rule that changes with nobody telling Pawl."""

from random import Random

import pytest

from _pawl_learner.samples.rule_change import count_since_a_fall
from _pawl_store import Rating
from tests.support.learning import learn, rated
from tests.support.scripted import call
from tests.support.wire import ROUTE


def thumbs(rng, *periods, users=20):
    """Each period is a count and a rate of approval, the earliest first. The ratings are the latest first."""
    rates = [rate for count, rate in periods for _ in range(count)]
    fields = [(f"u{rng.randrange(users)}", float(rng.random() < rate), str(rng.random())) for rate in rates]
    return [Rating(each[2], 0, "key", *each, "v1", "", False, False, None, None) for each in reversed(fields)]


@pytest.mark.parametrize("seed", range(3))
def test_only_a_sharp_fall_among_several_raters_is_a_change(pawl, seed):
    rng, rules = Random(seed), (pawl.store.raters.trust("support"), pawl.config.raters)
    assert count_since_a_fall(thumbs(rng, (1000, 0.5), users=1000), *rules) == 0
    assert count_since_a_fall(thumbs(rng, (200, 0.2), (200, 0.8)), *rules) == 0
    assert count_since_a_fall(thumbs(rng, (64, 0), users=1) + thumbs(rng, (200, 0.9)), *rules) == 0
    recovered = thumbs(rng, (300, 0.85), (100, 0.1), (100, 0.8), users=200)
    assert count_since_a_fall(recovered, *rules) == pytest.approx(200, abs=8)


def test_after_a_fall_only_the_earlier_ratings_that_later_ones_confirm_are_replayed(start, engine):
    pawl = start(replay=64)

    def routed(ticket, desk, rating, count):
        engine.will(*[call("route_ticket", desk=desk)] * count)
        return {rated(pawl, rating, ticket, tools=[ROUTE]) for _ in range(count)}

    moved, unmoved = routed("My card is lost.", "cards", "up", 28), routed("Someone stole money.", "fraud", "up", 4)
    learn(pawl)
    later = routed("My card is lost.", "cards", "down", 28) | routed("Someone stole money.", "fraud", "up", 4)
    run = learn(pawl)
    assert set(pawl.admin("/agents/support/versions/v2")["trained_on"]) - later == unmoved
    assert {pawl.record(each)["learning"]["versions"][-1] for each in moved} == {"v1"}
    assert run.metrics["since_rule_change"] == 32
