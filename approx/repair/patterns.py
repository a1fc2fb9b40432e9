"""Patterns: terms written as Python expressions, whose names are variables."""

import ast
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import Any

from approx.repair.terms import AXIS_OPS, Term, as_term, evaluate_constant, make_count, make_term

type Pattern = str | Fraction | tuple[str, *tuple[Pattern, ...]]
"""A name, a number, or an operation and its operands."""
type Bindings = dict[str, Any]
"""A term for each variable, and under `axes` those of the pattern's reductions."""

ALIASES = {
    "Add": "add",
    "Sub": "subtract",
    "Mult": "multiply",
    "Div": "divide",
    "Pow": "power",
    "Lt": "less",
    "Eq": "equal",
    "abs": "absolute",
    "where": "select",
    "sum": "reduce_sum",
    "max": "reduce_max",
    "min": "reduce_min",
    "prod": "reduce_prod",
}
COMMUTATIVE_OPS = ("add", "multiply")
PI = 4 * (evaluate_constant("arctan", Fraction(1)) or Fraction(math.pi / 4))


@functools.cache
def parse_pattern(text: str) -> Pattern:

    def convert_node(node: ast.expr) -> Pattern:
        match node:
            case ast.Name(name):
                return PI if name == "pi" else name
            case ast.Constant(int() | float() as value):
                return Fraction(value)
            case ast.UnaryOp(ast.USub(), operand):
                inner = convert_node(operand)
                return -inner if isinstance(inner, Fraction) else ("negative", inner)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return ALIASES[type(op).__name__], convert_node(left), convert_node(right)
            case ast.Call(ast.Name(name), arguments):
                return ALIASES.get(name, name), *map(convert_node, arguments)
        raise ValueError(
            f"pattern {text!r} has {ast.unparse(node)!r}; expected arithmetic or a call"
        )

    return convert_node(ast.parse(text, mode="eval").body)


def match_pattern(pattern: Pattern, term: Term, bindings: Bindings) -> Iterator[Bindings]:
    """Each extension of `bindings` with which the pattern is the term."""
    if isinstance(pattern, str):
        if bindings.get(pattern, term) is term:
            yield bindings | {pattern: term}
    elif isinstance(pattern, Fraction):
        if term.number == pattern:
            yield bindings
    elif pattern[0] == term.op:
        if term.op in AXIS_OPS or term.op == "take_along_axis":
            if bindings.get("axes", term.attribute) != term.attribute:
                return
            bindings = bindings | {"axes": term.attribute}
        for inputs in (term.inputs, term.inputs[::-1])[: 1 + (term.op in COMMUTATIVE_OPS)]:
            matches = [bindings]
            for subpattern, operand in zip(pattern[1:], inputs, strict=True):
                matches = [
                    new for old in matches for new in match_pattern(subpattern, operand, old)
                ]
            yield from matches


def instantiate_pattern(
    pattern: Pattern, bindings: Bindings, macros: Mapping[str, Callable[[Term], Term]] | None = None
) -> Term:
    """The pattern as a term. A call to one of `macros` is replaced by its result."""
    if not isinstance(pattern, tuple):
        return bindings[pattern] if isinstance(pattern, str) else as_term(pattern)
    op, *operands = pattern
    inputs = [instantiate_pattern(x, bindings, macros) for x in operands]
    if macros and op in macros:
        return macros[op](*inputs)
    if op == "count":
        return make_count(inputs[0], bindings["axes"])
    if op == "take_along_axis":
        return make_term(op, *inputs, attribute=bindings["axes"], shape=inputs[1].shape)
    return make_term(op, *inputs, attribute=bindings["axes"] if op in AXIS_OPS else None)
