"""Replacing a library's stable algorithm by the formula that it equals in exact arithmetic.

SciPy's `logsumexp` is Python code that masks and counts the elements equal to the maximum. No box
can decide that equality, so its graph has no useful enclosure.
"""

from functools import partial

import numpy as np
from scipy import special

from approx.graph.composites import substitute
from approx.graph.nodes import Graph, Node, make_parameter, sort_topologically
from approx.interpreters.scalars import ScalarBuilder, lower_graph
from approx.tracing.trace import trace_function


def rewrite_logsumexp(graph: Graph) -> Graph:
    """SciPy ends with `where(isfinite(stable), stable, naive)`, which becomes `naive`."""
    outputs = list(graph.outputs)
    while (
        node := next(filter(_is_scipy_logsumexp, sort_topologically(outputs)), None)
    ) is not None:
        outputs = substitute(outputs, {node: node.inputs[2]})
    return graph.with_outputs(outputs)


def _is_scipy_logsumexp(node: Node) -> bool:
    """Other code may end in the same way, so the whole expression is compared with SciPy's."""
    if node.op != "select" or node.inputs[0].op != "isfinite":
        return False
    chain = [node.inputs[2]]
    for op in ("log", "reduce_sum", "exp"):
        if chain[-1].op != op:
            return False
        chain.append(chain[-1].inputs[0])
    _, total, _, argument = chain
    parameter = make_parameter("x", argument.shape, argument.dtype)
    (isolated,) = substitute([node], {argument: parameter})
    if any(x.op == "parameter" and x is not parameter for x in sort_topologically([isolated])):
        return False
    function = partial(special.logsumexp, axis=total.attributes["axes"], keepdims=True)
    graphs = (
        Graph((parameter,), (isolated,)),
        trace_function(function, [np.zeros(argument.shape)]).graph,
    )
    builder = ScalarBuilder()
    variables = np.array([builder.make_variable(str(x)) for x in range(argument.size)], object)
    first, second = (
        lower_graph(builder, x, [variables.reshape(argument.shape)])[0] for x in graphs
    )
    return not graphs[1].guards and first.tolist() == second.tolist()
