"""What a release stored opens whole."""

import tomllib

from tests.formats.build_format_1 import ADMIN_KEY, build
from tests.support import tiny
from tests.support.gateway import gateway
from tests.support.learning import learn
from tests.support.scripted import ScriptedEngine
from tests.support.serving import running
from tests.support.wire import user


def test_a_folder_in_format_1_is_read_served_continued_and_trained_on(tmp_path, store_url):
    build(tmp_path, store_url)
    engine = ScriptedEngine("model", tiny.load(tmp_path / "model")[1])
    settings = tomllib.loads((tmp_path / "pawl.toml").read_text()) | {"store": {"url": store_url}}
    with (
        running(engine.app) as url,
        gateway(tmp_path, settings | {"engine": {"model": "model", "urls": [url]}}) as pawl,
    ):
        assert pawl.http.get("/admin/agents").status_code == 401
        pawl.http.headers["authorization"], pawl.openai.api_key = f"Bearer {ADMIN_KEY}", ADMIN_KEY

        scored, corrected, liked = (pawl.record(row["id"]) for row in pawl.admin("/interactions")["data"])
        assert (liked["messages"], liked["learning"]["versions"]) == (user("My card is lost."), ["v1"])
        assert [result["name"] for result in liked["steps"][0]["tool_results"]] == ["route_ticket"]
        assert engine.tokenizer.decode(liked["steps"][1]["token_ids"]).startswith("Sent to the desk.")
        assert (corrected["feedback"][0]["correction"], scored["feedback"][0]["score"]) == ("Hello!", 0.75)
        assert [lesson["request"] for lesson in pawl.admin("/agents/support/lessons")["data"]] == ["Grüße"]
        assert pawl.admin("/agents/support/raters")["standings"] == [
            {"kind": "user", "name": "u-2", "standing": "trusted"}
        ]
        assert pawl.openai.responses.retrieve(corrected["id"]).output_text == "Hello there!"

        assert pawl.answering() == "v1"
        pawl.rate(liked["id"], "up", user="u-3")
        pawl.rate(pawl.ask().id, "up")
        assert learn(pawl).version == "v2"
        assert pawl.admin("/agents/support/versions/v2")["parent"] == "v1"
