"""32 clients send 1,000 mixed requests to the stand-ins. A tenth leave, and a worker is killed.

A busy model has two workers. Until the second has loaded, it is served as it would be by one.
"""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import psutil
import pytest
from serve_support import events, frames, serving, user, wait_for

import llm_coreml
import moss_tts_coreml
from coreml_model_kit.runtime import pcm16

CLIENTS, REQUESTS, KILLED_AT = 32, 1000, 200
GROWTH_MIB = 8
MODELS = ("llm", "scripted", "gemma", "moss")
# A token's logits move by an fp16 step, 0.002, according to whether a block or a step cached those
# before it. With these seeds, the replies stay the same under three times as much noise.
SEEDS = (11, 25, 53, 65, 85, 123, 124, 135)
TYPED = "Заче нам столько хлеба?"


@pytest.fixture
def server(bundles, tmp_path):
    options = [f"--voice=ana={bundles}/ana.wav", "--max-loaded=4", "--second-worker=cpuAndGPU"]
    with serving(tmp_path, *(bundles / name for name in MODELS), *options) as running:
        yield running


def test_each_request_gets_its_own_answer_or_a_named_error_and_memory_stays_flat(
    server, bundles, gate
):
    llm = llm_coreml.Pipeline(bundles / "llm", engine="numpy")
    moss = moss_tts_coreml.Pipeline(bundles / "moss", engine="numpy")
    voiced = moss.synthesize("Hi.", reference=bundles / "ana.wav").audio
    sampling = {"temperature": 1.5, "top_k": 50, "max_tokens": 4}
    prompts = [f"{topic} is what this chat is about." for topic in "ABCDEFGH"]
    # Each from an empty cache, so the server's caches cannot have a share in them.
    replies = [
        llm.reset() or llm.chat(prompt, seed=seed, **sampling).text
        for prompt, seed in zip(prompts, SEEDS, strict=True)
    ]
    assert len(set(replies)) == len(prompts)

    def case(number):
        """The path, the body, how to read the answer, and the right one."""
        kind, topic = random.Random(number).randrange(40), number % len(prompts)
        if kind == 0:
            body = {"model": "moss", "input": "Hi.", "voice": "ana", "response_format": "wav"}
            return "/v1/audio/speech", body, lambda a: a.content[44:], pcm16(voiced)
        if kind < 6:
            path = f"/v2/check?language=ru&text={quote(' ' * number + TYPED)}"
            return path, {}, lambda a: a.json()["matches"][0]["offset"], number
        if kind < 8:
            return "/api/show", {"model": f"m{number}"}, lambda a: a.status_code, 404
        if kind < 24:
            body = {"model": "llm", "messages": user(prompts[topic]), "stream": True}
            body["seed"] = SEEDS[topic]
            return "/v1/chat/completions", body | sampling, read_events, replies[topic]
        body = {"model": "scripted", "messages": user(f"«{number}»"), "stream": kind < 34}
        return "/api/chat", body, read_frames, str(number)

    def client(number):
        path, body, read, right = case(number)
        if number == KILLED_AT:
            with gate.held():  # so that it dies in the middle of a request
                wait_for(gate.calls)
                server.worker("scripted").kill()
        if number % 10 == 9:
            with server.send(path, **body) as connection:
                if number % 20 == 9:  # the others leave while they wait
                    connection.recv(1)
            return "abandoned"
        answer = server.post(path, **body)
        if "process ended (Killed" in answer.text:
            return "crashed"
        assert read(answer) == right, number
        return "right"

    def memory():
        workers = map(server.worker, (*MODELS, "a second worker for llm"))
        processes = (psutil.Process(server.process.pid), *workers)
        return {p.pid: (p.memory_info().rss / 2**20, p.num_fds()) for p in processes}

    with ThreadPoolExecutor(CLIENTS) as clients:
        outcomes = Counter(clients.map(client, range(REQUESTS // 2)))
        halfway = memory()
        outcomes.update(clients.map(client, range(REQUESTS // 2, REQUESTS)))
    end = memory()
    assert (outcomes["abandoned"], outcomes["right"] + outcomes["crashed"]) == (100, 900)
    assert outcomes["crashed"] <= 1  # none, if the one that was running had been abandoned
    assert end.keys() == halfway.keys()
    for pid, (mib, files) in end.items():
        assert mib - halfway[pid][0] < GROWTH_MIB
        assert files - halfway[pid][1] <= CLIENTS


def read_events(answer):
    return "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in events(answer))


def read_frames(answer):
    return "".join(frame["message"]["content"] for frame in frames(answer))
