import numpy as np
import pytest
import torch

from coreml_model_kit.jobs.parity import Bound, LogitParity, compare


def test_logit_figures_match_torch():
    expected = np.random.default_rng(0).standard_normal((100, 7))
    expected[:2] = [[1, 0.8, 0, 0, 0, 0, 0], [1, 0.7, 0, 0, 0, 0, 0]]
    found = expected + 40
    found[:2, 1] += 1
    parity = LogitParity()
    parity.add(found[:70], expected[:70])
    parity.add(found[70:], expected[70:])

    ours, theirs = (torch.tensor(each).log_softmax(-1) for each in (found, expected))
    divergence = torch.nn.functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)
    assert parity.figures() == pytest.approx(
        {"positions": 100, "mean_kl": divergence.item(), "top1": 0.98, "top1_or_tie": 0.99}
    )


@pytest.mark.parametrize(("value", "passed"), [(0.5, True), (1.1, False), (np.nan, False)])
def test_a_figure_must_keep_its_bound_and_nan_never_does(value, passed):
    row = compare("x", {"error": value}, {"error": Bound(maximum=1)}, reference="r", engine="e")
    assert row["passed"] is passed
    assert row["figures"]["error"] == {"value": None if np.isnan(value) else value, "maximum": 1}
