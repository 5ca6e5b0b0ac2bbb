import json
import subprocess
import sys
import tracemalloc

import pytest

from zenz_coreml.cli import app


def test_convert_prints_the_text_and_needs_no_torch(toy):
    program = (
        "import atexit, sys; from zenz_coreml.cli import app;"
        "atexit.register(lambda: print({'torch', 'transformers'} & set(sys.modules))); app()"
    )
    arguments = ["convert", toy, "はし", "--left-context", "ご飯を食べる"]
    run = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True
    )
    assert (run.returncode, run.stdout) == (0, "箸\nset()\n")
    assert "stand-in" in run.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_of_readings_gives_a_line_for_each_line(toy, run_cli, tmp_path, encoding, newline):
    data = newline.join(["にほんご ", "", "ｶﾞｯｺｳ", ""]).encode(encoding)
    (tmp_path / "読み 1.txt").write_bytes(data)
    assert run_cli(app, "convert", toy, "--file", tmp_path / "読み 1.txt").out == "日本語\n\n学校\n"
    assert run_cli(app, "convert", toy, stdin=data).out == "日本語\n\n学校\n"


def test_an_older_encoding_must_be_named(toy, run_cli):
    data = "I don’t know".encode("cp1252")
    assert "give --encoding cp932 or euc-jp" in run_cli(app, "convert", toy, stdin=data).err
    named = run_cli(app, "convert", toy, "--json", "--encoding", "cp1252", stdin=data)
    assert json.loads(named.out)["reading"] == "I don’t know"
    assert "not Unicode" not in named.err


def test_evaluate_and_verify_take_an_encoding(toy, run_cli, tmp_path):
    path = tmp_path / "items"
    path.write_text('[{"input": "にほんご", "expected_output": ["日本語"]}]', encoding="euc_jp")
    result = run_cli(app, "evaluate", toy, path, "--encoding", "euc-jp", "--json")
    assert json.loads(result.out)["items"][0]["correct"]
    path.write_text("\u3000\n", encoding="euc_jp")  # a space only if it is read as told
    result = run_cli(app, "verify", toy, "--text", path, "--encoding", "euc-jp")
    assert (result.code, "holds no text" in result.err) == (2, True)


@pytest.mark.parametrize(
    ("reading", "has_notice"),
    [
        ("nihongo", True),
        ("ｎｉｈｏｎｇｏ", True),
        ("日本語", True),
        (" ", True),
        ("にほんg", False),
        ("ｶﾞｯｺｳ", False),
    ],
)
def test_a_reading_without_kana_gets_a_notice(toy, run_cli, reading, has_notice):
    result = run_cli(app, "convert", toy, reading, "--max-tokens", 1)
    assert (result.code, "not romaji" in result.err) == (0, has_notice)


@pytest.mark.parametrize("data", [b"", b" \n\n"])
def test_input_without_a_reading_gets_a_notice(toy, run_cli, data):
    result = run_cli(app, "convert", toy, stdin=data)
    assert (result.code, result.out) == (0, "\n" * data.count(b"\n"))
    assert "stdin holds no reading" in result.err


def test_lines_are_not_all_held_at_once(toy, run_cli):
    def peak(lines):
        tracemalloc.start()
        try:
            assert run_cli(app, "convert", toy, stdin=b"\n" * lines).out == "\n" * lines
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(1) + 20 * 50_000 > peak(50_000)


def test_json_gives_candidates_and_why_each_stopped(toy, run_cli):
    result = run_cli(app, "convert", toy, "にほんご", "--max-tokens", 2, "--json")
    (candidate,) = json.loads(result.out)["candidates"]
    assert (candidate["text"], candidate["stop_reason"]) == ("日本", "length")
    assert "cut short (length)" in result.err
    assert run_cli(app, "convert", toy, "はし", "-n", 3).out.count("\t") == 2


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        ([""], b"", "empty"),
        (["あ", "--variant", "stateless-8bit"], b"", "It has: stateful-fp16"),
        (["あ", "-n", 0], b"", "1 to 100 candidates"),
        (["あ", "--compute-units", "ane"], b"", "cpuAndNeuralEngine"),
        (["あ", "--file", "x"], b"", "not both"),
        ([], "あ\nい\uee01".encode(), "stdin, line 2: The reading holds U+EE01"),
    ],
)
def test_bad_use_exits_2_with_the_cause(toy, run_cli, arguments, stdin, message):
    result = run_cli(app, "convert", toy, *arguments, stdin=stdin)
    assert result.code == 2
    assert message in result.err


def evaluate(run_cli, bundle, path, items):
    path.write_text(json.dumps(items, ensure_ascii=False), encoding="utf-8-sig")
    return run_cli(app, "evaluate", bundle, path, "--json")


def test_evaluate_takes_decomposed_kana_for_the_composed(toy, run_cli, tmp_path):
    items = [{"input": "ありがとう", "expected_output": ["ありか\u3099とう"]}]
    result = json.loads(evaluate(run_cli, toy, tmp_path / "items.json", items).out)
    assert result["scores"]["all"] == {"count": 1, "acc_at_1": 1, "min_cer": 0}


def test_evaluate_gives_accuracy_and_the_least_error_rate(toy, run_cli, tmp_path):
    items = [
        {"input": "ハシ", "context_text": "ご飯を食べる", "expected_output": ["はし", "箸"]},
        {"input": "ニホンゴ", "context_text": "", "expected_output": ["にほんご", "日本の語"]},
        {"input": "ア" * 600, "context_text": "", "expected_output": ["あ"]},
    ]
    result = json.loads(evaluate(run_cli, toy, tmp_path / "items.json", items).out)
    assert result["scores"] == {
        "all": {"count": 3, "acc_at_1": pytest.approx(1 / 3), "min_cer": pytest.approx(1.25 / 3)},
        "with_context": {"count": 1, "acc_at_1": 1, "min_cer": 0},
        "without_context": {"count": 2, "acc_at_1": 0, "min_cer": 0.625},
    }
    assert result["items"][2]["stop_reason"] == "refused"


@pytest.mark.parametrize(
    ("items", "message"),
    [
        ({}, "a list of items"),
        ([{"input": "ア", "expected_output": "あ"}], "#/0/expected_output"),
        ([{"expected_output": ["あ"]}], "#/0/input"),
    ],
)
def test_evaluate_names_what_is_wrong_with_its_file(toy, run_cli, tmp_path, items, message):
    result = evaluate(run_cli, toy, tmp_path / "items.json", items)
    assert result.code == 2
    assert message in result.err


def test_evaluate_reads_ajimee_bench(toy, run_cli, external_data):
    result = run_cli(app, "evaluate", toy, external_data("zenz/ajimee_excerpt.json"))
    assert result.out.splitlines()[1].split()[:3] == ["all", "6", "0.0%"]  # a toy knows none


def test_benchmark_measures_in_a_fresh_process(toy, run_cli):
    (row,) = json.loads(run_cli(app, "benchmark", toy, "--runs", 1, "--json").out)["variants"]
    assert row["variant"] == "stateful-fp16"
    assert min(row["load_s"], row["convert_ms"], row["keystroke_ms"]) > 0
    assert row["peak_memory_mib"] > 10
    assert not (toy / "docs/performance.md").exists()
