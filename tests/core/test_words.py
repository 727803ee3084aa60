from random import Random

import pytest

from _pawl_core import mentions, plain_words, words_and_punctuation, words_of
from _pawl_core.chat import has_word
from _pawl_core.privacy import words_in


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("It is 4.", "4"),
        ("(4)", "4"),
        ("14, or 4", "4"),
        ("\N{HEAVY CHECK MARK}\N{VARIATION SELECTOR-16}4", "4"),
        ("to NEW\nYORK", "New York"),
        ("答案是42。", "42"),
        ("我在北京工作", "北京"),
        ("数量は3個です", "3 個"),
        ("수도는 서울입니다", "서울"),
        ("อยู่ที่กรุงเทพครับ", "กรุงเทพ"),
        ("यह राम है", "राम"),
        ("合計は１２００円です", "1200円"),
        ("İstanbul'da", "istanbul"),
        ("YAZICI", "yazıcı"),
        ("الطَّابِعَة", "الطابعة"),
        ("إجازة", "اجازة"),
        ("ﾊﾟｿｺﾝです", "パソコン"),
        ("\u095bरूरी", "\u091c\u093cरूरी"),
    ],
)
def test_an_answer_is_found_in_any_script(text, wanted):
    assert mentions(text, wanted)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        *((text, "4") for text in ["14", "4.5", "4,000", "-4", "1.4", "答案是42", "x_4"]),
        ("我在南京工作", "北京"),
        ("यह रामायण है", "राम"),
        ("किताब", "ताब"),
        ("1，200円です", "200円"),
        ("ที่", "ท"),
    ],
)
def test_a_part_of_a_word_or_number_is_no_answer(text, wanted):
    assert not mentions(text, wanted)


def test_words_keep_their_marks_and_unspaced_letters_stand_alone():
    text = "Card_lost: किताब, 订单A7。"
    assert words_of(text) == ["card_lost", "किताब", "订", "单", "a7"]
    assert plain_words(text) == ["card", "lost", "किताब", "订", "单", "a7"]
    assert words_and_punctuation(text) == ["Card_lost", ":", "किताब", ",", "订", "单", "A7", "。"]
    assert has_word("请转到退款部门", "退款")
    assert not has_word("请转到退货部门", "退款")


def test_a_persons_words_are_whole_runs_but_end_where_the_script_does():
    assert words_in("我是Ann订单12345・张伟") == {"我是", "ann", "订单", "12345", "张伟"}


def test_a_text_mentions_each_of_its_words():
    rng = Random(0)
    for _ in range(300):
        text = "".join(rng.choices([*"ab_ !北京の", "กี่", "कि", "ता"], k=12))
        assert all(mentions(text, word) for word in words_of(text)), text
