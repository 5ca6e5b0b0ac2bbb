"""Who is let in, and what is refused. Other addresses are only text: none is bound or called."""

import asyncio
import copy
import json
import shlex
import socket
import sys
from importlib import metadata

import pytest
import uvicorn
from serve_support import serving, user
from starlette.responses import PlainTextResponse

from coreml_serve import cli, runtimes
from coreml_serve.server import _Connection

TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
CALL = {"id": "a", "function": {"name": "f", "arguments": "{}"}}
CHAT, OPENAI, SPEECH = "/api/chat", "/v1/chat/completions", "/v1/audio/speech"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"


@pytest.fixture
def start(run_cli, monkeypatch):
    """Runs the command as far as its bind. Gives the error, or "binding"."""

    def listen(host, port):
        raise OSError("binding")

    monkeypatch.setattr("coreml_serve.server.listen", listen)
    monkeypatch.delenv("COREML_SERVE_API_KEY", raising=False)
    return lambda *options: run_cli(cli.app, "x", *options).err.removeprefix("error: ").strip()


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "0", "localhost.example"])
def test_another_address_needs_a_key_or_a_waiver(start, monkeypatch, host):
    assert "Give --api-key, or --no-auth" in start("--host", host)
    assert start("--host", host, "--api-key", "").startswith("--api-key: expected")
    assert (
        start("--host", host, "--api-key", "k") == start("--host", host, "--no-auth") == "binding"
    )
    monkeypatch.setenv("COREML_SERVE_API_KEY", "k")
    assert start("--host", host) == "binding"


def test_loopback_needs_neither(start):
    assert {start(), *(start("--host", host) for host in ("localhost", "::1"))} == {"binding"}


@pytest.mark.parametrize(
    ("header", "value", "status"),
    [
        *(("host", host, 200) for host in ("LOCALHOST:1", "[::1]:1", "10.0.0.2", "a.local.")),
        *(("host", host, 200) for host in ("host.docker.internal", socket.gethostname())),
        *(("host", host, 403) for host in ("a.example", "localhost.example", "a.example/.local")),
        *(("origin", o, 200) for o in ("http://localhost:3000", "app://x", "moz-extension://1")),
        *(("origin", o, 403) for o in ("https://a.example", "http://localhost.example", "null")),
        ("sec-fetch-site", "cross-site", 403),
    ],
)
def test_host_and_origin(server, header, value, status):
    answer = server.http.post("/api/show", json={"model": "llm"}, headers={header: value})
    shared = value if (header, status) == ("origin", 200) else None
    assert (answer.status_code, answer.headers.get("access-control-allow-origin")) == (
        status,
        shared,
    )


def test_a_key_guards_every_route_but_a_preflight(bundles, tmp_path):
    with serving(tmp_path, bundles / "gemma", "--api-key=secret") as server:
        for path in ("/", "/api/tags", "/v1/models", "/v2/languages"):
            for key, status in ((None, 401), ("secre", 401), ("secret", 200)):
                headers = {"authorization": f"Bearer {key}", "host": "a.example"} if key else {}
                assert server.http.get(path, headers=headers).status_code == status
        for key, status in (("secre", 401), ("secret", 200)):
            assert server.http.get("/v1/models", headers={"x-api-key": key}).status_code == status
        for key, status in (("é", 401), ("secret", 200)):
            form = {"language": "ru", "text": "", "apiKey": key}
            assert server.http.post("/v2/check", data=form).status_code == status
        asked = "authorization, content-type, x-stainless-os"
        headers = {"origin": "http://localhost", "access-control-request-headers": asked}
        headers["access-control-request-method"] = "POST"
        preflight = server.http.options(OPENAI, headers=headers)
        assert (preflight.status_code, preflight.headers["access-control-allow-headers"]) == (
            200,
            asked,
        )
        assert "secret" not in server.log.read_text()


def test_a_body_past_the_limit_is_refused_however_it_is_sent(server):
    body = json.dumps({"model": "llm"}).encode().ljust(4 * 2**20)
    assert server.http.post("/api/show", content=body).status_code == 200
    for content in (body + b" ", iter([body, b" "])):
        answer = server.http.post("/api/show", content=content)
        assert (answer.status_code, answer.json()) == (
            413,
            {"error": "body: expected at most 4194304 bytes."},
        )


@pytest.mark.parametrize("earlier", [b"", b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"])
def test_a_connection_that_never_ends_its_headers_is_closed(monkeypatch, earlier):
    async def slow(scope, receive, send):
        await asyncio.sleep(0.2)  # an answer may take longer than the headers are given
        await PlainTextResponse("Done.")(scope, receive, send)

    async def converse(listener):
        running = uvicorn.Server(
            uvicorn.Config(slow, http=_Connection, lifespan="off", log_config=None)
        )
        serving = asyncio.create_task(running.serve([listener]))
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        if earlier:
            writer.write(earlier)
            await reader.readuntil(b"Done.")
        writer.write(b"GET / HTTP/1.1\r\nHost: local")
        assert await asyncio.wait_for(reader.read(), 30) == b""
        writer.close()
        running.should_exit = True
        await serving

    monkeypatch.setattr("coreml_serve.server._HEADER_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        asyncio.run(converse(listener))


@pytest.mark.parametrize("body", [b"", b"[]", b'{"a": NaN}', b"\xff{}", b"[" * 10**5], ids=len)
def test_a_body_that_is_no_json_object(server, body):
    answer = server.http.post(OPENAI, content=body)
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, "body")


def test_a_name_is_never_a_path(server, bundles):
    for name in (str(bundles / "llm"), "../llm", "owner/name"):
        answer = server.post("/api/show", model=name)
        assert (answer.status_code, "not found" in answer.json()["error"]) == (404, True)
    for model, file in (("omni", "more/rita.json"), ("moss", "ana.wav")):
        answer = server.post(SPEECH, model=model, input="Hi.", voice=str(bundles / file))
        assert (answer.status_code, answer.json()["error"]["param"]) == (400, "voice")


@pytest.mark.parametrize(
    ("path", "changes", "field"),
    [
        (CHAT, {"model": "moss"}, "model"),
        (CHAT, {"messages": [{"role": "king"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user", "images": ["a"]}]}, "messages[0].images"),
        (CHAT, {"messages": user("\ud800")}, "messages[0].content"),
        (CHAT, {"messages": user(" ")}, "messages"),
        (CHAT, {"messages": user("a") * 5000}, "messages"),
        (CHAT, {"options": {"temperature": -1}}, "options.temperature"),
        (CHAT, {"options": {"stop": ["a"] * 65}}, "options.stop"),
        (CHAT, {"keep_alive": "soon"}, "keep_alive"),
        (CHAT, {"model": "gemma", "think": True}, "think"),
        (CHAT, {"model": "gemma", "tools": [TOOL]}, "tools"),
        (CHAT, {"format": "xml"}, "format"),
        (CHAT, {"format": {"type": "nonsense"}}, "format"),
        ("/api/generate", {"template": "{{ 6 * 7 }}"}, "template"),
        ("/api/generate", {"context": [1, 2, 999]}, "context"),
        ("/api/generate", {"raw": True, "system": "a"}, "raw"),
        (OPENAI, {"messages": []}, "messages"),
        (OPENAI, {"messages": user([{"type": "image_url"}])}, "messages[0].content[0].type"),
        (OPENAI, {"max_tokens": 0}, "max_tokens"),
        (OPENAI, {"n": 2}, "n"),
        (OPENAI, {"logit_bias": {"1": 1}}, "logit_bias"),
        (OPENAI, {"tool_choice": "required"}, "tool_choice"),
        ("/v1/completions", {"prompt": ""}, "prompt"),
        ("/v1/completions", {"prompt": [1]}, "prompt[0]"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"input": user([{"type": "input_image"}])}, "input[0].content[0].type"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools[0].type"),
        (RESPONSES, {"input": []}, "input"),
        (MESSAGES, {"messages": user([{"type": "image"}])}, "messages[0].content[0].type"),
        (MESSAGES, {"tool_choice": {"type": "any"}}, "tool_choice"),
        (SPEECH, {}, "model"),
        (SPEECH, {"model": "moss", "speed": 2}, "speed"),
        (SPEECH, {"model": "moss", "input": " "}, "input"),
        (SPEECH, {"model": "omni", "input": "a" * 4097}, "input"),
        (SPEECH, {"model": "omni", "instructions": "like a pirate"}, "instructions"),
        (SPEECH, {"model": "omni", "response_format": "aac"}, "response_format"),
    ],
)
def test_bad_input_gets_a_400_that_names_the_field(server, path, changes, field):
    texts = {"messages": user("a"), "input": "a"} | ({} if path == RESPONSES else {"prompt": "a"})
    answer = server.post(path, **{"model": "llm"} | texts | changes)
    error = answer.json()["error"]
    if path == MESSAGES:
        error = error["message"]
    named = error.partition(": ")[0] if isinstance(error, str) else error["param"]
    assert (answer.status_code, named) == (400, field)


def places(value, path=()):
    members = value.items() if isinstance(value, dict) else enumerate(value)
    for key, member in members:
        yield (*path, key)
        if isinstance(member, dict | list):
            yield from places(member, (*path, key))


@pytest.mark.parametrize("path", [CHAT, OPENAI, RESPONSES, MESSAGES])
def test_no_value_in_any_field_is_a_server_error(server, path):
    sampling = {"seed": 1, "top_k": 1, "top_p": 1, "temperature": 0, "stop": ["z"]}
    messages = [{"role": "assistant", "content": "", "tool_calls": [CALL]}, *user("«»")]
    request = {"model": "scripted", "messages": messages, "tools": [TOOL], "stream": False}
    if path == CHAT:
        request |= {"options": sampling | {"num_predict": 1}, "keep_alive": 99, "think": False}
    elif path == RESPONSES:
        items = [{"type": "function_call", "call_id": "a"} | CALL["function"]]
        items.append({"type": "function_call_output", "call_id": "a", "output": "«»"})
        request = {"model": "scripted", "input": items, "tools": [{"name": "f", "parameters": {}}]}
        request |= {"tool_choice": {"name": "f"}, "max_output_tokens": 1}
        request |= {"text": {"format": {"type": "json_schema", "schema": {}}}}
    elif path == MESSAGES:
        blocks = [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]
        result = user([{"type": "tool_result", "tool_use_id": "a", "content": "«»"}])
        request = {
            "model": "scripted",
            "messages": [{"role": "assistant", "content": blocks}, *result],
        }
        request |= {"tools": [{"name": "f", "input_schema": {}}], "max_tokens": 1, "system": "a"}
    else:
        request |= sampling | {
            "max_tokens": 1,
            "tool_choice": "required",
            "reasoning_effort": "none",
        }
    for *parents, key in places(request):
        for value in (None, True, -1.5, 10**400, "\ud800", [[]], {"a": []}):
            changed = target = copy.deepcopy(request)
            for parent in parents:
                target = target[parent]
            target[key] = value
            answer = server.post(path, **changed)
            assert answer.status_code in (200, 400), (parents, key, value, answer.text)


def test_other_routes_get_their_protocols_own_error(server):
    missing = server.post("/api/embed")
    assert (missing.status_code, list(missing.json())) == (404, ["error"])
    assert server.post("/v1/embeddings").json()["error"]["type"] == "not_found_error"
    assert server.http.get("/v2/words").text.startswith("Error: ")
    assert server.http.get(CHAT).status_code == 405
    assert server.post("/api/pull", model="owner/name").status_code == 403


def test_prompts_are_not_logged_even_when_a_model_fails(server):
    failure = server.post(OPENAI, model="scripted", messages=user("private «RAISE»"))
    assert (failure.json()["error"]["code"], failure.headers["x-should-retry"]) == (
        "model_failed",
        "false",
    )
    server.http.get("/v2/check", params={"language": "ru", "text": "private заче"})
    server.post(SPEECH, model="moss", input="private")
    assert "serve_scripted.py" in server.log.read_text()
    assert "private" not in server.log.read_text().replace(
        "/private/", ""
    )  # a Mac's temporary files


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        ({"url": "file:///my%20clone/coreml-serve", "dir_info": {}}, "/my clone/llm-coreml"),
        (
            {"url": "file:///clone", "vcs_info": {"commit_id": "abc"}},
            "llm-coreml @ git+file:///clone@abc#subdirectory=packages/llm-coreml",
        ),
        ({}, "./packages/llm-coreml"),
    ],
)
def test_a_missing_runtime_gets_its_install_command(bundles, run_cli, monkeypatch, origin, source):
    monkeypatch.setattr(runtimes, "GROUP", "an.empty.group")
    installed = metadata.distribution("coreml-serve")
    monkeypatch.setattr(installed, "read_text", lambda _: json.dumps(origin))
    monkeypatch.setattr(runtimes.metadata, "distribution", lambda _: installed)
    result = run_cli(cli.app, bundles / "llm", "--port=0")
    advice = shlex.split(result.err.partition("Run: ")[2])
    assert (result.code, advice) == (
        2,
        ["uv", "pip", "install", "--python", sys.executable, source],
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["llm", "LLM=gemma"], "Two bundles are named LLM"),
        (["моя=llm"], "Give it as NAME=BUNDLE"),
        (["nowhere"], "there is no such folder"),
        (["voices"], "expected a bundle from one of"),
        (["llm", "--keep-alive=soon"], "--keep-alive: expected"),
        (["llm", "--voice=ana=absent.wav"], "--voice: expected"),
        (["gemma", "--voice=ana=ana.wav"], "no bundle here takes a .wav file"),
        (["gemma", "--compute-units=step=cpuOnly"], "no graph has the role 'step'"),
    ],
)
def test_a_bad_command_is_refused_before_serving(bundles, run_cli, monkeypatch, arguments, message):
    monkeypatch.chdir(bundles)
    monkeypatch.setattr("coreml_serve.server._Server", None)
    result = run_cli(cli.app, *arguments, "--port=0")
    assert (result.code, message in result.err) == (2, True), result.err


def test_a_port_that_is_taken(server, run_cli):
    result = run_cli(cli.app, "x", "--port", server.port)
    assert (result.code, "stop it or give --port" in result.err) == (2, True)
