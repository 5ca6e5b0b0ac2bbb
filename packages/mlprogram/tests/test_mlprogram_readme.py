import re
from pathlib import Path

import pytest

README = Path(__file__).parents[1] / "README.md"


def test_the_examples_run_and_the_first_has_ten_lines(tmp_path, monkeypatch):
    examples = re.findall(r"```python\n(.*?)```", README.read_text(encoding="utf-8"), re.S)
    assert len([line for line in examples[0].splitlines() if line]) <= 10
    assert "assert_allclose" in examples[0]
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples), {})


def test_the_first_example_fails_for_a_norm_that_overflows_only_in_fp16(tmp_path, monkeypatch):
    import torch

    class Norm(torch.nn.Module):
        def forward(self, x):
            x = x * 1000  # as large as a trained language model's residual stream
            return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)

    example = re.findall(r"```python\n(.*?)```", README.read_text(encoding="utf-8"), re.S)[0]
    example = re.sub(r"(?m)^net = .*", "net = Norm().eval()", example)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        exec(example, {"Norm": Norm})
    exec(example.replace("numpy-fp16", "numpy"), {"Norm": Norm})
