"""Whether two graphs apply the same primitives in the same way."""

from collections.abc import Hashable

import numpy as np

from approx.graph.nodes import Graph, Node


def is_same_computation(first: Graph, second: Graph) -> bool:
    """True only if their true values are equal everywhere. Dtypes and guards are ignored."""
    numbering: dict[Hashable, int] = {}
    return _number_outputs(first, numbering) == _number_outputs(second, numbering)


def _number_outputs(graph: Graph, numbering: dict[Hashable, int]) -> list[int]:
    """Value numbering: nodes get equal numbers if their operations and operands are equal."""
    numbers = {node: -1 - index for index, node in enumerate(graph.parameters)}
    for node, operands, _ in graph.schedule:
        if node.definition is not None or node.op in ("cast", "stop_gradient"):
            numbers[node] = numbers[operands[0]]
        elif node.op != "parameter":
            key = _describe_node(node), *(numbers[x] for x in operands)
            numbers[node] = numbering.setdefault(key, len(numbering))
    return [numbers[output] for output in graph.outputs]


def _describe_node(node: Node) -> Hashable:
    def freeze_attribute(value: object) -> Hashable:
        return (value.dtype.str, value.tobytes()) if isinstance(value, np.ndarray) else repr(value)

    if node.op == "unsupported":
        return node
    return node.op, node.shape, *map(freeze_attribute, node.attributes.values())
