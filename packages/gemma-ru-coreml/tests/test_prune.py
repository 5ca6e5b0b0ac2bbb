"""The pruned tokenizer, on the stand-in's and, where it is installed, on Gemma 3's."""

import json
import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
from gemma_support import change_json, script
from hypothesis import example, given, strategies as st

import gemma_ru_coreml
from bundle_spec import Draft
from bundle_spec.errors import FileError
from bundle_spec.spec.manifest import new_manifest
from coreml_model_kit.runtime.text.tokenizer import LONGEST_TOKEN, Tokenizer
from gemma_ru_coreml import contract, stand_in, upstream
from gemma_ru_coreml.converter import prune
from gemma_ru_coreml.converter.tokenizer import Vocabulary
from gemma_ru_coreml.runtime.prompt import chat_ids

RUSSIAN = [text for each in stand_in.sentences() for text in (each.typed, each.corrected)]
MARKERS = ["<bos>", "<eos>", "<|turn>", "<turn|>", "<|tool_response>", "<0x41>", "▁", " ", "\n"]


def write_pruned(vocabulary, kept, folder):
    vocabulary.write_pruned(Draft(folder, new_manifest("test", "1.0.0")), kept.tolist())
    return folder / contract.TOKENIZER


def prune_folder(folder, table_size, size):
    vocabulary = Vocabulary(folder, table_size)
    kept = prune.choose(vocabulary, size, needed=[upstream.GOLDEN_TEXT])
    path = write_pruned(vocabulary, kept, folder / "pruned")
    original = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return SimpleNamespace(
        size=size,
        kept=kept,
        vocabulary=vocabulary,
        path=path,
        ours=Tokenizer(path),
        split=lambda text: original.encode(text, add_special_tokens=False).ids,
    )


@pytest.fixture(scope="module")
def small(checkpoint, tmp_path_factory):
    folder = shutil.copytree(checkpoint, tmp_path_factory.mktemp("small") / "checkpoint")
    return prune_folder(folder, 1100, 1042)


@pytest.fixture(scope="module")
def gemma3(tmp_path_factory):
    source = os.environ.get("GEMMA3_TOKENIZER")
    if not source:
        pytest.skip("`nox -s gemma-tokenizer` fetches the tokenizer, and sets GEMMA3_TOKENIZER")
    folder = tmp_path_factory.mktemp("gemma3")
    script("random_checkpoint").write_tokenizer(folder, 262_144, Path(source))
    shutil.copy(Path(source).with_name("tokenizer_config.json"), folder)
    return prune_folder(folder, 262_144, contract.DEFAULT_VOCAB_SIZE)


@pytest.fixture(
    scope="module", params=["small", pytest.param("gemma3", marks=pytest.mark.gemma_tokenizer)]
)
def pruned(request):
    return request.getfixturevalue(request.param)


def test_the_size_is_exact_and_markers_and_bytes_keep_their_ids(pruned):
    assert len(pruned.kept) == pruned.size
    assert pruned.kept[:494].tolist() == list(range(494))
    assert [pruned.ours.marker(piece) for piece in MARKERS[:5]] == [2, 1, 105, 106, 50]
    assert pruned.vocabulary.stop_ids == [1, 106, 50]
    assert pruned.vocabulary.ids["日本語"] not in pruned.kept


def test_russian_is_split_as_the_original_splits_it(pruned):
    for text in RUSSIAN:
        assert pruned.kept[pruned.ours.encode(text)].tolist() == pruned.split(text)


@given(st.lists(st.one_of(st.text(), st.sampled_from(MARKERS))).map("".join))
@example("  и\u0306 👨‍👩‍👧\r\n\t日本語 <mask><unused7>\0")
def test_any_text_comes_back_and_none_becomes_a_marker(pruned, text):
    ids = pruned.ours.encode(text)
    assert pruned.ours.to_bytes(ids) == text.encode()
    assert not set(ids) & {0, 1, 2, 3, 50, 105, 106}


def test_transformers_loads_it_without_adding_tokens_past_the_table(pruned):
    from transformers import AutoTokenizer

    loaded = AutoTokenizer.from_pretrained(pruned.path.parent)
    assert len(loaded) == pruned.size
    assert loaded.encode(RUSSIAN[0], add_special_tokens=False) == pruned.ours.encode(RUSSIAN[0])


@pytest.mark.gemma_tokenizer
def test_gemma3_splits_the_russian_sentences_of_ruspellru_as_before(gemma3, external_data):
    files = (external_data(f"gemma/ruspellru_{name}.txt") for name in ("sources", "corrections"))
    lines = [line for path in files for line in path.read_text("utf-8").splitlines()]
    russian = [line for line in lines if not re.search(r"[^\W\dа-яё]", line, re.IGNORECASE)]
    assert len(russian) > 3500
    for line in russian:
        assert gemma3.kept[gemma3.ours.encode(line)].tolist() == gemma3.split(line), line


@pytest.mark.gemma_tokenizer
def test_gemma3_gives_the_recorded_ids_of_gemma_4(gemma3, external_data):
    chat = json.loads(external_data("gemma/chat_template_golden.json").read_bytes())
    assert gemma3.kept[chat_ids(gemma3.ours, chat["messages"])].tolist() == chat["ids"]
    golden = [*upstream.GOLDEN_PROMPT[1:], *upstream.GOLDEN_ANSWER[:-1]]
    assert gemma3.kept[gemma3.ours.encode(upstream.GOLDEN_TEXT)].tolist() == golden
    assert max(map(len, gemma3.vocabulary.ids)) <= LONGEST_TOKEN


def test_a_text_whose_tokens_are_kept_is_split_the_same_even_in_a_tight_vocabulary(small, tmp_path):
    """Only if the pieces on the way to each token are kept too."""
    kept = prune.choose(small.vocabulary, 600, needed=[], corpus=RUSSIAN[8:10])
    ours = Tokenizer(write_pruned(small.vocabulary, kept, tmp_path))
    assert kept[ours.encode(RUSSIAN[8])].tolist() == small.split(RUSSIAN[8])
    assert len(ours.encode(RUSSIAN[40])) > len(small.split(RUSSIAN[40]))


def test_a_corpus_brings_in_tokens_of_another_script(small):
    kept = prune.choose(small.vocabulary, small.size, needed=[], corpus=["日本語"])
    assert small.vocabulary.ids["日本語"] in kept


def test_a_corpus_on_one_line_counts_the_same_and_is_tokenized_in_pieces(small, monkeypatch):
    words = [f" {word}" for text in RUSSIAN[8:10] for word in text.split()] * 400
    expected = prune.choose(small.vocabulary, 600, needed=[], corpus=words)
    encode, seen = small.vocabulary.encode, []
    monkeypatch.setattr(
        small.vocabulary, "encode", lambda texts: seen.extend(texts := list(texts)) or encode(texts)
    )
    kept = prune.choose(small.vocabulary, 600, needed=[], corpus=["".join(words)])
    assert (kept.tolist(), max(map(len, seen)) <= 1000) == (expected.tolist(), True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_corpus_file_in_any_form_chooses_the_same_tokens(
    checkpoint, tmp_path, monkeypatch, encoding
):
    def stop(*arguments, **options):
        raise StopIteration(choose(*arguments, **options).tolist())

    def chosen(**options):
        with pytest.raises(StopIteration) as stopped:
            gemma_ru_coreml.build(
                tmp_path / "out", checkpoint=checkpoint, vocab_size=700, context=32, **options
            )
        return stopped.value.value

    choose, text = prune.choose, "\n".join(RUSSIAN[8:10])
    monkeypatch.setattr(prune, "choose", stop)
    (clean := tmp_path / "clean.txt").write_text(text, "utf-8")
    (saved := tmp_path / "мой корпус.txt").write_text(
        f"\n{text}\n\n".replace(" ", "\xa0"), encoding, newline="\r\n"
    )
    assert chosen(corpus=saved) == chosen(corpus=clean) != chosen()


def test_ids_in_the_configs_follow_the_tokens(checkpoint, tmp_path):
    """Gemma's image and audio markers lie at the end of the table, and so get new ids."""
    folder = shutil.copytree(checkpoint, tmp_path / "checkpoint")
    original = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    last = original.id_to_token(1099)
    original.add_special_tokens([last, "<beyond>"])
    original.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{last} $A", special_tokens=[(last, 1099)]
    )
    original.save(str(folder / "tokenizer.json"))
    named = {"boi_token": last, "image_token": "<beyond>", "extra_special_tokens": ["<beyond>"]}
    change_json(folder / "tokenizer_config.json", lambda config: config.update(named))

    path = prune_folder(folder, 1100, 700).path
    assert tokenizers.Tokenizer.from_file(str(path)).encode("").ids == [699]
    settings = json.loads(path.with_name("tokenizer_config.json").read_bytes())
    assert (settings["boi_token"], "<beyond>" in str(settings)) == (last, False)


def test_the_two_id_maps_undo_each_other_and_can_be_reused(random, small):
    old_to_new = np.load(random.bundle / contract.OLD_TO_NEW)
    kept = prune.read_kept(small.vocabulary, random.bundle / contract.NEW_TO_OLD)
    assert old_to_new[kept].tolist() == list(range(900))
    assert (old_to_new == -1).sum() == 200


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([0, 1, -1, 2], "rising order"),
        (np.arange(300), "lacks '<0x3E>'"),
        (np.arange(1101), "no token 1100"),
        (None, "cannot be read as a .npy"),
    ],
)
def test_ids_that_are_no_prune_are_refused(small, tmp_path, ids, message):
    path = tmp_path / "ids.npy"
    path.write_text("1 2 3") if ids is None else np.save(path, ids)
    with pytest.raises(FileError, match=message):
        prune.read_kept(small.vocabulary, path)
