import numpy as np

from coreml_model_kit.converter.compression import disk_cache
from coreml_model_kit.converter.compression.forms import to_dense
from coreml_model_kit.converter.compression.rounding import quantize


def test_matrices_past_the_memory_limit_go_to_disk_and_come_back_the_same(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "_HELD_BYTES", 100)
    random, cache = np.random.default_rng(0), disk_cache.DiskCache(tmp_path)
    matrices = {name: quantize(random.standard_normal((6, 8), np.float32)) for name in "abc"}
    for name, matrix in matrices.items():
        cache[name] = matrix
    assert [path.name for path in tmp_path.iterdir()] == ["c"]
    for name, matrix in matrices.items():
        np.testing.assert_array_equal(to_dense(cache[name]), to_dense(matrix))
