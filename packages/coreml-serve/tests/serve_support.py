"""The real command on loopback, and ways to call it."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import anthropic
import httpx
import ollama
import openai
import psutil
import pydantic

# Even if the tests are killed, the alarm ends it. A background job starts with Ctrl-C ignored.
_MAIN = """
import signal
signal.alarm(900)
signal.signal(signal.SIGINT, signal.default_int_handler)
from coreml_serve.__main__ import main
main()
"""
PLACE = {"type": "object", "properties": {"city": {"enum": ["Köln", "Oslo"]}}, "required": ["city"]}
PLACE |= {"additionalProperties": False}
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Köln"}}</tool_call>'


class Place(pydantic.BaseModel):
    city: Literal["Köln", "Oslo"]


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def user(content):
    return [{"role": "user", "content": content}]


def frames(response):
    return [json.loads(line) for line in response.text.splitlines()]


def events(response):
    *sent, done, end = response.text.split("\n\n")
    assert (done, end) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in sent]


def named_events(response):
    *sent, end = response.text.split("\n\n")
    pairs = [re.fullmatch(r"event: (.+)\ndata: (.+)", event).groups() for event in sent]
    assert (end, all(json.loads(data)["type"] == name for name, data in pairs)) == ("", True)
    return [json.loads(data) for _, data in pairs]


class Server:
    def __init__(self, process, log):
        self.process, self.log = process, log
        wait_for(lambda: " at http" in log.read_text() or process.poll() is not None, 120)
        found = re.search(r"at (http://127\.0\.0\.1:(\d+))", log.read_text())
        assert found, log.read_text()
        self.url, self.port = found[1], int(found[2])
        options = {"base_url": self.url, "timeout": 120, "trust_env": False, "verify": False}
        self.http = httpx.Client(**options)
        self.ollama = ollama.Client(options.pop("base_url"), **options)
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=self.url, api_key="none", max_retries=0)

    def post(self, path, **body):
        return self.http.post(path, content=json.dumps(body))

    def ask(self, model, content, **others):
        body = {"model": model, "messages": user(content), "stream": False} | others
        return self.post("/api/chat", **body)

    def send(self, path, **body):
        """A connection whose answer has not been read. Closing it abandons the request."""
        data = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        connection.sendall(head.encode() + data)
        return connection

    def settle(self):
        """Each round trip takes its event loop through a few turns."""
        for _ in range(5):
            self.http.get("/")

    def loaded(self):
        return {each["name"].removesuffix(":latest") for each in self.ps()}

    def ps(self):
        return self.http.get("/api/ps").json()["models"]

    def worker(self, model):
        pids = re.findall(rf"Loading {model} in process (\d+)", self.log.read_text())
        return psutil.Process(int(pids[-1]))


@contextmanager
def serving(folder, *arguments, engine="numpy"):
    """`folder` gets the log, and the entry point of the scripted runtime."""
    (record := folder / "a_scripted-1.dist-info").mkdir(exist_ok=True)
    (record / "METADATA").write_text("Name: a-scripted\nVersion: 1\n")
    (record / "entry_points.txt").write_text(
        "[coreml_serve.runtimes]\na-scripted = serve_scripted:Scripted\n"
    )
    helpers = (Path(__file__).parent, Path(__file__).parents[2] / "mlprogram/tests")
    paths = filter(None, (folder, *helpers, os.environ.get("PYTHONPATH")))
    variables = os.environ | {"PYTHONPATH": ":".join(map(str, paths))}
    command = [sys.executable, "-c", _MAIN, *map(str, arguments), "--port=0", f"--engine={engine}"]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, env=variables, cwd=folder) as process,
    ):
        try:
            yield Server(process, folder / "log")
        finally:
            process.terminate()


class Gate:
    """Watches and holds up the calls of a scripted bundle's graphs, in one process or in any."""

    def __init__(self, bundle, pid=""):
        self._calls, self._hold = bundle / "calls", bundle / f"hold{pid}"

    def calls(self):
        """How many tokens each took."""
        return list(map(int, self._calls.read_text().split()))

    @contextmanager
    def held(self):
        """The next call begins, and does not end."""
        self._calls.write_text("")
        self._hold.touch()
        try:
            yield
        finally:
            self._hold.unlink()
