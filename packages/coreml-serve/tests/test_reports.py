"""Faults that users reported in other local servers. Each docstring names the report."""

import io
import json
import re
import shutil
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import tokenizers
from scipy.signal import resample_poly
from serve_support import events, frames, user, wait_for

import moss_tts_coreml
from gemma_ru_coreml.runtime.served import Served as Gemma
from llm_coreml.runtime.served import Served as Llm

CALL = '«<tool_call>{"name": "weather", "arguments": {"city": "Köln"}}</tool_call>»'
TOOLS = [{"type": "function", "function": {"name": "weather"}}]


@pytest.fixture(scope="module")
def spoken(bundles):
    """What the Python API gives: 48 kHz, in two channels."""
    pipeline = moss_tts_coreml.Pipeline(bundles / "moss", engine="numpy")
    return pipeline.synthesize("Hello.", reference=bundles / "ana.wav").audio


def speech(server, **others):
    return server.post("/v1/audio/speech", model="moss", input="Hello.", voice="ana", **others)


def test_every_listed_model_has_a_whole_digest_of_its_own(server):
    """containers/podman-desktop-extension-ai-lab#2678: an empty one crashed `ollama ls`."""
    server.ask("llm", "Hi", options={"num_predict": 1})
    listed = server.http.get("/api/tags").json()["models"]
    assert len({model["digest"] for model in listed}) == 3
    assert server.ps()
    assert all(re.fullmatch("[0-9a-f]{64}", model["digest"]) for model in listed + server.ps())


def test_the_version_is_new_enough_and_ollamas_tool_arguments_are_an_object(server):
    """jjang-ai/mlxstudio#72: a client refused 0.6.2, and dropped arguments that were a string."""
    version = server.http.get("/api/version").json()["version"]
    assert tuple(map(int, version.split("."))) >= (0, 6, 4)
    for stream in (True, False):
        sent = frames(server.ask("scripted", CALL, tools=TOOLS, stream=stream))
        (call,) = (call for frame in sent for call in frame["message"].get("tool_calls", ()))
        assert call["function"] == {"index": 0, "name": "weather", "arguments": {"city": "Köln"}}


def test_copilot_finds_a_model_by_ollamas_routes_and_chats_by_openais(server):
    """exo-explore/exo#2091."""
    name = server.http.get("/api/tags").json()["models"][-1]["model"]
    shown = server.post("/api/show", model=name).json()
    family = shown["model_info"]["general.architecture"]
    assert shown["model_info"][f"{family}.context_length"] == 512
    assert shown["capabilities"] == ["completion", "tools", "thinking"]
    answer = server.openai.chat.completions.create(model=name, messages=user("«Yes»"))
    assert answer.choices[0].message.content == "Yes"


def test_the_probes_are_answered(server):
    """jjang-ai/vmlx#147."""
    assert server.http.get("/").text == "Ollama is running"
    for path in ("/", "/api/version", "/api/tags"):
        assert (server.http.head(path).status_code, server.http.head(path).content) == (200, b"")


def test_a_tool_call_does_not_finish_with_stop(server):
    """Blaizzy/mlx-vlm#990: that ended agents' loops."""
    request = {"model": "scripted", "messages": user(CALL), "tools": TOOLS}
    whole = server.post("/v1/chat/completions", **request).json()
    chunks = events(server.post("/v1/chat/completions", **request, stream=True))
    reasons = [each["choices"][0]["finish_reason"] for each in (whole, *chunks)]
    assert reasons == ["tool_calls", *[None] * (len(chunks) - 1), "tool_calls"]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(("stage", "first_call"), [("prefill", 32), ("reply", 1)])
def test_an_abandoned_request_stops_within_a_call_and_a_queued_one_never_starts(
    server, gate, stream, stage, first_call
):
    """MiaAI-Lab/Qwen3.8-27B-DFlash2-EXL3-5.0bpw#12: they ran on, and blocked the rest."""
    messages = user(f"{stage}{stream} «{'long ' * 30}»")
    request = {"model": "scripted", "messages": messages, "stream": stream}
    warm = {"messages": messages if stage == "reply" else user("«»"), "options": {"num_predict": 1}}
    server.post("/api/chat", **request | warm)
    with gate.held():
        with server.send("/api/chat", **request), server.send("/api/chat", **request):
            wait_for(gate.calls)
        server.settle()
    assert server.post("/api/chat", model="scripted").json()["done_reason"] == "load"
    assert gate.calls() == [first_call]
    assert server.ask("scripted", "«Next»").json()["message"]["content"] == "Next"


def test_a_prompt_begins_with_one_bos(bundles, tmp_path):
    """abetlen/llama-cpp-python#1501: the template and the tokenizer each added one."""
    folder, bos = shutil.copytree(bundles / "llm", tmp_path / "llm"), "<|im_start|>"
    tokenizer = tokenizers.Tokenizer.from_file(path := str(folder / "tokenizer/tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, 256)]
    )
    tokenizer.save(path)
    llm = Llm(folder, lambda: None, engine="numpy")
    gemma = Gemma(bundles / "gemma", lambda: None, engine="numpy")
    assert (llm.prompt_ids("a")[0], llm.prompt_ids("a")[1] != 256) == (256, True)
    for model, begin in ((llm, bos), (gemma, "<bos>")):
        replies = [model.complete(text, max_tokens=1).finish() for text in ("a", f"{begin}a")]
        assert [reply.prompt_tokens for reply in replies] == [2, 2]


def test_pcm_is_24_khz_mono_whatever_the_models_rate(server, spoken):
    """stdapi-ai/stdapi.ai#76 and bluryar/VoxCPM.cpp#5: it played at the wrong speed."""
    pcm = np.frombuffer(speech(server, response_format="pcm").content, "<i2") / 32768
    assert len(pcm) == len(spoken) // 2
    assert np.corrcoef(pcm, resample_poly(spoken.mean(axis=1), 1, 2))[0, 1] > 0.95


def test_speech_is_mp3_unless_another_format_is_asked_for(server, spoken):
    """devnen/Chatterbox-TTS-Server#3: SillyTavern takes nothing else."""
    answer = speech(server)
    with soundfile.SoundFile(io.BytesIO(answer.content)) as file:
        assert (answer.headers["content-type"], file.format) == ("audio/mpeg", "MP3")
        assert 0 <= len(file.read()) - len(spoken) < 4 * 1152  # an encoder pads by a few frames


def test_a_streamed_wav_has_one_header(server, spoken):
    """Blaizzy/mlx-audio#484: one on each piece clicked."""
    answer = speech(server, response_format="wav")
    audio, rate = soundfile.read(io.BytesIO(answer.content))
    assert (answer.headers["transfer-encoding"], rate) == ("chunked", 48000)
    np.testing.assert_allclose(audio, spoken.clip(-1, 1), atol=2**-15)


def test_a_correction_after_an_emoji_lands_on_its_word(server):
    """jxmorris12/language_tool_python#94."""
    text = "🎄🎄\nЗаче нам столько хлеба?"
    (match,) = server.http.post("/v2/check", data={"language": "ru", "text": text}).json()[
        "matches"
    ]
    assert (match["offset"], match["length"], match["context"]["offset"]) == (5, 4, 5)
    assert match["replacements"] == [{"value": "Зачем"}]


def test_truncation_keeps_the_instructions_and_is_not_silent(server):
    """logancyang/obsidian-copilot#576."""
    turns = [
        {"role": role, "content": f"{role[0]}{number} {'.' * 60}"}
        for number in range(9)
        for role in ("user", "assistant")
    ]
    messages = [{"role": "system", "content": "Be brief."}, *turns, *user("ECHO")]
    answer = server.ask("scripted", "", messages=messages, think=False)
    seen = answer.json()["message"]["content"]
    assert seen.startswith("[think False]system:Be brief.|user:u7 ")
    assert answer.headers["x-dropped-messages"] == "14"
    assert "the oldest 14 messages of a chat did not fit" in server.log.read_text()
    assert server.ask("scripted", "", messages=messages, truncate=False).status_code == 400


@pytest.mark.parametrize("model", ["llm", "gemma"])
@pytest.mark.parametrize("size", [600, 3_000_000])
def test_a_prompt_longer_than_the_context_is_refused_by_name(server, model, size):
    """alexgusevski/anemll-server#2."""
    text = "q" * size
    errors = [
        server.post("/v1/chat/completions", model=model, messages=user(text)).json()["error"],
        server.post("/v1/completions", model=model, prompt=text).json()["error"],
    ]
    assert [(each["code"], each["param"]) for each in errors] == [
        ("context_length_exceeded", "messages"),
        ("context_length_exceeded", "prompt"),
    ]
    refusal = server.ask(model, text)
    assert (refusal.status_code, "in the context of" in refusal.json()["error"]) == (400, True)
    assert server.ask(model, "Hi", options={"num_predict": 1}).status_code == 200


def test_core_mls_inputs_outlive_a_request(bundles, fake_mac, monkeypatch):
    """apple/coremltools#2827: Core ML lets go of them later, and must not be the last to."""
    clock, lent = SimpleNamespace(now=0.0), []
    monkeypatch.setattr("mlprogram.engines.coreml.model.monotonic", lambda: clock.now)
    fake_mac.on_input = lambda array: lent.append(weakref.ref(array))
    model = Llm(bundles / "llm", lambda: None, engine="coreml")
    model.complete("Hello", max_tokens=2).finish()
    clock.now += 1
    del model
    assert lent
    assert all(array() is not None for array in lent)


def test_a_crash_of_the_models_process_costs_one_request(server):
    """apple/coremltools#2827 again: what is left of the server if Core ML does crash."""
    *said, last = frames(server.ask("scripted", "«So ABORT»", stream=True))
    assert "".join(frame["message"]["content"] for frame in said) == "So "
    assert json.dumps(last).startswith('{"error": "The model\'s process ended (Killed')
    assert server.ask("scripted", "«Back»").json()["message"]["content"] == "Back"
