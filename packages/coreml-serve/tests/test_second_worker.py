"""Two workers for a model, on the double of Core ML. That shows no speed, and no device."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from serve_support import Gate, serving, user, wait_for

SECOND = "a second worker for scripted"


@pytest.fixture(scope="module")
def folder(bundles, tmp_path_factory):
    return shutil.copytree(bundles / "scripted", tmp_path_factory.mktemp("two") / "scripted")


@pytest.fixture(scope="module")
def two(folder):
    options = ["--compute-units=cpuAndNeuralEngine", "--second-worker=cpuAndGPU"]
    with serving(folder.parent, folder, *options, engine="coreml") as running:
        yield running


def chat(server, messages):
    answer = server.post("/v1/chat/completions", model="scripted", messages=messages).json()
    cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
    return answer["choices"][0]["message"]["content"], cached


def while_the_first_is_busy(server, folder, action):
    """The first worker has begun a request, which cannot end until `action` has."""
    chat(server, messages := user("The first's «A»"))
    gate = Gate(folder, server.worker("scripted").pid)
    with ThreadPoolExecutor() as pool:
        with gate.held():
            held = pool.submit(chat, server, messages)
            wait_for(gate.calls)
            result = action()
        assert held.result()[0] == "A"
    return result


def test_a_busy_model_gets_a_second_worker_and_conversations_stay_with_their_caches(two, folder):
    story = user("A long story. " * 9 + "«B»")
    assert while_the_first_is_busy(two, folder, lambda: chat(two, story))[0] == "B"
    assert [(each["name"], each["compute_units"]) for each in two.ps()] == [
        ("scripted:latest", {"*": "cpuAndNeuralEngine"}),
        ("scripted:latest", {"*": "cpuAndGPU"}),
    ]
    workers = two.worker("scripted"), two.worker(SECOND)
    units = [set((folder / f"units-{each.pid}").read_text().split()) for each in workers]
    assert units == [{"CPU_AND_NE"}, {"CPU_AND_GPU"}]

    # Both are free now, and a new conversation would go to the first.
    text, cached = chat(two, [*story, {"role": "assistant", "content": "B"}, *user("«C»")])
    assert (text, cached > 126) == ("C", True)
    assert chat(two, user("The first's «A»"))[1] > 12


def test_a_second_worker_that_dies_or_cannot_load_costs_no_request(two, folder):
    def ask_and_see_it_fail():
        waiting = two.send("/api/chat", model="scripted", messages=user("«B»"))
        wait_for(lambda: "goes on without a second worker" in two.log.read_text())
        return waiting

    while_the_first_is_busy(two, folder, lambda: chat(two, user("«B»")))
    two.worker(SECOND).kill()
    wait_for(lambda: len(two.ps()) == 1)
    (folder / "no-gpu").touch()
    with while_the_first_is_busy(two, folder, ask_and_see_it_fail) as waiting:
        assert waiting.recv(12) == b"HTTP/1.1 200"
    (folder / "no-gpu").unlink()
    assert (len(two.ps()), two.log.read_text().count(f"Loading {SECOND}")) == (1, 2)
    two.post("/api/chat", model="scripted", keep_alive=0)
    assert (two.ps(), psutil.Process(two.process.pid).children()) == ([], [])
