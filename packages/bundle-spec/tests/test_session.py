import numpy as np
import pytest

import bundle_spec


@pytest.mark.parametrize(("axis", "expected"), [(0, [[25, 30], [1, 2]]), (1, [[5, 18], [1, 6]])])
def test_rows_are_scaled_by_the_manifests_rule(bundle, axis, expected):
    with bundle_spec.edit(bundle) as draft:
        draft.add_sidecar("scales.npy", np.float16([2, 6, 10][: 3 - axis]))
        rule = {"path": "scales.npy", "axis": axis, "divisor": 2}
        draft.add_sidecar("table.bin", np.int8([[1, 2], [3, 4], [5, 6]]), scales=rule)
    rows = bundle_spec.Session(bundle).read_rows("table.bin", np.array([2, 0]))
    assert (rows.dtype, rows.tolist()) == (np.float32, expected)
