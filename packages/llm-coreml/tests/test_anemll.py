"""ANEMLL's layout. `Client` makes the calls of its runtimes, from what they read in the bundle."""

import json
import re
import shutil

import numpy as np
import pytest
import yaml
from llm_support import IDS, VOCABULARY, build, upstream_logits, worst_kl, write_checkpoint

import bundle_spec
import llm_coreml
import mlprogram
from llm_coreml.cli import app
from llm_coreml.runtime.served import Served

CONTEXT, BLOCK = 42, 7
OPTIONS = {"layout": "anemll", "context": CONTEXT, "layers_per_chunk": 1}


class Client:
    def __init__(self, folder, trace=None):
        self.meta = meta = yaml.safe_load((folder / "meta.yaml").read_text())["model_info"][
            "parameters"
        ]

        def load(name, function=None):
            return mlprogram.load(
                folder / name, function, "numpy-fp16" if trace else "numpy", trace=trace
            )

        self.embed, self.head = load(meta["embeddings"]), load(meta["lm_head"])
        numbers = range(1, meta["num_chunks"] + 1)
        paths = [re.sub(r"_chunk_\d+of", f"_chunk_{n:02}of", meta["ffn"]) for n in numbers]
        self.chunks = {name: [load(path, name) for path in paths] for name in ("infer", "prefill")}
        self.state = self.chunks["prefill"][0].make_state()

    def call(self, function, ids, start, shown):
        hidden = self.embed.predict({"input_ids": np.int32([ids])})["hidden_states"]
        given = {
            "position_ids": np.arange(start, start + len(ids), dtype=np.int32),
            "causal_mask": np.where(shown, 0, -np.inf).astype(np.float16)[None, None],
            "current_pos": np.int32([start]),
        }
        for chunk in self.chunks[function]:
            outputs = chunk.predict(given | {"hidden_states": hidden}, self.state)
            hidden = outputs["output_hidden_states"]
        return hidden

    def prefill(self, ids, pads_see=False):
        block, keys = self.meta["batch_size"], np.arange(self.meta["context_length"])
        for start in range(0, len(ids), block):
            rows = np.arange(start, start + block)[:, None]
            shown = (keys <= rows) & ((rows < len(ids)) | pads_see)
            last = self.call("prefill", [*ids, *[0] * block][start : start + block], start, shown)
            assert last.shape[1] == 1

    def step(self, id, position, too_many=1):
        shown = np.arange(self.meta["context_length"])[None] <= position + too_many
        outputs = self.head.predict({"hidden_states": self.call("infer", [id], position, shown)})
        parts = [outputs.pop(f"logits{n + 1}") for n in range(self.meta["split_lm_head"])]
        assert (outputs, len({part.shape for part in parts})) == ({}, 1)
        return np.concatenate(parts, -1)[0, 0]

    def logits(self, ids, prompt, pads_see=False, too_many=1):
        self.prefill(ids[:prompt], pads_see)
        return np.stack([self.step(ids[at], at, too_many) for at in range(prompt - 1, len(ids))])


@pytest.fixture(scope="module")
def bundle(random):
    return build(random.checkpoint, "anemll", **OPTIONS)


@pytest.mark.parametrize("habits", [{}, {"pads_see": True, "too_many": 0}], ids=["swift", "python"])
def test_its_runtimes_calls_give_transformers_logits_with_no_fault(bundle, random, habits):
    client = Client(bundle, trace := mlprogram.Trace())
    assert client.meta["num_chunks"] == 3
    client.logits(IDS[::-1][:30], 26, **habits)  # an earlier conversation, in the same state
    for prompt in (1, 2 * BLOCK, 2 * BLOCK + 3, CONTEXT - 2):
        found = client.logits(IDS[: prompt + 2], prompt, **habits)
        assert worst_kl(found[:, :VOCABULARY], random.logits[prompt - 1 : prompt + 2]) < 2e-3
        assert found.shape[1] > VOCABULARY
        assert found[:, VOCABULARY:].max() < -9000
    assert trace.faults == []


def test_the_files_are_where_each_of_its_loaders_looks(bundle):
    from transformers import AutoTokenizer

    meta = Client(bundle).meta
    assert {meta[f"lut_{part}"] for part in ("embeddings", "ffn", "lmhead")} == {"none"}
    names = {"embeddings": "embeddings", "lm_head": "lm_head", "ffn": "FFN_PF_chunk_01of03"}
    assert {key: meta[key] for key in names} == {
        key: f"{meta['model_prefix']}_{name}.mlmodelc" for key, name in names.items()
    }
    # The app downloads only these, beside the compiled models.
    (download := bundle.with_name("download")).mkdir()
    for name in ("meta.yaml", "config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(bundle / name, download)
    turns, pipeline = [{"role": "user", "content": "Привет, 12!"}], llm_coreml.Pipeline(bundle)
    theirs = AutoTokenizer.from_pretrained(download, use_fast=False)
    ids = theirs.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    assert ids == pipeline.prompt_ids(turns)
    assert theirs.eos_token_id in json.loads((download / "config.json").read_text())["eos_token_id"]
    # It gives each output an fp16 buffer.
    for graph in bundle_spec.Session(bundle).manifest["graphs"].values():
        for function in graph["functions"].values():
            assert {each["dtype"] for each in function["outputs"].values()} == {"float16"}


def test_the_python_clients_spare_input_is_ignored(bundle):
    from mlprogram.coremltools_patch.proxies import ModelProxy

    proxy = type("Proxy", (ModelProxy,), {"engine": "numpy"})
    chunk = proxy(str(bundle / Client(bundle).meta["ffn"]), "CPU_AND_NE", "infer", {})
    shapes = {"hidden_states": (1, 1, 60), "position_ids": 1, "current_pos": 1}
    shapes |= {"causal_mask": (1, 1, 1, CONTEXT), "update_mask": (1, 1, CONTEXT, 1)}
    inputs = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    assert chunk.predict(inputs, chunk.newState()).keys() == {"output_hidden_states"}


@pytest.mark.filterwarnings("ignore:Use .content=:DeprecationWarning")
def test_it_is_an_ordinary_bundle_too(bundle, random, run_cli, hub):
    verified = llm_coreml.verify(bundle, checkpoint=random.checkpoint, positions=8, engine="numpy")
    assert verified.passed
    assert "whole prompt, then steps" in {row["subject"] for row in verified.comparisons}
    assert bundle_spec.validate(bundle) == []
    assert bundle_spec.replay(bundle_spec.Session(bundle)) == []
    # The toy's heads are 10 wide, where the Neural Engine wants a multiple of 32.
    assert {f.rule for f in bundle_spec.lint(bundle) if f.severity != "note"} <= {"ane-state-width"}
    assert bundle_spec.diff(bundle, bundle).findings == ()
    assert worst_kl(llm_coreml.Pipeline(bundle).logits(IDS[:20]), random.logits[:20]) < 1e-4

    ours, theirs = llm_coreml.Pipeline(random.bundle), Served(bundle, lambda: None)
    assert Served.describe(bundle).context == CONTEXT
    # The second prompt sets the first one's cache aside, and the third brings it back.
    for text in ("a" * 24, "b" * 24, "a" * 24 + "c"):
        expected = ours.logits(ours.encode(text))[-1].argmax()
        assert theirs._decoder.logits(ours.encode(text)).argmax() == expected
    assert run_cli(app, "chat", bundle, "Hi", "--max-tokens", "2").code == 0

    bundle_spec.push(bundle, "owner/chat", allow=["push-replay"])
    bundle_spec.pull("owner/chat", variant="app", out=(pulled := bundle.with_name("pulled")))
    assert llm_coreml.Pipeline(pulled).logits(IDS[:2]).shape == (2, VOCABULARY)
    assert not list(pulled.glob("*.mlpackage"))
    assert worst_kl(Client(pulled).logits(IDS[:9], 9)[:, :VOCABULARY], random.logits[8:9]) < 1e-4


@pytest.mark.parametrize(
    ("model_type", "settings", "bits"),
    [
        ("gemma3_text", {"head_dim": 8, "sliding_window": 5, "sliding_window_pattern": 2}, 16),
        ("lfm2", {"layer_types": ["conv", "full_attention", "conv"], "norm_eps": 0.01}, 16),
        ("qwen3", {"head_dim": 8}, 4),
    ],
)
def test_windows_convolutions_and_compression_are_as_in_our_own_layout(
    tmp_path, model_type, settings, bits
):
    model = write_checkpoint(checkpoint := tmp_path / "checkpoint", model_type, **settings)
    options = {"bits": bits, "calibration": "none", "layers_per_chunk": 2}
    found = Client(build(checkpoint, "anemll", **OPTIONS | options)).logits(IDS[:22], 17)
    expected = upstream_logits(model, IDS[:22])
    if bits < 16:
        own = build(checkpoint, context=CONTEXT, **options)
        expected = llm_coreml.Pipeline(own, engine="numpy").logits(IDS[:22])
    assert worst_kl(found[:, :VOCABULARY], expected[16:]) < 2e-4


def test_what_the_layout_cannot_hold_is_refused_by_name(random, tmp_path):
    for name, option in {
        "--wide": {"wide": [4]},
        "--separate": {"separate": True},
        "--cache-write blend": {"cache_write": "blend"},
        "one length": {"context": [14, 42]},
        "multiple of --prefill-length": {"context": 40},
    }.items():
        with pytest.raises(mlprogram.InputError, match=f"--layout anemll cannot hold .*{name}"):
            build(random.checkpoint, "refused", **OPTIONS | option)
    write_checkpoint(tmp_path / "capped", "gemma3_text", head_dim=8, final_logit_softcapping=9.0)
    with pytest.raises(mlprogram.InputError, match=r"gemma3_text: .* no cap on logits"):
        build(tmp_path / "capped", **OPTIONS)
    assert not random.checkpoint.with_name("refused").exists()
