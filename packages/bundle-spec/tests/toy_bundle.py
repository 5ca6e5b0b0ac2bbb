"""A small bundle that uses every part of the spec. coremltools writes its packages."""

import io
import json
import shutil

import numpy as np

import bundle_spec
import mlprogram.internal
from bundle_spec.spec.digests import content_digest
from bundle_spec.writing.probe import Output
from mlprogram.toolchain import import_coremltools

WIDTH, VOCABULARY, BLOCK = 32, 16, 8
MODEL = "Data/com.apple.CoreML/model.mlmodel"
WEIGHTS = "Data/com.apple.CoreML/weights/weight.bin"
CLOSE = {"min_cosine": 0.999, "max_error": 0.05}

_random = np.random.default_rng(0)
MIX = (_random.normal(size=(WIDTH, WIDTH)) / WIDTH**0.5).astype(np.float16)
HEAD = (_random.normal(size=(VOCABULARY, WIDTH)) / WIDTH**0.5).astype(np.float16)
ROWS = _random.normal(size=(4, WIDTH)).astype(np.float16).astype(np.float32)

CONFIG_SCHEMA = {
    "$schema": "https://json-schema.org/draft/2020-12/schema",
    "type": "object",
    "required": ["width"],
    "properties": {"width": {"type": "integer"}, "rate": {"type": "integer", "minimum": 1}},
}


def build(root, scratch):
    """`prefill` and `decode` add their rows to a state and mix it; `head` has two buckets."""
    schema = scratch / "config.schema.json"
    schema.write_text(json.dumps(CONFIG_SCHEMA))
    with bundle_spec.create(root, name="toy", version="1.0.0") as draft:
        _write_packages(draft, scratch)
        for name in ("prefill", "decode", "head"):
            draft.add_graph(name, f"{name}.mlpackage", role=name, compute_units="cpuOnly")
        config = {"width": WIDTH, "block": BLOCK, "rate": 16000, "voices": [{"name": "a"}]}
        draft.write_json("config.json", config, schema=schema)
        draft.write_text("LICENSE", "The terms.\n")
        draft.write_text("NOTICE", "The credit.\n")
        draft.write_json("voices/é.json", {"codes": [1, 2]})
        _write_data(draft)
        _declare(draft)
        _write_probes(draft)
    with bundle_spec.edit(root) as draft:
        figures = {"cosine": {"value": 0.99999, "minimum": 0.999}}
        comparison = {"subject": "logits", "reference": "NumPy", "engine": "numpy"}
        digest = content_digest(draft.manifest)
        draft.add_verification(digest, [{**comparison, "figures": figures, "passed": True}])


def _write_packages(draft, scratch):
    ct = import_coremltools()
    from coremltools.converters.mil import Builder as mb  # noqa: N813
    from coremltools.converters.mil.mil import get_new_symbol, types

    def save(path, body, specs, inputs=None):
        target = ct.target.iOS18
        program = mb.program(input_specs=specs, opset_version=target)(body)
        options = {"compute_precision": ct.precision.FLOAT32, "skip_model_load": True}
        ct.convert(program, inputs=inputs, minimum_deployment_target=target, **options).save(path)

    def accumulate(x, cache):
        total = mb.add(x=mb.read_state(input=cache), y=mb.reduce_sum(x=x, axes=[0], keep_dims=True))
        total = mb.coreml_update_state(state=cache, value=total)
        return mb.linear(x=total, weight=MIX, name="hidden")

    def project(hidden):
        return mb.linear(x=hidden, weight=HEAD, name="logits")

    def rows(count):
        return mb.TensorSpec((count, WIDTH), types.fp16)

    def cache():
        return mb.StateTensorSpec((1, WIDTH), types.fp16)

    flexible = [ct.TensorType("x", (ct.RangeDim(1, BLOCK), WIDTH), np.float16)]
    prefill, decode = (str(draft.path(f"{name}.mlpackage")) for name in ("prefill", "decode"))
    save(prefill, accumulate, [rows(get_new_symbol()), cache()], flexible)
    save(decode, accumulate, [rows(1), cache()])
    merged = ct.utils.MultiFunctionDescriptor()
    for count in (1, 2):
        save(path := str(scratch / f"t{count}.mlpackage"), project, [rows(count)])
        merged.add_function(path, "main", f"t{count}")
    merged.default_function_name = "t1"
    ct.utils.save_multifunction(merged, str(draft.path("head.mlpackage")))


def _write_data(draft):
    import sentencepiece
    from tokenizers import Tokenizer, models

    table = _random.integers(-127, 128, (VOCABULARY, WIDTH), dtype=np.int8)
    draft.add_sidecar("embed.bin", table, scales={"path": "scales.bin", "axis": 0, "divisor": 127})
    draft.add_sidecar("scales.bin", _random.random(VOCABULARY).astype(np.float16))
    draft.add_sidecar("rope.npy", _random.random((BLOCK, 4)).astype(np.float32))

    tokens = [*"abcdefghijklm", "ab", "abc"]
    merges = [("a", "b"), ("ab", "c")]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.add_special_tokens(["<end>"])
    tokenizer.save(str(draft.path("tokenizer.json")))
    pieces = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["abc def ghi", "jkl ё"]),
        model_writer=pieces,
        model_type="char",
        vocab_size=VOCABULARY,
        minloglevel=2,
    )
    draft.path("tokenizer.model").write_bytes(pieces.getvalue())


def _declare(draft):
    def end(graph, tensor):
        return {"graph": graph, "tensor": tensor}

    def axis(graph, tensor, index):
        return {**end(graph, tensor), "axis": index}

    def config(key):
        return {"file": "config.json", "pointer": f"/{key}"}

    table = {"sidecar": "embed.bin", "axis": 1}
    draft.add_dimension("width", WIDTH, config("width"), axis("decode", "cache", 1), table)
    draft.add_dimension("block", BLOCK, config("block"), axis("prefill", "x", 0))
    sizes = ({"tokenizer": "tokenizer.json"}, {"tokenizer": "tokenizer.model"})
    draft.add_dimension("vocabulary", VOCABULARY, axis("head", "logits", 1), *sizes)
    small = ["decode.mlpackage", "head.mlpackage", "config.json", "embed.bin", "tokenizer.json"]
    draft.manifest |= {
        "description": "A toy.",
        "licenses": [{"id": "Apache-2.0", "files": ["LICENSE", "NOTICE"], "credit": "By nobody."}],
        "sources": {"model": {"location": "upstream/toy", "revision": "abc123"}},
        "tokenizers": {
            "tokenizer.json": {"format": "huggingface", "vocabulary": "vocabulary"},
            "tokenizer.model": {"format": "sentencepiece", "vocabulary": "vocabulary"},
        },
        "variants": {
            "small": {"description": "Steps only.", "paths": small},
            "fast": {"paths": [*small, "prefill.mlpackage", "rope.npy"]},
        },
        "links": [
            {"source": end("decode", "hidden"), "target": end("head", "hidden")},
            {"source": end("prefill", "cache"), "target": end("decode", "cache")},
        ],
        "buckets": [
            {
                "graph": "head",
                "function": f"t{rows}",
                "dimensions": {"rows": {"value": rows, "places": [axis("head", "hidden", 0)]}},
            }
            for rows in (1, 2)
        ],
    }


def _write_probes(draft):
    def hidden(count):
        return ROWS[:count].sum(0, keepdims=True) @ MIX.T.astype(np.float32)

    probe = bundle_spec.Probe("handover", "Three rows at once, then one more.")
    probe.call("prefill", {"x": ROWS[:3]}, state="p", expected={"hidden": (hidden(3), CLOSE)})
    expected = {"hidden": (hidden(4), CLOSE)}
    step = probe.call("decode", {"x": ROWS[3:]}, state="d", state_from="p", expected=expected)
    expected = {"logits": (hidden(4) @ HEAD.T, {"max_kl": 1e-3})}
    probe.call("head", {"hidden": Output(step, "hidden")}, expected=expected)
    probe.write(draft)

    probe = bundle_spec.Probe("steps", "Two single rows, and the second bucket.")
    for count in (1, 2):
        expected = {"hidden": (hidden(count), CLOSE)}
        probe.call("decode", {"x": ROWS[count - 1 : count]}, state="d", expected=expected)
    expected = {"logits": (ROWS[:2] @ HEAD.T, CLOSE)}
    probe.call("head", {"hidden": ROWS[:2]}, function="t2", expected=expected)
    probe.write(draft)


def write_compiled(package, target):
    """With weights of its own, so that a test can damage one format alone."""
    mlprogram.internal.write_compiled(package, target)
    (weights := target / "weights/weight.bin").unlink()
    shutil.copyfile(package / WEIGHTS, weights)


def add_compiled(root):
    with bundle_spec.edit(root) as draft:
        write_compiled(root / "decode.mlpackage", draft.path("decode.mlmodelc"))
        draft.add_compiled("decode", "decode.mlmodelc")
