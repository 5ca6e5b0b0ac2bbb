"""`build --size`, the token table inside the head, and a build that is stopped and goes on."""

import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from llm_support import (
    CONTEXTS,
    IDS,
    TEXT,
    build,
    mean_kl,
    record,
    upstream_logits,
    write_checkpoint,
)

import bundle_spec
import llm_coreml
from bundle_spec.spec import read_manifest, variant_files
from coreml_model_kit.converter.compression.journal import Journal
from coreml_model_kit.defaults import read_size
from mlprogram import InputError

SIZES = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
SIZES |= {"intermediate_size": 384, "num_hidden_layers": 1, "vocab_size": 1100}


def sized(tied, name, size, **options):
    options = {"calibration": tied.text, "context": CONTEXTS[-1], "bits": None} | options
    return build(tied.checkpoint, name, size=size, **options)


def least_size(tied, **options):
    with pytest.raises(InputError, match="the least is") as refusal:
        sized(tied, "refused", "1kB", **options)
    assert not list(tied.checkpoint.parent.glob("*refused*"))
    return read_size(re.search(r"least is (\S+);", str(refusal.value))[1], None)


def size_of(bundle, paths=None):
    paths = paths or read_manifest(bundle)["files"]
    return sum((bundle / path).stat().st_size for path in (*paths, "bundle.json"))


def forms(bundle):
    return {name: each["form"] for name, each in record(bundle)["weights"].items()}


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    checkpoint = tmp_path_factory.mktemp("size") / "checkpoint"
    model = write_checkpoint(checkpoint, tie_word_embeddings=True, **SIZES)
    (text := checkpoint.with_name("text.txt")).write_text(TEXT[:1000])
    return SimpleNamespace(checkpoint=checkpoint, logits=upstream_logits(model, IDS), text=text)


@pytest.fixture(scope="module")
def bundles(tied):
    """By size: the least, one with room for a 6-bit head, and one with room for all."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("llm_coreml.converter.layout.MAX_AXIS", 400)  # 3 slices, and a spare row
        least = least_size(tied)
        return {size: sized(tied, str(size), size) for size in (least, least + 43_000, 10**7)}


def test_each_size_is_kept_and_used(tied, bundles):
    for size, bundle in list(bundles.items())[:2]:
        assert size - 20_000 < size_of(bundle) <= size == record(bundle)["size"]
    least, middle, ample = bundles.values()
    assert [forms(each)["lm_head.weight"] for each in bundles.values()] == ["pal4", "pal6", "int8"]
    assert "pal3" in forms(least).values()
    assert "pal3" not in forms(middle).values()
    assert set(forms(ample).values()) == {"int8"}
    low, mid, high = (mean_kl(each, tied.logits) for each in bundles.values())
    assert low > 5 * mid > 25 * high  # a table that was read wrongly would be as bad at any width


def test_three_bits_get_a_note_and_every_table_is_valid(bundles):
    for number, bundle in enumerate(bundles.values()):
        assert bundle_spec.validate(bundle) == []
        rules = {finding.rule for finding in bundle_spec.lint(bundle)}
        assert ("ane-three-bits" in rules) == (number == 0)


def test_a_narrow_table_passes_verify_and_its_probes_replay(bundles, tmp_path):
    bundle = shutil.copytree(list(bundles.values())[1], tmp_path / "bundle")
    assert llm_coreml.verify(bundle, positions=8, engine="numpy").passed
    assert bundle_spec.replay(bundle_spec.Session(bundle, engine="numpy")) == []


def test_the_manuals_steps_read_a_row_from_the_compiled_head_alone(bundles, tmp_path):
    bundle = shutil.copytree(list(bundles.values())[1], tmp_path / "bundle")
    bundle_spec.compile_bundle(bundle, compiler="portable")
    assert bundle_spec.validate(bundle) == []
    shutil.rmtree(bundle / "head.mlpackage")
    name = json.loads((bundle / "model_config.json").read_bytes())["embeddings"]["token_embedding"]
    table = read_manifest(bundle)["sidecars"][name["values"]]
    assert not list(bundle.glob("sidecars/*q8*"))

    inside, row, length = table["inside"], 1099, 64 * 6 // 8
    start = inside["offsets"][row // inside["rows"]] + row % inside["rows"] * length
    stored = (bundle / "head.mlmodelc/weights/weight.bin").read_bytes()[start : start + length]
    indices = [int.from_bytes(stored, "little") >> 6 * column & 63 for column in range(64)]
    scale = float(np.fromfile(bundle / name["scales"], "<f2")[row])
    found = bundle_spec.Session(bundle).read_rows(name["values"], np.array([row]))
    np.testing.assert_allclose(found[0], np.take(inside["palette"], indices) * scale, rtol=1e-6)


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        ({"offsets": [64, 128, 192]}, "sidecar-layout"),
        ({"offsets": [10**9] * 3}, "sidecar-layout"),
        ({"rows": 5}, "sidecar-layout"),
        ({"palette": [0, 1, 2]}, "sidecar-layout"),
        ({"graph": "absent"}, "manifest-reference"),
    ],
)
def test_a_table_that_is_not_where_it_is_said_to_be_is_found(bundles, tmp_path, change, rule):
    bundle = shutil.copytree(bundles[10**7], tmp_path / "bundle")
    with bundle_spec.edit(bundle) as draft:
        draft.manifest["sidecars"]["embed_tokens"]["inside"].update(change)
    assert [finding.rule for finding in bundle_spec.validate(bundle)] == [rule]


def test_an_untied_table_stays_a_file_and_the_diff_gives_an_app_its_step(tied, bundles, tmp_path):
    write_checkpoint(tmp_path / "checkpoint", tie_word_embeddings=False, **SIZES)
    untied = build(tmp_path / "checkpoint", context=CONTEXTS[-1], bits=8, calibration="none")
    assert (untied / "sidecars/embed_tokens_q8.bin").stat().st_size == 1100 * 64
    result = bundle_spec.diff(untied, bundles[10**7])
    assert not result.compatible
    assert any("read its rows from head's weights" in each.message for each in result.findings)


def test_anemlls_layout_counts_what_its_app_downloads(tied):
    options = {"layout": "anemll", "context": 42, "calibration": "none"}
    size = least_size(tied, **options) + 40_000
    bundle = sized(tied, "anemll", size, **options)
    assert size - 30_000 < size_of(bundle, variant_files(read_manifest(bundle), "app")) <= size


@pytest.mark.parametrize(
    ("given", "count"), [("700MB", 7 * 10**8), (" 1.5 gb", 15 * 10**8), ("1GiB", 2**30), (9, 9)]
)
def test_a_size_is_read(given, count):
    assert read_size(given, None) == count


@pytest.mark.parametrize("given", ["700", "MB", "-1MB", "0MB", "1,5GB", "", 0, "9" * 400 + "B"])
def test_a_bad_size_is_refused(given):
    with pytest.raises(InputError, match="such as 700MB"):
        read_size(given, None)


class TestStopping:
    @pytest.fixture
    def saves(self, monkeypatch):
        """Lists the journal's writes. One that is named in `stops` is the last before a Ctrl-C."""
        seen, save = SimpleNamespace(names=[], stops=[]), Journal._save

        def spy(journal, name, arrays):
            save(journal, name, arrays)
            seen.names.append(f"{name} {arrays['done']}" if "done" in arrays else name)
            if seen.names[-1] in seen.stops:
                seen.stops.remove(seen.names[-1])
                raise KeyboardInterrupt

        monkeypatch.setattr(Journal, "_save", spy)
        return seen

    def test_no_step_is_done_twice_and_the_bytes_are_the_same(self, tied, saves):
        def run(name):
            return build(tied.checkpoint, name, context=CONTEXTS[-1], bits=5)

        whole, steps = read_manifest(run("whole")), saves.names[:]
        saves.names.clear()
        saves.stops += ["texts 0", "Measuring sensitivity 2", "Calibrating blocks 2"]
        while saves.stops:
            with pytest.raises(KeyboardInterrupt):
                run("stopped")
        assert read_manifest(run("stopped"))["files"] == whole["files"]
        assert saves.names == steps
        assert not list(tied.checkpoint.parent.glob(".stopped*"))

    @pytest.mark.parametrize("change", ["width", "text", "power cut"])
    def test_work_that_does_not_fit_is_not_used(self, tied, saves, tmp_path, change):
        text = shutil.copy(tied.text, tmp_path / "text.txt")
        options = {"context": CONTEXTS[-1], "bits": 4, "calibration": text}
        saves.stops += ["Calibrating blocks 2"] * 2
        with pytest.raises(KeyboardInterrupt):
            build(tied.checkpoint, change, **options)
        if change == "text":
            text.write_text(TEXT[1000:2000])
        if change == "power cut":
            next(tied.checkpoint.parent.glob(".power cut.progress/*/*q_proj*")).write_bytes(b"")
        with pytest.raises(KeyboardInterrupt):
            build(tied.checkpoint, change, **options | ({"bits": 3} if change == "width" else {}))
        assert saves.names.count("Calibrating blocks 1") == 2
