"""The rules of the front ends are compared with the libraries' own results."""

import itertools

import numpy as np
import pytest
import scipy.special
import torch
from torch.nn import functional as F

from approx.testing import true_value
from approx.tracing.elementwise_rules import ELEMENTWISE_RULES

ROW_COUNT, LABELS = 4, torch.tensor([2, 0, 1, 2])
OFFSETS = {"zeta": 2, "_zeta": 2, "arccosh": 1, "acosh": 1, "binom": 3}
"""What to add to the first argument, to be inside the domain."""
SINGULAR_NAMES = ("gamma", "beta", "binom", "poch", "psi", "zeta", "iv", "kv", "jv", "yv")
"""At 0 or at negative integers the libraries follow conventions of their own."""


def list_elementwise_functions():
    for name in ELEMENTWISE_RULES.keys() - {"ldexp", "invert", "polygamma"}:
        if name.startswith("bitwise"):
            continue
        for ufunc in (getattr(module, name, None) for module in (np, scipy.special._ufuncs)):
            if isinstance(ufunc, np.ufunc):
                yield f"numpy-{name}", name, ufunc, ufunc.nin, np.asarray
        for torch_name in (name, f"special_{name}"):
            operator = getattr(torch.ops.aten, torch_name, None)
            if operator is not None and name not in ("select", "equal"):
                schemas = (getattr(operator, x)._schema for x in operator.overloads())
                count = max(
                    sum(str(x.type) == "Tensor" and not x.is_out for x in schema.arguments)
                    for schema in schemas
                )
                if count:
                    yield f"torch-{torch_name}", name, operator, count, torch.tensor


FUNCTIONS = {key: row for key, *row in sorted(list_elementwise_functions(), key=lambda x: x[0])}


@pytest.mark.parametrize(("name", "function", "count", "make"), FUNCTIONS.values(), ids=FUNCTIONS)
@np.errstate(all="ignore")
def test_elementwise_rule_matches_the_library(name, function, count, make, rng):
    first, *others = rng.uniform(0.02, 0.98, (count, 30))
    inputs = list(map(make, (first + OFFSETS.get(name, 0), *others)))
    rtol = 1e-9 if "bessel" in name else 1e-12
    np.testing.assert_allclose(true_value(function, *inputs), function(*inputs), rtol=rtol)
    if not any(word in name for word in SINGULAR_NAMES):
        signed = list(map(make, rng.choice([-2.5, -0.3, 0.0, 0.4, 1.0, 3.0], (count, 60))))
        np.testing.assert_allclose(true_value(function, *signed), function(*signed), rtol, 1e-15)


@pytest.mark.parametrize(("name", "function", "count", "make"), FUNCTIONS.values(), ids=FUNCTIONS)
@np.errstate(all="ignore")
def test_elementwise_rule_of_nan_gives_nan_or_the_library_value(name, function, count, make):
    grid = np.array(list(itertools.product([np.nan, -1, 0, 0.5], repeat=count)))
    inputs = list(map(make, grid[np.isnan(grid).any(1)].T.copy()))
    actual, expected = (
        np.asarray(x, float) for x in (true_value(function, *inputs), function(*inputs))
    )
    np.testing.assert_allclose(actual, np.where(np.isnan(actual), np.nan, expected))


@pytest.mark.parametrize("side", ["left", "right"])
def test_searchsorted_orders_nan_last(side):
    def find_ranks(x):
        return np.searchsorted(np.sort(x), x, side) * 1.0

    x = np.array([0.5, np.nan, np.inf, -np.inf, np.nan, 0.5])
    assert true_value(find_ranks, x).tolist() == find_ranks(x).tolist()


@pytest.mark.parametrize(
    "function",
    [lambda x: x.clip(1), lambda x: x.clip(None, 1), lambda x: x.clip(max=1), lambda x: x.clip()],
)
def test_clip_method_takes_either_bound_alone(function):
    x = np.array([0.5, 1.5])
    assert true_value(function, x).tolist() == function(x).tolist()


def update_in_place(x, y):
    z = torch.zeros_like(x)
    z[:, 0] = y[:, 1]
    z[x > 0.3] += 2
    z.t()[1].mul_(x[:, 2])
    z.scatter_(1, LABELS[:, None], 1.5).index_add_(1, LABELS[:3] % 2, y).scatter_add_(
        1, LABELS[:, None], x[:, :1]
    )
    return z.masked_fill(y > 0.8, -torch.inf).softmax(-1) + z.index_put(
        (LABELS,), y, accumulate=True
    )


TORCH = [
    update_in_place,
    lambda x, y: (
        (1 - x) / y + torch.addcmul(x, x, y, value=2) + torch.addcdiv(x, x, y) + x.lerp(y, 0.3)
    ),
    lambda x, y: (
        x.clamp(-0.3, 0.5) + x.clamp_min(y) + x.clamp_max(0.1) + F.hardtanh(x) + x.clamp(max=y)
    ),
    lambda x, y: torch.polygamma(2, y) + y.lgamma() + torch.mvlgamma(y + 1, 3) + y.logit(0.2),
    lambda x, y: x.relu() + F.leaky_relu(x) + F.elu(x, 0.7) + F.silu(x) + F.gelu(x) + x.tanh(),
    lambda x, y: F.softplus(30 * x) + F.softplus(x, 2) + F.logsigmoid(x) + x.sigmoid() + x.erf(),
    lambda x, y: (
        x.sum(0).sum() + x.nansum() + x.mean((0, 1)) + y.prod(1) + x.amax(1) + x.amin() + x.max()
    ),
    lambda x, y: (
        x.max(1).values + x.min(1).values + x.logsumexp(1) + x.var(1) + x.std(1, correction=0)
    ),
    lambda x, y: (
        x.norm(dim=1)
        + x.norm(1)
        + x.norm(torch.inf, 1)
        + x.sort().values[:, 1]
        + x.topk(2)[0][:, 1]
    ),
    lambda x, y: x.cumsum(1) + y.cumprod(0) + x.logcumsumexp(1) + F.normalize(x) + x.nan_to_num(),
    lambda x, y: (x @ y.T).trace() + x @ y[0] + x[0] @ y[1] + torch.einsum("ij,ij->i", x, y),
    lambda x, y: (
        F.linear(x, y, y[:, 0])
        + torch.addmv(x[:, 0], x, y[0])
        + torch.baddbmm(x[0, 0], x[None], y.T[None])
    ),
    lambda x, y: (
        F.cross_entropy(x, LABELS, y[0].detach(), label_smoothing=0.1) + F.cross_entropy(x, y)
    ),
    lambda x, y: F.nll_loss(x.log_softmax(1), LABELS, ignore_index=0, reduction="none"),
    lambda x, y: (
        F.binary_cross_entropy(x.sigmoid(), y.detach(), y[0].detach())
        + F.kl_div(x, y, reduction="sum")
    ),
    lambda x, y: F.binary_cross_entropy_with_logits(
        x, y, pos_weight=y[0].detach(), reduction="none"
    ),
    lambda x, y: (
        F.mse_loss(x, y) + F.huber_loss(x, y, delta=0.4) + F.smooth_l1_loss(x, y, beta=0.3)
    ),
    lambda x, y: (
        torch.cat([x, y.flip(0)]).roll(1, 0).tril().repeat(2, 1)[::2]
        + F.pad(x, (0, 0, 2, 2), value=3)
    ),
    lambda x, y: (
        x.gather(1, LABELS[:, None]) * F.one_hot(LABELS)
        + torch.where(x > 0, y, 2.0) * (x > y).sum()
    ),
    lambda x, y: (
        torch.stack([x[LABELS, LABELS], y.index_select(1, LABELS)[0]]).diag_embed() + x[x > 0].sum()
    ),
]


def append_gradients(function):
    def compute_with_gradients(*inputs):
        leaves = [x.requires_grad_() for x in inputs]
        value = function(*leaves)
        return value, *torch.autograd.grad(value.sin().sum(), leaves, materialize_grads=True)

    return compute_with_gradients


def make_tensors(seed):
    rng = np.random.default_rng(seed)
    return torch.tensor(rng.normal(size=(ROW_COUNT, 3))), torch.tensor(
        rng.uniform(0.05, 0.95, (ROW_COUNT, 3))
    )


@pytest.mark.parametrize("function", TORCH)
@pytest.mark.parametrize("seed", range(3))
def test_torch_rules_match_in_value_and_backward_pass(function, seed):
    compute_with_gradients = append_gradients(function)
    torch.testing.assert_close(
        true_value(compute_with_gradients, *make_tensors(seed)),
        compute_with_gradients(*make_tensors(seed)),
        rtol=1e-11,
        atol=1e-13,
    )


def fill_in_place(x, y):
    z = np.zeros(x.shape)
    z[:, 0], view = y[:, 1], z.T
    view[1] += x[:, 2]
    z[x > 0.3] *= 2
    np.add.at(z, ([0, 0, 1], [1, 1, 2]), y[0])
    np.exp(x, out=z, where=y > 0.5)
    np.putmask(z, y < 0.2, x)
    np.copyto(z, 3.0, where=x < -1)
    return np.array([row / row.max() for row in z]) + np.full((4, 1), y.sum())


NUMPY = [
    fill_in_place,
    lambda x, y: (
        x.mean(0) + x.var(axis=0, ddof=1) + np.std(y) + y.prod(0) + np.logaddexp.reduce(x) + x.min()
    ),
    lambda x, y: (
        x.cumsum(1) + np.cumprod(y, 0) + np.clip(x, -y, 0.5) + np.sort(x) + np.maximum.accumulate(x)
    ),
    lambda x, y: (
        x @ y.T + np.dot(x, y[0]) + np.inner(x, y) + np.vdot(x, y) + np.trace(x) + np.vecdot(x, y)
    ),
    lambda x, y: (
        np.einsum("ij,kj", x, y) + np.einsum("...j,...j->...", x, y) + np.einsum("ii", x[:3])
    ),
    lambda x, y: np.concatenate([x, np.flip(y)]).reshape(3, 8).T[::2] + np.where(x > 0, y, 2),
    lambda x, y: (
        np.take_along_axis(x, x.argmax(1)[:, None], 1)
        + np.add.outer(x[:, 0], y[0])
        + np.tile(y[0], (4, 1))
    ),
    lambda x, y: (
        np.linalg.norm(x, axis=1)
        + np.average(x, 1, y)
        + np.nansum(x)
        + np.diff(x)[:, 0]
        + np.median(x, 1)
    ),
    lambda x, y: (
        scipy.special.softmax(x, 1) + scipy.special.log_softmax(x) + scipy.special.polygamma(1, y)
    ),
    lambda x, y: (
        scipy.special.logsumexp(x, 1, y)
        + scipy.special.multigammaln(y[:, 0] + 2, 3)
        + np.outer(x, y).sum()
    ),
    lambda x, y: (
        np.nan_to_num(np.log(x), nan=2) + np.sum(y, axis=0, where=x > 0) + np.atleast_2d(y[0])
    ),
]


@pytest.mark.parametrize("function", NUMPY)
@pytest.mark.parametrize("seed", range(3))
def test_numpy_rules_match_numpy(function, seed):
    x, y = (tensor.numpy() for tensor in make_tensors(seed))
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(
            true_value(function, x, y), function(x, y), rtol=1e-11, atol=1e-13
        )
