"""Images from clients and from tools, on their way to the model and into the log."""

import json
import threading
from contextlib import closing, contextmanager

import pytest
from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse, StreamingResponse
from msgspec.structs import replace
from PIL import Image

from _pawl_core import MAX_IMAGE_BYTES, data_url, decode_image, image_part, image_urls, tool_message
from _pawl_core.config import load_config
from _pawl_core.formats import HistoryRules, ModelFormat
from _pawl_gateway.inference import images
from _pawl_store import Key, Store
from tests.gateway.test_takeover import front, provider  # noqa: F401
from tests.support.gateway import publish, write_config
from tests.support.messages import post
from tests.support.pictures import claiming_size, create_camera, file_of, picture_file, picture_url, showing
from tests.support.provider import refusal
from tests.support.scripted import MODEL, Fail, call
from tests.support.serving import eventually, running
from tests.support.wire import user

PHOTO = picture_url(1)
SHOTS = [picture_url(seed) for seed in range(100, 110)]
VISION = ModelFormat(sees_images=True, has_tools=True, renders_calls=True, history=HistoryRules(thought_field=None))
TEXT_ONLY = replace(VISION, sees_images=False)
SCREENS = """
from contextlib import nullcontext
from pawl_environments import Environment, Task, World
from tests.support.pictures import create_camera

class Screens(Environment):
    def tasks(self):
        return [Task("Look", split="train"), Task("Look again", split="test")]

    def world(self, task, sandboxes):
        return nullcontext(World(servers=[create_camera()], verify=lambda episode: 1))
"""


@pytest.fixture
def camera():
    with running(create_camera().streamable_http_app()) as url:
        yield {"camera": {"url": f"{url}/mcp"}}


@pytest.fixture
def model_is(tmp_path):
    def model_is(model_format):
        with closing(Store(load_config(write_config(tmp_path, {"engine": {"model": MODEL}})))) as store:
            store.model_formats.publish(model_format)

    return model_is


def seen(engine):
    return [image_urls(request["messages"]) for request in engine.requests]


def refused(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


def in_each_dialect(pawl, url, *, from_tool=False, model="plain"):
    """Yields the responses to one image, sent by the user or in the result of the client's own tool."""
    made = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    chat = [*user("Look"), {"role": "assistant", "tool_calls": [made]}, tool_message("c1", [image_part(url)])]
    yield pawl.post_chat(model=model, messages=chat if from_tool else showing(url))

    part = {"type": "input_image", "image_url": url}
    items = [*user("Look"), {"type": "function_call", "call_id": "c1", "name": "look"}]
    items.append({"type": "function_call_output", "call_id": "c1", "output": [part]})
    yield pawl.http.post("/v1/responses", json={"model": model, "input": items if from_tool else user([part])})

    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}}
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "look", "input": {}}]}
    blocks = [*user("Look"), use, *user([{"type": "tool_result", "tool_use_id": "c1", "content": [block]}])]
    yield post(pawl, model=model, messages=blocks if from_tool else user([block]))


@pytest.mark.parametrize("in_results", [True, False])
def test_a_vision_model_gets_images_in_every_dialect_where_its_template_takes_them(start, engine, model_is, in_results):
    model_is(replace(VISION, history=replace(VISION.history, images_in_results=in_results)))
    pawl = start()
    ids = [each.json()["id"] for own in (False, True) for each in in_each_dialect(pawl, PHOTO, from_tool=own)]
    assert seen(engine) == [[PHOTO]] * 6
    roles = ["user"] * 3 + ["tool" if in_results else "user"] * 3
    assert [request["messages"][-1]["role"] for request in engine.requests] == roles
    logged = [pawl.store.interactions.get(each).steps[0].messages[-1] for each in ids]
    assert [(each["role"], *image_urls([each])) for each in logged] == [("user", PHOTO)] * 3 + [("tool", PHOTO)] * 3


def test_a_text_only_model_refuses_a_users_image_and_gets_a_placeholder_for_a_tools(start, engine, model_is, camera):
    model_is(TEXT_ONLY)
    pawl = start(camera)
    assert all("reads text only" in refused(each) for each in in_each_dialect(pawl, PHOTO))
    assert [each.status_code for each in in_each_dialect(pawl, PHOTO, from_tool=True)] == [200] * 3
    assert [request["messages"][-1]["content"] for request in engine.requests] == ["[image]"] * 3
    engine.will(call("screenshot"))
    reply = pawl.ask()
    assert engine.requests[-1]["messages"][-1]["content"] == "The page\n[image, image/png]"
    assert pawl.record(reply.id)["steps"][0]["tool_results"][0]["images"] == []


def test_vllm_says_for_itself_whether_its_model_sees_and_gets_links_as_they_are(start, engine, model_is):
    model_is(TEXT_ONLY)
    engine.owner, link = "vllm", f"{engine.url}/cat.png"
    pawl = start()
    eventually(lambda: pawl.admin("/engines")["data"][0]["problem"] is None)
    pawl.ask(user([image_part(link), image_part(PHOTO) | {"uuid": "another user's"}]))
    assert engine.requests[0]["messages"][-1]["content"] == [image_part(link), image_part(PHOTO)]


def test_what_is_corrupt_or_past_a_limit_is_refused_before_the_engine_and_the_log(pawl, engine, monkeypatch):
    whole = picture_file(1)
    for file, cause in [
        (whole[: len(whole) // 2], "is corrupt"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "is not a PNG"),
        (claiming_size(40_000, 25_000), "50,000,000 pixels"),
        (claiming_size(10_000, 5_001), "50,000,000 pixels"),
    ]:
        for own in (False, True):
            assert all(cause in refused(each) for each in in_each_dialect(pawl, data_url("", file), from_tool=own))
    monkeypatch.setattr(images, "MAX_PROMPT_PIXELS", 3 * 16 * 16)
    for messages, cause in [
        (showing("data:image/png;base64,A"), "not valid base64"),
        (showing("data:image/png,%89PNG"), "must be in base64"),
        (showing(data_url("image/png", whole.ljust(MAX_IMAGE_BYTES + 1))), "20 MiB"),
        (showing(*[PHOTO] * 101), "100 images"),
        (showing(*[PHOTO] * 4), "768 pixels in all"),
        (user([{"type": "image_url", "image_url": {"link": PHOTO}}]), "An image part should be"),
        (user([{"type": "input_image", "image_url": "data:image/png;base64,AA=="}]), "is corrupt"),
    ]:
        assert cause in refused(pawl.post_chat(messages=messages))
    assert (engine.requests, pawl.admin("/interactions")["data"]) == ([], [])
    assert pawl.post_chat(messages=showing(*[PHOTO] * 3)).status_code == 200


def test_the_engine_and_the_log_get_greys_of_16_bits_in_8(pawl, engine):
    for _ in range(2):
        reply = pawl.ask(showing(data_url("image/png", file_of(Image.new("I;16", (2, 2), 0x4000)))))
    narrow = [data_url("image/png", file_of(Image.new("L", (2, 2), 0x40)))]
    assert [*seen(engine), image_urls(pawl.store.interactions.get(reply.id).messages)] == [narrow] * 3


def test_others_are_answered_while_an_image_is_read_and_it_is_read_once(pawl, monkeypatch):
    reading, may_end, check, read = threading.Event(), threading.Event(), images.check_image, []

    def slowly(data):
        read.append(data)
        reading.set()
        assert may_end.wait(60)
        return check(data)

    monkeypatch.setattr(images, "check_image", slowly)
    (sender := threading.Thread(target=pawl.ask, args=[showing(PHOTO)])).start()
    assert reading.wait(60)
    assert pawl.post_chat().status_code == 200
    may_end.set()
    sender.join()
    pawl.ask(showing(PHOTO, text="And now?"))
    assert read == [picture_file(1)]


@contextmanager
def image_host():
    app, asked = FastAPI(), []

    @app.get("/{name}")
    def serve(request: Request, name: str, to: str = ""):
        asked.append((name, request.headers.get("cookie")))
        return {
            "cat": Response(picture_file(1), headers={"set-cookie": "user=ann"}),
            "away": RedirectResponse(to),
            "circle": RedirectResponse("circle"),
            "endless": StreamingResponse(iter(lambda: bytes(2**20), None)),
            "page": Response("<html>"),
        }.get(name, Response(status_code=404))

    with running(app) as url:
        yield url, asked


def test_only_a_listed_host_is_fetched_from_and_the_log_then_holds_the_pixels(start, engine):
    with image_host() as (listed, asked), image_host() as (other, trespassed):
        pawl = start(images={"allowed_hosts": [listed.removeprefix("http://")]})
        reply = pawl.ask(showing(f"{listed}/cat", f"{listed}/away?to=/cat"))
        logged = pawl.store.interactions.get(reply.id)
        assert [image_urls(logged.messages), image_urls(logged.steps[0].messages)] == seen(engine) * 2
        assert (seen(engine), asked) == ([[PHOTO, PHOTO]], [("cat", None), ("away", None), ("cat", None)])
        for link, cause in [
            (f"{other}/cat", "has a host that images.allowed_hosts does not list"),
            (f"{listed}@{other.removeprefix('http://')}/cat", "does not list"),
            (f"{listed}/away?to={other}/cat", "redirects to a host that images.allowed_hosts does not list"),
            (f"{listed}/circle", "redirects more than 5 times"),
            (f"{listed}/endless", "20 MiB"),
            (f"{listed}/page", "is not a PNG"),
            (f"{listed}/lost?token=secret", "answered with 404"),
            (f"{listed.replace('http', 'ftp')}/cat", "must begin with data:"),
            (f"{listed}x/cat", "is not valid"),
        ]:
            assert cause in (message := refused(pawl.post_chat(messages=showing(link))))
            assert "secret" not in message
        assert (trespassed, len(engine.requests)) == ([], 1)

        asked.clear()
        start().ask(showing(f"{listed}/cat"))
        assert (asked, seen(engine)[-1]) == ([], [f"{listed}/cat"])


def test_only_the_latest_screenshots_stay_and_each_step_logs_what_it_saw(start, engine, model_is, camera):
    model_is(VISION)
    pawl = start(camera, agents={"support": {"mcp_servers": ["camera"], "screenshots": 2}})
    engine.will(call("screenshot"), call("scan"), call("screenshot"), call("screenshot", times=3), "Seen.")
    first = pawl.ask(showing(PHOTO))
    engine.will(call("screenshot"))
    second = pawl.ask([*showing(PHOTO), {"role": "assistant", "content": "Seen."}, *user("Again")])

    kept = [SHOTS[start:end] for start, end in [(0, 0), (0, 1), (0, 2), (1, 3), (3, 6), (4, 6), (5, 7)]]
    assert seen(engine) == [[PHOTO, *each] for each in kept]
    assert engine.requests[3]["messages"][2]["content"] == "The page\n[image, image/png]"
    steps = [step for each in (first, second) for step in pawl.store.interactions.get(each.id).steps]
    assert [step.messages for step in steps] == [request["messages"] for request in engine.requests]
    assert [url for step in steps for result in step.tool_results for url in result.images] == SHOTS[:7]
    assert "base64" not in json.dumps([pawl.record(first.id), pawl.admin("/interactions?q=what")])


def test_an_approved_calls_image_reaches_the_model_and_the_next_turn(start, engine, model_is, camera):
    model_is(VISION)
    pawl = start(camera, agents={"support": {"mcp_servers": ["camera"], "require_approval": ["*"]}})
    engine.will(call("screenshot"))
    asking = pawl.openai.responses.create(model="support", input="Look")
    answer = {"type": "mcp_approval_response", "approval_request_id": asking.output[-1].id, "approve": True}
    done = pawl.openai.responses.create(model="support", input=[answer], previous_response_id=asking.id)
    pawl.openai.responses.create(model="support", input="And?", previous_response_id=done.id)
    assert seen(engine) == [[], SHOTS[:1], SHOTS[:1]]


def test_an_episode_sees_screenshots_as_the_agent_does_when_it_serves(stage, engine, tmp_path):
    (tmp_path / "screens.py").write_text(SCREENS)
    staged = stage("screens", environments={"screens": {"file": "screens.py"}}, agents={"support": {"screenshots": 1}})
    rollout = staged.play(call("screenshot"), call("screenshot"), "Seen.")
    assert rollout.reward == 1
    assert [image_urls(step.messages) for step in rollout.steps] == seen(engine) == [[], SHOTS[:1], SHOTS[1:2]]


def test_a_hosted_model_gets_images_as_sent_and_those_its_student_cannot_take(front, provider, engine, model_is):  # noqa: F811
    model_is(TEXT_ONLY)
    pawl, messages = front(), showing("data:image/heic;base64,AA==", f"{engine.url}/cat.png")
    pawl.ask(messages, model="gpt-4o")
    publish(pawl.store)
    eventually(lambda: pawl.record(pawl.ask(model="gpt-4o").id)["version"] == "v1")
    assert pawl.record(pawl.ask(showing(PHOTO), model="gpt-4o").id)["version"] == "teacher"
    assert [provider.bodies[at]["messages"] for at in (0, -1)] == [messages, showing(PHOTO)]
    assert not any(seen(engine))


def test_a_hosted_model_gets_a_tools_image_after_the_result_or_else_a_placeholder(front, provider, camera):  # noqa: F811
    pawl = front({"mcp_servers": ["camera"], "allow_tools": ["screenshot"]}, camera)
    provider.script = [None, refusal(400, "unknown variant `image_url`, expected `text`")]
    reply = pawl.ask(model="gpt-4o")
    with_image, without = (body["messages"] for body in provider.bodies[1:])
    assert [each["role"] for each in with_image[-2:]] == ["tool", "user"]
    assert (image_urls(with_image), without) == (SHOTS[:1], with_image[:-1])
    assert [image_urls(step["messages"]) for step in pawl.record(reply.id)["steps"]] == [[], []]


def test_an_error_that_quotes_an_image_is_logged_without_it(pawl, engine):
    engine.will(Fail(400, f"Bad input: {PHOTO}"))
    refused(pawl.post_chat(messages=showing(PHOTO)))
    assert pawl.only_record()["error"].endswith("Bad input: data:image/png;base64,…")


def test_a_preview_is_a_small_jpeg_for_those_who_may_read_its_interaction(pawl):
    large = data_url("image/png", file_of(Image.new("RGB", (4000, 2000), "red")))
    ids = [pawl.ask(showing(url), model=agent).id for url, agent in [(large, "support"), (PHOTO, "plain")]]
    names = [image_urls(pawl.record(each)["messages"])[0] for each in ids]
    reader, client = (
        pawl.store.keys.create(Key(f"a-{role}", role=role, agents=["support"])) for role in ("reader", "client")
    )

    def preview(key, reply_id, name):
        return pawl.http.get(
            f"/admin/interactions/{reply_id}/images/{name}", headers={"authorization": f"Bearer {key}"}
        )

    shown = eventually(lambda: (response := preview(reader, ids[0], names[0])).is_success and response)
    assert (shown.content[:3], shown.headers["cache-control"]) == (b"\xff\xd8\xff", "no-store")
    assert decode_image(data_url("", shown.content)).size == (2000, 1000)
    tries = [
        (reader, ids[1], names[1]),
        (reader, ids[0], names[1]),
        (client, ids[0], names[0]),
        ("x", ids[0], names[0]),
    ]
    assert [preview(*each).status_code for each in tries] == [403, 404, 403, 401]
