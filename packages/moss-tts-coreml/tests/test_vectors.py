import pytest
from vector_checks import assert_sound, failed_steps, miswrite

from moss_tts_coreml import vectors
from moss_tts_coreml.runtime import calls, cleanup, generation, prompt, text, voice


def test_the_vectors_are_sound(toy):
    assert_sound(toy, vectors, "moss-tts")


@pytest.mark.parametrize(
    ("step", "function", "right", "wrong"),
    [
        ("tokenize", prompt.Prompter.encode, "self._text", "self._template"),
        ("punctuation", cleanup._clean_line, 'line + "。"', "line"),
        ("parts", text.pause_after, "<= 4", "< 4"),
        ("reference_frames", calls.encoder_inputs, "audio.T", "audio.reshape(audio.shape[::-1])"),
        ("reference_frames", voice.as_frames, "(0, 0)))", '(0, 0)), "edge")'),
        ("prompt", prompt.Prompter.rows, "AUDIO_USER_SLOT", "AUDIO_ASSISTANT_SLOT"),
        ("prompt", prompt.Prompter._text_rows, "self._sizes.codebook_size", "0"),
        ("utterance", calls.local_inputs, "step - 2", "step - 1"),
        ("utterance", generation.generate, "history.add(code)", "pass"),
        (
            "utterance",
            generation.generate,
            "[set() for _ in range(sizes.codebooks)]",
            "[set()] * 16",
        ),
        ("utterance", generation.generate, "len(prompt) + frame", "len(prompt) + frame + 1"),
    ],
)
def test_they_fail_a_host_that_is_wrong(toy, monkeypatch, step, function, right, wrong):
    miswrite(monkeypatch, function, right, wrong)
    assert step in failed_steps(toy, vectors)
