"""Other people's clients, against trained SmolLM2-135M-Instruct."""

import json
import os
import pty
import re
import select
import shutil
import subprocess

import ollama
import openai
import pydantic
import pytest
from bundle_edits import put
from manual_pages import ROOT, blocks
from serve_support import serving, user

pytestmark = pytest.mark.hub

QUESTION = "What is the capital of France?"


class Capital(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)


@pytest.fixture(scope="module")
def trained(smollm2_bundle, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    # The `ollama` command sends no seed, so here the checkpoint asks for greedy decoding.
    bundle = shutil.copytree(smollm2_bundle, folder / "smollm2")
    put(bundle, "/stated_sampling", {"temperature": 0}, "model_config.json")
    with serving(folder, bundle, engine="auto") as running:
        yield running


def test_ollamas_python_client(trained):
    client = trained.ollama
    assert [model.model for model in client.list().models] == ["smollm2:latest"]
    assert client.show("smollm2").modelinfo["llama.embedding_length"] == 576
    answer = client.chat("smollm2", user(QUESTION))
    assert ("Paris" in answer.message.content, answer.done_reason) == (True, "stop")
    pieces = client.generate("smollm2", QUESTION, stream=True, options={"stop": ["Paris"]})
    assert "".join(p.response for p in pieces) == answer.message.content.partition("Paris")[0]
    shaped = client.chat(
        "smollm2", user(QUESTION), format=Capital.model_json_schema(), options={"num_predict": 20}
    )
    assert json.loads(shaped.message.content) == {"city": "Paris"}
    assert [model.context_length for model in client.ps().models] == [2048]
    with pytest.raises(ollama.ResponseError, match="not found") as refusal:
        client.chat("llama3", user(QUESTION))
    assert refusal.value.status_code == 404


@pytest.mark.filterwarnings("ignore:deprecated")
def test_openais_python_client(trained):
    client, request = (
        trained.openai,
        {"model": "smollm2", "messages": user(QUESTION)},
    )
    answer = client.chat.completions.create(**request)
    assert "Paris" in answer.choices[0].message.content
    with client.chat.completions.stream(
        **request, stream_options={"include_usage": True}
    ) as stream:
        streamed = stream.get_final_completion()
    assert streamed.choices[0].message.content == answer.choices[0].message.content
    assert streamed.usage.total_tokens == answer.usage.total_tokens
    shaped = client.chat.completions.parse(**request, response_format=Capital)
    assert shaped.choices[0].message.parsed == Capital(city="Paris")
    counted = client.completions.create(model="smollm2", prompt="one, two, three,", max_tokens=3)
    assert (counted.choices[0].text, counted.choices[0].finish_reason) == (" four, five", "length")
    with pytest.raises(
        openai.BadRequestError, match="does not support tools, since its chat template"
    ):
        client.chat.completions.create(**request, tools=[openai.pydantic_function_tool(Capital)])


def test_openais_responses_and_anthropics_messages(trained):
    answer = trained.openai.responses.parse(model="smollm2", input=QUESTION, text_format=Capital)
    assert answer.output_parsed == Capital(city="Paris")
    messages = [*user(QUESTION), {"role": "assistant", "content": "The capital of France is"}]
    with trained.anthropic.messages.stream(
        model="smollm2", messages=messages, max_tokens=2
    ) as said:
        assert said.get_final_text() == " Paris."


@pytest.mark.parametrize("client", ["ollama", "openai"])
def test_the_manuals_python_example(trained, capsys, client):
    examples = blocks(ROOT / "docs/serving.md", "python")
    (example,) = (each for each in examples if f"from {client} import" in each)
    assert "http://127.0.0.1:11434" in example
    exec(example.replace("http://127.0.0.1:11434", trained.url), {})
    assert "Paris" in capsys.readouterr().out


@pytest.fixture
def command(trained, tmp_path):
    """Starts the real `ollama`, which knows of no server but ours."""
    if not (program := shutil.which("ollama")):
        cause = os.environ.get("COREML_NO_OLLAMA")  # from .ci/run, which has tried
        pytest.skip(f"platform: {cause}" if cause else "needs conda-forge's `ollama` on PATH")
    variables = {"OLLAMA_HOST": trained.url, "HOME": str(tmp_path), "TERM": "xterm"}
    return lambda *words, **options: subprocess.Popen([program, *words], env=variables, **options)


def test_the_ollama_command(command):
    def run(*words, status=0):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with command(*words, **pipes, text=True) as process:
            out, err = process.communicate(timeout=120)
        assert process.returncode == status, err
        return out + err

    said = run("run", "smollm2", QUESTION, "--verbose", "--keepalive", "2h")
    assert re.search(r"Paris.*eval rate: +\d", said, re.S)
    assert re.search(r"smollm2:latest +[0-9a-f]{12} +\d+ MB", run("list"))
    assert re.search(r"architecture +llama\s+context length +2048", run("show", "smollm2"))
    assert re.search(r"smollm2:latest .* 100% .PU +2048 +2 hours from now", run("ps"))
    assert "--allow-pull. It has: smollm2." in run("run", "llama3", "Hi", status=1)
    run("stop", "smollm2")
    assert "smollm2" not in run("ps")


def test_the_ollama_command_in_a_terminal(command):
    def read_until(wanted):
        seen = b""
        while wanted not in seen:
            assert select.select([ours], [], [], 120)[0], seen
            seen += os.read(ours, 4096)

    ours, theirs = pty.openpty()
    with command("run", "smollm2", stdin=theirs, stdout=theirs, stderr=theirs) as process:
        try:
            read_until(b"Send a message")
            os.write(ours, f"{QUESTION}\r".encode())
            read_until(b"Paris")
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
