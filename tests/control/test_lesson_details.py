"""What a reader is shown of a lesson's call."""

import pytest

from _pawl_control.lessons.details import Recipient, limit_of
from _pawl_core import Lesson
from _pawl_core.privacy import possible_names

ASKS = ", and take to from the request"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ('call send with {"by":"post"}', 'call send with {"by":"post"}'),
        ('call send with {"to":"Zelda","by":"post"}', 'call send with {"by": "post"}' + ASKS),
        ('call send with {"to":{"order":4711}}', "call send with {}" + ASKS),
        ('call send with {"to":"[private]"}', "call send with {}" + ASKS),
        ('call find with {}, then call send with {"to":"Zelda"}', "call find with {}, then call send with {}" + ASKS),
        ('call send with {"to":Zelda', 'call send with {"to":[private]'),
    ],
)
def test_an_argument_with_another_users_words_is_named_and_not_masked(text, shown):
    lesson = Lesson("id", "support", 0, 0, "Send it", text, "interaction", details="zelda 4711")
    assert Recipient("Send it by post").shown(lesson).text == shown


@pytest.mark.parametrize(("name", "readers"), [("मोनू", "मोना"), ("சீதா", "சாதி"), ("Mu\u0308ller", "Mu ller")])
def test_a_name_with_combining_marks_is_one_word(name, readers):
    text = f'call send with {{"to":"{name}"}}'
    lesson = Lesson("id", "support", 0, 0, f"Send it to {name}", text, "interaction")
    shown = Recipient(f"Send it to {readers}").shown(lesson)
    assert (shown.request, shown.text) == ("Send it to …", "call send with {}" + ASKS)
    assert possible_names(f"Send it to {name}") == {name.casefold()}


def test_a_comment_that_is_all_hidden_is_not_sent_and_the_operator_is_told():
    lesson = Lesson("id", "support", 0, 0, "Hi", 'a reviewer said "もっと短く"', "interaction", details="もっと短く")
    assert Recipient("Hi").shown(lesson) is None
    assert limit_of(lesson) == "whole only for prompts that have these words, unless you edit it: もっと短く"
