"""Tokens a second for two clients at once: from one worker, and with a second on the GPU.

python -m benchmarks.second_worker BUNDLE

It is for a Mac. Elsewhere both workers share the CPU, and the figures say nothing of a device.
"""

import json
import multiprocessing
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPConnection
from typing import Any

from benchmarks.suites.serving import start_server

_TOPICS = ("a lighthouse keeper", "a travelling baker")
_TOKENS, _REQUESTS = 64, 4  # of a reply, and of each client
_LOAD_SECONDS = 1800
_SERVERS = (
    (1, ["--compute-units=cpuAndNeuralEngine"]),
    (1, ["--compute-units=cpuAndGPU"]),
    (2, ["--compute-units=cpuAndNeuralEngine", "--second-worker=cpuAndGPU"]),
)


def _call(port: int, path: str, body: Any = None) -> Any:
    connection = HTTPConnection("127.0.0.1", port, timeout=_LOAD_SECONDS)
    try:
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        answer = json.load(connection.getresponse())
    finally:
        connection.close()
    if "error" in answer:
        sys.exit(answer["error"])
    return answer


def _client(port: int, requests: int, topic: str) -> int:
    options = {"temperature": 0, "num_predict": _TOKENS}
    body = {"model": "m", "prompt": f"Tell a long story about {topic}.", "options": options}
    answers = (_call(port, "/api/generate", body | {"stream": False}) for _ in range(requests))
    return sum(answer["eval_count"] for answer in answers)


def _rate(port: int, requests: int) -> float:
    started = time.perf_counter()
    with ThreadPoolExecutor(len(_TOPICS)) as clients:
        tokens = sum(clients.map(partial(_client, port, requests), _TOPICS))
    return tokens / (time.perf_counter() - started)


def main(bundle: str) -> None:
    for workers, options in _SERVERS:
        port = start_server(bundle, "auto", *options)
        deadline = time.monotonic() + _LOAD_SECONDS
        while len(_call(port, "/api/ps")["models"]) < workers:
            if time.monotonic() > deadline:
                sys.exit("The second worker did not load. The server's log has the cause.")
            _rate(port, 1)
        _rate(port, 1)  # so that no worker's first call is timed
        print(f"{' '.join(options)}: {_rate(port, _REQUESTS):.1f} tokens a second", flush=True)
        for server in multiprocessing.active_children():
            server.terminate()
            server.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
