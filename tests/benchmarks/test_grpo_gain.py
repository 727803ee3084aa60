"""TRL's side of the comparison. If it were set up wrongly, TRL would lose for no fault of its own."""

from types import SimpleNamespace

import pytest
import tomli_w

from _pawl_core.config import load_config
from _pawl_core.models import load_tokenizer
from _pawl_learner.model.vocabulary import Vocabulary
from benchmarks._grpo_gain import reward
from benchmarks._grpo_step import rewards
from benchmarks._jobs import Row
from benchmarks._trl_grpo import TrlGrpo
from tests.support.scripted import call


def test_a_completion_earns_a_reward_only_if_it_is_right_and_finished(tiny_model, tmp_path):
    tokenizer = load_tokenizer(str(tiny_model))
    stop = tokenizer.eos_token_id
    policy = SimpleNamespace(tokenizer=tokenizer, vocabulary=Vocabulary(tokenizer, frozenset({stop}), len(tokenizer)))
    booking = Row(tmp_path, [], [{"function": {"name": "book"}}], {"name": "book", "arguments": {"city": "Oslo"}})
    question = Row(tmp_path, [], [], {"answers": ["Oslo"]})
    for row, replies in [(booking, [call("book", city=c).raw for c in ("Oslo", "Lima")]), (question, ["Oslo", "Lima"])]:
        right, wrong = map(tokenizer.encode, replies)
        assert [reward(policy, row, each) for each in ([*right, stop], [*wrong, stop], right)] == [1, 0, 0]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_trl_samples_from_the_learners_model_and_trains_its_adapter(tiny_model, tmp_path, dtype):
    settings = {"engine": {"model": str(tiny_model)}, "learner": {"dtype": dtype, "device": "cpu"}}
    (tmp_path / "pawl.toml").write_text(tomli_w.dumps(settings))
    peer = TrlGrpo(load_config(tmp_path / "pawl.toml"))
    peer.train([{"prompt": "Hello"}], rewards, 2, 1, max_completion_length=4, learning_rate=0.1)
    assert all(weight.any() for name, weight in peer.policy.weights.items() if "lora_B" in name)
