"""Loading, unloading, the queue, crashes, pulls and shutdown."""

import math
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import httpx
import ollama
import psutil
import pytest
from bundle_edits import contents
from serve_support import serving, user, wait_for

from coreml_serve import durations

ONE = {"num_predict": 1}


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="module")
def small(bundles, tmp_path_factory):
    """Room for two of its three models, and for two requests to wait."""
    broken = shutil.copytree(bundles / "llm", tmp_path_factory.mktemp("copy") / "other")
    models = [bundles / "scripted", bundles / "llm", broken]
    with serving(broken.parent, *models, "--max-loaded=2", "--max-queue=2") as running:
        yield running


def test_a_slow_load_stops_nothing_else_and_its_queue_is_bounded(small, gate):
    request = {"model": "scripted", "messages": user("«Hi»"), "stream": False}
    small.post("/api/chat", model="scripted", keep_alive=0)
    with gate.held():
        first, *queued = (small.send("/api/chat", **request) for _ in range(3))
        wait_for(gate.calls)
        assert small.ask("llm", "Hi", options=ONE).status_code == 200
        full = small.post("/v1/chat/completions", **request)
        assert (full.status_code, full.json()["error"]["code"]) == (503, "queue_full")
        queued.pop().close()
        small.settle()
        queued.append(small.send("/api/chat", **request))
        small.settle()
    for connection in (first, *queued):
        with connection:
            assert connection.recv(12) == b"HTTP/1.1 200"


def test_the_model_that_was_idle_longest_makes_room(small):
    for model in ("scripted", "llm", "scripted"):
        small.ask(model, "«»", options=ONE)
    evicted = small.worker("llm")
    assert small.ask("other", "Hi", options=ONE).json()["load_duration"] > 0
    assert (small.loaded(), is_gone(evicted)) == ({"scripted", "other"}, True)


def test_keep_alive_sets_how_long_an_idle_model_stays(small):
    def seconds_left():
        (model,) = (each for each in small.ollama.ps().models if each.model == "other:latest")
        return (model.expires_at - datetime.now(UTC)).total_seconds()

    assert small.ollama.generate("other", keep_alive="1h30m").done_reason == "load"
    assert small.ask("other", "Hi", options=ONE).json()["load_duration"] == 0
    assert 5300 < seconds_left() <= 5400
    small.ask("other", "Hi", options=ONE, keep_alive=-1)
    assert seconds_left() > 20 * 365 * 86400
    worker = small.worker("other")
    small.ask("other", "Hi", options=ONE, keep_alive=0.05)
    wait_for(lambda: is_gone(worker))
    assert "other" not in small.loaded()


def test_a_failed_load_is_named_and_the_next_request_tries_again(small):
    assert small.ollama.chat("other", keep_alive=0).done_reason == "unload"
    head = small.log.parent / "other/head.mlpackage"
    hidden = head.rename(head.with_name("hidden"))
    failure = small.ask("other", "Hi", options=ONE)
    assert (failure.status_code, "head.mlpackage" in failure.json()["error"]) == (500, True)
    assert "other" not in small.loaded()
    hidden.rename(head)
    assert small.ask("other", "Hi", options=ONE).status_code == 200


def test_a_process_that_died_while_idle_costs_no_request(small):
    small.ask("other", "Hi", options=ONE)
    small.worker("other").kill()
    assert small.ask("other", "Hi", options=ONE).status_code == 200


def test_audio_that_is_cut_off_by_a_crash_does_not_look_whole(server):
    request = {"model": "moss", "input": "Hello there. " * 300, "response_format": "pcm"}
    with server.http.stream("POST", "/v1/audio/speech", json=request) as answer:
        server.worker("moss").kill()
        with pytest.raises(httpx.RemoteProtocolError):
            answer.read()


def test_the_servers_own_process_loads_no_model(server):
    server.ask("llm", "Hi", options=ONE)
    if not psutil.LINUX:
        pytest.skip("platform: only Linux lists what a process has mapped")
    mapped = {
        name: " ".join(region.path for region in process.memory_maps())
        for name, process in (
            ("own", psutil.Process(server.process.pid)),
            ("worker", server.worker("llm")),
        )
    }
    assert ("tokenizers" in mapped["worker"], "torch" in mapped["worker"]) == (True, False)
    assert "tokenizers" not in mapped["own"]


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM)]
)
def test_shutdown_answers_open_requests_and_leaves_no_process(
    bundles, tmp_path, gate, number, status
):
    with (
        serving(tmp_path, bundles / "scripted") as server,
        gate.held(),
        ThreadPoolExecutor() as pool,
    ):
        asked = pool.submit(server.ask, "scripted", "«Hi»")
        wait_for(gate.calls)
        (worker,) = psutil.Process(server.process.pid).children(recursive=True)
        server.process.send_signal(number)
        assert (server.process.wait(30), is_gone(worker)) == (status, True)
        assert asked.result().json() == {"error": "The server is shutting down."}
        assert "Traceback" not in server.log.read_text()


def test_a_killed_server_leaves_no_process_either(bundles, tmp_path):
    with serving(tmp_path, bundles / "llm") as server:
        server.ollama.generate("llm")
        worker = server.worker("llm")
        server.process.kill()
        wait_for(lambda: is_gone(worker))


def test_bundles_come_from_the_hub_at_the_start_and_by_pull(bundles, hub, tmp_path):
    hub.add("owner/first", contents(bundles / "llm"))
    hub.add("owner/second", contents(bundles / "gemma"))
    shutil.copytree(bundles / "llm", tmp_path / "local/folder")
    with serving(tmp_path, "owner/first@main", "--allow-pull") as server:
        statuses = [each.status for each in server.ollama.pull("hf.co/owner/second", stream=True)]
        assert statuses[-1] == server.ollama.pull("first").status == "success"
        names = [model.model for model in server.ollama.list().models]
        assert names == ["first:latest", "hf.co/owner/second:latest"]
        assert server.ask(names[1], "Hi", options=ONE).status_code == 200
        for name in ("local/folder", str(tmp_path / "local/folder"), "llama3"):
            with pytest.raises(ollama.ResponseError, match=r"model: .* \(status code: 400"):
                server.ollama.pull(name)


def test_a_published_speech_bundle_needs_no_manifest(bundles, tmp_path):
    (shutil.copytree(bundles / "moss", tmp_path / "moss") / "bundle.json").unlink()
    with serving(tmp_path, tmp_path / "moss") as server:
        request = {"model": "tts-1", "input": "Hi.", "response_format": "pcm"}
        said = [
            server.post("/v1/audio/speech", **request, voice=v) for v in ("nova", "nova", "onyx")
        ]
        assert [answer.status_code for answer in said] == [200] * 3
        assert said[0].content == said[1].content != said[2].content


@pytest.mark.parametrize(
    ("given", "seconds"),
    [
        *((0, 0), ("0s", 0), ("1h30m0s", 5400), ("1.5ms", 0.0015), ("300", 300)),
        *((-1, math.inf), ("-1m", math.inf), (10**400, math.inf)),
        *(("", None), ("5 m", None), (True, None), ("1" * 10**6, None)),
    ],
    ids=lambda value: str(value)[:12],
)
def test_durations(given, seconds):
    assert durations.seconds(given) == seconds
