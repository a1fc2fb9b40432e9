"""A user's function as one scalar expression over a domain, and its certified values at points."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from flint import arb

from approx.backends.validation import Floats
from approx.graph.nodes import Graph, Guard, Node, TraceError
from approx.interpreters.ball_arithmetic import INVALID, UNRESOLVED
from approx.interpreters.balls import evaluate_balls
from approx.interpreters.enclosures import evaluate_enclosures
from approx.interpreters.scalars import ScalarBuilder, Scalars, lower_graph
from approx.proofs.domains import Domain
from approx.proofs.library_rewrites import rewrite_logsumexp
from approx.tracing.cache import resolve_trace
from approx.tracing.containers import detect_container
from approx.tracing.recorder import UnresolvedError

MAX_PATH_COUNT, MAX_CONDITION_COUNT = 64, 200


class BranchPath(NamedTuple):
    """One route through the function's Python branches: its result where the conditions hold."""

    conditions: dict[Node, bool]
    result: Node


class ScalarFormula:
    """`expression` is undefined on any Python branch that no call of `trace_at` has yet taken."""

    def __init__(
        self, function: Callable[..., object], domain: Domain, builder: ScalarBuilder
    ) -> None:
        self.function, self.domain, self.builder = function, domain, builder
        self.variables = tuple(
            builder.make_variable(f"x{index}") for index in range(domain.dimension)
        )
        self.paths: dict[tuple[bytes, ...], BranchPath] = {}
        self.expression = builder.make_constant(math.nan)
        probe = domain.interpolate(domain.low, domain.high, 0.6)
        self.container = detect_container(function, domain.build_arguments(probe))
        self.trace_at(probe)

    @property
    def has_branches(self) -> bool:
        return any(path.conditions for path in self.paths.values())

    def trace_at(self, point: Floats) -> Graph:
        arguments = list(map(self.container.convert, self.domain.build_arguments(point)))
        trace = resolve_trace(self.function, arguments, uses_cache=False)
        graph = trace.graph
        if trace.text_escape:
            # At another point, the result might depend on the text.
            raise trace.text_escape
        if trace.is_random:
            raise ValueError(
                "approximation and exact must be deterministic; got one that draws random numbers"
            )
        if [x.size for x in graph.outputs] != [1]:
            raise ValueError(
                "approximation and exact must return one value for each row; got the shapes "
                f"{[x.shape for x in graph.outputs]} for one row"
            )
        key = tuple(guard.value.tobytes() for guard in graph.guards)
        if key not in self.paths and len(self.paths) < MAX_PATH_COUNT:
            self.paths[key] = self._lower_path(graph)
            merged = self._merge_paths(list(self.paths.values()))
            (self.expression,) = self.builder.rebuild([merged], {})
        return graph

    def certify_value(self, point: Floats) -> Callable[[int], arb]:
        """Trace it at `point`, and return a function from a precision to the value's enclosure."""
        try:
            graph = self.trace_at(point)
        except UnresolvedError:
            return lambda _precision: UNRESOLVED
        except TraceError:
            raise
        except Exception:  # noqa: BLE001 - a function has no value where it raises
            return lambda _precision: INVALID
        guarded = graph.append_guards()

        def enclose_value(precision: int) -> arb:
            value, *guards = evaluate_balls(guarded, self.domain.build_arguments(point), precision)
            pairs = zip(guards, graph.guards, strict=True)
            holds = all((x == guard.value.astype(np.float64)).all() for x, guard in pairs)
            return value.item() if holds else UNRESOLVED

        return enclose_value

    def _lower_path(self, graph: Graph) -> BranchPath:
        inputs = self.domain.split_arguments(np.array(self.variables, object))
        result, *guards = lower_graph(
            self.builder, rewrite_logsumexp(graph.append_guards()), inputs
        )
        literals = [
            self._make_literal(guard, scalars)
            for guard, scalars in zip(graph.guards, guards, strict=True)
            if scalars.size
        ]
        # Most guards check the arguments, and hold on the whole domain.
        enclosures = self.domain.enclose_variables(self.domain.low[None], self.domain.high[None], 0)
        truths = evaluate_enclosures(
            Graph(self.variables, tuple(x for x, _ in literals)), enclosures
        )
        conditions = {
            node: value
            for (node, value), truth in zip(literals, truths, strict=True)
            if not truth.interval.low[0] == truth.interval.high[0] == value
        }
        if len(conditions) > MAX_CONDITION_COUNT:
            raise TraceError(
                f"one call takes {len(conditions)} Python branches; expected at most "
                f"{MAX_CONDITION_COUNT}",
                graph.guards[-1].source_location,
            )
        return BranchPath(conditions, result.item())

    def _make_literal(self, guard: Guard, scalars: Scalars) -> tuple[Node, bool]:
        if guard.node.dtype == "bool" and scalars.size == 1:
            return scalars.item(), bool(guard.value.item())
        pairs = zip(scalars.flat, guard.value.ravel().tolist(), strict=True)
        matches = [self.builder.apply("equal", x, value) for x, value in pairs]
        return self.builder.apply("minimum", *matches), True

    def _merge_paths(self, paths: Sequence[BranchPath]) -> Node:
        """A decision tree, so that a box on both sides of a branch needs only those two paths."""
        if not paths:
            return self.builder.make_constant(math.nan)
        if not paths[0].conditions:
            return paths[0].result
        node = next(iter(paths[0].conditions))

        def assume(value: bool) -> list[BranchPath]:
            return [
                BranchPath({x: truth for x, truth in conditions.items() if x is not node}, result)
                for conditions, result in paths
                if conditions.get(node, value) == value
            ]

        return self.builder.apply(
            "select", node, self._merge_paths(assume(True)), self._merge_paths(assume(False))
        )
