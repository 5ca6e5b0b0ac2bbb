import pytest
from vector_checks import assert_sound, failed_steps, miswrite

from omnivoice_coreml import vectors
from omnivoice_coreml.cli import app
from omnivoice_coreml.runtime import duration, finishing, graphs, parts, prompt, sampler


def test_the_vectors_are_sound(bundle):
    assert_sound(bundle, vectors, "omnivoice")


@pytest.mark.parametrize(
    ("step", "function", "right", "wrong"),
    [
        ("plain_text", prompt.clean_text, "map(with_final_stop, lines)", "lines"),
        ("duration", duration.DurationRules._look_up, "bisect_left", "bisect_right"),
        ("duration", duration.DurationRules.frames, "int(", "round("),
        ("prompt", prompt.join_texts, '"()"', '"（）"'),
        ("tokenize", prompt.Prompter.encode, "in pieces", "in [text]"),
        ("parts", parts.Planner.plan, "pace, voice)\n", "pace, ('', 150))\n"),
        ("step_inputs", graphs.step_inputs, "ids[..., alone:] = codes", "pass"),
        ("schedule", sampler.times, ".astype(np.float32)", ""),
        ("schedule", sampler.times, "(steps + 1) // 2", "steps + 1"),
        ("unmask", sampler.unmask, " - penalties", ""),
        ("unmask", sampler.unmask, " + noise", " - noise"),
        ("decoder_inputs", graphs.decoder_inputs, "(0, length - frames)", "(length - frames, 0)"),
        ("finish", finishing.Finisher.__init__, "min(voice_rms / NORMAL_RMS, 1.0)", "voice_rms"),
    ],
)
def test_they_fail_a_host_that_is_wrong(bundle, monkeypatch, step, function, right, wrong):
    miswrite(monkeypatch, function, right, wrong)
    assert step in failed_steps(bundle, vectors)


def test_they_stay_true_as_voices_come_and_go(copy, run_cli):
    added = ["add", copy, "old", "--instruct", "male", "--text", "Hi.", "--engine", "numpy"]
    for command in (added, ["remove", copy, "rita"]):
        assert run_cli(app, "voice", *command).code == 0
        assert_sound(copy, vectors, "omnivoice")
