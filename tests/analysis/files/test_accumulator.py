import numpy as np
import pytest

from analysis.files import accumulator


@pytest.mark.parametrize("compact", [False, True])
def test_accumulator_preserves_standardised_values(rng, monkeypatch, compact):
    monkeypatch.setattr(accumulator, "SLAB_CELLS", 100)
    table = rng.normal(size=(205, 4)) * [1, 1e-60, 1e60, 0] + [1.7e9, 0, 0, 3]
    table[3, 0] = np.nan
    builder = accumulator.RowAccumulator(compact)
    for block in np.array_split(table, 20):
        builder.append(block)
    actual = builder.concatenate()
    assert actual.dtype == (np.float32 if compact else np.float64)

    def standardise_columns(x):
        return (x - np.nanmean(x, 0))[:, :3] / np.nanstd(x[:, :3], 0)

    np.testing.assert_allclose(standardise_columns(actual), standardise_columns(table), atol=1e-5)
