import inspect
import math
import threading

import mpmath
import numpy as np
import pytest
import scipy.special
import torch
from numpy import asarray
from torch.distributions import Dirichlet, kl_divergence

import approx
from approx import reference
from approx.testing import TraceError, true_value

PEAKED = [1e8, *[1.0] * 9]


def compute_entropy_in_mpmath(alpha):
    with mpmath.workdps(60):
        total = mpmath.fsum(alpha)
        terms = (mpmath.loggamma(a) - (mpmath.mpf(a) - 1) * mpmath.digamma(a) for a in alpha)
        return float(
            mpmath.fsum(terms)
            - mpmath.loggamma(total)
            + (total - len(alpha)) * mpmath.digamma(total)
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_true_value_of_torch_distributions_is_correctly_rounded(dtype):
    alpha = torch.tensor(PEAKED, dtype=dtype)
    exact = compute_entropy_in_mpmath(alpha.tolist())
    assert true_value(lambda a: Dirichlet(a).entropy(), alpha).item() == exact
    kl = true_value(lambda a: kl_divergence(Dirichlet(a), Dirichlet(torch.ones_like(a))), alpha)
    assert kl.item() == pytest.approx(-exact - math.lgamma(10), rel=1e-14)


def test_true_value_traces_conversions_and_new_arrays():
    def formula(x):
        out = np.zeros(2)
        out[0] = np.log(1 + asarray(x, dtype=np.float32)[0])
        out[1] += (np.array([x[1], 1.0]).sum() - 1) / x[1]
        return out

    assert true_value(formula, np.array([2.0**-70, 1e-30])).tolist() == [2.0**-70, 1]


def test_true_value_ignores_initial_none_in_a_reduction():
    assert true_value(lambda x: np.max(x, initial=None), np.array([1.0, 2.0])) == 2


def test_true_value_branches_on_exact_values():
    assert true_value(lambda x: x if 1 + x == 1 else -x, 1e-20) == -1e-20


@pytest.mark.parametrize("make", [np.array, lambda x: torch.tensor(x, dtype=torch.float32)])
def test_true_value_of_our_kernels_matches_the_reference(make):
    alpha = make([[2.0**40, 3], [1, 2.0**50], [0, 0.5]])
    exact = true_value(lambda a: approx.decompose(a.T, axis=0).remainder, alpha)
    assert exact.tolist() == reference.remainder(np.array(alpha.tolist())).tolist()


def escape_by_item(x):
    return x * x.sum().item()


def escape_by_math(x):
    return x + math.lgamma(x[0])


def escape_by_numpy(x):
    return torch.from_numpy(np.log(x.numpy()))


def escape_by_list(x):
    return torch.tensor([x[0], x[1]])


def call_airy(x):
    return 1 + scipy.special.airy(x)[0]


def call_fft(x):
    return torch.fft.rfft(x).abs()


def escape_inside_try(x):
    try:
        return x * float(x[0])
    except ValueError:
        return x


@pytest.mark.parametrize(
    ("function", "make"),
    [
        *((f, np.array) for f in (escape_by_item, escape_by_math, call_airy, escape_inside_try)),
        *(
            (f, torch.tensor)
            for f in (
                escape_by_item,
                escape_by_math,
                escape_by_numpy,
                escape_by_list,
                call_fft,
                escape_inside_try,
            )
        ),
    ],
)
def test_trace_error_names_the_line(function, make):
    with pytest.raises(TraceError) as caught:
        true_value(function, make([1.5, 2.5]))
    line = inspect.getsourcelines(function)[1] + 1 + (function is escape_inside_try)
    assert (caught.value.file, caught.value.line) == (__file__, line)
    assert "return" in str(caught.value)


def test_true_value_is_infinite_at_a_pole_and_zero_after_cancellation():
    def formula(x):
        return np.stack([np.log(x - x), 1 / (x - x), np.exp(np.log(x)) - x, (x - x) / (x - x)])

    np.testing.assert_equal(true_value(formula, np.float64(3)), [-np.inf, np.inf, 0, np.nan])


def test_true_value_removes_its_patches_and_hides_them_from_other_threads():
    before, observed_types = (np.asarray, np.zeros, asarray, scipy.special.multigammaln), []

    def escape_after_thread(x):
        thread = threading.Thread(target=lambda: observed_types.append(type(np.zeros(2))))
        thread.start()
        thread.join()
        return math.exp(x)

    with pytest.raises(TraceError):
        true_value(escape_after_thread, 1.0)
    assert (np.asarray, np.zeros, asarray, scipy.special.multigammaln) == before
    assert set(observed_types) == {np.ndarray}
    assert not torch._C._len_torch_dispatch_stack()
