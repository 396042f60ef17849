"""One file at an http:// URL."""

import base64
import gzip
from pathlib import Path

import pytest
import torch

import ckptconv
from ckptconv.storage import remote
from tests.support.web import serving

SIGNED = "?X-Amz-Signature=secret"


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setattr(remote, "_PAUSES", (0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    torch.save({"w": torch.rand(700, 1000)}, "model.pt")
    with serving(Path("model.pt").read_bytes()) as server:
        server.url = f"{server.address}/model.pt"
        yield server


@pytest.mark.parametrize("knows_ranges", [True, False])
def test_a_signed_url_is_read_and_its_signature_never_shown(cli, web, knows_ranges):
    web.knows_ranges = knows_ranges
    url = web.url + SIGNED
    results = [
        cli("convert", url, "out", "--json"),
        cli("inspect", url),
        cli("diff", url, "model.pt", "--json"),
        cli("inspect", url, url, exits=2),
        cli("extract-policy", url, "policy", exits=3),
        cli("convert", "model.pt", url, exits=2),
    ]
    causes = ["unexpected extra argument", "is not a policy", "cannot be written to"]
    assert all(cause in result.err for cause, result in zip(causes, results[3:], strict=True))
    assert not any("secret" in result.out + result.err for result in results)
    assert {path for path, _ in web.requests} == {f"/model.pt{SIGNED}"}
    assert ckptconv.diff("out", "model.pt").equal


def test_a_login_is_sent_and_never_shown(cli, web):
    assert "secret" not in cli("inspect", web.url.replace("//", "//me:secret@")).out
    assert web.requests[0][1] == "Basic " + base64.b64encode(b"me:secret").decode()


@pytest.mark.parametrize(
    ("status", "code", "cause"), [(404, 2, "not exist"), (403, 2, "expired"), (503, 5, "reached")]
)
def test_each_refusal_has_its_exit_code(cli, web, status, code, cause):
    web.refusals = [(status, {})] * 3
    said = cli("inspect", web.url + SIGNED, exits=code).err
    assert cause in said and "secret" not in said


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7"}, 7),
        ({"RateLimit": '"api";r=0;t=55'}, 56),
        ({"RateLimit": "r=9;t=5"}, 0),
    ],
)
def test_it_waits_as_long_as_it_is_asked_to(cli, web, monkeypatch, headers, seconds):
    pauses = []
    monkeypatch.setattr("time.sleep", pauses.append)
    web.refusals = [(429, headers)]
    cli("inspect", web.url)
    assert pauses == [seconds]


def test_a_file_that_is_replaced_in_mid_read_is_exit_5(web):
    def replace(done, total):
        web.etag = '"2"'

    with pytest.raises(ckptconv.IncompleteError, match="changed"):
        ckptconv.convert(web.url, "out.pt", progress=replace)


def test_a_space_in_a_url_gives_no_signature_away(cli, web):
    url = web.url.replace("model", "my model") + "?name=a b&Sig=secret"
    results = [cli("inspect", url), cli("inspect", url, url, exits=2)]
    assert not any("secret" in result.out + result.err for result in results)


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_a_login_follows_a_redirect_within_its_host_and_no_other(cli, web, status):
    url = web.url.replace("//", "//me:secret@")
    web.refusals = [(status, {"Location": "/v2/model.pt"})]
    cli("inspect", url)
    assert web.requests[1] == ("/v2/model.pt", web.requests[0][1])
    with serving(web.data) as other:
        web.refusals = [(status, {"Location": f"{other.address}/model.pt"})]
        cli("inspect", url)
        assert other.requests == [("/model.pt", None)]


def test_endless_redirects_and_a_closed_port_show_no_signature(cli, web):
    web.refusals = [(302, {"Location": f"/model.pt{SIGNED}"})] * 20
    said = cli("inspect", web.url + SIGNED, exits=2).err
    assert "redirects" in said and "secret" not in said
    with serving() as closed:
        url = f"{closed.address}/model.pt{SIGNED}"
    assert "secret" not in cli("inspect", url, exits=5).err


def test_short_ranges_and_a_stray_whole_response_are_used(web):
    web.longest_range = 100_000
    assert ckptconv.diff(web.url, "model.pt").equal
    for stray in (2, 5):
        web.requests.clear()
        web.fault = lambda number, stray=stray: "whole" if number == stray else None
        assert ckptconv.diff(web.url, "model.pt").equal


def test_a_server_that_names_no_versions_gives_one_version(web):
    def replace(done, total):
        web.data = bytes(len(web.data))

    web.etag = None
    ckptconv.convert(web.url, "out.pt", progress=replace)
    assert ckptconv.diff("out.pt", "model.pt").equal


def test_a_proxy_is_used_and_its_login_goes_no_further(cli, web, monkeypatch):
    monkeypatch.setenv("http_proxy", web.address.replace("//", "//me:word@"))
    cli("inspect", "http://models.invalid/model.pt")
    assert web.requests[0] == ("http://models.invalid/model.pt", None)


def test_a_file_that_is_stored_compressed_is_decoded(web):
    web.data, web.encoding = gzip.compress(web.data, 1), "gzip"
    assert ckptconv.diff(web.url, "model.pt").equal


@pytest.mark.parametrize("password", ["secret#1", "secret?1", "a@/secret", "a/secret"])
def test_a_password_that_breaks_its_url_is_not_shown(cli, web, password):
    result = cli("inspect", web.url.replace("//", f"//me:{password}@"), exits=2)
    assert "secret" not in result.err and "percent" in result.err
