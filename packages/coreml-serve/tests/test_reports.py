"""Faults that users reported in other local servers. Each docstring names the report."""

import io
import json
import re
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import tokenizers
from scipy.signal import resample_poly
from serve_support import Gate, events, frames, serving, user, wait_for

import bundle_spec
import llm_coreml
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
    bundle_spec.init(folder)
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


def test_each_tool_keeps_its_own_definitions(server):
    """smg-project/smg#1090: two tools each had a `Unit`, and got the last one's."""

    def tool(name, units):
        parameters = {"$defs": {"Unit": {"enum": units}}, "required": ["v"], "type": "object"}
        parameters["properties"] = {"v": {"$ref": "#/$defs/Unit"}}
        return {"type": "function", "function": {"name": name, "parameters": parameters}}

    units, seen = {"heat": ["C", "F"], "weigh": ["kg", "lb"]}, set()
    request = {"tools": [tool(*each) for each in units.items()], "tool_choice": "required"}
    for name, wanted in (("heat", "kg"), ("heat", "F"), ("weigh", "C"), ("weigh", "lb")):
        said = json.dumps({"name": name, "arguments": {"v": wanted}})
        answer = server.openai.chat.completions.create(
            model="scripted",
            messages=user(f"«{said}»"),
            stop=[" "],
            reasoning_effort="none",
            **request,
        )
        call = answer.choices[0].message.tool_calls[0].function
        assert json.loads(call.arguments)["v"] in units[call.name]
        seen.add(call.name)
    assert seen == units.keys()


def test_a_chat_that_fits_is_never_cut(server):
    messages = [*user("x" * 400), {"role": "assistant", "content": "Yes."}, *user("And?")]
    answer = server.ask("llm", "", messages=messages)
    assert (answer.json()["prompt_eval_count"] > 400, "x-dropped-messages" in answer.headers) == (
        True,
        False,
    )


def test_where_a_checkpoint_names_no_sampling_each_protocol_has_its_own(server, bundles):
    pipeline = llm_coreml.Pipeline(bundles / "llm", engine="numpy")
    greedy, shared = pipeline.chat("Hi", max_tokens=16).text, {"max_tokens": 16, "seed": 3}
    answer = server.ollama.chat("llm", user("Hi"), options={"num_predict": 16, "seed": 3})
    expected = pipeline.chat("Hi", temperature=0.8, top_k=40, top_p=0.9, **shared).text
    assert answer.message.content == expected != greedy
    answer = server.openai.chat.completions.create(model="llm", messages=user("Hi"), **shared)
    assert (
        answer.choices[0].message.content == pipeline.chat("Hi", top_k=0, **shared).text != greedy
    )
    assert "temperature 0.8" in server.ollama.show("llm").parameters


@pytest.mark.parametrize("stream", [True, False])
def test_a_stop_string_in_the_thoughts_does_not_end_the_reply(server, stream):
    """vllm-project/vllm#38499."""
    said = "«<think>One.\n\nTwo.</think>\n\nYes.\n\nMore»"
    sent = frames(server.ask("scripted", said, stream=stream, options={"stop": ["\n\n"]}))
    thinking, answer = (
        "".join(f["message"].get(key, "") for f in sent) for key in ("thinking", "content")
    )
    assert (thinking, answer, sent[-1]["done_reason"]) == ("One.\n\nTwo.", "Yes.", "stop")


@pytest.mark.parametrize("said", ['"red"', '<think>Hm.</think>"red"'])
def test_a_schema_never_forces_a_thought(server, said):
    message = server.ask("scripted", f"«{said}»", format={"enum": ["red", "blue"]}).json()[
        "message"
    ]
    assert (message["content"], message.get("thinking")) == (
        '"red"',
        "Hm." if "Hm" in said else None,
    )


def test_after_a_rebuild_no_reply_mixes_two_builds(tmp_path):
    def build(bits):
        options = {"context": [32, 128], "prefill_length": 8, "calibration": "none"}
        bundle = llm_coreml.build(tmp_path / "llm", stand_in=True, bits=bits, **options)
        return llm_coreml.Pipeline(bundle, engine="numpy").chat(long, max_tokens=24).text

    def ask(text):
        return server.ask("llm", text, options={"num_predict": 24, "temperature": 0}).json()

    long = "This needs the longer context, which is loaded late."
    old = build(4)
    with serving(tmp_path, tmp_path / "llm") as server:
        server.post("/api/chat", model="llm")
        digest, first = server.ollama.list().models[0].digest, server.worker("llm")
        new = build(16)
        assert ask(long)["message"]["content"] == new != old
        assert (server.ollama.list().models[0].digest != digest, first.is_running()) == (
            True,
            False,
        )

        # A file changes behind the manifest's back: the request fails, until all is whole again.
        table = tmp_path / "llm/sidecars/embed_tokens_fp16.bin"
        table.write_bytes((whole := table.read_bytes())[::-1])
        for _ in range(2):
            assert "The bundle changed on disk" in ask(long)["error"]
        table.write_bytes(whole)
        assert ask(long)["message"]["content"] == new


def test_a_running_request_ends_on_the_old_build(bundles, tmp_path):
    folder = shutil.copytree(bundles / "scripted", tmp_path / "scripted")
    gate, said = Gate(folder), "x" * 80
    with serving(tmp_path, folder) as server, ThreadPoolExecutor() as pool:
        server.post("/api/chat", model="scripted")
        with gate.held():
            answer = pool.submit(server.ask, "scripted", f"«{said}»")
            wait_for(gate.calls)
            weights = folder / "chunk1.mlpackage/Data/com.apple.CoreML/weights/weight.bin"
            data = weights.read_bytes()
            weights.unlink()
            weights.write_bytes(data[:130] + bytes([data[130] ^ 1]) + data[131:])
            bundle_spec.init(folder)
        assert answer.result().json()["message"]["content"] == said  # it has loaded all it needs
        assert server.ask("scripted", f"«{said}»").json()["message"]["content"] == said
