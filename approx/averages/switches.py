"""Locating the features of f that are too narrow for any scan, from its expression graph.

A jump or a kink lies where a comparison changes, and a spike where a sum such as x − c is 0.
"""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from approx.averages.integrand import Integrand
from approx.backends.validation import Floats
from approx.graph.nodes import Graph, TraceError
from approx.interpreters.floats import evaluate_floats
from approx.tracing.trace import trace_function

GRID_SIZE, BISECTION_COUNT = 128, 56
BRANCH_OPS = ("less", "less_equal", "maximum", "minimum")


@np.errstate(all="ignore")
def find_switch_points(
    f: Integrand, compute_samples: Callable[[Floats], Floats], grid: Floats, valid_point: float
) -> Floats:
    """Return the coordinates on both sides of each sign change of a switch, along a line.

    `grid` has `GRID_SIZE` increasing coordinates, and `compute_samples` maps them to f's argument.
    f itself runs only at `valid_point`; elsewhere its graph is evaluated, which cannot raise.
    """
    argument = compute_samples(np.full(GRID_SIZE, valid_point))
    if (key := ("switches", argument.shape)) not in f.scans:
        f.scans[key] = _trace_switches(f, argument)
    if (graph := f.scans[key]) is None:
        return np.empty(0)

    def evaluate_switches(coordinates: Floats) -> Floats:
        outputs = evaluate_floats(graph, [compute_samples(coordinates)])
        return np.hstack([output.reshape(GRID_SIZE, -1) for output in outputs])

    values = evaluate_switches(grid)
    rows, columns = np.nonzero(np.sign(values[:-1]) * np.sign(values[1:]) < 0)
    if not (count := min(len(rows), GRID_SIZE)):
        return np.empty(0)
    # The graph has a fixed row count, so the brackets are truncated or repeated to fill it.
    nearest = np.resize(np.argsort(abs(grid[rows])), GRID_SIZE)
    rows, columns = rows[nearest], columns[nearest]
    low, high, is_positive = grid[rows], grid[rows + 1], values[rows, columns] > 0
    for _ in range(BISECTION_COUNT):
        middle = (low + high) / 2
        switch = evaluate_switches(middle)[np.arange(GRID_SIZE), columns]
        is_before = np.where(is_positive, switch > 0, switch < 0)
        low, high = np.where(is_before, middle, low), np.where(is_before, high, middle)
    # A switch is 0 at `high` at most, and a strict comparison changes one float later.
    return np.unique(
        [low[:count], high[:count], high[:count] + 8 * f.epsilon * (1 + abs(high[:count]))]
    )


def _trace_switches(f: Integrand, argument: Floats) -> Graph | None:
    """The values at whose zeros f may branch or have a spike; None without any, or a trace."""
    with suppress(TraceError):
        trace = trace_function(f.function, [f.container.convert(argument)])
        graph = trace.graph.with_outputs(
            node.inputs[0] - node.inputs[1] if node.op in BRANCH_OPS else node
            for node, _, _ in trace.graph.schedule
            if node.op in (*BRANCH_OPS, "add", "subtract")
            and node.is_varying
            and node.shape[:1] == (GRID_SIZE,)
        )
        evaluate_floats(graph, trace.inputs)
        return graph if graph.outputs else None
    return None
