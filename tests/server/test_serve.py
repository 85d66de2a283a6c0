"""`iris serve`: its checks, its queue, and its start and end."""

import asyncio
import base64
import gc
import json
import signal
import socket
import subprocess
import tempfile
import threading
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import openai
import pytest
from benchmark_warm import soak
from helpers import IRIS, environment, photo, spawn
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageFile
from served import Served, png, same, until
from starlette.exceptions import HTTPException

from iris_cli import IrisError, Request, Result
from iris_cli.cli.commands.serve import _origin
from iris_cli.jobs import wire
from iris_cli.model_settings import ModelSettings
from iris_cli.request import InputFile
from iris_cli.server import bodies, client, endpoint, middleware, openai_fields, serving
from iris_cli.server.protocol import MAX_BODY

ENDLESS = {"prompt": "a cat", "steps": 256, "width": 1024, "height": 1024, "guidance": 2}  # many minutes' work
QUICK = {"prompt": "a cat", "steps": 1, "seed": 1}


@pytest.fixture(scope="module")
def served(small, exact):
    with (
        closing(Served(ModelSettings(str(small), backend="cpu", dtype="f32"))) as running,
        openai.OpenAI(base_url=f"{running.url}/v1", api_key="none", max_retries=0) as running.openai,
    ):
        yield running


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("/v1/images/generations", {"prompt": "a", "model": "klein-9b"}, 404, "--alias"),
        ("/v1/images/generations", {"prompt": "a", "response_format": "url"}, 400, "to b64_json"),
        ("/v1/images/generations", {"prompt": "a", "background": "transparent"}, 400, "background"),
        ("/v1/images/generations", {"prompt": "a", "partial_images": 1}, 400, "stream"),
        ("/v1/images/generations", {"prompt": "a", "cirular": True}, 400, "the nearest is circular"),
        ("/v1/images/generations", {"prompt": "a", "size": "64x64", "width": 80}, 400, "keep one"),
        ("/v1/images/generations", {"prompt": "a", "output_compression": 101}, 400, "0 to 100"),
        ("/v1/images/generations", {"prompt": "a", "n": 11}, 400, "1 to 10"),
        ("/v1/images/generations", {"prompt": "a", "seed": 1.024}, 400, "whole number"),
        ("/v1/images/generations", {"prompt": "a", "seed": "1,024"}, 400, "whole number"),
        ("/iris/generate", {"seed": 1.024}, 400, "whole number"),
        ("/iris/generate", b'{"prompt": "a", "prompt": "b"}', 400, "twice"),
        ("/iris/generate", {"prompt": "cat " * 4100}, 400, "4096"),
        ("/v1/images/generations", {"prompt": "a", "size": "9999x64"}, 400, "4096"),
        ("/v1/images/generations", {"prompt": "a", "init": "x.png"}, 400, "init"),
        ("/v1/images/generations", {"size": "auto"}, 400, "no prompt"),
        ("/v1/images/edits", {"prompt": "a", "image": "x.png"}, 400, "multipart"),
        ("/iris/generate", {"init": "x.png"}, 400, "can't name a file"),
        ("/iris/generate", {"inputs": [{"name": "x.png"}]}, 400, "can't name a file"),
        ("/iris/generate", {"init": wire.wrap("x.png", b"")}, 422, "x.png is not a picture"),
        ("/iris/generate", {"model": "klein-9b"}, 404, "runs small"),
        ("/iris/generate", {"vae": "x.png"}, 400, "isn't a setting"),
        ("/iris/generate", {"lora": ["x.png"]}, 422, "--model-path"),
        ("/iris/generate", {"next": [1]}, 400, "next"),
        ("/iris/generate", None, 405, "Not Allowed"),
        ("/iris/generate", {"negative_prompt": "a dog"}, 400, "--guidance"),
        ("/iris/generate", {"prompt": "\ud800"}, 400, "Unicode"),
        ("/iris/generate", {"format": "../x"}, 400, "format"),
        ("/iris/generate", b"[" * 100_000, 400, "JSON object"),
        ("/docs", None, 404, "Not Found"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_bad_requests_get_a_reason(served, route, body, status, words):
    photo(64, 64).save("x.png")  # in the server's own folder
    got, (reply,) = served.ask(route, body)
    assert got == status
    assert words in reply["error"]["message"]


def test_a_body_past_the_limit_is_refused(served, monkeypatch, iris):
    assert served.ask("/iris/generate", b"", **{"Content-Length": MAX_BODY + 1})[0] == 413
    monkeypatch.setattr(served.middleware.access, "max_body", 1000)
    monkeypatch.setattr(client, "Endpoint", partial(endpoint.Endpoint, max_body=1000))
    assert served.ask("/iris/generate", iter([b" " * 600] * 2))[0] == 413
    photo(64, 64).save("x.png")
    iris("-p", "a cat", "-i", "x.png", "--server", served.url).refused(1, "x.png", "scale them down")
    iris("-p", "cat " * 300, "--server", served.url).refused(1, "64 MiB")


def test_no_name_or_path_gets_out(served, small, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/no/such/folder")  # an upload never touches the disk
    reply = served.openai.images.edit(
        prompt="a", image=("acme/passport.png", png(photo(64, 64))), extra_body={"steps": 1}
    )
    assert b"passport" not in base64.b64decode(reply.data[0].b64_json)
    (about,) = served.ask("/iris")[1]
    assert (about["setup"]["model"], small.parent.name in json.dumps(about)) == ("small", False)


def test_metadata_by_request_and_by_default(served, small):
    def has_prompt(server, **fields):
        return b"a cat" in base64.b64decode(server.ask("/iris/generate", QUICK | fields)[1][-1]["data"])

    assert (has_prompt(served), has_prompt(served, metadata="mark")) == (True, False)
    with closing(Served(ModelSettings(str(small)), metadata="none")) as discreet:
        assert (has_prompt(discreet), has_prompt(discreet, metadata="all")) == (False, True)


def test_web_pages_are_refused(served):
    for headers in ({"Origin": "http://page.test"}, {"Origin": "null"}, {"Host": "page.test"}, {"Host": "[x"}):
        assert served.ask("/v1/images/generations", QUICK, **headers)[0] == 403
    for host in ("localhost:1", "[::1]:1", "127.0.0.1"):
        assert served.ask("/v1/models", Host=host)[0] == 200


def test_a_named_web_page_may_call(small):
    sites = [_origin(url) for url in ("HTTPS://Page.test:443/app/", "http://localhost:3000")]
    assert sites == ["https://page.test", "http://localhost:3000"]
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    with closing(Served(ModelSettings(str(small)), "sesame", origins=sites)) as guarded:

        def answer(site, **more):
            with guarded.open("/v1/images/generations", QUICK, Origin=site, **more) as response:
                return response.status, response.getheader("Access-Control-Allow-Origin")

        assert answer(sites[0], method="OPTIONS", **asks) == (200, sites[0])
        assert answer(sites[0], Authorization="Bearer sesame") == (200, sites[0])
        assert answer(sites[1]) == (401, sites[1])  # so that the page can read why
        for other in ("https://page.test.other.test", "http://page.test", "null"):
            assert answer(other, method="OPTIONS", **asks) == (400, None)
            assert answer(other, Authorization="Bearer sesame") == (403, None)


def test_the_key(served, iris, monkeypatch):
    monkeypatch.setattr(served.middleware.access, "key", "sesame")
    with pytest.raises(openai.AuthenticationError):
        served.openai.models.list()
    assert served.ask("/iris", Host="gpu.test", Authorization="Bearer sesame")[0] == 200
    for pair, status in ((b"me:sesame", 200), (b":sesame", 200), (b"sesame", 200), (b"sesame:x", 401), (b"", 401)):
        assert served.ask("/sdapi/v1/options", Authorization=b"Basic " + base64.b64encode(pair))[0] == status
    assert served.ask("/iris", Authorization="Basic sésame")[0] == 401
    iris("-p", "a cat", "--server", served.url).refused(1, "IRIS_API_KEY")
    monkeypatch.setenv("IRIS_API_KEY", "sesame")
    assert iris("-p", "a cat", "-s", 1, "--server", served.url).status == 0


def test_what_stops_a_server_from_starting(served, iris, monkeypatch):
    iris("serve", "--port", served.port).refused(1, "--port")
    iris("serve", "--port", 65536).refused(2, "--port")
    monkeypatch.delattr(socket, "create_server")  # so that not even a faulty guard could open the port
    iris("serve", "--host", "0.0.0.0").refused(2, "IRIS_API_KEY")
    for site in ("*", "null", "page.test", "https://*.page.test"):
        iris("serve", "--allow-origin", site).refused(2, "--allow-origin")


def test_a_full_queue_and_clients_that_leave(served, monkeypatch):
    monkeypatch.setattr(middleware, "PLACES", 3)
    served.settle()
    with ExitStack() as clients:
        running = clients.enter_context(served.open("/iris/generate", ENDLESS))
        assert any(json.loads(line)["event"] == "phase" for line in running)
        waiting = clients.enter_context(served.open("/iris/generate", ENDLESS))
        assert "behind 1" in json.loads(waiting.readline())["text"]
        silent = clients.enter_context(closing(HTTPConnection("127.0.0.1", served.port)))
        silent.request("POST", "/v1/images/generations", json.dumps({"prompt": "a", "steps": 256, "size": "1024x1024"}))
        served.settle(3)
        assert served.ask("/v1/models")[0] == 200
        with pytest.raises(openai.RateLimitError):
            served.openai.images.generate(prompt="a cat")
        assert served.ask("/iris/generate", b" " * (8 << 20))[0] == 429  # more than the sockets hold
    served.settle()
    assert served.ask("/iris/generate", QUICK)[1][-1]["event"] == "image"


def test_slow_checks_hold_up_nobody_else(served, exact, monkeypatch):
    begun, release, describe = threading.Semaphore(0), threading.Event(), type(exact).describe

    def slow(*arguments):
        begun.release()
        assert release.wait(120)
        return describe(*arguments)

    monkeypatch.setattr(type(exact), "describe", slow)
    with ExitStack() as clients:
        clients.callback(release.set)
        for _ in range(4):
            clients.enter_context(served.send("/iris/resolve", QUICK))
            assert begun.acquire(timeout=120)
        assert served.json("/iris/generate", QUICK)["event"] == "image"


def test_resolving_decodes_no_picture(served, monkeypatch):
    body = {"prompt": "a", "inputs": [wire.wrap("a.png", png(photo(96, 64)))] * 4}
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: 1 / 0)
    assert served.json("/iris/resolve", body)["settings"]["width"] == 96


def test_requests_in_hand_at_shutdown_get_a_reason(small, monkeypatch):
    monkeypatch.setattr(serving, "GRACE_SECONDS", 0)
    with closing(Served(ModelSettings(str(small)))) as stopping, ExitStack() as clients:
        running = clients.enter_context(stopping.open("/iris/generate", ENDLESS))
        routes = "/v1/images/generations", "/sdapi/v1/txt2img"
        waiting = [clients.enter_context(stopping.send(route, QUICK)) for route in routes]
        until(lambda: len(stopping.queue.jobs) == 3)
        waiting.append(clients.enter_context(stopping.send(routes[0], b"{", **{"Content-Length": 9})))
        stopping.settle(4)
        stopping.server.should_exit = True
        for response in (each.getresponse() for each in waiting):
            assert (response.status, "is stopping" in json.load(response)["error"]["message"]) == (503, True)
        assert json.loads(running.readlines()[-1])["status"] == 503


def test_a_client_that_stalls_loses_its_place(served, monkeypatch):
    monkeypatch.setattr(middleware, "STALL_SECONDS", 0.05)
    assert served.ask("/iris/generate", b"{", **{"Content-Length": 99})[0] == 408


def test_a_failed_job_spares_the_next(served, exact, monkeypatch, capsys):
    cut = wire.wrap("cut.png", png(photo(99, 99))[:-999])
    status, lines = served.ask("/iris/generate", QUICK | {"init": cut})
    assert (status, lines[-1]["event"], lines[-1]["status"]) == (200, "error", 422)
    assert "can't read cut.png" in lines[-1]["error"]["message"]
    with monkeypatch.context() as patch, pytest.raises(openai.InternalServerError, match="see its log"):
        patch.setattr(type(exact), "generate", lambda *_, **__: 1 / 0)
        served.openai.images.generate(prompt="a cat")
    assert "ZeroDivisionError" in capsys.readouterr().err
    lines = served.ask("/iris/generate", QUICK | {"previews": True, "steps": 2})[1]
    kinds = [line["event"] for line in lines if line["event"] not in ("phase", "block")]
    assert kinds == ["preview", "step", "step", "result", "image"]
    assert same(lines[-1]["data"], exact.generate(Request(**QUICK | {"steps": 2})))


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.sampled_from(["64x64", "AAAA"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["name", "data"]), inner),
    max_leaves=4,
)


@given(st.dictionaries(st.sampled_from(openai_fields.NAMES), VALUES, max_size=2), st.binary(max_size=20))
def test_any_body_gives_a_request_or_a_message(body, noise):
    body = json.dumps({"prompt": "a"} | body).encode()
    for data, translate in ((body, dict), (body, lambda body: openai_fields.read(body).wire_request), (noise, dict)):
        try:
            request = wire.unpack(translate(bodies.read_json(data)))
        except (IrisError, HTTPException) as error:
            assert str(error).isprintable()
        else:
            assert all(isinstance(file, InputFile) for file in request.files())


PART = b'--b\r\nContent-Disposition: form-data; name="%s"%s\r\n\r\n'
FORM = [PART % (b"prompt", b""), *(PART % (name, b'; filename="\xff"') for name in (b"image", b"mask")), b"--b--"]


@given(
    st.lists(st.sampled_from([*FORM, b"\r\n", b"--b\r\n"]) | st.binary(max_size=4), max_size=8).map(b"".join),
    st.sampled_from(["; boundary=b", "; boundary=b; charset=none", "; boundary=", ""]),
)
def test_any_form_without_a_picture_is_refused_with_a_reason(served, body, parameters):
    status, (reply,) = served.ask("/v1/images/edits", body, **{"Content-Type": f"multipart/form-data{parameters}"})
    assert status in (400, 422), reply


@given(st.text(), st.integers(0, 2**63 - 1), st.floats(0, 100), st.lists(st.binary(), max_size=3))
def test_a_request_survives_its_journey(prompt, seed, guidance, files):
    with tempfile.TemporaryDirectory() as here:
        paths = [Path(here, f"{index}.png") for index in range(len(files))]
        for path, data in zip(paths, files, strict=True):
            path.write_bytes(data)
        request = Request(prompt, seed=seed, guidance=guidance, inputs=paths)
        arrived = wire.unpack(json.loads(json.dumps(wire.pack(request))))
        assert replace(arrived, inputs=paths) == request
        assert [file.data for file in arrived.inputs] == files


@pytest.mark.slow
def test_mixed_requests_from_eight_clients(served):
    def kept():
        served.settle()
        served.ask("/iris/generate", {"steps": 0})
        gc.collect()
        return sum(type(each) in (Result, InputFile, asyncio.Queue) for each in gc.get_objects())

    before = kept()
    assert len(soak(served.url, 36)) == 12
    assert kept() <= before + 8  # what the threads last worked on may linger; a leak would hold 50 and more


@pytest.mark.slow
def test_the_command_serves_until_interrupted(small, exact):
    command = [*IRIS, "serve", "-d", small, "--port", "0"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment()
    ) as process:
        try:
            url = process.stdout.readline().strip()
            assert spawn("-p", "a cat", "-o", "x.png", "--server", url).stdout == "x.png\n"
            endless = [*IRIS, "-p", "a", "-s", "256", "-W", "1024", "-H", "1024", "--server", url]
            with subprocess.Popen(endless, stderr=subprocess.PIPE, text=True, env=environment()) as cut_off:
                cut_off.stderr.readline()
                process.send_signal(signal.SIGINT)
                assert "the server is stopping" in cut_off.stderr.read()
            log = process.communicate(timeout=120)[1]
        finally:
            process.kill()
    assert (process.returncode, cut_off.returncode) == (130, 1)
    assert "POST /iris/generate 200" in log
    assert "Traceback" not in log
