"""Which lessons a version is shown."""

import re

from tests.learner.signals.test_lessons import listed, shown
from tests.support.gateway import publish


def test_what_training_left_unlearned_does_not_move_up_when_a_nearer_lesson_retires(start, engine):
    pawl = start(agents={"support": {"lessons": {"raters": "all"}}})
    for request, answer in (("Someone took my wallet today", "Learned."), ("Someone took my bike", "Mistaken.")):
        pawl.rate(pawl.ask(request).id, correction=answer)
    assert len(listed(pawl)) == 2
    pawl.ended(publish(pawl.store))
    (learned,) = [each for each in pawl.store.lessons.of("support") if "Learned" in each.text]
    pawl.store.lessons.retire(learned, "v1")
    listed(pawl)
    assert shown(pawl, engine) == ""
    assert "Mistaken" in shown(pawl, engine, "Someone took my bike")

    pawl.rate(pawl.ask("Someone took my purse").id, correction="Fresh.")
    listed(pawl)
    assert re.findall("Fresh|Mistaken|Learned", shown(pawl, engine)) == ["Fresh"]
