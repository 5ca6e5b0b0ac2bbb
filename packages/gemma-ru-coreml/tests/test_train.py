"""`train`, from files to an adapter and its scores."""

import json

import pytest
from gemma_support import script
from rapidfuzz.distance import OSA

import gemma_ru_coreml
from gemma_ru_coreml import stand_in, train
from gemma_ru_coreml.cli import app
from gemma_ru_coreml.evaluate import find_corrections
from gemma_ru_coreml.runtime.dictionary import unknown_words
from gemma_ru_coreml.runtime.words import find_words
from gemma_ru_coreml.train.mangling import make_pairs

CLEAN = [each.corrected for each in stand_in.sentences()]


def write(folder, **texts):
    for name, lines in texts.items():
        (folder / name).write_text("\n".join(lines) + "\n", "utf-8")
    return [folder / name for name in texts]


def test_its_scores_are_those_of_evaluate_on_the_bundles(run_cli, toy, tmp_path):
    # The toy lacks this word. It learns the sentence alone, and is scored on lines that hold it.
    lines = [f"Кошка купила пирог. {each}" for each in CLEAN[-3:]]
    lines[2:2] = ["Кошка купила пирог."] * 8  # where the seed does not hold it out
    typed = [line.replace("пирог", "пирок") for line in lines]
    files, adapter = write(tmp_path, typed=typed, corrected=lines), tmp_path / "lora"
    options = ["--stand-in", "--epochs", 12, "--learning-rate", 0.005, "--held-out", 3, "--json"]
    result = run_cli(app, "train", *files, "--out", adapter, *options)
    assert result.code == 0, result
    scores = json.loads(result.out)
    assert (scores["trained_pairs"], scores["before"]["correct"]) == (8, 0)
    assert scores["after"]["correct"] == 3
    assert scores["losses"][-1] < scores["losses"][0] / 5

    tuned = gemma_ru_coreml.build(
        tmp_path / "bundle",
        stand_in=True,
        adapter=adapter,
        prompt_file=adapter / "prompt.txt",
        compression="none",
        context=128,
        prefill_chunks="stateful",
        wide=False,
    )
    held_out = [adapter / name for name in train.HELD_OUT]
    for when, bundle in (("before", toy), ("after", tuned)):
        evaluated = run_cli(app, "evaluate", bundle, *held_out, "--json", "--engine", "numpy")
        assert json.loads(evaluated.out) == scores[when]


def test_clean_text_alone_is_enough_and_the_same_seed_gives_the_same_adapter(run_cli, tmp_path):
    (clean,) = write(tmp_path, clean=[" ".join(CLEAN[:12]), "", "No Russian here.", *CLEAN[:3]])
    for name in "ab":
        options = ["--out", tmp_path / name, "--stand-in", "--epochs", 1]
        result = run_cli(app, "train", "--clean", clean, *options)
        assert [line.split()[0] for line in result.out.splitlines()[1:3]] == ["before", "after"]
        assert "trained on 11 pairs" in result.out
    a, b = ((tmp_path / name / "adapter_model.safetensors").read_bytes() for name in "ab")
    assert a == b


def test_no_held_out_sentence_is_trained_on_in_any_spelling():
    given = [(f"{n} заче", f"{n % 20} зачем") for n in range(60)]
    made = [(f"{n} зчем", f"{n}  зачем") for n in range(30)]
    pairs, tests = train._hold_out(given, made, 5, seed=0)
    assert len(tests) == 5
    assert set(tests) <= set(given)
    assert len(pairs) == 90 - 5 * 4
    assert not {b.split()[0] for _, b in tests} & {b.split()[0] for _, b in pairs}


@pytest.mark.parametrize("seed", range(5))
def test_only_words_that_the_dictionary_then_flags_are_mangled(seed):
    pairs = list(make_pairs([*CLEAN, "Only English, 42.", "ЖКХ и я"], seed))
    assert [corrected for _, corrected in pairs] == CLEAN
    assert 0.6 * len(pairs) < sum(typed != corrected for typed, corrected in pairs)
    for typed, corrected in pairs:
        words, flagged = find_words(typed), set(unknown_words(typed))
        for start, end, _ in find_corrections(typed, corrected):
            assert set(words[start:end]) <= flagged, typed
        assert OSA.distance(typed, corrected) <= 12
        assert (typed[0].isupper(), typed[-1]) == (corrected[0].isupper(), corrected[-1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give two files"),
        (["typed"], "Give two files"),
        (["typed", "corrected", "--held-out", "2"], "--held-out: expected 0 to 1"),
        (["typed", "corrected", "--learning-rate", "nan"], "--learning-rate"),
        (["--clean", "english"], "expected Russian sentences"),
        (["typed", "corrected", "--out", "."], "not an empty folder"),
        (["typed", "corrected", "--out", "typed"], "not an empty folder"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(
    run_cli, tmp_path, monkeypatch, arguments, message
):
    files = write(tmp_path, typed=["а", "б"], corrected=["в", "г"], english=["Hello there."])
    monkeypatch.chdir(tmp_path)
    result = run_cli(app, "train", "--stand-in", "--out", "lora", *arguments)
    assert (result.code, message in result.err) == (2, True), result
    assert sorted(tmp_path.iterdir()) == sorted(files)


def test_the_script_that_made_the_stand_in_still_finds_its_examples():
    assert len(script("train_stand_in").make_examples(stand_in.sentences())) == 2 * len(CLEAN) + 1
