"""torch's linear algebra as nodes. The `info` that LAPACK returns is taken to be 0."""

from typing import Any

import numpy as np

from approx.graph.indexing import stack, take_along_axis
from approx.graph.linear_algebra import (
    apply_reflectors,
    compute_row_order,
    compute_slogdet,
    determinant,
    factorize_cholesky,
    factorize_lu,
    factorize_qr,
    invert,
    solve,
    solve_triangular,
    solve_triangular_system,
)
from approx.graph.nodes import Node, make_constant
from approx.graph.primitives import broadcast, dot, equal, make_full, select, swap_axes
from approx.graph.reductions import vector_norm
from approx.tracing.elementwise_rules import OperatorRule


def _report_success(matrix: Node) -> Node:
    return make_full(matrix.shape[:-2], 0, "int32")


def _translate_triangular_solve(
    right_side: Node, matrix: Node, upper: bool = True, transpose: bool = False, unit: bool = False
) -> tuple[Node, Node]:
    solution = solve_triangular_system(matrix, right_side, upper, transpose, unit)
    return solution, broadcast(matrix, (*solution.shape[:-2], *matrix.shape[-2:]))


def _translate_cholesky_solve(right_side: Node, factor: Node, upper: bool = False) -> Node:
    intermediate = solve_triangular_system(factor, right_side, upper, transposes=upper)
    return solve_triangular_system(factor, intermediate, upper, transposes=not upper)


def _translate_lu_factor(
    matrix: Node, *, pivot: bool = True, check_errors: bool = False
) -> tuple[Node, Any, Node]:
    factors, pivots = factorize_lu(matrix)
    return factors, stack(pivots, -1) + 1 if pivots else None, _report_success(matrix)


def _translate_solve(
    matrix: Node, right_side: Node, *, left: bool = True, check_errors: bool = False
) -> tuple[Node | None, ...]:
    if right_side.ndim == 1 or right_side.shape == matrix.shape[:-1]:
        solution = solve(matrix, right_side[..., None])[..., 0]
    elif left:
        solution = solve(matrix, right_side)
    else:
        solution = swap_axes(solve(swap_axes(matrix), swap_axes(right_side)))
    return solution, *_translate_lu_factor(matrix)


def _unpack_lu(factors: Node, pivots: Node, *_: bool) -> tuple[Node, Node, Node]:
    (row_count, column_count), rank = factors.shape[-2:], min(factors.shape[-2:])
    order = compute_row_order([pivots[..., index] - 1 for index in range(rank)], factors.shape)
    lower = select(np.tri(row_count, rank, -1, bool), factors[..., :rank], np.eye(row_count, rank))
    upper = select(np.tri(rank, column_count, -1, bool), 0, factors[..., :rank, :])
    return equal(order[..., None, :], np.arange(row_count)[:, None]), lower, upper


def _solve_lu(
    factors: Node, pivots: Node, right_side: Node, *, left: bool = True, adjoint: bool = False
) -> Node:
    if not left:
        return swap_axes(_solve_lu(factors, pivots, swap_axes(right_side), adjoint=not adjoint))
    permutation, lower, upper = _unpack_lu(factors, pivots)
    if adjoint:
        intermediate = solve_triangular(swap_axes(upper), right_side, upper=False)
        return dot(permutation, solve_triangular(swap_axes(lower), intermediate, upper=True))
    intermediate = solve_triangular(lower, dot(swap_axes(permutation), right_side), upper=False)
    return solve_triangular(upper, intermediate, upper=True)


def _compute_qr(matrix: Node, mode: str = "reduced") -> tuple[Node | None, Node]:
    (packed, scales), (row_count, column_count) = factorize_qr(matrix), matrix.shape[-2:]
    rank = row_count if mode == "complete" else len(scales)
    upper = select(np.tri(rank, column_count, -1, bool), 0, packed[..., :rank, :])
    identity = make_constant(np.eye(row_count, rank))
    return None if mode == "r" else apply_reflectors(packed, scales, identity), upper


def _compute_packed_qr(matrix: Node) -> tuple[Node, Node | None]:
    packed, scales = factorize_qr(matrix)
    return packed, stack(scales, -1) if scales else None


def _multiply_by_q(
    packed: Node, scales: Node, x: Node, left: bool = True, transpose: bool = False
) -> Node:
    if not left:
        return swap_axes(_multiply_by_q(packed, scales, swap_axes(x), True, not transpose))
    return apply_reflectors(packed, [scales[..., n] for n in range(scales.shape[-1])], x, transpose)


def _measure_pairwise_distances(x: Node, order: float = 2) -> Node:
    from_rows, to_rows = np.triu_indices(x.shape[0], 1)
    rows = (
        take_along_axis(x, np.broadcast_to(indices[:, None], (len(indices), x.shape[1])), axis=0)
        for indices in (from_rows, to_rows)
    )
    return vector_norm(next(rows) - next(rows), axes=-1, order=order)


LINALG_RULES: dict[str, OperatorRule] = {
    "linalg_cholesky_ex": lambda matrix, upper=False, check_errors=False: (
        factorize_cholesky(matrix, upper),
        _report_success(matrix),
    ),
    "cholesky": factorize_cholesky,
    "cholesky_solve": _translate_cholesky_solve,
    "cholesky_inverse": lambda x, upper=False: _translate_cholesky_solve(
        make_constant(np.eye(x.shape[-2]), x.dtype), x, upper
    ),
    "linalg_solve_triangular": lambda a, b, *, upper, left=True, unitriangular=False: (
        solve_triangular_system(a, b, upper, unit_diagonal=unitriangular, left=left)
    ),
    "triangular_solve": _translate_triangular_solve,
    "linalg_inv_ex": lambda matrix, check_errors=False: (invert(matrix), _report_success(matrix)),
    "_linalg_solve_ex": _translate_solve,
    "_linalg_det": lambda matrix: (determinant(matrix), *_translate_lu_factor(matrix)[:2]),
    "_linalg_slogdet": lambda matrix: (*compute_slogdet(matrix), *_translate_lu_factor(matrix)[:2]),
    "linalg_lu_factor_ex": _translate_lu_factor,
    "linalg_lu": lambda matrix, pivot=True: _unpack_lu(*_translate_lu_factor(matrix)[:2]),
    "linalg_qr": _compute_qr,
    "geqrf": _compute_packed_qr,
    "ormqr": _multiply_by_q,
    "linalg_householder_product": lambda packed, scales: _multiply_by_q(
        packed, scales, make_constant(np.eye(*packed.shape[-2:]))
    ),
    "lu_unpack": _unpack_lu,
    "linalg_lu_solve": _solve_lu,
    "_cdist_forward": lambda a, b, order, mode: vector_norm(
        a[..., :, None, :] - b[..., None, :, :], axes=-1, order=order
    ),
    "_pdist_forward": _measure_pairwise_distances,
}
