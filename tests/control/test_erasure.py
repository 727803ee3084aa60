"""What an erasure does to the store and the registry, on SQLite and on Postgres."""

import shutil
import time
from contextlib import closing
from dataclasses import replace

import pytest

from _pawl_control import ErasureManager
from _pawl_control.release import commands
from _pawl_core import ApiError, Step, VersionState
from _pawl_core.config import Config
from _pawl_store import GatewayPresence, Store
from tests.support.records import interaction, opinion, trained


@pytest.fixture
def erasure_manager(store, tmp_path):
    return lambda **privacy: ErasureManager(Config(data_dir=str(tmp_path), privacy=privacy), store)


def logged(store, name, user=None, **fields):
    messages = [{"role": "system", "content": "shared"}, {"role": "user", "content": name}]
    step = Step("m", "base", "r", {}, messages, [], prompt_token_ids=[*range(64), ord(name)])
    record = replace(interaction(name, step), user=user, messages=messages[1:], **{"created": time.time(), **fields})
    store.interactions.add(record)
    store.feedback.put(opinion(name, rating="up"))
    return record


def taught(store, name, user=None, **fields):
    logged(store, name, user, **fields)
    store.registry.record_probe_passed(trained(store, name))


def states(store):
    return [each.state for each in store.registry.versions("a")]


def test_o6_a_large_file_is_rewritten_only_when_it_is_quiet_or_at_the_deadline(tmp_path, monkeypatch):
    monkeypatch.setattr("_pawl_store.db.sqlite.REWRITTEN_AT_ONCE_BYTES", 0)
    config, clock = Config(data_dir=str(tmp_path), privacy={"erase_within": "1h"}), [time.time()]
    with closing(Store(config)) as store:
        monkeypatch.setattr(store._db, "now", lambda: clock[0])
        manager, statements = ErasureManager(config, store), []
        store._db._connection.set_trace_callback(statements.append)

        def rewrites_after(seconds, name=None):
            clock[0] += seconds
            if name:
                logged(store, name, created=clock[0])
            manager.enforce_deadlines()
            return statements.count("vacuum")

        manager.forget(user="ann")
        assert [rewrites_after(0), rewrites_after(90, "a"), rewrites_after(59), rewrites_after(2)] == [0, 0, 0, 1]
        manager.forget(user="bob")
        assert [rewrites_after(3590, "b"), rewrites_after(20, "c"), rewrites_after(999)] == [1, 2, 2]


def links(store):
    return {row["hash"] for row in store._db.rows("select hash from links")}


def test_only_what_others_share_is_left_of_a_users_prompts(store, erasure_manager):
    kept, before = logged(store, "i", "bob"), links(store)
    logged(store, "j", "ann")
    store.feedback.put(opinion("i", "ann", comment="Mine."))
    receipt = erasure_manager().forget(user="ann")
    assert receipt == {"interactions": 1, "ratings": 2, "versions": [], "deleted_by": None}
    assert (links(store), store.interactions.get("i"), store.interactions.get("j")) == (before, kept, None)
    assert store.feedback.of("i") == [opinion("i", rating="up")]


def test_an_interaction_takes_what_continues_it_along_and_no_other_branch(store, erasure_manager):
    for name, parent in [("i", None), ("j", "i"), ("k", "j"), ("l", "i")]:
        logged(store, name, conversation="i", parent=parent)
    erasure_manager().forget(interaction="j")
    assert [name for name in "ijkl" if store.interactions.get(name)] == ["i", "l"]


def test_a_reply_that_was_under_way_is_not_logged_and_a_later_one_is(store, erasure_manager):
    began = time.time() - 1
    erasure_manager().forget(user="ann")
    logged(store, "i", "ann", created=began)
    logged(store, "j", "ann", created=time.time() + 1)
    assert [name for name in "ij" if store.interactions.get(name)] == ["j"]


def test_erasures_are_gathered_and_the_live_version_serves_until_it_is_replaced(store, erasure_manager):
    for name, user in zip("ijkl", ("bob", "ann", "cy", "bob"), strict=True):
        taught(store, name, user)
    manager = erasure_manager()
    assert manager.forget(user="cy")["versions"] == ["a@v3", "a@v4"]
    assert manager.forget(user="ann")["deleted_by"] == pytest.approx(time.time() + 86_400, abs=60)
    manager.enforce_deadlines()
    assert (manager.is_due("a"), states(store)) == (False, ["retired"] * 3 + ["live"])

    manager.begin_rebuild("a")
    assert states(store) == ["retired", "erased", "erased", "live"]
    assert (store.registry.state("a").head, list(store.training_queue.new("a", 10))) == ("v1", ["l"])


def test_the_deadline_is_kept_with_no_learner(store, erasure_manager, monkeypatch):
    taught(store, "i")
    taught(store, "j", "ann")
    manager = erasure_manager(erase_within="1s")
    manager.forget(user="ann")
    later = time.time() + 2
    monkeypatch.setattr(time, "time", lambda: later)
    manager.enforce_deadlines()
    assert (states(store), store.registry.state("a").live) == (["live", "erased"], "v1")


@pytest.mark.parametrize(("pinned_since", "state"), [(False, "passed"), (True, "candidate")])
def test_o11_a_retrained_version_joins_the_queue_unless_the_stand_in_was_chosen(
    store, erasure_manager, pinned_since, state
):
    taught(store, "i", "ann")
    commands.set_pinned(store, "a", pinned=not pinned_since)
    erasure_manager().forget(user="ann", now=True)
    commands.set_pinned(store, "a", pinned=True)
    store.registry.set_evidence(replace(trained(store, state=VersionState.CANDIDATE), evidence={"rebuilt": True}))
    erasure_manager().conclude_rebuild("a")
    assert states(store) == ["erased", state]


def test_a_rating_of_anothers_conversation_reaches_the_weights_too(store, erasure_manager):
    logged(store, "i", "bob")
    store.feedback.put(opinion("i", "ann", rating="down"))
    store.registry.record_probe_passed(trained(store, "i"))
    erasure_manager().forget(user="ann", now=True)
    assert (states(store), store.training_queue.backlog("a")) == (["erased"], 1)


def test_what_has_expired_can_still_be_erased_from_the_weights(store, erasure_manager, monkeypatch):
    taught(store, "i", "ann", created=time.time() - 3 * 86_400)
    logged(store, "j", "bob")
    monkeypatch.setattr("_pawl_control.erasure._EXPIRY_SECONDS", 0)
    manager = erasure_manager(retention="2d")
    for _ in range(2):
        manager.enforce_deadlines()
    assert ([name for name in "ij" if store.interactions.get(name)], states(store)) == (["j"], ["live"])
    assert manager.forget(user="ann")["versions"] == ["a@v1"]


@pytest.mark.parametrize("years_ahead", [(1, 0, 0), (0, 1, 1)])
def test_r12_a_clock_that_jumps_ahead_deletes_nothing(store, erasure_manager, monkeypatch, years_ahead):
    logged(store, "i")
    monkeypatch.setattr("_pawl_control.erasure._EXPIRY_SECONDS", 0)
    manager, now = erasure_manager(retention="2d"), time.time()
    for years in years_ahead:
        monkeypatch.setattr(time, "time", lambda years=years: now + years * 365 * 86_400)
        manager.enforce_deadlines()
    assert store.interactions.get("i")


def test_r13_after_the_clock_steps_back_a_forgotten_user_is_logged_and_a_dead_gateway_is_gone(
    store, erasure_manager, monkeypatch
):
    erasure_manager().forget(user="ann")
    store.gateways.announce(GatewayPresence("killed", "", {}, [], {}, {}), 5)
    monkeypatch.setattr(store._db, "now", lambda: time.time() - 3600)
    logged(store, "i", "ann", created=time.time() - 3601)
    assert store.interactions.get("i")
    assert store.gateways.present() == []


def test_p8_weights_that_cannot_be_deleted_are_not_reported_as_gone(store, erasure_manager, tmp_path, monkeypatch):
    def refuse(path):
        raise PermissionError(13, "Permission denied")

    taught(store, "i", "ann")
    (folder := tmp_path / "adapters/a-v1").mkdir(parents=True)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", refuse)
        with pytest.raises(ApiError, match=r"a-v1 cannot be deleted \(Permission denied\)"):
            erasure_manager().forget(user="ann", now=True)
    folder.chmod(0o500)
    erasure_manager().enforce_deadlines()
    assert not folder.exists()


def test_being_forgotten_lifts_no_block(store, erasure_manager):
    store.raters.set_standing("user", "ann", "blocked")
    erasure_manager().forget(user="ann")
    assert (store.raters.standings(), store.raters.trust("a").standing("k", "ann")) == ([], "blocked")


def test_a_rollback_quarantines_what_taught_the_fault_and_no_more(store):
    taught(store, "i")
    taught(store, "j")
    logged(store, "k")
    trained(store, "k", "i")
    commands.roll_back(store, "a", "v1", "it was worse")
    (quarantine,) = store.quarantines.of("a")
    assert (store.quarantines.covered(quarantine.id), list(store.training_queue.new("a", 10))) == ({"j"}, ["k"])
    assert [store.ratings.of(name)[0].taught_to for name in "ij"] == [None, "v2"]
    assert (commands.lift_quarantine(store, "a", quarantine.id), store.training_queue.backlog("a")) == (1, 2)
