"""The values and gradients of terms in JAX, which records no tape of its own."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
lazy import jax

from approx.backends.conversion import copy_to_host
from approx.graph.nodes import RealArray
from approx.interpreters.source_code import Library
from approx.repair.evaluation import FloatEvaluator
from approx.repair.terms import Term, list_subterms
from approx.tracing.jax_arrays import is_float_array, match_precision

CONSTANT_OPS = ("size", "stop_gradient", "sign", "floor", "ceil", "trunc", "rint")
"""JAX propagates no cotangent through them, not even a zero that could become NaN."""


@functools.lru_cache(maxsize=4096)
def _compile_function(
    function: Callable[..., object], static_indices: tuple[int, ...]
) -> Callable[..., jax.Array]:
    return jax.jit(function, static_argnums=static_indices)


@functools.lru_cache(maxsize=4096)
def _make_pullback(function: Callable[..., object], index: int) -> Callable[..., object]:
    def pull_back(cotangent: jax.Array, *operands: object) -> jax.Array:
        _, vjp = jax.vjp(
            lambda x: function(*operands[:index], x, *operands[index + 1 :]), operands[index]
        )
        return vjp(cotangent)[0]

    return pull_back


def _call_compiled(function: Callable[..., object], operands: Sequence[object]) -> jax.Array:
    """Python integers are static, since they may be exponents or lengths."""
    static_indices = tuple(index for index, x in enumerate(operands) if type(x) is int)
    return _compile_function(function, static_indices)(*operands)


class JaxEvaluator(FloatEvaluator):
    """Compiles each operation, and its derivative, once for all the candidates of a search."""

    def __init__(self, arguments: Mapping[str, object], library: Library, precision: float) -> None:
        super().__init__(arguments, library, precision)
        self.calls: dict[Term, tuple[Callable[..., object], Sequence[Any]]] = {}

    def call_function(
        self, term: Term, function: Callable[..., object], operands: Sequence[Any]
    ) -> Any:
        self.calls[term] = function, operands
        with match_precision(self.arguments):
            return _call_compiled(function, operands) if term.is_array else function(*operands)

    def compute_gradients(
        self, outputs: Sequence[Term], weights: Sequence[RealArray]
    ) -> list[RealArray]:
        """The gradient of the weighted sum of `outputs`, for each float argument."""
        cotangents: dict[Term, RealArray] = {}

        def add_cotangent(term: Term, cotangent: RealArray) -> None:
            cotangents[term] = cotangents[term] + cotangent if term in cotangents else cotangent

        for output, weight in zip(outputs, weights, strict=True):
            if is_float_array(value := self.evaluate(output)):
                add_cotangent(output, np.broadcast_to(weight, value.shape).astype(value.dtype))
        terms = dict.fromkeys(x for output in outputs for x in list_subterms(output))
        with match_precision(self.arguments):
            for term in reversed(terms):
                if term not in cotangents or not term.inputs or term.op in CONSTANT_OPS:
                    continue
                function, operands = self.calls[term]
                for index, operand in enumerate(term.inputs):
                    if operand.is_array and is_float_array(operands[index]):
                        pull_back = _make_pullback(function, index)
                        cotangent = _call_compiled(pull_back, [cotangents[term], *operands])
                        add_cotangent(operand, np.asarray(cotangent))
        gradients = {x.attribute: value for x, value in cotangents.items() if x.op == "parameter"}
        return [
            gradients.get(name, np.zeros(x.shape)).astype(np.float64)
            for name, x in self.arguments.items()
            if is_float_array(x)
        ]

    def has_finite_gradients(self, root: Term) -> bool:
        weights = np.ones_like(copy_to_host(self.evaluate(root)))
        return all(np.isfinite(x).all() for x in self.compute_gradients([root], [weights]))
