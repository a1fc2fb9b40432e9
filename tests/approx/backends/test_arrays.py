import multiprocessing
import pickle
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
lazy import torch

import analysis
import approx
from approx import reference
from approx.backends.calls import Call
from approx.backends.rows import DOUBLE, SINGLE
from approx.backends.simd.kernels import KernelLayout, compile_row_loop, compile_value_kernel
from approx.dirichlet.training import compute_loss_gradient

NAMES = approx.Decomposition._fields


@pytest.fixture
def alpha(rng):
    return rng.lognormal(1, 2, (53, 7))


@pytest.fixture(scope="module")
def large():
    return np.random.default_rng(0).lognormal(1, 1, (400_001, 4))


def test_decompose_equals_the_five_score_functions(alpha):
    for name, values in approx.decompose(alpha)._asdict().items():
        np.testing.assert_array_equal(getattr(approx, name)(alpha), values)


def test_row_score_is_independent_of_other_rows(alpha):
    alpha[::3] += 1
    alpha[5] *= 1e300
    alone = np.array([approx.decompose(row) for row in alpha]).T
    np.testing.assert_array_equal(approx.decompose(alpha), alone)
    np.testing.assert_array_equal(approx.decompose(alpha[:7]), alone[:, :7])


@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize(
    "classes", [2, 4, 5, 16, 17, 31, 33, 127, 128, 129, 1000, 2048, 2049, 4500]
)
def test_single_row_scores_match_the_batch_bitwise(classes, dtype, rng):
    alpha = rng.lognormal(0, 3, (32, classes)).astype(dtype)
    alpha[::4] += 1
    alpha[1], alpha[2] = np.sort(alpha[1]), -np.sort(-alpha[2])
    alpha[3, -1], alpha[5, -1], alpha[6] = 1e9, 0, 0.3
    alone = np.array([approx.decompose(row) for row in alpha]).T
    np.testing.assert_array_equal(approx.decompose(alpha), alone, strict=True)


@pytest.mark.parametrize("classes", [3, 130, 2100])
def test_single_row_losses_and_gradients_match_the_batch_bitwise(classes, rng):
    logits, labels = rng.normal(0, 3, (16, classes)), rng.integers(classes, size=16)
    labels[:2] = 0, classes - 1

    def both(rows):
        given = logits[rows], labels[rows]
        gradients = compute_loss_gradient(
            *given, np.ones(len(given[1])), "softplus+1", "type-ii", 0.5
        )
        return np.column_stack([approx.evidential_loss(*given, kl_weight=0.5), gradients])

    np.testing.assert_array_equal(both(slice(None)), np.vstack([both([n]) for n in range(16)]))


@pytest.mark.parametrize("bad", [-1, np.nan, np.inf])
@pytest.mark.parametrize("column", [0, 15, 16, 127, 128, 299])
def test_single_row_is_rejected_for_any_invalid_column(column, bad):
    row = np.ones(300)
    row[column] = bad
    with pytest.raises(ValueError, match=f"row 0, class {column}:"):
        approx.taylor_bald(row)


def make_unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    "arrange",
    [
        np.asfortranarray,
        make_unaligned,
        lambda a: a.astype(">f8"),
        lambda a: a.astype(np.longdouble),
        lambda a: a[::-1, ::-1].copy()[::-1, ::-1],
        lambda a: np.repeat(a, 2, axis=1)[:, ::2],
        lambda a: a.tolist(),
        np.ma.masked_invalid,
    ],
)
def test_scores_ignore_memory_layout_and_leave_the_input_unchanged(alpha, arrange):
    arranged = arrange(alpha)
    np.testing.assert_array_equal(approx.bald(arranged), approx.bald(alpha))
    assert approx.bald(arranged[1]) == approx.bald(alpha)[1]
    np.testing.assert_array_equal(arranged, alpha)


@pytest.mark.parametrize("axis", [0, 1, 2, 3, -2])
def test_scores_accept_any_class_axis(axis, rng):
    alpha = rng.lognormal(size=(3, 5, 130, 140))
    moved = np.ascontiguousarray(np.moveaxis(alpha, axis, -1))
    expected = approx.bald(moved.reshape(-1, alpha.shape[axis])).reshape(moved.shape[:-1])
    np.testing.assert_array_equal(approx.bald(alpha, axis=axis), expected)


@pytest.mark.parametrize("dtype", ["f4", ">f4", "f2", "f8", "i1", "u8", "?", object])
def test_result_is_float32_only_for_float32_input(dtype):
    result = approx.bald(np.ones((2, 2), dtype))
    assert result.dtype == (np.float32 if dtype in ("f4", ">f4") else np.float64)
    np.testing.assert_allclose(result, np.log(2) - 0.5, rtol=1e-7)


def test_scores_accept_one_row_empty_input_and_exact_numbers():
    assert isinstance(approx.bald([1, 2]), np.float64)
    assert approx.bald([Fraction(1, 2), 10**30]) == approx.bald([0.5, 1e30])
    for shape in ((0, 3), (4, 0, 3)):
        assert approx.bald(np.ones(shape)).shape == shape[:-1]


def test_a_dataframe_keeps_its_index():
    frame = pd.DataFrame({"a": [1, 2], "b": pd.array([3, 4], "Int64")}, index=["x", "y"])
    expected = pd.Series(approx.bald([[1, 3], [2, 4]]), frame.index, name="bald")
    pd.testing.assert_series_equal(approx.bald(frame), expected)
    assert list(approx.decompose(frame, axis=0).remainder.index) == ["a", "b"]
    with pytest.raises(TypeError, match="'id'"):
        approx.bald(frame.assign(id=["7", "8"]))


@pytest.mark.parametrize("name", [*NAMES, "decompose", "remainder_bounds"])
@pytest.mark.parametrize("bad", [-2.5, -5e-324, np.nan, np.inf, -np.inf])
def test_error_names_the_first_invalid_row(alpha, name, bad):
    for column in (0, 3, 6):
        spoilt = alpha.copy()
        spoilt[[50, 52], column] = bad
        with pytest.raises(ValueError, match=f"row 50, class {column}: alpha is {bad}"):
            getattr(approx, name)(spoilt)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([[1, 1], [0, 0]], "row 1: alpha is 0 in every class"),
        ([[[1, 1], [1, 1]], [[1, -1], [1, 1]]], r"row \(1, 0\), class 1"),
        ([[3.0], [4.0]], r"row 0: .* at least 2 classes, but is \[3.0\]"),
        ([], "at least 2 classes"),
        (2.0, "scalar 2.0"),
        (np.ma.masked_equal([1, 2], 2), "nan"),
    ],
)
def test_invalid_shapes_and_options_are_rejected(value, message):
    with pytest.raises(ValueError, match=message) as caught:
        approx.bald(value)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize("value", [[1j, 2], ["1", "2"]])
def test_non_real_input_is_rejected(value):
    with pytest.raises(TypeError, match="real numbers"):
        approx.bald(value)


def test_scores_are_independent_of_the_worker_count(large):
    expected = approx.bald(large, workers=1)
    for workers in (None, -1, 3):
        np.testing.assert_array_equal(approx.bald(large, workers=workers), expected)
    spoilt = large.copy()
    spoilt[[150_000, 399_999], 1] = -1
    with pytest.raises(ValueError, match="row 150000,"):
        approx.bald(spoilt, workers=3)
    with pytest.raises(ValueError, match="workers"):
        approx.bald(large, workers=0)


def test_conversion_needs_no_copy_of_the_input(large):
    swapped = large.astype(">f8")
    output = approx.bald(swapped, workers=2)
    tracemalloc.start()
    approx.bald(swapped, workers=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - output.nbytes < large.nbytes / 5


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_scoring_is_safe_with_threads_forks_and_torch(large):
    threads, expected = torch.get_num_threads(), approx.bald(large)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(approx.bald, [large] * 4))
    with multiprocessing.get_context("fork").Pool(1) as children:
        results.append(children.apply_async(approx.bald, (large,)).get(60))
    np.testing.assert_array_equal(results, [expected] * 5)
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize(("kind", "precision"), [("double", DOUBLE), ("float", SINGLE)])
def test_kernels_use_vector_instructions_of_the_input_dtype(kind, precision, monkeypatch):
    # A kernel from the disk has only its machine code.
    monkeypatch.delenv("EVIBALD_KERNEL_CACHE")
    shape = KernelLayout(np.dtype(f"float{precision.bits}"), 2, precision, 16)
    kernel = compile_value_kernel.__wrapped__(Call("scores", ("bald",)), shape)
    code = kernel.library.get_llvm_str()
    assert f"fdiv <16 x {kind}>" in code
    assert f"fdiv {kind}" not in code


def test_ctrl_c_waits_for_the_compiler_and_is_not_lost():
    emitted = []

    def emit(tile):
        signal.raise_signal(signal.SIGINT)
        emitted.append(tile)
        return tile.load(tile.columns.type(0)) > 0

    outer = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            compile_row_loop(emit, KernelLayout(np.dtype(np.float64), 1, DOUBLE, 1), "")
        assert emitted
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, outer)


def test_scoring_loads_no_heavy_library():
    code = "import sys, approx; approx.bald([1, 2]); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "matplotlib", "pandas", "hypothesis", "flint"} & set(loaded)


def test_heads_work_in_float64():
    logits = np.array([[-20, -21, 100]], np.float32)
    alpha = approx.to_alpha(logits)
    assert alpha[0, 0] > alpha[0, 1] > 1
    softplus = np.log1p(np.exp([-20.0, -21, 100]))
    expected = {"softplus": softplus, "exp": np.exp([-20.0, -21, 100]), "relu+1": [1, 1, 101]}
    for head, values in expected.items():
        np.testing.assert_allclose(approx.to_alpha(logits, head)[0], values, rtol=1e-15)
    with pytest.raises(ValueError, match="choose from softplus"):
        approx.to_alpha(logits, "tanh")


@pytest.mark.parametrize("dtype", ["Float64", "Int64", "double[pyarrow]", object])
@pytest.mark.parametrize("function", [approx.bald, reference.bald, analysis.audit])
def test_a_missing_value_in_a_frame_is_named(function, dtype):
    with pytest.raises(ValueError, match="row 1, class 0"):
        function(pd.DataFrame({"a": [1, pd.NA], "b": [2, 3]}, dtype=dtype))
