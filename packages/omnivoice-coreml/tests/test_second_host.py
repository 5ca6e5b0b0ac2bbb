"""The app's page and the test vectors are enough for a host that speaks as the runtime does."""

import ast
import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import second_host
from omnivoice_support import change_json

from coreml_model_kit.jobs import DryRun
from coreml_model_kit.jobs.vectors.file import format_vectors
from omnivoice_coreml import contract
from omnivoice_coreml.vectors import compute


@pytest.fixture(scope="module")
def host(bundle):
    return second_host.Host(bundle)


def tensors(arrays):
    return [
        {"name": name, "dtype": a.dtype.name, "shape": list(a.shape)}
        | {"sha256": hashlib.sha256(a.tobytes()).hexdigest()}
        for name, a in sorted(arrays.items())
    ]


def parts(host, text, voice=None):
    found = host.parts(text, voice)
    named = [(p["text"], p["frames"], p["bucket"]["function"]) for p in found]
    return {"parts": [dict(zip(("text", "frames", "function"), p, strict=True)) for p in named]}


def step_inputs(host, function, text_ids, codes, voice_codes=None):
    (bucket,) = (each for each in host.buckets if each["function"] == function)
    return {"tensors": tensors(host.step_inputs(bucket, text_ids, voice_codes, codes))}


def unmask(host, steps, scores, tokens, uniforms):
    calls, numbers = iter(tokens), iter(np.reshape(uniforms, (-1, *np.shape(scores))))
    codes = host.unmask(
        lambda _: (next(calls), scores), len(scores[0]), steps, lambda _: next(numbers)
    )
    return {"codes": codes.tolist()}


def finish(host, parts, stride, voice_rms=None):
    audio = host.finish([np.repeat(part["values"], part["counts"]) for part in parts], voice_rms)
    return {"length": len(audio), "samples": audio[::stride].tolist()}


def bucket_of(host, prompt_positions, frames):
    found = host.bucket(prompt_positions, frames)
    return {"function": found["function"]} if found else {}


STEPS = {
    "duration": lambda h, **case: {"weight": h.weight(case["text"]), "frames": h.frames(**case)},
    "tokenize": lambda host, text: {"ids": host.encode(text)},
    "prompt": lambda host, **case: {"ids": host.text_ids(**case)},
    "bucket": bucket_of,
    "sentences": lambda _, text: {
        "sentences": [{"start": a, "end": b} for a, b in second_host.sentences(text)]
    },
    "parts": parts,
    "step_inputs": step_inputs,
    "schedule": lambda host, **case: {"counts": host.schedule(**case)},
    "unmask": unmask,
    "decoder_inputs": lambda host, **case: {"tensors": tensors(host.decoder_inputs(**case))},
    "finish": finish,
}


def test_it_imports_nothing_of_ours_but_mlprogram():
    nodes = list(ast.walk(ast.parse(Path(second_host.__file__).read_text("utf-8"))))
    modules = {n.module for n in nodes if isinstance(n, ast.ImportFrom)}
    modules |= {name.name for n in nodes if isinstance(n, ast.Import) for name in n.names}
    assert modules == {"json", "math", "unicodedata", "numpy", "regex", "tokenizers", "mlprogram"}


def test_it_passes_the_vectors_of_every_step_but_markdown(host, bundle):
    assert_passes(host, json.loads((bundle / "test_vectors.json").read_bytes()))


def test_it_passes_those_of_the_default_buckets_where_the_first_part_is_kept_short(copy):
    buckets = [contract.Bucket.holding(frames, 148) for frames in contract.DEFAULT_BUCKETS]
    sizes = {
        "step_buckets": [{"function": each.function, **vars(each)} for each in buckets],
        "decoder_frames": contract.DEFAULT_BUCKETS,
    }
    change_json(copy / "omnivoice.json", lambda config: config.update(sizes))
    vectors = json.loads(format_vectors(compute(DryRun(copy))))
    first, second, *_ = vectors["parts"][1]["expected"]["parts"]
    assert 50 < first["frames"] < 148 < second["frames"]
    assert_passes(second_host.Host(copy), vectors)


def assert_passes(host, vectors):
    assert {k for k, v in vectors.items() if isinstance(v, list)} == {*STEPS, "plain_text"}
    for step, run in STEPS.items():
        for case in vectors[step]:
            expected = case["expected"]
            for tensor in expected.get("tensors", []):
                del tensor["values"], tensor["counts"]
            for real in expected.keys() & {"weight", "samples"}:
                expected[real] = pytest.approx(expected[real], abs=vectors["tolerance"])
            assert run(host, **case["input"]) == expected, (step, case["name"])


LONG = "Dr. Lee came at noon, [sigh] and the ferry had left. So he walked home along the river."


@pytest.mark.parametrize(
    ("text", "options", "count"),
    [
        ("Bom dia, cafe\u0301!", {"language": "pt", "instruct": "male, elderly"}, 1),
        (LONG, {"voice": "rita"}, 2),
        (LONG, {}, 2),
    ],
)
def test_it_speaks_as_the_runtime_does(host, pipeline, text, options, count):
    expected = pipeline.synthesize(text, quality=3, seed=7, **options)
    audio, codes = host.speak(text, steps=3, seed=7, **options)
    assert expected.report.parts == count
    assert codes.T.tolist() == expected.codes.tolist()
    if options:  # otherwise the runtime, which streams, sets each part's level before the next
        np.testing.assert_allclose(audio, expected.audio[:, 0], atol=1e-6)
