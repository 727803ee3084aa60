import pytest
from PIL import Image
from playwright.sync_api import expect

from _pawl_core import data_url
from tests.gateway.test_images import camera  # noqa: F401
from tests.support.console import press, say, visit
from tests.support.pictures import file_of, showing
from tests.support.scripted import Fail, call

pytestmark = pytest.mark.slow


def test_conversations_and_review_show_images_and_load_no_url_of_a_users(page, start, engine, camera):  # noqa: F811
    pawl, requests = start(camera), []
    page.on("request", lambda request: requests.append(request))
    page.set_viewport_size({"width": 1280, "height": 2000})
    engine.will(call("screenshot"))
    red = data_url("image/png", file_of(Image.new("RGB", (40, 20), "red")))
    reply = pawl.ask(showing(red, f"{engine.url}/tracker.png"))

    for place in (f"conversations/{reply.id}", "review"):
        main = visit(page, pawl.url, place)
        expect(main.locator(".call").get_by_role("img", name="From screenshot, in step 1")).to_be_visible()
        expect(main.locator(".said").first).to_have_text("What is this?")
        expect(main.get_by_text("Pawl never had this image.")).to_be_visible()
        pixel = "canvas => [canvas.width, ...canvas.getContext('2d').getImageData(5, 5, 1, 1).data]"
        assert main.get_by_role("img", name="From the user").evaluate(pixel) == pytest.approx(
            [40, 255, 0, 0, 255], abs=3
        )
    assert all(each.url.startswith(pawl.url) for each in requests)
    assert all("authorization" in each.headers for each in requests if "/images/" in each.url)


def test_a_long_receipt_can_be_enlarged_until_it_is_legible(page, pawl):
    reply = pawl.ask(showing(data_url("image/png", file_of(Image.new("RGB", (800, 6000), "white")))))
    receipt = visit(page, pawl.url, f"conversations/{reply.id}").get_by_role("img", name="From the user")
    assert receipt.bounding_box()["width"] < 100
    receipt.click()
    assert receipt.bounding_box()["width"] > 500


def test_the_playground_sends_an_attached_image_once_and_keeps_it_after_a_failure(page, pawl, engine):
    red = file_of(Image.new("RGB", (40, 20), "red"))
    engine.will(Fail(400, "Too odd."), "A red card.", "Yes.")
    main = visit(page, pawl.url, "playground")
    main.get_by_label("Images").set_input_files({"name": "card.png", "mimeType": "image/png", "buffer": red})
    say(main, "What is this?")
    expect(main).to_contain_text("Too odd.")
    press(main, "Send")
    expect(main.get_by_role("group", name="Rate")).to_have_count(1)
    expect(main.get_by_role("img", name="card.png").last).to_be_visible()
    say(main, "Sure?")
    expect(main.get_by_role("group", name="Rate")).to_have_count(2)

    first, _, second = (each["content"] for each in engine.requests[-1]["messages"] if each["role"] != "system")
    assert [part["type"] for part in first] == ["image_url", "text"]
    assert (first[0]["image_url"]["url"], second) == (data_url("image/png", red), "Sure?")
