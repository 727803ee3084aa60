"""From rewards to the adapter's gradient, beside TRL's GRPOTrainer on the same model and tokens."""

from collections import Counter
from dataclasses import replace
from random import Random

import pytest
import torch
from datasets import Dataset
from torch.nn.utils import parameters_to_vector
from torch.nn.utils.rnn import pad_sequence
from trl import GRPOConfig, GRPOTrainer

from _pawl_core.models import load_model
from _pawl_learner.model.policy import Policy
from _pawl_learner.rl.aggregation import FIXED_LENGTH
from _pawl_learner.rl.recipes import EPISODE_WEIGHT, RECIPES, samples_of, with_old_logprobs
from _pawl_learner.rl.trajectories import Trajectory
from _pawl_learner.training.gradients import summed_gradient
from _pawl_learner.types import Completion

IN_TRL = {
    "grpo": {"loss_type": "grpo"},
    "dr-grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "lite-ppo": {"loss_type": "bnpo", "scale_rewards": "batch"},
    "cispo": {"loss_type": "cispo", "epsilon_high": 6, "scale_rewards": "batch"},
}
REWARDS = [1, 0, 0.25, 0, 1, 1]
# Both groups have as many tokens, since TRL averages CISPO over the batch, and Pawl, like ScaleRL, over each task.
LENGTHS = [3, 9, 6, 8, 8, 2]


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize("recipe", IN_TRL)
def test_the_loss_and_its_gradient_are_trls(recipe, tiny_model, tmp_path):
    policy, rng = Policy(*load_model(str(tiny_model), "cpu"), rank=4, depth=1), Random(0)
    replies = [Completion([5, 6 + at // 3, 9], rng.choices(range(200), k=length)) for at, length in enumerate(LENGTHS)]
    episodes = [
        Trajectory([r], [0.0] * len(r.tokens), each, each == 1) for r, each in zip(replies, REWARDS, strict=True)
    ]
    samples = samples_of(RECIPES[recipe], [episodes[:3], episodes[3:]], Counter())
    # An old policy far enough off to be clipped and capped, and a stale one that sampled.
    for number, sample in enumerate(with_old_logprobs(policy, samples)):
        old = [each + rng.gauss(0, 1.2) for each in sample.objective.old_logprobs]
        behaviour = [each + rng.gauss(0, 0.5) for each in old]
        objective = replace(sample.objective, old_logprobs=old, behaviour_logprobs=behaviour)
        samples[number] = replace(sample, objective=objective)
    loss, gradient = (each / (EPISODE_WEIGHT * len(samples)) for each in summed_gradient(policy, samples))

    policy.model.set_attn_implementation("sdpa")
    peer = trl_trainer(policy, replies, IN_TRL[recipe], tmp_path)
    inputs = peer._generate_and_score_completions([{"prompt": str(at // 3)} for at in range(6)])
    for key, name in {"old_per_token_logps": "old_logprobs", "sampling_per_token_logps": "behaviour_logprobs"}.items():
        inputs[key] = pad_sequence([torch.tensor(getattr(each.objective, name)) for each in samples], batch_first=True)
    peer.use_vllm = True  # Only then does it apply importance weights.
    expected = peer._compute_loss(policy.model, inputs)

    assert loss == pytest.approx(expected.item(), rel=1e-4)
    assert gradient.norm() > 1e-3
    expected_gradient = parameters_to_vector(torch.autograd.grad(expected, list(policy.weights.values())))
    torch.testing.assert_close(gradient, expected_gradient, rtol=1e-3, atol=1e-5 * gradient.abs().max().item())


def trl_trainer(policy, replies, settings, folder):
    def rollouts(prompts, trainer):
        completions = [reply.tokens for reply in replies]
        return {"prompt_ids": [reply.prompt for reply in replies], "completion_ids": completions, "logprobs": None}

    config = GRPOConfig(
        folder,
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        report_to="none",
        num_generations=3,
        per_device_train_batch_size=6,
        per_device_eval_batch_size=6,
        max_completion_length=FIXED_LENGTH,
        vllm_importance_sampling_mode="token_truncate",
        vllm_importance_sampling_clip_max=1.0,
        **settings,
    )
    prompts = Dataset.from_dict({"prompt": ["0", "1"]})
    peer = GRPOTrainer(
        policy.model, lambda **_: REWARDS, config, prompts, processing_class=policy.tokenizer, rollout_func=rollouts
    )
    peer.model.eval()
    return peer
