import json
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from omnivoice_support import RATE

import bundle_spec
from omnivoice_coreml import Pipeline
from omnivoice_coreml.cli import app
from omnivoice_coreml.runtime.graphs import Graphs

QUICK = ("--quality", 1, "--engine", "numpy")


def test_the_stand_in_builds_and_speaks_without_torch(tmp_path):
    program = (
        "import sys; sys.modules.update(torch=None, transformers=None);"
        "from omnivoice_coreml.cli import app; app()"
    )

    def run(*arguments):
        command = [sys.executable, "-c", program, *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)

    built = run("build", "--stand-in", "--out", "toy", "--buckets", "32")
    assert "a stand-in bundle" in built.stdout
    assert "non-commercial" in built.stderr
    assert "--license-file" in built.stderr
    assert "stand-in" in run("speak", "toy", "Hi.", "-o", "hi.wav").stderr
    assert soundfile.info(tmp_path / "hi.wav").samplerate == RATE


def test_speak_passes_on_every_option(bundle, pipeline, run_cli, tmp_path):
    options = {"voice": "rita", "instruct": "whisper", "language": "en", "seed": 3, "speed": 2}
    flags = [part for name, value in options.items() for part in (f"--{name}", value)]
    out, text = tmp_path / "новая папка/a b.wav", "Oh [sigh] well, then."
    result = run_cli(
        app, "speak", bundle, text, "-o", out, *flags, "--quality", 3, *QUICK[2:], "--json"
    )
    expected = pipeline.synthesize(text, quality=3, **options)
    assert json.loads(result.out)["frames"] == len(expected.codes)
    np.testing.assert_allclose(soundfile.read(out)[0], expected.audio[:, 0], atol=1 / 32768)
    result = run_cli(app, "speak", bundle, text, "-o", out, "--duration", 2, *QUICK, "--json")
    assert json.loads(result.out)["frames"] == 50


@pytest.mark.parametrize(
    "data",
    [
        "\ufeffМой\r\nдом ガス\r\n\r\n".encode(),
        "Мой дом ガス".encode("utf-16"),
        "\n\nМои\u0306 дом カ\u3099ス\n".encode(),
        "Мой дом ｶﾞｽ".encode(),
    ],
)
def test_a_file_or_stdin_in_any_form_gives_the_clean_texts_audio(
    bundle, pipeline, run_cli, tmp_path, monkeypatch, data
):
    monkeypatch.setattr("omnivoice_coreml.Pipeline", lambda *_, **__: pipeline)  # already loaded
    (tmp_path / "text.txt").write_bytes(data)
    outputs = set()
    for given in (["Мой дом ガス"], ["--file", tmp_path / "text.txt"], []):
        run_cli(app, "speak", bundle, *given, "-o", tmp_path / "a.wav", *QUICK, stdin=data)
        outputs.add((tmp_path / "a.wav").read_bytes())
        (tmp_path / "a.wav").unlink()
    assert len(outputs) == 1


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("Привет, страна".encode("cp1251"), "give --encoding"),
        ("駅の前でまつ".encode("cp932"), "give --encoding"),
        (b"\n", "nothing"),
    ],
)
def test_text_that_cannot_be_read_names_the_cause(bundle, run_cli, tmp_path, data, message):
    result = run_cli(app, "speak", bundle, "-o", tmp_path / "a.wav", stdin=data)
    assert (result.code, message in result.err) == (2, True)
    assert not list(tmp_path.iterdir())


def test_a_files_name_in_the_place_of_the_text_gets_a_notice(
    bundle, run_cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("Hello.")
    assert "use --file" in run_cli(app, "speak", bundle, "text.txt", "-o", "a.wav", *QUICK).err


def test_progress_counts_a_part_as_soon_as_it_is_made(bundle, run_cli, tmp_path, monkeypatch):
    shown = []
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    monkeypatch.setattr("rich.progress.Progress.update", lambda *_, **to: shown.append(to))
    run_cli(app, "speak", bundle, 9 * "One more line. ", "-o", tmp_path / "a.wav", *QUICK)
    assert len(shown) > 1
    assert shown == [{"advance": 1, "total": len(shown)}] * len(shown)


def test_a_failure_in_a_later_part_leaves_the_old_file(bundle, run_cli, tmp_path, monkeypatch):
    decode, calls = Graphs.decode, []

    def interrupted(*arguments):
        if calls:
            raise KeyboardInterrupt
        return calls.append(1) or decode(*arguments)

    monkeypatch.setattr(Graphs, "decode", interrupted)
    (out := tmp_path / "a.wav").write_bytes(b"an earlier take")
    assert run_cli(app, "speak", bundle, 9 * "One more line. ", "-o", out, *QUICK).code == 130
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"an earlier take"]


def test_evaluate_finds_that_random_weights_only_drone(copy, run_cli):
    result = run_cli(app, "evaluate", copy, "--no-transcribe", "--record", "--json", *QUICK)
    samples = {sample["name"]: sample for sample in json.loads(result.out)["samples"]}
    assert result.code == 1
    assert list(samples) == ["plain", "designed", "portuguese", "long", "voice-rita"]
    assert "droning" in samples["plain"]["problems"][0]
    assert samples["long"]["report"]["parts"] > 1
    assert "samples/voice-rita.wav" in bundle_spec.Session(copy).manifest["files"]


def test_benchmark_gives_a_real_time_factor_for_each_quality(copy, run_cli):
    result = run_cli(app, "benchmark", copy, "--runs", 1, "--record", "--json")
    found = json.loads(result.out)
    assert found == json.loads((copy / "performance.json").read_bytes())
    assert (found["voice"], found["engine"]) == ("rita", Pipeline(copy).engine)
    assert [row["steps"] for row in found["qualities"]] == [8, 12, 16, 32]
    for row in found["qualities"]:
        assert 7 < row["audio_s"] < 8
        assert row["real_time_factor"] == pytest.approx(row["elapsed_s"] / row["audio_s"])
