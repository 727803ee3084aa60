from pathlib import Path

import pytest

from _pawl_core import PawlError, local_key_path
from pawl_clients import Pawl
from tests.support.serving import port_of

PATHS = ["/health", "/v1/models", "/v1/nowhere", "/admin/agents", "/admin/nowhere", "/v1x"]


def statuses(pawl, **headers):
    return [pawl.http.get(path, headers=headers).status_code for path in PATHS]


def test_keys_are_checked_before_routing_and_never_stored(start, monkeypatch, caplog):
    monkeypatch.setenv("PAWL_API_KEY", "client-secret")
    monkeypatch.setenv("PAWL_ADMIN_KEY", "admin-secret")
    pawl = start()
    client, admin = {"authorization": "Bearer client-secret"}, {"authorization": "bearer admin-secret"}
    reply = pawl.post_chat(client).json()

    for wrong in ({}, {"authorization": "Bearer wrong"}, {"authorization": "client-secret"}):
        assert statuses(pawl, **wrong) == [200, 401, 401, 401, 401, 401]
    assert statuses(pawl, **client, host="pawl.example") == [200, 200, 404, 403, 403, 403]
    assert statuses(pawl, **admin) == [200, 200, 404, 200, 404, 404]
    assert pawl.http.get(f"/admin/interactions/{reply['id']}", headers=admin).json()["key"] == "client"
    stored = b"".join(file.read_bytes() for file in Path(pawl.config.data_dir).iterdir())
    assert b"-secret" not in stored + caplog.text.encode()


def test_an_unset_admin_key_opens_nothing(start, monkeypatch):
    monkeypatch.setenv("PAWL_API_KEY", "client-secret")
    assert statuses(start(), authorization="Bearer")[1:] == [401] * 5


def test_without_keys_only_local_hosts_and_origins_are_let_in(pawl):
    foreign = [{"host": "pawl.example"}, {"host": "127.0.0.1.example"}, {"host": "["}]
    for headers in [*foreign, {"origin": "https://a.example"}, {"origin": "null"}]:
        assert statuses(pawl, **headers, authorization="") == [403] * 6
    for headers in ({"host": "localhost:1"}, {"host": "[::1]:1"}, {"origin": "http://localhost:3000"}):
        assert pawl.http.get("/v1/models", headers=headers).status_code == 200


def test_p7_without_keys_the_admin_routes_need_the_one_that_the_gateway_made(pawl):
    """A proxy on this machine makes any request look local."""
    file = local_key_path(port_of(pawl.url))
    assert file.stat().st_mode & 0o777 == 0o600
    for wrong in ("", "Bearer none"):
        assert statuses(pawl, authorization=wrong)[1:] == [200, 404, 401, 401, 401]
        assert pawl.http.post("/admin/forget", json={"user": "u"}, headers={"authorization": wrong}).status_code == 401
    assert statuses(pawl, authorization=f"Bearer {file.read_text()}")[1:] == [200, 404, 200, 404, 404]
    assert [each.name for each in Pawl(pawl.url).agents()] == ["support", "plain"]
    assert file.read_bytes() not in b"".join(each.read_bytes() for each in Path(pawl.config.data_dir).iterdir())


def test_p10_the_store_is_private_whatever_its_folders_mode(start, tmp_path):
    (data := tmp_path / "data").mkdir(mode=0o755)
    start().ask()
    (data / "pawl.db").chmod(0o644)  # As an earlier release left it.
    start().ask()
    assert {file.stat().st_mode & 0o777 for file in data.glob("pawl.db*")} == {0o600}


def test_without_keys_it_will_not_bind_beyond_loopback(start):
    with pytest.raises(PawlError, match=r"gateway\.host.*PAWL_API_KEY"):
        start(gateway={"host": "0.0.0.0"})
