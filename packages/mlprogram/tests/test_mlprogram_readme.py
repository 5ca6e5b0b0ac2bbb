import re
from pathlib import Path

README = Path(__file__).parents[1] / "README.md"


def test_the_examples_run_and_the_first_has_ten_lines(tmp_path, monkeypatch):
    examples = re.findall(r"```python\n(.*?)```", README.read_text(encoding="utf-8"), re.S)
    assert len([line for line in examples[0].splitlines() if line]) <= 10
    assert "assert_allclose" in examples[0]
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples), {})
