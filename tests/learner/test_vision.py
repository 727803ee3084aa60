"""The engine and the learner compute a prompt's images as transformers does, for each family of vision models."""

import json
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from importlib.resources import files
from itertools import cycle
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from _pawl_core import PawlError, Step, decode_image, image_urls
from _pawl_core.chat import render_prompt
from _pawl_core.formats import format_of
from _pawl_core.modeling import ImageProcessor, has_images, read_config
from _pawl_core.models import load_model, load_tokenizer
from _pawl_engine.embedded.sampling import sample
from _pawl_learner.model.policy import Policy
from _pawl_learner.samples.images import with_images
from _pawl_learner.samples.steps import StepConverter
from _pawl_learner.training import checkpoints
from _pawl_learner.types import Completion, UnlearnableError
from tests.engine.served import logprobs, serve, tokens
from tests.support import tiny
from tests.support.gateway import gateway
from tests.support.large import randomised
from tests.support.learning import daemon, learn, rated
from tests.support.serving import eventually
from tests.support.tiny_vision import FAMILIES, build_vision_model, image_part, picture
from tests.support.wire import user

# vLLM 0.32 takes these names as they are. For Qwen-VL and Gemma, it maps "model.language_model." to its own.
_VLLM_BLOCKS = {"idefics3": "model.text_model.layers.", "smolvlm": "model.text_model.layers."}


@pytest.fixture(scope="module")
def models(tmp_path_factory, tiny_models):
    return cache(lambda kind: build_vision_model(tmp_path_factory.mktemp(kind), kind))


def showing(*pictures):
    return user([{"type": "text", "text": "My card"}, *map(image_part, pictures), {"type": "text", "text": "is lost."}])


def policy_of(folder, **settings):
    return Policy(*load_model(str(folder), "cpu"), rank=4, depth=0.5, **settings)


def completion_of(policy, messages, reply):
    step = Step("", "", "", {}, messages, [], prompt_token_ids=reply["prompt_token_ids"])
    return Completion(with_images(step, policy).prompt_token_ids, tokens(reply))


@torch.no_grad()
def learners_logprobs(policy, completions):
    rows = [each.whole().log_softmax(1) for each in policy.logits_of_each(completions)]
    return [own[range(len(own)), each.tokens].tolist() for own, each in zip(rows, completions, strict=True)]


def reference_inputs(folder, kind, messages):
    """By the family's own processor. Only its part for video, which needs torchvision, is left out."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    settings = dict(FAMILIES[kind]["processor"])
    processor_class = getattr(transformers, settings.pop("processor_class"))
    settings |= {"video_processor": None} if "video_processor" in processor_class.get_attributes() else {}
    with (
        patch.object(processor_class, "check_argument_for_proper_class"),
        patch("transformers.models.smolvlm.processing_smolvlm.num2words", str),
    ):
        processor = processor_class(AutoImageProcessor.from_pretrained(folder, backend="pil"), tokenizer, **settings)
    marked = json.loads(json.dumps(messages).replace('"type": "image_url"', '"type": "image"'))
    text = tokenizer.apply_chat_template(marked, add_generation_prompt=True, tokenize=False)
    images = [list(map(decode_image, urls))] if (urls := image_urls(messages)) else None
    return dict(processor(text=[text], images=images, return_tensors="pt"))


@torch.no_grad()
def reference_logprobs(model, inputs, sampled):
    """By one plain forward pass."""
    inputs = {name: each for name, each in inputs.items() if name != "attention_mask"}
    for name in inputs.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.cat([inputs[name], torch.tensor([sampled]) * (name == "input_ids")], dim=1)
    logits = model(**inputs, use_cache=False).logits[0, -len(sampled) - 1 : -1]
    return logits.log_softmax(-1)[range(len(sampled)), sampled].tolist()


@pytest.mark.parametrize("kind", FAMILIES)
def test_engine_learner_and_transformers_agree(kind, models, tmp_path, monkeypatch):
    folder, wide, tall = models(kind), picture(1, (56, 24)), picture(3, (16, 40))
    # The first two have the same placeholders. The third shares an image with the first, and the last has none.
    prompts = [showing(wide), showing(picture(2, wide.size)), showing(wide, tall), user("My card is lost.")]
    policy = randomised(policy_of(folder))
    checkpoints.save(policy, None, tmp_path / "adapter")
    # So that chunks end inside images.
    monkeypatch.setattr("_pawl_engine.embedded.engine._CPU_STEP_TOKENS", 19)
    with serve(folder, dtype="float32") as served, ThreadPoolExecutor() as pool:
        served.load("tuned", tmp_path / "adapter").raise_for_status()
        fields = {
            "model": "tuned",
            "seed": 1,
            "max_tokens": 6,
            "logit_bias": {policy.tower.processor.placeholder: -100},
        }
        replies = list(pool.map(lambda messages: served.ask(messages=messages, **fields), prompts))
        again = served.ask(messages=prompts[1], **fields)

    completions = [completion_of(policy, *each) for each in zip(prompts, replies, strict=True)]
    packed = learners_logprobs(policy, completions)
    policy.cache_frozen_blocks(2**24)
    assert policy.activations
    cached = [learners_logprobs(policy, [each])[0] for each in pickle.loads(pickle.dumps(completions))]
    reference = PeftModel.from_pretrained(tiny.load(folder)[0], tmp_path / "adapter")
    for messages, reply, *learners in zip(prompts, replies, packed, cached, strict=True):
        inputs = reference_inputs(folder, kind, messages)
        assert reply["prompt_token_ids"] == inputs["input_ids"][0].tolist()
        expected = reference_logprobs(reference, inputs, tokens(reply))
        for found in (logprobs(reply), *learners):
            assert found == pytest.approx(expected, abs=1e-3)
        assert learners[0] == pytest.approx(logprobs(reply), abs=1e-3)

    assert replies[0]["prompt_token_ids"] == replies[1]["prompt_token_ids"]
    assert logprobs(replies[0]) != pytest.approx(logprobs(replies[1]), abs=0.01)
    assert logprobs(again) == pytest.approx(logprobs(replies[1]), abs=1e-3)
    if kind != "qwen3_5":  # The engine shares no prefix of a recurrent model's.
        assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == again["usage"]["prompt_tokens"] - 1
    blocks = "base_model.model." + _VLLM_BLOCKS.get(kind, "model.language_model.layers.")
    assert all(name.startswith(blocks) for name in load_file(tmp_path / "adapter/adapter_model.safetensors"))


def test_the_engine_reads_its_tower_only_for_an_image_and_shares_nothing_between_salts(models):
    with serve(models("idefics3"), image_settings={"do_image_splitting": False}) as served:
        served.ask()
        assert not served.engine._tower.is_loaded
        first, other = (served.ask(messages=showing(picture(1)), cache_salt=salt) for salt in "ab")
        assert (other["usage"]["prompt_tokens_details"]["cached_tokens"], len(served.engine._tower._outputs)) == (0, 2)
        assert first["prompt_token_ids"].count(served.engine.tokenizer.image_token_id) == 4
        counted = served.http.post("/tokenize", json=served.body(messages=showing(picture(1)))).json()
        assert counted["tokens"] == first["prompt_token_ids"]


def test_images_are_summarised_away_only_when_they_do_not_fit(models, tmp_path):
    folder = models("qwen2_vl")

    def steps(count):
        history = [*showing(*map(picture, range(count))), {"role": "assistant", "content": "Hello"}, *user("And?")]
        return pawl.store.interactions.get(pawl.ask(history, max_tokens=2).id).steps

    with serve(folder, context_tokens=1024) as served:
        engine = {"model": str(folder), "urls": [str(served.http.base_url)]}
        with gateway(tmp_path, {"engine": engine, "agents": {"support": {}}}) as pawl:
            assert [len(image_urls(each.messages)) for each in steps(14)] == [14]
            *summaries, answer = steps(100)
            assert (bool(summaries), image_urls(answer.messages)) == (True, [])


def test_rounded_weights_read_images_too(models):
    def first_logprobs(dtype):
        with serve(models("gemma3"), dtype=dtype) as served:
            fields = {"max_tokens": 1, "logit_bias": {7: 100}}
            return [logprobs(served.ask(messages=showing(picture(seed)), **fields))[0] for seed in range(2)]

    assert first_logprobs("int8") == pytest.approx(first_logprobs("float32"), abs=0.3)


def test_the_engine_refuses_what_it_cannot_compute_and_fetches_nothing(models, tiny_models):
    def refusal(served, messages, **fields):
        response = served.post(messages=messages, **fields)
        assert response.status_code == 400
        return response.json()["error"]["message"]

    def with_url(url):
        return user([{"type": "image_url", "image_url": {"url": url}}])

    shown = showing(picture(1))
    with serve(models("qwen2_vl"), context_tokens=64) as served:
        assert "data: URL" in refusal(served, with_url(str(served.http.base_url.join("/health"))))
        assert "corrupt" in refusal(served, with_url("data:image/png;base64,AAAA"))
        assert "aspect ratio" in refusal(served, showing(picture(1, (300, 1))))
        assert "maximum context length" in refusal(served, showing(*map(picture, range(5))))
        assert "text and images only" in refusal(served, user([{"type": "input_audio", "input_audio": {}}]))
        assert "engine.image_settings" in refusal(served, shown, mm_processor_kwargs={"max_pixels": 1})
        served.ask(messages=shown)
    with (
        pytest.raises(PawlError, match="has no setting 'tiles'"),
        serve(models("qwen2_vl"), image_settings={"tiles": 1}),
    ):
        pass
    with serve(tiny_models("mistral3")) as served:
        assert "cannot compute a mistral3 model's images exactly" in refusal(served, shown)


def test_the_learner_trains_on_no_image_that_it_cannot_compute_as_the_engine_did(models, tiny_models, tmp_path):
    policy = policy_of(folder := models("idefics3"))
    messages, placeholder = showing(picture(1)), policy.tower.processor.placeholder
    step = Step("", "", "", {}, messages, [], prompt_token_ids=[1, *[placeholder] * 4, 2])
    with pytest.raises(UnlearnableError, match="has 4 tokens for its images, and they take 68; give engine"):
        with_images(step, policy)
    with pytest.raises(UnlearnableError, match="an image that the log does not hold"):
        with_images(replace(step, messages=user("Hi")), policy)
    with pytest.raises(PawlError, match="without its images"):
        policy.logits([Completion(step.prompt_token_ids, [3])])
    with pytest.raises(UnlearnableError, match="cannot compute a mistral3 model's images exactly"):
        with_images(step, policy_of(tiny_models("mistral3")))

    weights = load_file(shutil.copytree(folder, tmp_path / "model") / "model.safetensors")
    damaged = policy_of(tmp_path / "model", image_settings={"do_image_splitting": False})
    (tmp_path / "model/model.safetensors").unlink()
    kept = {name: each for name, each in weights.items() if "connector" not in name}
    save_file(kept, tmp_path / "model/model.safetensors", {"format": "pt"})
    with pytest.raises(UnlearnableError, match="is quantised or incomplete"):
        with_images(step, damaged)


def test_a_template_of_the_processors_that_takes_only_lists_of_parts_is_used(models, tmp_path):
    folder = shutil.copytree(models("idefics3"), tmp_path / "model")
    (folder / "chat_template.jinja").unlink()
    template = (files("trl") / "chat_templates/smolvlm.jinja").read_text()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    tokenizer = load_tokenizer(str(folder))
    images = ImageProcessor(read_config(str(folder)), tokenizer, {"do_image_splitting": False})
    messages = [*user("Hi"), {"role": "assistant", "content": "Yes?"}, *user([image_part(picture(1))])]
    prompt = images.with_placeholders(render_prompt(tokenizer, messages, [], encode_with_images=images.encode))

    image = "<fake_token_around_image><global-img>" + "<image>" * 4 + "<fake_token_around_image>"
    turns = ["<|im_start|>User: Hi", "Assistant: Yes?", f"User:{image}", "Assistant:"]
    assert tokenizer.decode(prompt) == "<end_of_utterance>\n".join(turns)
    assert format_of(tokenizer).sees_images
    assert format_of(tokenizer).write("Yes?", []) == " Yes?<end_of_utterance>"


def test_turns_with_images_are_learned_gated_replayed_after_edits_and_erased(models, tmp_path, trained, monkeypatch):
    folder, encoded, pixels = models("idefics3"), [], ImageProcessor.pixels
    monkeypatch.setattr(ImageProcessor, "pixels", lambda own, url: encoded.append((own, url)) or pixels(own, url))
    # A random model knows no general question, so the gate could check nothing.
    monkeypatch.setattr("_pawl_learner.evaluation.evaluator.right_answers", lambda *_: [1.0])
    every_third = cycle([False, False, True])
    monkeypatch.setattr("_pawl_learner.samples.select.is_held_out", lambda *_: next(every_third))
    asked, settings = {"structured_outputs": {"choice": ["cards", "fraud"]}}, {"do_image_splitting": False}
    urls = [image_part(picture(seed))["image_url"]["url"] for seed in range(6)]

    def images_in(examples):
        return {token.image.url for each in examples for token in each.completions[0].prompt if token < 0}

    with serve(folder, image_settings=settings) as served:
        engine = {"model": str(folder), "urls": [str(served.http.base_url)], "image_settings": settings}
        config = {"engine": engine, "gate": {"rehearsal": 0}, "privacy": {"name_model": ""}}
        with gateway(tmp_path, config | {"agents": {"support": {"system": "Be brief."}}}) as pawl:
            learner = daemon(pawl)
            for seed in range(len(urls)):
                reply = pawl.ask(showing(picture(seed)), user=f"user-{seed}", seed=seed, extra_body=asked)
                pawl.rate(reply.id, *(["up"] if seed % 2 else ["down"]), correction=None if seed % 2 else "cards")
            (run,) = learner.run_once()
            assert run.version == "v1", run.reason
            assert run.metrics["amended"] > 0
            assert all(has_images(each.completions[0].prompt) for each in trained[-1])
            first = images_in(trained[-1])
            assert len(first & set(urls)) == run.metrics["new"] == 4
            own = learner._workers.policy.tower
            # Those that were held out are computed for the gate.
            assert sorted(url for processor, url in encoded if processor is own.processor) == sorted(urls)

        with gateway(tmp_path, config | {"agents": {"support": {"system": "Route every ticket."}}}) as pawl:
            learner = daemon(pawl)
            for number in range(2):
                rated(pawl, "up", f"Ticket {number}", seed=number, extra_body=asked)
            (run,) = learner.run_once()
            vocabulary, own = learner._workers.policy.vocabulary, learner._workers.policy.tower
            assert set() < images_in(trained[-1]) <= first
            assert all("Route every ticket." in vocabulary.decode(each.completions[0].prompt) for each in trained[-1])

            # With no `engine.urls`, the engine has today's settings, so a turn under others is rendered again.
            def converted(**changes):
                today = pawl.config.model_copy(update={"engine": pawl.config.engine.model_copy(update=changes)})
                updater = SimpleNamespace(step=lambda step: step)
                logged = pawl.store.interactions.get(reply.id)
                return StepConverter(today, "support", policy_of(folder), updater).for_this_model(
                    logged, logged.steps[0]
                )

            assert sum(token < 0 for token in converted(urls=[]).prompt_token_ids) == 17 * 4
            with pytest.raises(UnlearnableError, match="has 4 tokens for its images"):
                converted()

            served.ask(**(probe := {"messages": showing(picture(0)), "cache_salt": "probe"}))
            assert all([own._outputs, served.engine._tower._outputs])
            pawl.http.post("/admin/forget", json={"user": "user-0"}).raise_for_status()
            learner._workers.expire_cache(pawl.store.erasure.latest)
            eventually(lambda: not served.engine._tower._outputs)
            assert not own._outputs
            assert served.ask(**probe)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


_PICTURES = """
from contextlib import nullcontext

from pawl_environments import Environment, Task, World
from tests.support.pictures import picture_url, showing

class Pictures(Environment):
    max_tokens = 4

    def tasks(self):
        yield Task("Well?", history=[*showing(picture_url(1)), {"role": "assistant", "content": "Hm."}], split="train")

    def world(self, task, sandboxes):
        # About half of a random model's replies pass.
        return nullcontext(World(verify=lambda episode: len(episode.answer) % 2 == 0))
"""


def test_episodes_with_images_are_practised_and_no_version_keeps_an_image(models, tmp_path, monkeypatch):
    def ending_after_two_tokens(sequence, logits):
        logits = logits.clone()
        logits[served.engine.tokenizer.eos_token_id] += 1000 * (len(sequence.tokens) - sequence.prompt_length > 1)
        return sample(sequence, logits)

    monkeypatch.setattr("_pawl_engine.embedded.engine.sample", ending_after_two_tokens)
    (tmp_path / "pictures.py").write_text(_PICTURES)
    practice = {"recipe": "grpo", "methods": ["success-replay"], "episodes": 32, "group_size": 16}
    with serve(folder := models("qwen3_vl")) as served:
        settings = {
            "engine": {"model": str(folder), "urls": [str(served.http.base_url)]},
            "learner": {"promote": "always"},
            "environments": {"pictures": {"file": "pictures.py"}},
            "agents": {"support": {"practice": practice | {"environments": ["pictures"]}}},
        }
        with gateway(tmp_path, settings) as pawl:
            run = learn(pawl)
    assert (run.version, run.metrics["practice"]["missing"]) == ("v1", {}), run.reason
    saved = torch.load(next(tmp_path.glob("data/adapters/*/optimizer.pt")), weights_only=True)
    assert list(saved["practice"]["successes"].values()) == [[]]
