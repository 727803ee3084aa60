"""Made-up tickets for `pawl demo`, under a house rule that no model could guess."""

from itertools import product
from random import Random

from pawl_clients._tickets import Ticket

RULE = {
    "cards": "late cards and cash machines",
    "payments": "exchange rates and new addresses",
    "fraud": "forgotten passwords and double charges",
    "accounts": "refunds and lost phones",
}

# Each topic's last wording is kept for the test, so that the score is for words that were never rated.
_TOPICS = [
    (
        "cards",
        [
            "my new card has not arrived",
            "I am still waiting for my card",
            "the card you posted never came",
            "when will my card be delivered",
        ],
    ),
    (
        "cards",
        [
            "the cash machine gave me no money",
            "the ATM refused my withdrawal",
            "I could not get cash at the ATM",
            "the ATM would not pay out my cash",
        ],
    ),
    (
        "payments",
        [
            "the exchange rate looks wrong",
            "what rate do you use for euros",
            "I got a poor rate on my dollars",
            "how is the exchange rate for yen set",
        ],
    ),
    (
        "payments",
        [
            "I need to change my address",
            "I have moved house",
            "please update where I live",
            "I moved and have a new address",
        ],
    ),
    (
        "fraud",
        [
            "I forgot my password",
            "my passcode no longer works",
            "how do I reset my password",
            "I cannot remember my login password",
        ],
    ),
    (
        "fraud",
        [
            "I was charged twice",
            "the same payment shows two times",
            "there is a duplicate charge",
            "one purchase was billed twice",
        ],
    ),
    (
        "accounts",
        [
            "I want a refund",
            "can I get my money back for an order",
            "please refund my purchase",
            "how do I get an item refunded",
        ],
    ),
    (
        "accounts",
        ["I lost my phone", "my phone was stolen", "I left my mobile on a train", "my phone has gone missing"],
    ),
]
_OPENINGS = ["", "Hello, ", "Hi, ", "Help: ", "Sorry, but "]
_ENDINGS = [".", ". Thanks.", ". Please help.", ". It is urgent."]


def demo_tickets(rng: Random, training: int, testing: int) -> tuple[list[Ticket], list[Ticket]]:
    def draw(wordings: slice, count: int) -> list[Ticket]:
        texts = [
            (opening + wording + ending, desk)
            for desk, topic in _TOPICS
            for opening, wording, ending in product(_OPENINGS, topic[wordings], _ENDINGS)
        ]
        return [Ticket(text[0].upper() + text[1:], desk) for text, desk in rng.sample(texts, count)]

    return draw(slice(-1), training), draw(slice(-1, None), testing)
