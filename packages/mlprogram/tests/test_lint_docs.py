"""The lint's pages stay true. Run this file to rewrite the generated tables."""

import re
from pathlib import Path

import pytest
from lint_graphs import Graph, plain_norm

from mlprogram.analysis.lint.chips import GENERATIONS
from mlprogram.analysis.lint.registry import CHECKS
from mlprogram.faults import FAULTS

DOCS = Path(__file__).parents[3] / "docs"
RULES = "reference/lint-rules.md"
TABLE = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
SEVERITIES = ("error", "warning", "note")


def read(page):
    return (DOCS / page).read_text(encoding="utf-8")


def table(name):
    def cells(rule):
        message = f"{rule.message[0].upper()}{rule.message[1:]}."
        if rule.message.startswith(("log", "slice_update", "topk")):  # the names of ops
            message = f"{rule.message}."
        return [f"[`{rule.id}`]({rule.source})", message, rule.cure]

    if name == "faults":
        header, rows = ["Id", "Fault", "Fix"], [cells(rule) for rule in FAULTS.values()]
    elif name == "chips":
        header = ["Chips", "Width, height", "Terms in a product", "Kernel", "Ops that it lacks"]
        rows = [
            [
                ", ".join(each.chips),
                str(each.width),
                str(each.contraction),
                f"{each.kernel_width} wide, {each.kernel_height} high",
                ", ".join(f"`{op}`" for op in sorted(each.lacks)),
            ]
            for each in GENERATIONS
        ]
    else:
        header, rows = ["Id", "Severity", "Finding", "Fix"], []
        checks = [check for id, check in sorted(CHECKS.items()) if id.startswith(f"{name}-")]
        for check in sorted(checks, key=lambda check: SEVERITIES.index(check.rule.severity)):
            id, *rest = cells(check.rule)
            rows.append([id, check.rule.severity + " ◆" * check.obstacle, *rest])
    lines = [header, ["---"] * len(header), *rows]
    escaped = ([re.sub(r"([|*])", r"\\\1", cell) for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in escaped)


def with_current_tables(text):
    return TABLE.sub(lambda found: found[1] + table(found[2]) + found[3], text)


def test_the_tables_are_current_and_have_every_id():
    text = read(RULES)
    assert text == with_current_tables(text), f"run `python {__file__}`"
    assert set(re.findall(r"^\| \[`(.+?)`\]", text, re.MULTILINE)) == {*CHECKS, *FAULTS}


@pytest.mark.parametrize("page", ["check/lint.md", "check/debugging.md"])
def test_ids_in_the_prose_exist_and_the_example_runs(page, tmp_path, monkeypatch, capsys):
    text = read(page)
    assert set(re.findall(r'[`"]((?:ane|cast|fp16|gpu|load|state|torch)-[\w-]*\w)[`"]', text)) <= {
        *CHECKS,
        *FAULTS,
    }

    Graph(plain_norm).save(tmp_path / "Model.mlpackage")
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    (example,) = (each for each in examples if "Model.mlpackage" in each)
    exec(example, {})
    assert "Model.mlpackage:main:block_0_norm_mul" in capsys.readouterr().out


if __name__ == "__main__":
    (DOCS / RULES).write_text(with_current_tables(read(RULES)), encoding="utf-8")
