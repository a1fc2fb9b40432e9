"""Tracing JAX: the function is staged to a jaxpr, and each equation is translated by a rule."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from approx.backends.conversion import copy_to_host, is_jax_array
from approx.graph.dtypes import RANKS, is_float_dtype
from approx.graph.indexing import stack
from approx.graph.nodes import (
    Graph,
    Node,
    SourceLocation,
    TraceError,
    attribute_to,
    current_location,
    sort_topologically,
)
from approx.graph.primitives import cast
from approx.interpreters.deadline import check_deadline
from approx.interpreters.floats import evaluate_floats
from approx.tracing.jax_arrays import make_jax_array, match_precision
from approx.tracing.jax_calls import (
    JAX_DIRECTORY,
    get_body,
    is_library_body,
    translate_library_call,
)
from approx.tracing.jax_rules import PRIMITIVE_RULES, select_case
from approx.tracing.kernel_definitions import Kernel
from approx.tracing.recorder import Recorder, call_traced, embed_constant, locate_caller
from approx.tracing.structures import list_leaves, map_leaves

CHECKER_DIRECTORIES = tuple(
    str(Path(__file__).parents[1] / name / "_")[:-1] for name in ("tracing", "testing")
)
CUSTOM_PRIMITIVES = ("custom_jvp_call", "custom_vjp_call")
MAX_ITERATION_COUNT = 10_000


class Variable:
    """A node, and a function that gives its value in JAX.

    Each operation is compiled for each shape, so a value is computed only on demand.
    It is no dataclass, since `map_leaves` must take it for a leaf.
    """

    def __init__(self, node: Node, get_value: Callable[[], Any]) -> None:
        self.node, self.get_value = node, get_value


@dataclass(frozen=True)
class Scope:
    """What the equations of a nested jaxpr inherit.

    Attributes
    ----------
    library_location
        Inside one of JAX's own functions, the line that called it.
    is_custom
        Inside a function with a custom derivative, where `stop_gradient` has no effect.
    """

    library_location: SourceLocation | None = None
    is_custom: bool = False


class JaxTracer:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    @staticmethod
    def is_data(value: Any) -> bool:
        if is_jax_array(value):
            return not jax.numpy.issubdtype(value.dtype, jax.dtypes.prng_key)
        return isinstance(value, np.ndarray | np.floating | float)

    def wrap_argument(self, name: str, value: Any) -> object:
        dtype = "float" if type(value) is float else value.dtype.name
        self.recorder.add_parameter(name, np.asarray(copy_to_host(value)), dtype)
        return value

    def activate(self, _function: Callable[..., object]) -> AbstractContextManager[None]:
        return nullcontext()

    def replace_kernel(
        self, name: str, compute: Kernel, define: Kernel | None, inputs: Sequence[object]
    ) -> Any:
        problem = f"evibald's {name} cannot be traced in a JAX function; expected JAX operations"
        raise TraceError(problem, locate_caller())

    def unwrap_result(self, value: object) -> tuple[object, Node] | None:
        return (value.get_value(), value.node) if isinstance(value, Variable) else None

    def release_arrays(self) -> None:
        pass

    def stage_function(self, function: Callable[..., object]) -> Callable[..., object]:
        """`function`, with a `Variable` in place of each array of its result."""

        @functools.wraps(function, updated=())
        def run_staged(*arguments: Any) -> Any:
            with match_precision(arguments):
                return self._run_staged(function, arguments)

        return run_staged

    def _run_staged(self, function: Callable[..., object], arguments: Sequence[object]) -> Any:
        data = list(filter(self.is_data, list_leaves(arguments)))
        staged_results = []

        def call_with(leaves: Sequence[object]) -> Any:
            remaining = iter(leaves)
            return call_traced(
                function, map_leaves(lambda x: next(remaining) if self.is_data(x) else x, arguments)
            )

        def call_flattened(*leaves: object) -> list[Any]:
            staged_results.append(result := call_with(leaves))
            return list(filter(is_jax_array, list_leaves(result)))

        jaxpr = jax.make_jaxpr(call_flattened)(*data)
        # `jit` may fuse operations, so the results come from a call of the function itself.
        # It may also donate its arguments, so it gets copies.
        copies = [make_jax_array(x) if is_jax_array(x) else x for x in data]
        values = iter(list_leaves(call_with(copies)))
        parameters = [
            Variable(node, functools.partial(jax.numpy.asarray, value))
            for node, value in zip(self.recorder.parameters, data, strict=True)
        ]
        outputs = iter(self._translate_jaxpr(jaxpr, parameters, Scope()))

        def pair_leaf(leaf: object) -> object:
            value = next(values)
            if not is_jax_array(leaf):
                return leaf
            node, array = next(outputs).node, np.asarray(copy_to_host(value))
            if self.recorder.observed is not None:
                self.recorder.observed[node] = array
            return Variable(node, lambda: array)

        return map_leaves(pair_leaf, staged_results[0])

    def _translate_jaxpr(
        self, jaxpr: Jaxpr, arguments: Sequence[Variable], scope: Scope
    ) -> list[Variable]:
        variables = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, value in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            variables[variable] = _embed_value(value, variable.aval)

        def read_atom(atom: Var | Literal) -> Variable:
            return _embed_value(atom.val, atom.aval) if type(atom) is Literal else variables[atom]

        for equation in jaxpr.eqns:
            check_deadline()
            with attribute_to(scope.library_location or self._locate_equation(equation)):
                operands = list(map(read_atom, equation.invars))
                results = self._translate_equation(equation, operands, scope)
            variables.update(zip(equation.outvars, results, strict=True))
            if self.recorder.observed is not None and scope.library_location is None:
                for x in (x for x in results if x.node.dtype in RANKS):
                    self.recorder.observed.setdefault(x.node, copy_to_host(x.get_value()))
        return list(map(read_atom, jaxpr.outvars))

    def _locate_equation(self, equation: JaxprEqn) -> SourceLocation:
        """The innermost line outside JAX."""
        source = equation.source_info
        operation = str(equation.params.get("name", equation.primitive.name))
        operation = operation.strip("_").removesuffix("_impl")
        if source.traceback is None:
            return SourceLocation(operation=operation)
        codes, offsets = source.traceback.raw_frames()
        if "transpose(" in str(source.name_stack):
            if any("custom_jvp" in x.co_name or "custom_lin" in x.co_name for x in codes):
                self.recorder.has_custom_backward = True
            else:
                operation += ", in the gradient of this line"
        for code, offset in zip(codes, offsets, strict=True):
            if code.co_filename.startswith(CHECKER_DIRECTORIES):
                break
            if not code.co_filename.startswith(JAX_DIRECTORY):
                line = source.traceback.code_addr2line(code, offset)
                return SourceLocation(code.co_filename, line, operation)
        return SourceLocation(operation=operation)

    def _translate_equation(
        self, equation: JaxprEqn, operands: list[Variable], scope: Scope
    ) -> list[Variable]:
        @functools.cache
        def compute_values() -> list[object]:
            primitive, values = equation.primitive, [x.get_value() for x in operands]
            results = primitive.bind(*values, **primitive.get_bind_params(equation.params))
            return results if primitive.multiple_results else [results]

        def get_value(index: int) -> Any:
            return compute_values()[index]

        inputs = [x.node for x in operands]
        types: list[Any] = [x.aval for x in equation.outvars]
        is_constant = not any(x.is_varying for x in inputs)
        # Random keys and unsigned integers rely on overflow, which the graph does not have.
        is_opaque = any(x.dtype not in RANKS or x.dtype.startswith("uint") for x in inputs)
        nodes: Sequence[Node] | None = None
        if not (is_constant and is_opaque):
            body = get_body(equation)
            if body is None:
                if results := self._translate_control_flow(equation, operands, scope):
                    return results
                nodes = self._apply_rule(equation, inputs, scope)
            elif (node := translate_library_call(body, inputs)) is not None:
                nodes = [node]
            else:
                return self._translate_call(equation, body, operands, scope)
        if nodes is None or [x.shape for x in nodes] != [x.shape for x in types]:
            if is_constant and types:
                return list(map(_embed_value, compute_values(), types, strict=True))
            nodes = [Node("unsupported", tuple(inputs), {}, x.shape, x.dtype.name) for x in types]
        return [
            Variable(cast(node, aval.dtype.name), functools.partial(get_value, index))
            for index, (node, aval) in enumerate(zip(nodes, types, strict=True))
        ]

    def _apply_rule(
        self, equation: JaxprEqn, inputs: list[Node], scope: Scope
    ) -> list[Node] | None:
        name = equation.primitive.name
        if name == "stop_gradient" and scope.is_custom:
            return inputs
        types: list[Any] = [x.aval for x in (*equation.invars, *equation.outvars)]
        if name not in PRIMITIVE_RULES or any(x.dtype.name not in RANKS for x in types):
            return None
        result = PRIMITIVE_RULES[name](*inputs, **equation.params)
        if not isinstance(result, Node):
            return result
        if name == "gather" and result.op == "select" and self._is_always_true(result.inputs[0]):
            return [result.inputs[1]]
        return [result]

    def _is_always_true(self, condition: Node) -> bool:
        """Whether it holds for the traced integer arguments, whatever the float ones are."""
        if any(
            x.op == "unsupported" or (x.is_varying and is_float_dtype(x.dtype))
            for x in sort_topologically([condition])
        ):
            return False
        graph = Graph(tuple(self.recorder.parameters), (condition,))
        return bool(evaluate_floats(graph, self.recorder.inputs)[0].all())

    def _translate_call(
        self, equation: JaxprEqn, body: Jaxpr, operands: list[Variable], scope: Scope
    ) -> list[Variable]:
        if is_library_body(body):
            scope = replace(scope, library_location=current_location.get())
        if equation.primitive.name in CUSTOM_PRIMITIVES:
            self.recorder.has_custom_backward |= scope.library_location is None
            scope = replace(scope, is_custom=True)
        return self._translate_jaxpr(body, operands, scope)

    def _translate_control_flow(
        self, equation: JaxprEqn, operands: list[Variable], scope: Scope
    ) -> list[Variable] | None:
        parameters = equation.params
        match equation.primitive.name:
            case "cond":
                index, *arguments = operands
                branches = [
                    self._translate_jaxpr(x, arguments, scope) for x in parameters["branches"]
                ]
                return [_select_variable(index, x) for x in zip(*branches, strict=True)]
            case "scan" if parameters["length"]:
                return self._unroll_scan(parameters, operands, scope)
            case "while":
                return self._unroll_while(parameters, operands, scope)
            case "custom_linear_solve":
                lengths = parameters["const_lengths"]
                start = lengths.matvec + lengths.vecmat
                arguments = operands[start : start + lengths.solve] + operands[sum(lengths) :]
                scope = replace(scope, is_custom=True)
                return self._translate_jaxpr(parameters["jaxprs"].solve, arguments, scope)
        return None

    def _unroll_scan(
        self, parameters: Mapping[str, Any], operands: list[Variable], scope: Scope
    ) -> list[Variable]:
        constants, carry, sequences = map(list, parameters["ft_in"].update(operands).unpack())
        direction, steps = -1 if parameters["reverse"] else 1, []
        for index in range(parameters["length"])[::direction]:
            items = [_index_variable(x, index) for x in sequences]
            results = self._translate_jaxpr(parameters["jaxpr"], constants + carry + items, scope)
            carry = results[: len(carry)]
            steps.append(results[len(carry) :])
        return carry + list(map(_stack_variables, zip(*steps[::direction], strict=True)))

    def _unroll_while(
        self, parameters: Mapping[str, Any], operands: list[Variable], scope: Scope
    ) -> list[Variable] | None:
        """Each test of the condition becomes a guard. Under `vmap` it is an array: no rule."""
        body_start = parameters["cond_nconsts"]
        carry_start = body_start + parameters["body_nconsts"]
        carry = operands[carry_start:]
        for _ in range(MAX_ITERATION_COUNT):
            (condition,) = self._translate_jaxpr(
                parameters["cond_jaxpr"], operands[:body_start] + carry, scope
            )
            if condition.node.ndim:
                break
            if not self.recorder.concretize_node(condition.node, np.asarray(condition.get_value())):
                return carry
            carry = self._translate_jaxpr(
                parameters["body_jaxpr"], operands[body_start:carry_start] + carry, scope
            )
            for variable in carry:
                variable.get_value()  # Evaluating in order keeps the recursion shallow.
        return None


def _embed_value(value: object, aval: Any) -> Variable:
    dtype = aval.dtype.name
    if dtype not in RANKS:
        return Variable(Node("unsupported", (), {}, aval.shape, dtype), lambda: value)
    array = np.asarray(value, aval.dtype)
    host_array = array.astype(np.float32) if dtype == "bfloat16" else array
    return Variable(embed_constant(host_array, dtype), lambda: make_jax_array(array))


def _select_variable(index: Variable, cases: Sequence[Variable]) -> Variable:
    node = select_case(index.node, *(x.node for x in cases))
    return Variable(node, lambda: cases[int(index.get_value())].get_value())


def _index_variable(sequence: Variable, index: int) -> Variable:
    return Variable(sequence.node[index], lambda: sequence.get_value()[index])


def _stack_variables(parts: Sequence[Variable]) -> Variable:
    node = stack([x.node for x in parts], 0)
    return Variable(node, lambda: jax.numpy.stack([x.get_value() for x in parts]))
