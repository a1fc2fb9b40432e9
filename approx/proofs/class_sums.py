"""Recognising an expression of K classes as Σₖ term(xₖ, total), where total = Σₖ xₖ."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from approx.graph.nodes import Node, sort_topologically
from approx.interpreters.deadline import check_deadline
from approx.interpreters.scalars import ScalarBuilder

SHARED, SUMMED = -1, -2


class Form(NamedTuple):
    """An expression in terms of a `template` in the two variables x and total.

    Attributes
    ----------
    owner
        A class k, if the expression is template(xₖ, total). `SHARED`, if the template has no x.
        `SUMMED`, if the expression is Σₖ template(xₖ, total).
    """

    owner: int
    template: Node


class ClassSumMatcher:
    """Every rewrite is an identity of real numbers wherever the resulting term is defined."""

    def __init__(self, builder: ScalarBuilder, variables: Sequence[Node]) -> None:
        self.apply, self.variables = builder.apply, variables
        self.x, self.total = builder.make_variable("x"), builder.make_variable("total")

    def find_term(self, root: Node) -> Node | None:
        """The term whose sum over the classes is `root`, or None if it has no such form."""
        forms = {x: Form(index, self.x) for index, x in enumerate(self.variables)}
        for node in sort_topologically([root]):
            check_deadline()
            if node not in forms:
                form = self._match_node(node, [forms[x] for x in node.inputs])
                if form is None:
                    return None
                forms[node] = form
        return self._add_over_classes([forms[root]])

    def _match_node(self, node: Node, operands: Sequence[Form]) -> Form | None:
        if not operands:
            return Form(SHARED, node)
        owners, templates = [x.owner for x in operands], [x.template for x in operands]
        distinct = set(owners) - {SHARED}
        if len(distinct) <= 1 and SUMMED not in distinct:
            return Form(max(owners), self.apply(node.op, *templates))
        if node.op == "add":
            return self._match_sum(operands)
        is_linear = (node.op, *owners) in (
            ("negative", SUMMED),
            ("multiply", SUMMED, SHARED),
            ("multiply", SHARED, SUMMED),
            ("divide", SUMMED, SHARED),
        )
        return Form(SUMMED, self.apply(node.op, *templates)) if is_linear else None

    def _match_sum(self, operands: Sequence[Form]) -> Form | None:
        varying = self._add_over_classes([x for x in operands if x.owner != SHARED])
        if varying is not None and (summed := self._sum_affine(varying)) is not None:
            shared = (x.template for x in operands if x.owner == SHARED)
            return Form(SHARED, self.apply("add", summed, *shared))
        term = self._add_over_classes(operands)
        return None if term is None else Form(SUMMED, term)

    def _add_over_classes(self, operands: Sequence[Form]) -> Node | None:
        """One term for the sum of `operands`, if every class contributes the same one."""
        groups = defaultdict(list)
        for owner, template in operands:
            groups[owner].append(template)
        shared, terms = groups.pop(SHARED, []), groups.pop(SUMMED, [])
        class_terms = {self.apply("add", *templates) for templates in groups.values()}
        if groups and (len(class_terms) > 1 or len(groups) < len(self.variables)):
            return None
        if shared:
            terms.append(self.apply("divide", self.apply("add", *shared), len(self.variables)))
        return self.apply("add", *class_terms, *terms)

    def _sum_affine(self, term: Node) -> Node | None:
        """Σₖ term(xₖ, total) as a function of the total alone, if the term is affine in x."""
        if term is self.x:
            return self.total
        has_x = [self.x in sort_topologically([x]) for x in term.inputs]
        if not any(has_x):
            return self.apply("multiply", len(self.variables), term)
        is_scaled = (term.op == "multiply" and not all(has_x)) or (
            term.op == "divide" and not has_x[1]
        )
        if not (is_scaled or term.op in ("add", "negative")):
            return None
        operands = []
        for operand, is_varying in zip(term.inputs, has_x, strict=True):
            summed = operand if is_scaled and not is_varying else self._sum_affine(operand)
            if summed is None:
                return None
            operands.append(summed)
        return self.apply(term.op, *operands)
