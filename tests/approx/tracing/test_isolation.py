"""A value that a trace did not see is refused, and a trace changes nothing that others can see."""

import collections
import copy
import dataclasses
import functools
import json
import math
import pickle
import re
import sys
import threading
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import flint
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import integrate, special, stats

from analysis.remainder.root_score import root_bald
from approx.testing import Reals, TraceError, check_rounding, prove_bound, true_value
from approx.tracing.fingerprint import compute_fingerprint

TINY = 1e-20


@dataclasses.dataclass(frozen=True)
class Output:
    loss: object


class Opaque:
    def __init__(self, loss):
        self.loss = loss


def run_in_thread(function):
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function).result()


def fill_in_thread(x):
    result = torch.zeros(1, dtype=x.dtype)
    run_in_thread(lambda: result.copy_((1 + x).log()))
    return result


def read_through_numpy_alias(x):
    buffer = torch.zeros(1, dtype=x.dtype)
    alias = buffer.numpy()
    buffer += 1 + x
    return torch.tensor(np.log(alias))


def write_into_numpy_memory(x):
    array = np.zeros(1)
    torch.from_numpy(array).add_(1 + x)
    return torch.tensor(np.log(array))


def write_into_global(x, buffer=np.zeros(1)):  # noqa: B008
    np.add(1, x, out=buffer)
    return np.log(buffer)


def write_through_flat(x):
    buffer = np.zeros(1)
    buffer.flat[0] = 1 + x[0]
    return np.log(buffer)


def read_earlier_view(x):
    buffer = np.zeros(2)
    view = np.frombuffer(buffer.data)
    buffer[:1] = 1 + x
    return np.log(view[:1])


@torch.library.custom_op("evibald_tests::log_in_numpy", mutates_args=())
def compute_log_in_numpy(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.log((1 + x).numpy()))


compute_memoized_log = functools.cache(lambda x: np.log(1 + x))

TORCH_ROUTES = {
    "thread": lambda x: run_in_thread(lambda: (1 + x).log()),
    "number from a thread": lambda x: x * 0 + run_in_thread(lambda: (1 + x).log().item()),
    "write in a thread": fill_in_thread,
    "deepcopy": lambda x: copy.deepcopy(1 + x).log(),
    "shallow copy": lambda x: copy.copy(1 + x).log(),
    "pickle": lambda x: pickle.loads(pickle.dumps(1 + x)).log(),
    "legacy constructor": lambda x: torch.DoubleTensor([(1 + x)[0]]).log(),
    "list constructor": lambda x: torch.tensor([(1 + x)[0]], dtype=x.dtype).log(),
    "tensor constructor": lambda x: torch.asarray(1 + x, copy=True).log(),
    "data": lambda x: (1 + x).data.log(),
    "data as a list": lambda x: x.new_tensor((1 + x).data.tolist()).log(),
    "detached array": lambda x: torch.from_numpy(np.log((1 + x).detach().numpy())),
    "parameter": lambda x: torch.nn.Parameter(1 + x).log(),
    "parameter as a list": lambda x: x.new_tensor(torch.nn.Parameter(1 + x).tolist()).log(),
    "subclass": lambda x: torch.from_numpy(np.log((1 + x).as_subclass(torch.Tensor).numpy())),
    "ufunc": lambda x: np.log(1 + x),
    "dlpack": lambda x: torch.from_numpy(np.log(np.from_dlpack(1 + x))),
    "string": lambda x: x * 0 + math.log(float(f"{(1 + x)[0]:.17g}")),
    "full": lambda x: torch.full((1,), (1 + x)[0], dtype=x.dtype).log(),
    "full_like": lambda x: torch.full_like(x, (1 + x)[0]).log(),
    "scalar argument": lambda x: torch.add(x * 0, 1, alpha=(1 + x)[0]).log(),
    "apply_": lambda x: (1 + x).apply_(math.log),
    "bits": lambda x: (1 + x).view(torch.int64).clone().view(torch.float64).log(),
    "custom operator": compute_log_in_numpy,
    "alias": read_through_numpy_alias,
    "from_numpy": write_into_numpy_memory,
    "vmap": lambda x: torch.vmap(lambda row: (1 + row).log())(x),
    "inference mode": torch.inference_mode()(lambda x: (1 + x).log()),
    "foreach": lambda x: torch._foreach_log(torch._foreach_add([x], 1))[0],
    "sparse": lambda x: (1 + x).to_sparse().to_dense().log(),
    "complex": lambda x: (1 + x + 0j).log().real,
    "object": lambda x: Opaque((1 + x).log()),
}
NUMPY_ROUTES = {
    "thread": lambda x: run_in_thread(lambda: np.log(1 + np.asarray(x))),
    "deepcopy": lambda x: np.log(copy.deepcopy(1 + x)),
    "pickle": lambda x: np.log(pickle.loads(pickle.dumps(1 + x))),
    "series": lambda x: pd.Series(np.log(1 + x)),
    "series inside": lambda x: np.log(pd.Series(1 + x).to_numpy()),
    "scalar type": lambda x: np.log(np.float64((1 + x)[0])),
    "memoized": lambda x: compute_memoized_log(x[0]),
    "string": lambda x: x * 0 + math.log(float(str((1 + x)[0]))),
    "vectorize": lambda x: np.vectorize(math.log)(1 + x),
    "fromiter": lambda x: np.log(np.fromiter(1 + x, float)),
    "list": lambda x: np.log([1 + x[0]]),
    "object array": lambda x: np.log((1 + x).astype(object).astype(float)),
    "masked array": lambda x: np.log(np.ma.array([1.0]) + x),
    "bits": lambda x: np.log((1 + x).view(np.int64).view(float)),
    "buffer": lambda x: np.log(np.frombuffer((1 + x).tobytes())),
    "complex": lambda x: np.log(1 + x + 0j).real,
    "linspace": lambda x: np.log(np.linspace(1 + x[0], 2, 2)[:1]),
    "interp": lambda x: np.log(np.interp(x, [0, 1], [1, 2])),
    "pad": lambda x: np.log(np.pad([1.0], 1, constant_values=1 + x[0])[:1]),
    "pad an array": lambda x: np.log(np.pad(1 + x, 1)[1:2]),
    "quad": lambda x: np.log(integrate.quad(lambda t: 1 + x[0], 0, 1)[0]),
    "apply_along_axis": lambda x: np.apply_along_axis(lambda row: np.log(1 + row), 0, x),
    "piecewise": lambda x: np.piecewise(x, [x > 0], [lambda y: np.log(1 + y)]),
    "select": lambda x: np.select([x > 0], [np.log(1 + x)]),
    "global buffer": write_into_global,
    "flat": write_through_flat,
    "earlier view": read_earlier_view,
    "tensor": lambda x: torch.tensor(1 + x).log().numpy(),
}


TRACEABLE_ROUTES = {
    "torch": {"deepcopy", "tensor constructor", "data", "parameter", "vmap", "inference mode"},
    "numpy": {"deepcopy", "pad an array", "piecewise", "select"},
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("library", "route"),
    [*(("torch", x) for x in TORCH_ROUTES), *(("numpy", x) for x in NUMPY_ROUTES)],
)
def test_true_value_is_exact_on_a_traceable_route_and_raises_on_any_other(library, route):
    function = (TORCH_ROUTES if library == "torch" else NUMPY_ROUTES)[route]
    x = torch.tensor([TINY], dtype=torch.float64) if library == "torch" else np.array([TINY])
    if route in TRACEABLE_ROUTES[library]:
        assert true_value(function, x).item() == TINY
    else:
        with pytest.raises(TraceError):
            true_value(function, x)


TEXT_ROUTES = {
    "repr": lambda y: float(re.search(r"\d\.\d*", repr(y))[0]),
    "str": lambda y: float(re.search(r"\d\.\d*", str(y))[0]),
    "format": lambda y: json.loads(f"[{y:.17g}]")[0],
    "array2string": lambda y: float(np.array2string(np.asarray(y))),
    "comparison": lambda y: 1.0 + (f"{y:.1f}" == "1.0"),
}


@pytest.mark.parametrize("library", [np, torch])
@pytest.mark.parametrize("parse", TEXT_ROUTES.values(), ids=TEXT_ROUTES)
def test_true_value_refuses_a_result_that_depends_on_text(parse, library):
    x = library.asarray([TINY], dtype=library.float64)
    with pytest.raises(TraceError, match=r"leaves the trace|cannot be traced"):
        true_value(lambda x: x * math.log(parse(1 + x[0])), x)


@pytest.mark.parametrize("library", [np, torch])
def test_true_value_allows_printing(library, capsys):
    def compute_log(x):
        print(x, f"{x[0]:.0e}")
        return library.log(1 + x)

    assert true_value(compute_log, library.asarray([TINY], dtype=library.float64)) == TINY
    assert "1e-20\n" in capsys.readouterr().out


def test_trace_that_formats_a_value_is_neither_cached_nor_proved():
    def compute_absolute(x):
        return -x if "-" in str(x) else x

    assert true_value(compute_absolute, np.ones(1)) == 1
    with pytest.raises(TraceError, match="through a string"):
        true_value(compute_absolute, -np.ones(1))
    with pytest.raises(TraceError, match="through a string"):
        prove_bound(compute_absolute, lambda x: x, inputs=Reals(-1, 9), atol=0.1)


@pytest.mark.parametrize("library", [np, torch])
@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (Output, lambda x: x.loss),
        (lambda x: types.SimpleNamespace(loss=x), lambda x: x.loss),
        (lambda x: collections.OrderedDict(loss=[(x, None)]), lambda x: x["loss"][0][0]),
        (collections.namedtuple("Pair", "loss"), lambda x: x.loss),
    ],
)
def test_true_value_traces_structured_arguments_and_results(library, pack, unpack):
    batch = pack(library.asarray([TINY], dtype=library.float64))
    result = true_value(lambda batch: pack(library.log(1 + unpack(batch))), batch)
    assert type(result) is type(batch)
    assert unpack(result).item() == TINY


@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.default_rng(0).normal(size=3),
        lambda: np.random.default_rng(0).dirichlet([1, 2, 3]),
        lambda: np.random.RandomState(0).choice([1.0, 2.0], 3, p=[0.5, 0.5]),
        lambda: np.random.default_rng(0).multivariate_normal(np.zeros(3), np.eye(3)),
        lambda: stats.norm.rvs(size=3, random_state=0),
    ],
)
def test_true_value_treats_random_draws_as_constants(draw):
    np.testing.assert_allclose(true_value(lambda x: x + draw(), np.ones(3)), 1 + draw(), 1e-14)


@pytest.mark.parametrize("library", [np, torch])
def test_true_value_leaves_no_traced_array_in_containers(library):
    history, by_name, holder = [], {}, Opaque(None)
    get_ones = functools.lru_cache(1)(lambda count: library.ones(count))

    def store_arrays(x):
        history.append(x + 1)
        by_name["last"], holder.loss = x * 2, library.zeros(2)
        return x + get_ones(2).sum() + get_ones(3).sum()

    true_value(store_arrays, library.ones(2))
    stored = [*history, by_name["last"], holder.loss, get_ones(3)]
    assert {type(x) for x in stored} == {type(library.ones(1))}


def test_trace_changes_no_state_that_other_threads_observe():
    def read_state():
        return flint.ctx.prec, list(warnings.filters), np.zeros, np.asarray, type(np.zeros(1))

    expected, observed, is_finished = read_state(), [], threading.Event()

    def poll_state():
        while not is_finished.is_set():
            if (state := read_state()) != expected:
                observed.append(state)

    interval, thread = sys.getswitchinterval(), threading.Thread(target=poll_state)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        check_rounding(lambda x: special.gammaln(np.asarray(x) + 1), inputs=Reals(0, 1), samples=5)
    finally:
        is_finished.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert observed == []


def test_concurrent_traces_do_not_interfere():
    def evaluate(index):
        return true_value(lambda x: np.log(np.asarray(x) + np.ones(1)) * index, np.array([TINY]))

    with ThreadPoolExecutor(4) as executor:
        values = list(executor.map(evaluate, range(40)))
    assert np.concatenate(values).tolist() == [TINY * index for index in range(40)]
    assert type(np) is types.ModuleType


SCALE = 1.0


class Scaler:
    factor = 1.0

    def __call__(self, x):
        return x + self.factor * TINY


def test_cached_graph_is_not_reused_after_the_functions_state_changes(monkeypatch):
    array, settings, scaler, module = np.ones(1), {"scale": 1.0}, Scaler(), torch.nn.Linear(1, 1)
    cases = [
        (lambda x: x + SCALE * TINY, lambda: monkeypatch.setitem(globals(), "SCALE", 2.0)),
        (lambda x: x + array * TINY, lambda: array.fill(2)),
        (lambda x: x + settings["scale"] * TINY, lambda: settings.update(scale=2.0)),
        (scaler, lambda: monkeypatch.setattr(Scaler, "factor", 2.0)),
        (scaler.__call__, lambda: setattr(scaler, "factor", 3.0)),
        (lambda x: module(x.float()), lambda: module.bias.data.add_(1)),
    ]
    for function, change_state in cases:
        before = true_value(function, np.zeros(1))
        assert true_value(function, np.zeros(1)) == before
        change_state()
        assert true_value(function, np.zeros(1)) != before


def test_cached_graph_is_not_reused_where_its_guard_fails():
    def scale_by_sign(x):
        return x * 2 if x.sum() > 0 else x * 3

    values = [true_value(scale_by_sign, np.array([x])).item() for x in (1.0, 2.0, -1.0, 1.0)]
    assert values == [2, 4, -3, 2]


def test_fingerprint_ignores_the_annotations_of_an_inner_function():
    assert compute_fingerprint(root_bald) is not None
