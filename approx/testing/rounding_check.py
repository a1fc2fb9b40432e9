"""Checking a function against its own true value."""

from collections.abc import Callable, Sequence

from approx.testing.check import Check, CheckOptions, Inputs
from approx.testing.function_under_test import get_function_name
from approx.testing.oracles import make_traced_oracle
from approx.testing.results import FormulaCheck
from approx.testing.timeouts import DEFAULT_TIMEOUT
from approx.tracing.containers import DType

QUANTITY = "its true value"


def check_rounding(
    fn: Callable[..., object],
    dtype: DType = None,
    gradient: bool = False,
    *,
    inputs: Inputs = "alpha",
    assume: Callable[..., object] | None = None,
    rtol: float | None = None,
    atol: float = 0.0,
    alpha_range: tuple[float, float] | None = None,
    classes: int | Sequence[int] | None = None,
    samples: int = 50,
    seed: int = 0,
    timeout: float = DEFAULT_TIMEOUT,
) -> FormulaCheck:
    """Search for inputs on which `fn` is far from its own `true_value`. It needs no reference.

    The error of a result f may be `atol + rtol·|f| + c·Σ|x ∂f/∂x|`, where c is at most 16 epsilons
    of the dtype. The last term is the effect of rounding the inputs x, which no code can avoid.

    Parameters
    ----------
    fn
        A NumPy, SciPy, torch or JAX function. It returns a result for each row or for the batch.
    dtype
        float64, float32, float16 or bfloat16, of any of these or by name. By default it is that
        of the examples or float64, in the first library that the function takes. JAX's is float32.
    gradient
        Also compare autograd's gradient with the true derivative. Each derivative, times the size
        of its input, counts against the largest such product in its row.
    inputs
        For each argument an `Alpha`, `Logits`, `Probabilities`, `Labels`, `Reals` or `Integers`, or
        its name. Or an example array or tensor for each, which is tested and then perturbed.
    assume
        A predicate on the same arguments. Rows for which it is false are not tried.
    rtol, atol
        The errors allowed. By default `rtol` is 1e-10, 1e-5, 1e-2 or 5e-2 for the four dtypes, and
        at least 1e-8 with a gradient.
    alpha_range
        Bounds on each α: by default 1e-12 to 1e12, and in float16 1e-3 to 500.
    classes
        The values of K: by default 2, 3, 4, 5, 10, 100 and 2,000.
    samples
        Rows for each regime and K. Above K = 5 they are fewer in proportion, and K = 2,000
        gets at most one.
    seed
        Chooses the rows.
    timeout
        In seconds. A check that takes longer ends as `undecided`.

    Returns
    -------
    FormulaCheck
        It is `wrong` only if a backward pass is not the derivative of its forward pass.

    Raises
    ------
    TraceError
        If the function has no `true_value`.

    Examples
    --------
    >>> import numpy as np
    >>> result = check_rounding(lambda alpha: np.log(1 + alpha).sum(-1), classes=2)
    >>> result.severity, result.culprit.operation
    ('minor', 'log')
    """
    options = CheckOptions(
        inputs, dtype, rtol, atol, alpha_range, classes, assume, samples, seed, timeout, gradient
    )
    check = Check(options, get_function_name(fn), QUANTITY)
    return check.run(fn, lambda function, _: make_traced_oracle(QUANTITY, function))
