from contextlib import nullcontext

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from analysis.files.labels import find_classes, require_discrete


@pytest.mark.parametrize(
    ("labels", "codes"),
    [
        (["caf\u00e9", "cafe\u0301", "tea"], [0, 0, 1]),
        (["cat", "cat\u200b ", "\ufeffcat", "\u200b", "dog"], [0, 0, 0, -1, 1]),
        (["1", "1.0", "1,00", "unsure"], [0, 0, 0, 1]),
        ([1, 1.0, "unsure", None], [0, 0, 1, -1]),
        (["10", "2", "02", "2.000000e+00"], [1, 0, 0, 0]),
        (["1.5", " 1.5", "1.25"], [1, 1, 0]),
        (["0e12", "0e34", "ab12"], [0, 1, 2]),
        ([2**62, 2**62 + 1, None], [0, 1, -1]),
        (np.array([[0], [np.nan], [1]]), [0, -1, 1]),
        ([["a"], [None], ["b"]], [0, -1, 1]),
        (pd.DataFrame({"label": ["a", None, "b"]}), [0, -1, 1]),
        (pa.chunked_array([["a", None], ["b"]]), [0, -1, 1]),
        (iter([None, "a", "b"]), [-1, 0, 1]),
        ([None, ""], [-1, -1]),
        (["cat", "['cat']", "[cat]", "[]", "a, b"], [1, 1, 1, -1, 0]),
    ],
)
def test_find_classes_merges_equivalent_spellings(labels, codes):
    assert find_classes(labels).codes.tolist() == codes


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["1.1", "1.10", "2"], "'1.1' and '1.10' are the same number"),
        (["big\u200bdog", "bigdog"], "differ only in case or spacing"),
        (["['a', 'b']"], "is several labels"),
        (["a", "b", "a;b"], "'a;b' is several labels"),
        (np.eye(3), r"one column; got shape \(3, 3\)"),
    ],
)
def test_ambiguous_labels_are_refused(labels, message):
    with pytest.raises(ValueError, match=message):
        find_classes(labels)


@pytest.mark.parametrize(
    ("labels", "pool_size", "is_continuous"),
    [
        (np.arange(30), 0, True),
        (np.arange(30), 100, False),
        (np.arange(300) % 30, 0, False),
        (np.arange(8) / 10, 100, True),
        (np.arange(7) / 10, 100, False),
        (np.arange(10) / 2, 100, False),
    ],
)
def test_require_discrete_rejects_only_continuous_labels(labels, pool_size, is_continuous):
    with pytest.raises(ValueError, match="continuous") if is_continuous else nullcontext():
        require_discrete(find_classes([*labels, *[None] * pool_size]))
