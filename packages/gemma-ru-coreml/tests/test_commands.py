import codecs
import json
import shutil

import pytest

from bundle_spec.cli import app as bundle_app
from gemma_ru_coreml import Pipeline, contract
from gemma_ru_coreml.cli import app

TYPED = "Всё хорошо.\r\n\r\nМой старший брат чинит велосепед.  Да\xa0— №1\r\n"
MENDED = TYPED.replace("велосепед", "велосипед")


@pytest.fixture
def run(run_cli, toy):
    def command(name, *arguments, **options):
        return run_cli(app, name, toy, "--engine", "numpy", *arguments, **options)

    return command


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.encode("utf-8-sig"),
        lambda text: codecs.BOM_UTF16_LE + text.encode("utf-16-le"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: text.replace("й", "и\u0306").replace("ё", "е\u0308").encode(),
        lambda text: text.replace("\r\n", "\r").rstrip().encode(),
    ],
    ids=["utf-8", "bom", "utf-16-le", "utf-16-be", "decomposed", "cr"],
)
def test_a_file_comes_back_in_its_own_bytes(toy, tmp_path, capsysbinary, save):
    path = tmp_path / "мой текст.txt"
    path.write_bytes(save(TYPED))
    with pytest.raises(SystemExit) as stop:
        app(["proofread", str(toy), "--file", str(path), "--engine", "numpy"])
    assert (stop.value.code, capsysbinary.readouterr().out) == (0, save(MENDED))


def test_an_argument_is_printed_and_dropped_edits_go_to_stderr(run):
    result = run("proofread", "Я не знаю, заче он купил этот зонтик.")
    assert result.out == "Я не знаю, зачем он купил этот зонтик.\n"
    assert "Line 1: dropped the edit «зонтик» → «зонт»" in result.err
    assert "stand-in" in result.err


def test_json_has_offsets_into_the_text_after_its_mark(run):
    result = json.loads(run("proofread", "--json", stdin=TYPED.encode("utf-16")).out)
    (edit,) = result["edits"]
    assert TYPED[edit["start"] : edit["end"]] == edit["original"] == "велосепед"
    assert result["text"] == MENDED


def test_a_diff_has_the_changed_lines(run):
    assert run("proofread", "--diff", stdin="Да.\nСпосибо за помощь!".encode()).out == (
        "--- text\n+++ text\n@@ -1,2 +1,2 @@\n Да.\n"
        "-Спосибо за помощь!\n\\ No newline at end of file\n"
        "+Спасибо за помощь!\n\\ No newline at end of file\n"
    )
    assert run("proofread", "--diff", "Всё хорошо.").out == ""


@pytest.mark.parametrize(
    "flags",
    [
        "\r\nскока\r\n\r\n".encode("utf-8-sig"),
        "0:5\n".encode("utf-16"),
        b"0,5\n",
        b"[[0, 5]]",
        codecs.BOM_UTF8 + b'[{"start": 0, "end": 5, "tag": "mangled"}]',
    ],
)
def test_flags_come_from_a_file(run, tmp_path, flags):
    (tmp_path / "flags").write_bytes(flags)
    text = "Скока стоит эта лампа? Спосибо за помощь!"
    result = run("proofread", text, "--flags-file", tmp_path / "flags")
    assert result.out == "Сколько стоит эта лампа? Спосибо за помощь!\n"


@pytest.mark.parametrize(
    ("flags", "message"),
    [("// exported\n[[0, 5]]", "not valid JSON"), ('[{"start": "0", "end": 5}]', "'start': '0'")],
)
def test_a_bad_file_of_flags_is_named(run, tmp_path, flags, message):
    (path := tmp_path / "flags.json").write_text(flags)
    result = run("proofread", "Скока стоит?", "--flags-file", path)
    assert (result.code, str(path) in result.err, message in result.err) == (2, True, True)


def test_another_encoding_can_be_named(run):
    typed = "Спосибо за помощь!".encode("koi8-r")
    result = json.loads(run("proofread", "--encoding", "koi8-r", "--json", stdin=typed).out)
    assert result["text"] == "Спасибо за помощь!"


@pytest.mark.parametrize(
    ("text", "encoding"), [("Não sei onde está", "cp1252"), ("ПРИВЕТ КАК ДЕЛА", "koi8-r")]
)
def test_an_older_encoding_must_be_named(run, text, encoding):
    data = text.encode(encoding)
    assert "give --encoding cp1251 or koi8-r" in run("proofread", "--json", stdin=data).err
    named = run("proofread", "--json", "--encoding", encoding, stdin=data)
    assert (json.loads(named.out)["text"], "not Unicode" in named.err) == (text, False)


@pytest.mark.parametrize("saved", ["koi8-r", "utf-8"])
def test_the_encoding_serves_every_file_that_is_not_unicode(run, tmp_path, saved):
    (typed := tmp_path / "typed").write_text("Спосибо за помощь!", encoding="koi8-r")
    (other := tmp_path / "other").write_text("Спосибо", encoding=saved)
    named = ("--encoding", "koi8-r", "--json")
    result = run("proofread", "--file", typed, "--flags-file", other, *named)
    assert json.loads(result.out)["flags"] == [[0, 7]]
    other.write_text("Спасибо за помощь!", encoding=saved)
    assert json.loads(run("evaluate", typed, other, *named).out)["f1"] == 1


@pytest.mark.parametrize("data", [b"", b"\xef\xbb\xbf", b" \r\n", "\xa0".encode("koi8-r")])
def test_an_empty_file_is_named(run, run_cli, tmp_path, data):
    (path := tmp_path / "empty").write_bytes(data)
    named = ("--encoding", "koi8-r")
    for result, code, message in (
        (
            run_cli(
                app, "build", "--stand-in", "--out", tmp_path / "out", "--corpus", path, *named
            ),
            2,
            "no text",
        ),
        (run("verify", "--text", path, *named), 2, "no text"),
        (run("evaluate", path, path, *named), 2, "no text"),
        (run("chat", "--file", path, *named), 2, "is empty"),
        (run("proofread", "--file", path, "--json", *named), 0, "nothing to proofread"),
        (run("proofread", "Заче", "--flags-file", path, *named), 0, "flags nothing"),
    ):
        assert (result.code, message in result.err) == (code, True), result.err


def test_an_empty_list_of_flags_gets_a_notice(run, tmp_path):
    (path := tmp_path / "flags.json").write_text("[]")
    assert "flags nothing" in run("proofread", "Заче", "--flags-file", path).err


def test_a_build_reads_its_prompt_in_the_encoding_and_names_a_corpus_that_cannot_matter(
    run_cli, tmp_path
):
    (corpus := tmp_path / "corpus").write_text("\nПривет", encoding="utf-8")
    (prompt := tmp_path / "prompt").write_text("Исправь: {text}", encoding="koi8-r")
    files = ("--corpus", corpus, "--prompt-file", prompt, "--encoding", "koi8-r")
    sizes = ("--vocab-size", "full", "--context", 32, "--prefill-chunks", "stateful", "--no-wide")
    result = run_cli(app, "build", "--stand-in", "--out", tmp_path / "out", *files, *sizes)
    assert (result.code, "--corpus has no effect" in result.err) == (0, True)
    config = json.loads((tmp_path / "out/model_config.json").read_bytes())
    assert config["proofreading"]["prompt"] == "Исправь: {text}"


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        ([], b"first\n\x98", "stdin, line 2: not valid utf-8"),
        ([], bytes(range(256)), "binary"),
        (["--encoding", "klingon"], b"x", "klingon"),
        (["Заче", "--flag", "0:9"], b"", "Flag 0:9"),
        (["Заче", "--file", "x"], b"", "not both"),
        (["--file", "missing.txt"], b"", "missing.txt"),
        (["Заче\udcff"], b"", "not valid Unicode"),
    ],
)
def test_bad_input_gets_its_cause_and_no_output(run, arguments, stdin, message):
    result = run("proofread", *arguments, stdin=stdin)
    assert (result.code, result.out) == (2, "")
    assert message in result.err


def test_a_file_comes_back_in_the_encoding_that_was_named(toy, tmp_path, capsysbinary):
    (path := tmp_path / "text").write_text("Заче нам столько хлеба?", "cp1251")
    with pytest.raises(SystemExit):
        app(["proofread", str(toy), "--file", str(path), "--encoding", "cp1251"])
    assert capsysbinary.readouterr().out == "Зачем нам столько хлеба?".encode("cp1251")


def test_chat_prints_the_reply(run):
    assert run("chat", "Привет!").out.startswith("Привет! Я игрушечная модель")
    result = run("chat", "--json", "--max-tokens", 1, stdin="Привет!\r\n".encode("utf-16"))
    assert json.loads(result.out)["stop_reason"] == "length"
    assert "cut short" in result.err


def test_in_a_terminal_chat_keeps_the_conversation(toy, monkeypatch, capsys):
    lines = iter(["Привет!\n", "\n", "Привет!\n", ""])
    terminal = type("Terminal", (), {"isatty": lambda _: True, "readline": lambda _: next(lines)})
    monkeypatch.setattr("sys.stdin", terminal())
    with pytest.raises(SystemExit):
        app(["chat", str(toy), "--json", "--max-tokens", "3", "--engine", "numpy"])
    first, second = map(json.loads, capsys.readouterr().out.splitlines())
    assert second["prompt_tokens"] > 2 * first["prompt_tokens"]


@pytest.fixture
def parallel(tmp_path):
    """The model makes one right and one wrong correction, and the dictionary misses a third."""
    pairs = [
        ("Спосибо за помощь!", "спасибо за помощь"),
        ("", ""),
        ("Завтра мы поедем в диревню.", "Завтра мы поедем в дирекцию"),
        ("Я не знаю, зачем он купил этот зонтик.", "Я не знаю зачем он купил этот зонт"),
    ]
    paths = [tmp_path / "typed.txt", tmp_path / "corrected.txt"]
    for path, lines, code in zip(
        paths, zip(*pairs, strict=True), ("utf-8-sig", "utf-16"), strict=True
    ):
        path.write_bytes("\r\n".join([*lines, ""]).encode(code))
    return paths


def test_evaluate_counts_corrections(run, parallel):
    result = json.loads(run("evaluate", *parallel, "--json").out)
    assert [result[key] for key in ("lines", "needed", "made", "correct")] == [3, 3, 2, 1]
    assert [result[key] for key in ("precision", "recall", "f1")] == [1 / 2, 1 / 3, 2 / 5]
    table = run("evaluate", *parallel, "--flagger", "oracle", "--limit", 1).out.splitlines()
    assert dict(zip(*map(str.split, table), strict=True))["f1"] == "1"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it holds no text"),
        ("a\nb", "has 4 lines"),
        ("a\nb\nc\nd", "line 2: it is blank"),
        ("a\n\nc\n" + "d" * 5001, "line 4: expected at most 5,000"),
    ],
    ids=["empty", "shorter", "shifted", "long"],
)
def test_files_that_are_not_parallel_are_refused(run, parallel, text, message):
    parallel[1].write_text(text)
    result = run("evaluate", *parallel)
    assert (result.code, message in result.err) == (2, True)


def test_benchmark_reports_each_rate(run):
    timings = json.loads(run("benchmark", "--tokens", 3, "--runs", 1, "--json").out)["timings"]
    assert timings.pop("engine") == "numpy"
    assert all(value > 0 for value in timings.values())
    assert {"load_s", "decode_rate", "prefill_rate", "peak_memory_mib"} < set(timings)


@pytest.mark.parametrize("described", [False, True])
def test_the_published_bundle_is_refused_with_the_reason(run_cli, toy, tmp_path, described):
    replica = shutil.copytree(toy, tmp_path / "gramota", ignore=shutil.ignore_patterns("bundle.*"))
    (replica / contract.CONFIG).write_text('{"model_name": "gramota", "prefill": {}}')
    if described:
        assert run_cli(bundle_app, "init", replica).code == 0
    for command in (["proofread", replica, "Заче"], ["benchmark", replica]):
        result = run_cli(app, *command)
        assert result.code == 2
        assert "tensor names, cache layout and prompt are not published" in result.err


def test_the_published_bundle_is_refused_before_it_is_downloaded(run_cli, hub):
    hub.add("owner/gramota", {contract.CONFIG: b"{}", "decode_dec1_s2048.mlpackage/w.bin": b"1"})
    assert "are not published" in run_cli(app, "proofread", "owner/gramota", "Заче").err
    assert run_cli(app, "verify", "owner/gramota").code == 2
    assert hub.downloads == []


def test_another_folder_is_refused(run_cli, tmp_path):
    assert "expected a bundle from" in run_cli(app, "chat", tmp_path, "Привет").err


def test_chat_passes_on_every_option(run, monkeypatch):
    given, stream = {}, Pipeline.stream
    monkeypatch.setattr(Pipeline, "stream", lambda *a, **k: given.update(k) or stream(*a, **k))
    options = {"max_tokens": 1, "temperature": 2, "top_k": 3, "top_p": 0.4, "repetition_penalty": 5}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert run("chat", "Привет", *flags, "--stop=ё", "--seed=6").code == 0
    assert given.items() >= (options | {"stop": ["ё"], "seed": 6, "schema": None}).items()
