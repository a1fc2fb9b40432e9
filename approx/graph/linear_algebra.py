"""Contractions and factorisations, on the last two axes."""

import math
import string
from collections.abc import Sequence

import numpy as np

from approx.graph.composites import composite, sign
from approx.graph.indexing import enumerate_elements, stack, take_along_axis
from approx.graph.nodes import Node, Shape, make_constant
from approx.graph.primitives import (
    broadcast,
    concatenate,
    dot,
    equal,
    gather,
    log,
    make_full,
    reduce_sum,
    reshape,
    select,
    sqrt,
    swap_axes,
    transpose,
    with_gradient_of,
)
from approx.graph.reductions import argmax, reduce_prod


def matmul(a: Node, b: Node) -> Node:
    """As NumPy's, so either operand may be a vector."""
    product = dot(a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b)
    rows, columns = product.shape[-2:-1] * (a.ndim > 1), product.shape[-1:] * (b.ndim > 1)
    return reshape(product, (*product.shape[:-2], *rows, *columns))


def extract_diagonal(x: Node) -> Node:
    return gather(x, enumerate_elements(x.shape).diagonal(0, -2, -1))


def _parse_subscripts(subscripts: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """One letter for each axis of each operand and of the result, with the ellipsis expanded."""
    left, arrow, result = subscripts.replace(" ", "").partition("->")
    terms = left.split(",")
    widths = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    batch = "".join(chr(0x100 + index) for index in range(max(widths)))
    if not arrow:
        result = "..." + "".join(sorted(x for x in set(left) - set(".,") if left.count(x) == 1))
    terms = [
        term.replace("...", batch[len(batch) - width :])
        for term, width in zip(terms, widths, strict=True)
    ]
    return terms, result.replace("...", batch)


@composite
def einsum(*operands: Node, subscripts: str) -> Node:
    """One `dot` for each operand after the first, so that no outer product is stored."""
    terms, result_letters = _parse_subscripts(subscripts, [x.ndim for x in operands])
    sizes: dict[str, int] = {}
    for term, operand in zip(terms, operands, strict=True):
        sizes |= {x: n for x, n in zip(term, operand.shape, strict=True) if sizes.get(x, 1) == 1}

    def arrange_axes(x: Node, term: str, *groups: str) -> Node:
        """Sum over the letters that are in no group, and give each group one axis."""
        letters = "".join(dict.fromkeys(term))
        if letters != term:
            axes = [letters.index(letter) for letter in term]
            x = gather(x, np.einsum(enumerate_elements(x.shape), axes, list(range(len(letters)))))
        x, kept = broadcast(x, [sizes[letter] for letter in letters]), "".join(groups)
        if summed := [axis for axis, letter in enumerate(letters) if letter not in kept]:
            x = reduce_sum(x, summed)
        remaining = [letter for letter in letters if letter in kept]
        x = transpose(x, [remaining.index(letter) for letter in kept])
        return reshape(x, [math.prod(sizes[letter] for letter in group) for group in groups])

    product, left = operands[0], terms[0]
    for position, (operand, right) in enumerate(zip(operands[1:], terms[1:], strict=True), 2):
        needed = result_letters + "".join(terms[position:])
        batch, inner, rows, columns = (
            "".join(x for x in sizes if (x in left, x in right, x in needed) == membership)
            for membership in ((1, 1, 1), (1, 1, 0), (1, 0, 1), (0, 1, 1))
        )
        product = dot(
            arrange_axes(product, left, batch, rows, inner),
            arrange_axes(operand, right, batch, inner, columns),
        )
        left = batch + rows + columns
        product = reshape(product, [sizes[letter] for letter in left])
    return arrange_axes(product, left, *result_letters)


def contract_axes(
    a: Node, b: Node, inner: tuple[Shape, Shape], batch: tuple[Shape, Shape] = ((), ())
) -> Node:
    """As XLA's `dot_general`. `inner` and `batch` pair axes of `a` with axes of `b`."""
    (a_inner, b_inner), (a_batch, b_batch) = inner, batch
    if (a_inner, b_inner, a_batch) == ((a.ndim - 1,), (0,), ()) and b.ndim <= 2:
        return matmul(a, b)
    a_letters, b_letters = string.ascii_lowercase[: a.ndim], list(string.ascii_uppercase[: b.ndim])
    for a_axis, b_axis in zip((*a_inner, *a_batch), (*b_inner, *b_batch), strict=True):
        b_letters[b_axis] = a_letters[a_axis]
    result = [a_letters[axis] for axis in a_batch]
    result += [x for x in a_letters if x not in b_letters]
    result += [x for x in b_letters if x not in a_letters]
    return einsum(a, b, subscripts=f"{a_letters},{''.join(b_letters)}->{''.join(result)}")


@composite
def cholesky(matrix: Node) -> Node:
    """The lower factor. As in the libraries' gradients, the matrix is taken to be symmetric."""
    size, columns = matrix.shape[-1], []
    remaining = symmetrize(matrix)
    for index in range(size):
        column = remaining[..., 0] / sqrt(remaining[..., :1, 0])
        remaining = remaining[..., 1:, 1:] - column[..., 1:, None] * column[..., None, 1:]
        zeros = make_full((*matrix.shape[:-2], index), 0, matrix.dtype)
        columns.append(concatenate([zeros, column], -1))
    return stack(columns, -1) if columns else matrix


def factorize_cholesky(matrix: Node, upper: bool = False) -> Node:
    return swap_axes(cholesky(swap_axes(matrix))) if upper else cholesky(matrix)


def symmetrize(matrix: Node) -> Node:
    """The lower triangle mirrored, with the gradient split evenly between the two triangles."""
    mirrored = select(np.tri(matrix.shape[-1], dtype=bool), matrix, swap_axes(matrix))
    average = (matrix + swap_axes(matrix)) / 2
    return with_gradient_of(mirrored, average)


@composite
def solve_triangular(
    matrix: Node, right_side: Node, *, upper: bool, unit_diagonal: bool = False
) -> Node:
    if upper:
        reversed_system = matrix[..., ::-1, ::-1], right_side[..., ::-1, :]
        solution = solve_triangular(*reversed_system, upper=False, unit_diagonal=unit_diagonal)
        return solution[..., ::-1, :]
    batch_shape = np.broadcast_shapes(matrix.shape[:-2], right_side.shape[:-2])
    remaining, rows = broadcast(right_side, (*batch_shape, *right_side.shape[-2:])), []
    for index in range(matrix.shape[-1]):
        column = matrix[..., index:, index : index + 1]
        row = remaining[..., :1, :] if unit_diagonal else remaining[..., :1, :] / column[..., :1, :]
        remaining = remaining[..., 1:, :] - column[..., 1:, :] * row
        rows.append(row)
    return concatenate(rows, -2) if rows else remaining


def solve_triangular_system(
    matrix: Node, right_side: Node, upper: bool, transposes: bool = False,
    unit_diagonal: bool = False, left: bool = True,
) -> Node:  # fmt: skip
    """The x with A·x = b, or x·A = b unless `left`. If `transposes`, A is `matrix` transposed."""
    # x·A = b is Aᵀ·xᵀ = bᵀ.
    if transposes == left:
        matrix, upper = swap_axes(matrix), not upper
    columns = right_side if left else swap_axes(right_side)
    solution = solve_triangular(matrix, columns, upper=upper, unit_diagonal=unit_diagonal)
    return solution if left else swap_axes(solution)


def _swap_rows(matrix: Node, index: int, pivot: Node) -> Node:
    rows = np.arange(matrix.shape[-2])[:, None]
    order = select(rows == index, pivot, select(equal(pivot, rows), index, rows))
    return take_along_axis(matrix, broadcast(order, matrix.shape), axis=-2)


def compute_row_order(pivots: Sequence[Node], shape: Shape) -> Node:
    """The permutation that the pivots of `factorize_lu` make, for matrices of this shape."""
    order = broadcast(make_constant(np.arange(shape[-2])[:, None]), (*shape[:-1], 1))
    for index, pivot in enumerate(pivots):
        order = _swap_rows(order, index, pivot[..., None, None])
    return order[..., 0]


def factorize_lu(matrix: Node, column_count: int | None = None) -> tuple[Node, list[Node]]:
    """Eliminate with partial pivoting: L and U in one matrix, and the pivot row of each step."""
    row_indices, column_indices = np.arange(matrix.shape[-2])[:, None], np.arange(matrix.shape[-1])
    pivots = []
    for index in range(min(matrix.shape[-2:]) if column_count is None else column_count):
        candidates = abs(matrix[..., index:, index : index + 1])
        pivot = argmax(candidates, axes=-2, keepdims=True) + index
        matrix = _swap_rows(matrix, index, pivot)
        row, column = matrix[..., index : index + 1, :], matrix[..., index : index + 1]
        diagonal = row[..., index : index + 1]
        factors = column / select(equal(diagonal, 0), 1, diagonal)
        updated = select(column_indices == index, factors, matrix - factors * row)
        matrix = select((row_indices > index) & (column_indices >= index), updated, matrix)
        pivots.append(pivot[..., 0, 0])
    return matrix, pivots


@composite
def solve(matrix: Node, right_side: Node) -> Node:
    size = matrix.shape[-1]
    batch_shape = np.broadcast_shapes(matrix.shape[:-2], right_side.shape[:-2])
    parts = [broadcast(x, (*batch_shape, *x.shape[-2:])) for x in (matrix, right_side)]
    eliminated, _ = factorize_lu(concatenate(parts, -1), size)
    return solve_triangular(eliminated[..., :size], eliminated[..., size:], upper=True)


def invert(matrix: Node) -> Node:
    return solve(matrix, make_constant(np.eye(matrix.shape[-1]), matrix.dtype))


@composite
def determinant(matrix: Node) -> Node:
    factors, pivots = factorize_lu(matrix)
    result = reduce_prod(extract_diagonal(factors), axes=-1)
    for index, pivot in enumerate(pivots):
        result = select(equal(pivot, index), result, -result)
    return result


def factorize_qr(matrix: Node) -> tuple[Node, list[Node]]:
    """As LAPACK: R, with the Householder vectors below its diagonal, and their scale factors."""
    rows, columns = np.arange(matrix.shape[-2])[:, None], np.arange(matrix.shape[-1])
    scales = []
    for index in range(min(matrix.shape[-2:])):
        column = matrix[..., index : index + 1]
        head, tail = column[..., index : index + 1, :], select(rows > index, column, 0)
        tail_square = reduce_sum(tail * tail, -2, True)
        is_reduced = equal(tail_square, 0)
        diagonal = select(
            is_reduced, head, select(head < 0, 1, -1) * sqrt(head * head + tail_square)
        )
        scale = select(is_reduced, 0, (diagonal - head) / diagonal)
        vector = select(rows == index, 1, select(is_reduced, 0, tail / (head - diagonal)))
        packed = select(rows == index, diagonal, select(rows > index, vector, column))
        reflected = matrix - scale * vector * dot(swap_axes(vector), matrix)
        matrix = select(columns > index, reflected, select(columns == index, packed, matrix))
        scales.append(scale[..., 0, 0])
    return matrix, scales


def apply_reflectors(
    packed: Node, scales: Sequence[Node], x: Node, is_transposed: bool = False
) -> Node:
    """Q·x or Qᵀ·x, for the Q that `factorize_qr` describes."""
    rows = np.arange(packed.shape[-2])[:, None]
    x = broadcast(x, (*np.broadcast_shapes(packed.shape[:-2], x.shape[:-2]), *x.shape[-2:]))
    for index in range(len(scales))[:: 1 if is_transposed else -1]:
        vector = select(rows > index, packed[..., index : index + 1], rows == index)
        x = x - scales[index][..., None, None] * vector * dot(swap_axes(vector), x)
    return x


def compute_slogdet(matrix: Node) -> tuple[Node, Node]:
    value = determinant(matrix)
    return sign(value), log(abs(value))
