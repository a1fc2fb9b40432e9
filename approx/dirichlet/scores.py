"""The public scores. All take the same arguments, which `bald` describes."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Unpack, overload

from numpy.typing import ArrayLike
lazy from pandas import DataFrame, Series
lazy from torch import Tensor

from approx.backends.calls import Call
from approx.backends.containers import Options, Reals, RowValues, preserve_container_type
from approx.backends.dispatch import evaluate_alpha
from approx.dirichlet.expansion import validate_order
from approx.dirichlet.families import BOUNDS, SCORES, SERIES
from approx.dirichlet.formulas import Decomposition


class Bounds[Score](NamedTuple):
    """An interval that contains the remainder."""

    lower: Score
    upper: Score


# Built once, since building a `Call` takes as long as scoring a row.
SCORE_CALLS = {
    name: Call(SCORES.name, (name,))
    for name in (*Decomposition._fields, "epkl", "reverse_mutual_information", "vacuity")
}
DECOMPOSITION_CALL = Call(SCORES.name, Decomposition._fields)


@preserve_container_type
def bald(alpha: ArrayLike, axis: int = -1, **options: Unpack[Options]) -> RowValues:
    """The exact BALD score I = H − E: mutual information of the label and its probabilities.

    Parameters
    ----------
    alpha : array_like, DataFrame, Dask array or Tensor
        Dirichlet parameters, finite and non-negative. A zero is the limit α → 0. For the
        probabilities of an ensemble's members, as in a 3-D array, use `approx.draws.bald`.
    axis : int
        The axis of the K ≥ 2 classes. `dim` is another name for it.
    head : str, optional
        One of `HEADS`. `alpha` then holds logits, which become α within the same pass.
    workers : int, optional
        The maximum number of threads. −1 means all cores, −2 all but one, and so on.
        By default all cores, if the input is large enough to benefit.

    Returns
    -------
    ndarray, Series or Tensor
        Scores in nats, without `axis`. float32 gives float32, as do half-precision tensors;
        all else gives float64. A tensor's scores are on its device and carry gradients.

    Raises
    ------
    ValueError
        For a negative, NaN or infinite α, an all-zero row or K < 2. It names the first invalid row.

    Examples
    --------
    >>> bald([[1, 1], [1e15, 3e15]])
    array([1.93147181e-01, 1.25000000e-16])
    """
    return evaluate_alpha(SCORE_CALLS["bald"], alpha, axis, options)[0]


@preserve_container_type
def predictive_entropy(alpha: ArrayLike, axis: int = -1, **options: Unpack[Options]) -> RowValues:
    """H = −Σ pₖ ln pₖ with p = α/α₀: the total uncertainty.

    Parameters
    ----------
    alpha, axis, **options
        As for `bald`.

    Returns
    -------
    ndarray, Series or Tensor
        One value for each row, in the dtype that `bald` would return.

    Examples
    --------
    >>> print(f"{predictive_entropy([1, 1]):.12f}")
    0.693147180560
    """
    return evaluate_alpha(SCORE_CALLS["predictive_entropy"], alpha, axis, options)[0]


@preserve_container_type
def expected_entropy(alpha: ArrayLike, axis: int = -1, **options: Unpack[Options]) -> RowValues:
    """E = Σ pₖ (ψ(α₀ + 1) − ψ(αₖ + 1)): the aleatoric uncertainty.

    Parameters
    ----------
    alpha, axis, **options
        As for `bald`.

    Returns
    -------
    ndarray, Series or Tensor
        One value for each row, in the dtype that `bald` would return.

    Examples
    --------
    >>> print(f"{expected_entropy([1, 1]):.12f}")
    0.500000000000
    """
    return evaluate_alpha(SCORE_CALLS["expected_entropy"], alpha, axis, options)[0]


@preserve_container_type
def taylor_bald(
    alpha: ArrayLike, axis: int = -1, *, order: int = 2, **options: Unpack[Options]
) -> RowValues:
    """Evi-BALD's approximation T = (K − 1) / (2(α₀ + 1)), or a longer Taylor sum.

    Parameters
    ----------
    order : int
        The last order kept, from 2 to 100. The series diverges if some pₖ < ½, so more terms
        help only while every αₖ is well above the order. A sum that overflows is ±inf.
    alpha, axis, options
        As for `bald`.

    Returns
    -------
    ndarray, Series or Tensor
        One value for each row, in the dtype that `bald` would return.

    Examples
    --------
    >>> print(f"{taylor_bald([2, 3, 5]):.6f} {taylor_bald([2, 3, 5], order=4):.6f}")
    0.090909 0.094276
    """
    if order == 2:
        return evaluate_alpha(SCORE_CALLS["taylor_bald"], alpha, axis, options)[0]
    return evaluate_alpha(create_series_call([order]), alpha, axis, options)[0]


def create_series_call(orders: Iterable[int]) -> Call:
    """Return the call of `taylor_bald` at each of `orders`, which share one compiled kernel."""
    return Call(SERIES.name, tuple(f"taylor_bald:{validate_order(order)}" for order in orders))


@preserve_container_type
def remainder(alpha: ArrayLike, axis: int = -1, **options: Unpack[Options]) -> RowValues:
    """R = E[R₃] = T − I: what the Taylor score leaves out.

    Parameters
    ----------
    alpha, axis, **options
        As for `bald`.

    Returns
    -------
    ndarray, Series or Tensor
        One value for each row, in the dtype that `bald` would return.

    Examples
    --------
    >>> print(f"{remainder([1e15, 2e15, 3e15]):.9e}")
    -4.629629630e-33
    """
    return evaluate_alpha(SCORE_CALLS["remainder"], alpha, axis, options)[0]


@preserve_container_type
def epkl(alpha: ArrayLike, axis: int = -1, **options: Unpack[Options]) -> RowValues:
    """(K − 1)/α₀: the expected KL divergence between two draws.

    Parameters
    ----------
    alpha, axis, **options
        As for `bald`.

    Returns
    -------
    ndarray, Series or Tensor
        One value for each row, in the dtype that `bald` would return.

    Examples
    --------
    >>> print(epkl([2, 3, 5]))
    0.2
    """
    return evaluate_alpha(SCORE_CALLS["epkl"], alpha, axis, options)[0]


@preserve_container_type
def reverse_mutual_information(
    alpha: ArrayLike, axis: int = -1, **options: Unpack[Options]
) -> RowValues:
    """The expected KL divergence from the mean to a draw, `epkl` − I.

    Parameters
    ----------
    alpha, axis, **options
        As for `bald`.

    Returns
    -------
    ndarray, Series or Tensor
        One value for each row, in the dtype that `bald` would return.

    Examples
    --------
    >>> print(f"{reverse_mutual_information([1, 1]):.12f}")
    0.306852819440
    """
    return evaluate_alpha(SCORE_CALLS["reverse_mutual_information"], alpha, axis, options)[0]


@preserve_container_type
def vacuity(alpha: ArrayLike, axis: int = -1, **options: Unpack[Options]) -> RowValues:
    """K/α₀: the belief mass that is assigned to no class.

    Parameters
    ----------
    alpha, axis, **options
        As for `bald`.

    Returns
    -------
    ndarray, Series or Tensor
        One value for each row, in the dtype that `bald` would return.

    Examples
    --------
    >>> print(vacuity([1, 7]))
    0.25
    """
    return evaluate_alpha(SCORE_CALLS["vacuity"], alpha, axis, options)[0]


@overload
def decompose(
    alpha: Tensor, axis: int = -1, **options: Unpack[Options]
) -> Decomposition[Tensor]: ...
@overload
def decompose(
    alpha: DataFrame, axis: int = -1, **options: Unpack[Options]
) -> Decomposition[Series[float]]: ...
@overload
def decompose(
    alpha: ArrayLike, axis: int = -1, **options: Unpack[Options]
) -> Decomposition[Reals]: ...
def decompose(alpha: ArrayLike, axis: int = -1, **options: Unpack[Options]) -> Decomposition[Any]:
    """H, E, I, T and R from one pass, as a named tuple.

    Parameters
    ----------
    alpha, axis, **options
        As for `bald`.

    Returns
    -------
    Decomposition
        One value for each row in each field.

    Examples
    --------
    >>> scores = decompose([2, 3, 5])
    >>> print(f"{scores.bald:.6f} = {scores.taylor_bald:.6f} - {scores.remainder:.6f}")
    0.092351 = 0.090909 - -0.001442
    """
    return Decomposition(*evaluate_alpha(DECOMPOSITION_CALL, alpha, axis, options))


@overload
def remainder_bounds(
    alpha: Tensor, axis: int = -1, **options: Unpack[Options]
) -> Bounds[Tensor]: ...
@overload
def remainder_bounds(
    alpha: DataFrame, axis: int = -1, **options: Unpack[Options]
) -> Bounds[Series[float]]: ...
@overload
def remainder_bounds(
    alpha: ArrayLike, axis: int = -1, **options: Unpack[Options]
) -> Bounds[Reals]: ...
def remainder_bounds(alpha: ArrayLike, axis: int = -1, **options: Unpack[Options]) -> Bounds[Any]:
    """Proven bounds on R that need no digamma.

    They follow from 1/(12x + 6/(5x)) ≤ ½ − x(ψ(x + 1) − ln x) ≤ min(½, 1/(12x)), and are
    rounded outwards, so they hold in floating point. Relative to T, their width falls like
    the inverse cube of the least α.

    Parameters
    ----------
    alpha, axis, **options
        As for `bald`.

    Returns
    -------
    Bounds
        `lower` and `upper`, with one value for each row.

    Examples
    --------
    >>> lower, upper = remainder_bounds([2, 3, 5])
    >>> print(f"{lower:.6f} <= {remainder([2, 3, 5]):.6f} <= {upper:.6f}")
    -0.001452 <= -0.001442 <= -0.001312
    """
    return Bounds(*evaluate_alpha(Call(BOUNDS.name, Bounds._fields), alpha, axis, options))
