"""Who may use the server. Every request goes to the test's own, whatever its headers say."""

import openai
import pytest

from numbakern.server.guard import MAX_BODY_BYTES
from tests.server.support import connected, fetched, served

PATH, BODY, PAGE = "/v1/completions", {"prompt": "Hi"}, "https://page.example"


def test_a_web_page_cannot_drive_it(client, say):
    assert fetched(client, PATH, BODY).status == 200
    for origin in (PAGE, "null", "http://localhost:3000"):
        assert fetched(client, PATH, BODY, origin=origin).status == 403
    assert fetched(client, PATH, BODY, content_type="text/plain").status == 415
    preflight = fetched(client, PATH, method="OPTIONS", origin=PAGE)
    assert preflight.getheader("access-control-allow-origin") is None


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:1", 200), ("[::1]:1", 200), ("page.example", 403), ("127.0.0.1.example", 403)],
)
def test_nor_by_pointing_its_own_name_here(client, host, status):
    assert fetched(client, "/v1/models", host=host).status == status


def test_an_allowed_page_can(engine, say):
    with served(engine, origins=[PAGE], api_key="secret") as client:
        asking = {"access_control_request_method": "POST", "access_control_request_headers": "x-a"}
        assert fetched(client, PATH, method="OPTIONS", origin=PAGE, **asking).status == 200
        key = {"authorization": "Bearer secret"}
        response = fetched(client, PATH, BODY | {"stream": True}, origin=PAGE, **key)
        assert (response.status, response.getheader("access-control-allow-origin")) == (200, PAGE)
        assert fetched(client, PATH, BODY, origin=f"{PAGE}.other.example", **key).status == 403


def test_a_key_is_needed_for_all_but_health(engine):
    with served(engine, api_key="secret") as client:
        with pytest.raises(openai.AuthenticationError):
            client.models.list()
        for header in ("", "secret", "Bearer secre", "Bearer é"):
            assert fetched(client, PATH, BODY, authorization=header).status == 401
        assert fetched(client, "/health", host="proxy.example").status == 200
        assert connected(client.base_url, "secret").models.list().data


def test_a_large_body_gets_413(client, say):
    assert fetched(client, PATH, b"{}", content_length=str(1 << 30)).status == 413
    assert fetched(client, PATH, iter([b" " * MAX_BODY_BYTES, b"{}"])).status == 413
    assert fetched(client, PATH, iter([b'{"prompt":', b'"Hi"}'])).status == 200
