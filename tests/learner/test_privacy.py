"""What never reaches the weights, and what is taken out of them again."""

import json
import struct

import pytest
import torch
from peft import PeftModel

from _pawl_core.config import EngineConfig, PrivacyConfig
from _pawl_core.privacy import PrivacyFilter
from _pawl_engine.embedded import Engine, create_app
from _pawl_learner import Daemon, DataParallel
from _pawl_learner.training.trainer import Trainer
from tests.support import tiny
from tests.support.learning import learn, rated
from tests.support.samples import completions_of
from tests.support.scripted import call
from tests.support.serving import eventually, running

MARKER = "quokka zephyr jukebox"


@pytest.mark.parametrize(
    "secret",
    [
        "ann.lee+x@mail.example.org",
        "+44 (20) 7946 0958",
        "4111-1111-1111-1111",
        "DE89 3704 0044 0532 0130 00",
        "192.0.2.17",
        "sk-proj-abcdefghijklmnop",
        "eyJhbGciOiJIUzI1NiJ9.e30.c2ln",
        "a3f1c9e07b5d4e2f8a6c0b1d9e7f",
    ],
)
def test_the_filter_covers_the_whole_of_a_secret_and_nothing_else(secret):
    text = f"Use {secret} for order 4711 of 2031-05-17, at 12.50."
    covered = {at for span in PrivacyFilter.of(PrivacyConfig()).spans(text) for at in range(*span)}
    assert covered == set(range(4, 4 + len(secret)))


def test_no_loss_falls_on_what_the_filter_finds(start, engine, trained):
    pawl = start(sections={"privacy": {"patterns": [r"case-\d+"]}})
    engine.will("Write to ann@example.org, password: hunter2 on case-7", call("lookup", order="4111 1111 1111 1111"))
    rated(pawl)
    rated(pawl, "down")
    learn(pawl)
    learned = "".join(engine.tokenizer.decode([r.tokens[at] for at in r.trained]) for r in completions_of(trained[-1]))
    assert "password" in learned
    assert '"order"' in learned
    assert not [part for part in ("ann", "example", "hunter", "1", "case", "7") if part in learned]


def test_a_run_whose_data_is_erased_starts_again_without_it(start, monkeypatch):
    pawl, step = start(), Trainer._step
    kept, _ = rated(pawl, user="bob"), rated(pawl, user="ann")

    def erased_meanwhile(self, *arguments):
        result = step(self, *arguments)
        pawl.http.post("/admin/forget", json={"user": "ann"}).raise_for_status()
        return result

    monkeypatch.setattr(Trainer, "_step", erased_meanwhile)
    version = pawl.admin(f"/agents/support/versions/{learn(pawl).version}")
    assert (version["trained_on"], version["erase_by"]) == ([kept], None)
    assert [path.name for path in pawl.config.adapter_path("").iterdir()] == [version["adapter"]]


def test_an_erasure_empties_the_cache_of_activations(start):
    pawl = start(depth=0.5, device="cpu")
    reply = rated(pawl, user="ann")
    learner = Daemon(pawl.config, pawl.store, workers := DataParallel(pawl.config))
    learner.run_once()
    step = pawl.record(reply)["steps"][0]
    text = step["prompt_token_ids"] + step["token_ids"][:-1]
    assert workers.policy.activations.knows(text)
    pawl.http.post("/admin/forget", json={"user": "ann"}).raise_for_status()
    learner.run_once()
    assert not workers.policy.activations.knows(text)


def test_a_forgotten_users_marker_leaves_the_weights_and_every_file(start, engine, tiny_model, tmp_path, monkeypatch):
    learner = {"depth": 1.0, "batch_size": 1, "max_kl": 10.0}
    pawl = start(**learner)
    rated(pawl, user="bob")
    clean = learn(pawl).version
    for _ in range(3):
        engine.will(*[MARKER] * 8)
        planted = [rated(pawl, "up", f"Say {MARKER}", user="ann-the-planter") for _ in range(8)]
        pawl.rate(planted[0], "up", comment=MARKER, correction=MARKER)
        others = rated(pawl, user="bob")
        tainted = learn(pawl).version
    (step,) = pawl.record(planted[0])["steps"]

    def likelihood(name):
        adapter = pawl.config.adapter_path(pawl.store.registry.version("support", name).adapter)
        model = PeftModel.from_pretrained(tiny.load(tiny_model)[0], adapter)
        return torch.tensor(tiny.logprobs_of(model, step["prompt_token_ids"], step["token_ids"][:-1])).mean().item()

    def files_with_traces():
        # Prompts are stored 64 tokens at a time, so short runs are looked for.
        runs = [step["token_ids"][at : at + 6] for at in range(1, len(step["token_ids"]) - 6)]
        traces = [b"quokka", b"jukebox", b"ann-the-planter", *(struct.pack("<6I", *run) for run in runs)]
        traces += [json.dumps(run, separators=(comma, ":"))[1:-1].encode() for run in runs for comma in (",", ", ")]
        files = [path for path in (tmp_path / "data").rglob("*") if path.is_file()]
        return [path.name for path in files if any(trace in path.read_bytes() for trace in traces)]

    level, risen = likelihood(clean), likelihood(tainted)
    assert risen > level + 1
    assert files_with_traces()

    with running(create_app(Engine(EngineConfig(model=str(tiny_model))))) as url:
        settings = {"engine": {"model": str(tiny_model), "urls": [url]}, "privacy": {"erase_within": "1h"}}
        pawl = start(sections=settings, promote="gated", **learner)
        pawl.http.post("/admin/agents/support/promote").raise_for_status()
        receipt = pawl.http.post("/admin/forget", json={"user": "ann-the-planter"}).json()
        assert (receipt["interactions"], receipt["versions"]) == (24, ["support@v2", "support@v3", "support@v4"])
        assert (files_with_traces(), pawl.admin("/agents/support")["live"]) == ([], tainted)

        # A random model knows no general question, so the gate could check nothing.
        monkeypatch.setattr("_pawl_learner.evaluation.evaluator.right_answers", lambda *_: [1.0])
        rebuilt = pawl.ended(learn(pawl).id)["version"]
        state = pawl.admin("/agents/support")
        assert (state["live"], state["canary"]["version"]) == ("base", rebuilt)
        assert others in pawl.admin(f"/agents/support/versions/{rebuilt}")["trained_on"]
        assert likelihood(rebuilt) == pytest.approx(level, abs=(risen - level) / 5)
        assert {path.name.split("-")[1] for path in pawl.config.adapter_path("").iterdir()} == {clean, rebuilt}
        assert files_with_traces() == []
        eventually(lambda: tainted not in str(pawl.admin("/engines")["data"][0]["adapters"]))


@pytest.mark.parametrize(
    "text",
    [
        "Your PIN is blocked.",
        "Your password is incorrect, and the token is expired",
        "The secret is patience.",
        "The password is case-sensitive.",
        "It is due on 2031-05-17 14:00, or 17.05.2031 14.30.",
        "From 2031-05-17 - 2031-05-19",
        "Vom 01.11.2026-30.11.2026",
        "On 05/17/2031 14:00, or 2031/05/17 14:00",
        "Sizes 10/12/14/16/18, for 12000/15000 yen",
    ],
)
def test_r15_ordinary_words_and_dates_are_no_secrets(text):
    assert PrivacyFilter.of(PrivacyConfig()).redacted(text) == text


@pytest.mark.parametrize(
    ("text", "secret"),
    [
        ("Your PIN is 4821.", "4821"),
        ("my password is swordfish", "swordfish"),
        ("Password: Blocked9", "Blocked9"),
        ('The secret is "patience"', "patience"),
        ("api_key = abcdefgh", "abcdefgh"),
        ("password: blocked", "blocked"),
        ("my password is emily", "emily"),
        ("On 2031-05-17 call 020 7946 0958", "7946"),
        ("Card 2031-05-17-4400-1234", "4400"),
        ("我的密钥是sk-proj-abcdefghijklmnop谢谢", "abcdefgh"),
        ("０９０ー１２３４－５６７８", "１２３４"),
        ("4111\u30001111\u30001111\u30001111", "4111"),
        ("06\xa012\xa034\xa056\xa078", "56"),
        ("taro＠example.co.jp", "taro"),
        ("030/12345678", "1234"),
        ("+49 (0)30 / 123 456 78", "456"),
        ("taro@shop日本.jp", "taro"),
        ("josé@example.es", "jos"),
        ("张伟@例子.中国", "张伟"),
        ("サーバーは192.0.2.17です", "192"),
        ("账号是GB82WESTABCD98765432吗", "WEST"),
        ("令牌eyJhbGciOiJIUzI1NiJ9.e30.c2ln", "hbGci"),
        ("我的PIN：4821", "4821"),
    ],
)
def test_r15_secrets_beside_them_are_still_found(text, secret):
    assert secret not in PrivacyFilter.of(PrivacyConfig()).redacted(text)


def test_an_address_is_masked_without_the_sentence_around_it():
    assert PrivacyFilter.of(PrivacyConfig()).redacted("メールはtaro@example.co.jpです") == "メールは[private]です"
