import numpy as np
import pytest
from coremltools._deps import kmeans1d

from coreml_model_kit.converter.compression.forms import to_fp16
from coreml_model_kit.converter.compression.palette import palettize
from coreml_model_kit.converter.compression.rounding import quantize
from coreml_model_kit.errors import CheckpointError


def squared_error(weight, approximation):
    return np.square(weight.astype(np.float64) - approximation).sum()


@pytest.mark.parametrize(("bits", "tail"), [(8, 30), (8, 2), (4, 4)])
def test_error_is_within_one_percent_of_exact_k_means(bits, tail):
    weight = (0.05 * np.random.default_rng(0).standard_t(tail, (200, 100))).astype(np.float16)
    values, inverse, counts = np.unique(weight, return_inverse=True, return_counts=True)
    labels, centres = kmeans1d.cluster(values, 2**bits, weights=counts)
    exact = np.float16(centres)[np.array(labels)[inverse]]

    result = palettize(weight, bits)
    assert result.palette.shape == (2**bits,)
    assert squared_error(weight, result.palette[result.indices]) < 1.01 * squared_error(
        weight, exact
    )


@pytest.mark.parametrize("values", [[0.0], [-0.0, 0.0, 1.5], list(range(256))])
def test_few_values_are_kept_exactly(values):
    weight = np.float16([values, values])
    result = palettize(weight)
    np.testing.assert_array_equal(result.palette[result.indices], weight)


def test_one_outlier_does_not_merge_all_other_values():
    weight = np.float16([*np.linspace(-0.01, 0.01, 999), 6e4])
    result = palettize(weight)
    assert np.abs(result.palette[result.indices] - weight).max() < 1e-4


def test_a_row_of_zeros_quantizes_to_zeros():
    result = quantize(np.float32([[0, 0], [1, -0.25]]), 4)
    assert result.values.tolist() == [[0, 0], [7, -2]]


def test_a_weight_too_large_for_fp16_is_named():
    with pytest.raises(CheckpointError, match=r"h\.0\.weight: it reaches 7e\+04"):
        to_fp16(np.float32([1, -7e4]), "h.0.weight")
