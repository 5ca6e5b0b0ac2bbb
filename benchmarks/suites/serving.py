"""Trained SmolLM2-135M-Instruct through coreml-serve on loopback, beside its own Python API.

Each run is one whole request, from sending it to the end of its stream, with the prompt cached.
"""

import http.client
import json
import multiprocessing
import socket
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.rows import Jobs, Row, Sample, Side
from benchmarks.suites import smollm2
from benchmarks.workspace import Workspace
from coreml_model_kit.jobs.benchmark import timed
from mlprogram import Engine
from mlprogram.types import StrPath

_TOKENS = 64
_MESSAGES = [{"role": "user", "content": "Tell me a long story about a lighthouse keeper."}]
_START_SECONDS = 60


def _bundle(workspace: Workspace) -> Path:
    return smollm2.bundle(workspace, "135m", 16)


def api(workspace: Workspace) -> Jobs:
    from llm_coreml import Pipeline

    pipeline = Pipeline(_bundle(workspace), engine=workspace.engine)
    return {"chat": _job(lambda: pipeline.chat(_MESSAGES, temperature=0, max_tokens=_TOKENS).text)}


def start_server(bundle: StrPath, engine: Engine = "auto", *options: str) -> int:
    """Serve it as `m` until this process ends. The result is the port."""
    from coreml_serve.__main__ import main

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = [f"m={bundle}", f"--port={port}", f"--engine={engine}", *options]
    # A daemon is sent SIGTERM when this process ends.
    multiprocessing.get_context("spawn").Process(target=main, args=[words], daemon=True).start()
    for _ in range(10 * _START_SECONDS):
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            break
        time.sleep(0.1)
    return port


def served(workspace: Workspace) -> Jobs:
    port = start_server(_bundle(workspace), workspace.engine)

    def ask(path: str, piece: Callable[[Any], str], **fields: Any) -> str:
        body = json.dumps({"model": "m", "messages": _MESSAGES, "stream": True} | fields)
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
            connection.request("POST", path, body)
            lines = (line.removeprefix(b"data: ") for line in connection.getresponse())
            return "".join(piece(json.loads(line)) for line in lines if line.startswith(b"{"))

    options = {"temperature": 0, "num_predict": _TOKENS}
    ollama = partial(ask, "/api/chat", lambda frame: frame["message"]["content"], options=options)
    openai = partial(
        ask,
        "/v1/chat/completions",
        lambda chunk: chunk["choices"][0]["delta"].get("content", ""),
        temperature=0,
        max_tokens=_TOKENS,
    )
    return {"ollama": _job(ollama), "openai": _job(openai)}


def _job(reply: Callable[[], str]) -> Callable[[], Sample]:
    def job() -> Sample:
        text, seconds = timed(reply)
        # No memory is reported: this process's would leave out the server's.
        measures = {"seconds": seconds / _TOKENS, "peak_mib": 0}
        return Sample(measures, np.frombuffer(text.encode(), np.uint8))

    job()
    return job


_SERVED, _API = Side("coreml-serve", served), Side("the Python API", api).job("chat")

ROWS = [
    Row(
        f"serve-{name.lower()}",
        f"A token by {name}'s protocol",
        _SERVED.job(name.lower()),
        _API,
        1.05,
        rounds=15,
    )
    for name in ("Ollama", "OpenAI")
]
