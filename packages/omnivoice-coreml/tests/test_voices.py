import json
import shlex

import numpy as np
import pytest
import soundfile
import soxr
from bundle_edits import contents
from omnivoice_support import RATE, build, bursts, rules, voice_document, write_voice

import bundle_spec
import mlprogram
from omnivoice_coreml import Pipeline, voices
from omnivoice_coreml.cli import app

SPEECH = bursts([(0.3, 0), (1.5, 0.2), (0.3, 0)])


@pytest.fixture(autouse=True)
def _quick_designs(monkeypatch):
    monkeypatch.setattr(voices, "DESIGN_STEPS", 2)


def read(bundle, relative):
    return json.loads((bundle / relative).read_bytes())


def test_the_defaults_come_from_fixed_seeds_and_are_then_kept(copy, run_cli):
    digest = bundle_spec.Session(copy).digest
    command = (
        "voice",
        "defaults",
        copy,
        "--text",
        "Bom dia",
        "--language",
        "pt",
        "--publish",
        "--json",
    )
    assert [row["name"] for row in json.loads(run_cli(app, *command).out)] == [
        "f1",
        "f2",
        "m1",
        "m2",
    ]
    f1, m2 = read(copy, "voices/f1.json"), read(copy, "voices/m2.json")
    assert f1["source"].items() >= {"kind": "designed", "instruct": "female, young adult"}.items()
    assert f1["text"] == "Bom dia."
    assert f1["tokens"] != m2["tokens"]
    assert read(copy, "omnivoice.json")["voices"] == ["f1", "f2", "m1", "m2", "rita"]
    assert rules(bundle_spec.validate(copy)) == {"format-missing", "license-missing"}
    assert bundle_spec.Session(copy).digest == digest

    assert run_cli(app, "voice", "remove", copy, "f1").code == 0
    assert "f1" not in read(copy, "omnivoice.json")["voices"] + Pipeline(copy).voices
    assert [row["name"] for row in json.loads(run_cli(app, *command).out)] == ["f1"]
    assert read(copy, "voices/f1.json") == f1


@pytest.mark.parametrize(
    ("voice", "advice"),
    [("f1", "voice defaults"), ("M2", "voice defaults"), ("a.wav", "--recording"), ("bo", "add")],
)
def test_a_missing_voice_gets_the_advice_that_makes_it(bundle, run_cli, tmp_path, voice, advice):
    result = run_cli(app, "speak", bundle, "Hi.", "--voice", voice, "-o", tmp_path / "a.wav")
    assert result.code == 2
    assert advice in result.err
    assert ("voice add" in result.err) != ("voice defaults" in result.err)


def test_an_empty_list_gives_the_command_that_fills_it(copy, run_cli):
    run_cli(app, "voice", "remove", copy, "rita")
    advice = run_cli(app, "voice", "list", copy).out.partition("run: ")[2]
    assert shlex.split(advice) == ["omnivoice-coreml", "voice", "defaults", str(copy)]
    assert json.loads(run_cli(app, "voice", "list", copy, "--json").out) == []


@pytest.mark.parametrize("command", ["voice list owner/speech", "speak owner/speech Hi --voice f1"])
def test_the_advice_for_a_hub_bundle_names_no_folder(copy, hub, run_cli, monkeypatch, command):
    monkeypatch.chdir(copy.parent)
    run_cli(app, "voice", "remove", copy, "rita")
    hub.add("owner/speech", contents(copy))
    result = run_cli(app, *command.split(), *["-o", "a.wav"] * command.startswith("speak"))
    assert "voice defaults FOLDER" in result.out + result.err


@pytest.mark.parametrize(
    ("level", "last", "is_cut"), [(1, 0.2, True), (0.05, 0.2, True), (1, 0.01, False)]
)
def test_a_recording_that_stops_at_full_level_gets_a_notice(
    copy, run_cli, tmp_path, level, last, is_cut
):
    soundfile.write(tmp_path / "a.wav", level * bursts([(0.3, 0), (1.5, 0.2), (0.2, last)]), RATE)
    (tmp_path / "a.txt").write_bytes("Это я.".encode("cp1251"))
    given = (
        "--recording",
        tmp_path / "a.wav",
        "--file",
        tmp_path / "a.txt",
        "--encoding",
        "cp1251",
    )
    result = run_cli(app, "voice", "add", copy, "me", *given)
    assert read(copy, ".private/voices/me.json")["text"] == "Это я."
    assert ("a.wav stops at full level" in result.err and "in a pause" in result.err) == is_cut


def test_a_designed_voice_speaks_and_is_replaced_only_on_request(copy, run_cli):
    command = ("voice", "add", copy, "vovó", "--instruct", "female, elderly")
    assert run_cli(app, *command).code == 0
    first = read(copy, "voices/vovó.json")
    assert Pipeline(copy).synthesize("Hi.", voice="vovó", quality=1).report.frames
    assert "--replace" in run_cli(app, *command, "--seed", 1).err
    assert read(copy, "voices/vovó.json") == first
    assert run_cli(app, *command, "--seed", 1, "--replace").code == 0
    assert read(copy, "voices/vovó.json")["tokens"] != first["tokens"]
    assert "vovó" in run_cli(app, "voice", "list", copy).out


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "channels"),
    [("a b.wav", "PCM_U8", RATE, 1), ("звук.flac", "PCM_24", 44_100, 2)],
)
def test_a_recording_in_any_form_gives_a_voice_with_its_source(
    copy, run_cli, tmp_path, name, subtype, rate, channels
):
    audio = np.tile(soxr.resample(SPEECH, RATE, rate)[:, None], channels)
    soundfile.write(tmp_path / name, audio, rate, subtype)
    (tmp_path / "said.txt").write_text("Это я,\r\nи мои\u0306 голос\r\n", "utf-16")
    given = ("--recording", tmp_path / name, "--file", tmp_path / "said.txt", "--license", "CC0")
    assert run_cli(app, "voice", "add", copy, "me", *given).code == 0
    voice = read(copy, ".private/voices/me.json")
    assert voice["text"] == "Это я, и мой голос."
    assert np.shape(voice["tokens"]) == (8, 45)
    assert voice["rms"] == pytest.approx(SPEECH.std(), rel=0.05)
    source = {"kind": "recording", "file": name, "clip_seconds": [0, 2.1], "license": "CC0"}
    assert voice["source"] == source


def test_a_voice_that_cannot_be_made_says_why_and_changes_nothing(copy, run_cli, tmp_path):
    for name, audio in {
        "long": np.tile(SPEECH, 8),
        "mute": 0 * SPEECH,
        "click": SPEECH[:9000],
    }.items():
        soundfile.write(tmp_path / f"{name}.wav", audio, RATE)
    before = (copy / "bundle.json").read_bytes()
    for arguments, message in [
        (("x", "--recording", tmp_path / "long.wav", "--text", "Hi"), "--longest-voice"),
        (("x", "--recording", tmp_path / "mute.wav", "--text", "Hi"), "silent"),
        (("x", "--recording", tmp_path / "click.wav", "--text", "Hi"), "3 to 10 s"),
        (("x", "--recording", tmp_path / "long.wav"), "--text"),
        (("x",), "--instruct"),
        (("x", "--instruct", "robot"), "unknown item"),
        (("x", "--instruct", "male", "--language", "pt"), "--text"),
        (("a/b", "--instruct", "male"), "letters, digits"),
        (("Rita", "--instruct", "male", "--replace"), "it has a voice rita"),
    ]:
        result = run_cli(app, "voice", "add", copy, *arguments)
        assert (result.code, message in result.err) == (2, True), result.err
    assert (copy / "bundle.json").read_bytes() == before


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_voice_file_saved_by_an_editor_is_the_same_voice(pipeline, tmp_path, encoding):
    text = json.dumps(voice_document("rita"), indent=1, ensure_ascii=False).replace("\n", "\r\n")
    (path := tmp_path / "rita copy.json").write_text(text, encoding)
    first, second = (pipeline.synthesize("Hi", voice=each, quality=1) for each in (path, "rita"))
    np.testing.assert_array_equal(first.audio, second.audio)


def test_a_transcript_retyped_on_a_mac_is_the_same_voice(pipeline, tmp_path):
    clean = write_voice(tmp_path, "a", text="Мой край.")
    retyped = write_voice(tmp_path / "b", "a", text="Мои\u0306\xa0краи\u0306.\n")
    paths = (clean, retyped.rename(retyped.with_suffix(".JSON")))
    first, second = (pipeline.synthesize("Hi", voice=each, quality=1) for each in paths)
    np.testing.assert_array_equal(first.audio, second.audio)


def test_a_name_is_one_voice_however_its_letters_are_composed(copy, run_cli):
    write_voice(copy / "voices", "андреи\u0306")
    assert Pipeline(copy).estimate_frames("Hi", voice="андрей") > 0
    assert (
        "it has a voice" in run_cli(app, "voice", "add", copy, "андрей", "--instruct", "male").err
    )
    bundle_spec.init(copy)
    assert run_cli(app, "voice", "remove", copy, "андрей").code == 0
    assert Pipeline(copy).voices == ["rita"]


def test_a_voice_added_to_a_download_survives_the_next_pull(hub, bundle, tmp_path):
    hub.add("owner/speech", contents(bundle))
    bundle_spec.pull("owner/speech", out=tmp_path / "copy")
    voices.Voices(tmp_path / "copy").add_design("mine", "male", text="Hello there.")
    bundle_spec.pull("owner/speech", out=tmp_path / "copy")
    assert Pipeline(tmp_path / "copy").voices == ["mine", "rita"]


def test_voices_are_imported_from_the_hub_without_the_graphs(hub, bundle, checkpoint, tmp_path):
    hub.add("owner/speech", contents(bundle))
    out = build(tmp_path / "out", checkpoint=checkpoint, buckets=[32], voices="owner/speech")
    assert hub.downloads == ["voices/rita.json"]
    assert contents(out / "voices") == contents(bundle / "voices")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokens": [[1, 2]] * 7}, "8 lists"),
        ({"tokens": [[1, 2]] * 7 + [[1]]}, "of one length"),
        ({"tokens": [[1024]] * 8}, "below 1024"),
        ({"tokens": [[0.5]] * 8}, "#/tokens/0/0"),
        ({"tokens": [[1] * 10**5] * 8}, "at most 1,048,576 bytes"),
        ({"rms": "loud"}, "#/rms"),
        ({"text": " "}, "#/text"),
    ],
)
def test_a_bad_voice_file_is_named(pipeline, tmp_path, changes, message):
    with pytest.raises(mlprogram.Error, match=message):
        pipeline.stream("Hi", voice=write_voice(tmp_path, "bad", **changes))
