"""Made-up tickets for `pawl demo`, under a house rule that the agent is never told."""

from itertools import product
from random import Random

from pawl_clients._tickets import Ticket

RULE = {"accounts": "forgotten passwords", "fraud": "new addresses", "cards": "late cards", "payments": "refunds"}

_WORDINGS = {
    "accounts": [
        "I forgot my password",
        "my passcode no longer works",
        "how do I reset my password",
        "I am locked out of the app",
        "my password is rejected",
        "I need a new login code",
        "I cannot remember my password",
        "the app refuses my passcode",
    ],
    "fraud": [
        "I need to change my address",
        "I have moved house",
        "please update where I live",
        "my postcode is out of date",
        "you have my old address",
        "we are moving to a new flat",
        "I moved and have a new address",
        "my home address is different now",
    ],
    "cards": [
        "my new card has not arrived",
        "I am still waiting for my card",
        "the card you posted never came",
        "where is the card I ordered",
        "can I track my card",
        "my card is two weeks late",
        "when will my card be delivered",
        "no card has come in the post",
    ],
    "payments": [
        "I want a refund",
        "can I get my money back for an order",
        "please refund my purchase",
        "I returned an item and want repaying",
        "the shop owes me a refund",
        "I would like to undo a purchase",
        "how do I get an item refunded",
        "give me my money back for these shoes",
    ],
}
# The last wordings are kept for the test, so that the score is for words that were never rated.
_UNSEEN = 2
_OPENINGS = ["", "Hello, ", "Hi, ", "Help: ", "Sorry, but "]
_ENDINGS = [".", ". Thanks.", ". Please help.", ". It is urgent."]


def demo_tickets(rng: Random, training: int, testing: int) -> tuple[list[Ticket], list[Ticket]]:
    def draw(wordings: slice, count: int) -> list[Ticket]:
        texts = [
            (opening + wording + ending, desk)
            for desk, topic in _WORDINGS.items()
            for opening, wording, ending in product(_OPENINGS, topic[wordings], _ENDINGS)
        ]
        return [Ticket(text[0].upper() + text[1:], desk) for text, desk in rng.sample(texts, count)]

    return draw(slice(-_UNSEEN), training), draw(slice(-_UNSEEN, None), testing)
