"""A user's function as a term, with what its replacement must preserve."""

import ast
import functools
import keyword
import linecache
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np

from approx.graph.nodes import Guard, Node, RealArray
from approx.interpreters.floats import evaluate_floats
from approx.interpreters.source_code import IMPORTS
from approx.repair.emission import MAX_NAME_LENGTH, Interface, emit_source
from approx.repair.evaluation import lower_terms
from approx.repair.layouts import AxisLayout, UnsupportedError
from approx.repair.lengths import Arrays, LengthAnalysis
from approx.repair.lifting import Lifter
from approx.repair.objective import EVALUATION_ERRORS
from approx.repair.ranges import Ranges, ValueRange
from approx.repair.rewriting import Note
from approx.repair.signatures import SignatureWriter
from approx.repair.terms import Term, list_outputs, list_subterms, make_term, replace_subterms
from approx.tracing.containers import Container
from approx.tracing.trace import OutputIndex, Trace, call_on_copies, trace_function

MAX_NODE_COUNT = 600
RESERVED_NAMES = {*IMPORTS, "abs", "float", "range", "reversed", "sum"}
"""The emitted source uses them."""
VALIDATION_FILES = ("torch/distributions/distribution.py", "torch/distributions/constraints.py")


@dataclass(frozen=True)
class LiftedFormula:
    """`root` computes the function's results, and `body` is the part of it that is repaired.

    Attributes
    ----------
    body
        If the result is a sum or a mean over the batch, the value for each row.
    probe
        The traced input, by parameter name.
    names
        The user's variable for some of the subterms.
    """

    root: Term
    body: Term
    is_rowwise: bool
    probe: dict[str, RealArray]
    ranges: Ranges
    names: dict[Term, str]
    interface: Interface
    container: Container

    def format_source(self, body: Term, notes: Sequence[Note], precision: float) -> str:
        root = replace_subterms(self.root, {self.body: body})
        library, names = self.container.library, self._transfer_names(root)
        return emit_source(root, self.interface, names, notes, library, precision)

    def _transfer_names(self, root: Term) -> dict[Term, str]:
        """A rewritten subterm takes the name of the original one that has its value."""
        terms = [x for x in list_subterms(root) if x.is_array and x.inputs and x.op != "tuple"]
        named = [x for x in self.names if x.is_array and x not in terms]
        graph = lower_terms([*named, *terms], self.probe)
        values = evaluate_floats(graph, list(self.probe.values()))
        names = {x: name for x, name in self.names.items() if x not in named}
        for old, expected in zip(named, values, strict=False):
            for term, actual in zip(terms, values[len(named) :], strict=True):
                if term.shape == old.shape and np.allclose(actual, expected, 1e-9, 0):
                    names.setdefault(term, self.names[old])
                    break
        return names


def lift_function(
    function: Callable[..., object],
    name: str,
    container: Container,
    probe: Arrays,
    domains: Sequence[tuple[ValueRange, bool]],
    docstring: str,
    has_true_gradient: bool = False,
) -> LiftedFormula:
    """`domains` has for each argument its bounds, and whether it holds only zeros and ones.

    With `has_true_gradient`, a custom derivative is known to equal the true one, and is dropped.

    Raises
    ------
    UnsupportedError
        If no source can be written, or if that source might lack a branch of the function.
    """

    def trace_at(arrays: Arrays) -> Trace:
        arguments = list(map(container.convert, arrays))
        call_on_copies(function, arguments)
        return trace_function(function, arguments)

    lengths = LengthAnalysis(trace_at, probe)
    trace, graph = lengths.trace, lengths.trace.graph
    if trace.is_random:
        raise UnsupportedError("fn draws random numbers; expected a deterministic function")
    if trace.has_custom_backward and container.library != "jax":
        raise UnsupportedError("fn has a custom backward pass; expected torch's own")
    if trace.has_custom_backward and not has_true_gradient:
        raise UnsupportedError(
            "fn has a custom derivative; expected gradient=True, and a rule that equals the true "
            "derivative"
        )
    if any(x.requires_grad for x in getattr(function, "parameters", tuple)()):
        raise UnsupportedError("fn has trainable parameters; expected them as arguments")
    if len(graph.nodes) > MAX_NODE_COUNT:
        raise UnsupportedError(
            f"fn has {len(graph.nodes):,} operations; expected at most {MAX_NODE_COUNT}"
        )
    lifters = [
        Lifter(lengths, container.library, reduces_last_axis) for reduces_last_axis in (False, True)
    ]
    general = next(filter(_holds_at_other_ranks, lifters), None)
    lifter = general or lifters[0]
    parameters = list(lifter.parameters.values())
    by_name = {x.attribute: domain for x, domain in zip(parameters, domains, strict=True)}
    masks = frozenset(name for name, (_, is_mask) in by_name.items() if is_mask)
    ranges = Ranges({name: interval for name, (interval, _) in by_name.items()}, masks)
    for guard in graph.guards:
        _require_constant_guard(guard, lifter, ranges)
    outputs = list(map(lifter.lift_array, graph.outputs))
    body = _strip_batch_reduction(
        _pack_outputs(outputs), parameters, set(parameters) - lifter.integers
    )
    for index, node in enumerate(graph.outputs):
        if node.dtype not in (container.dtype, "bool") and "float" in node.dtype:
            outputs[index] = make_term("cast", outputs[index], attribute=node.dtype)
    writer = SignatureWriter(getattr(function, "forward", function))
    signature, preconditions = writer.write_signature(list(by_name))
    preconditions += _list_shape_preconditions(parameters, lengths.fixed_lengths, general is None)
    is_usable = name.isidentifier() and not keyword.iskeyword(name) and name not in RESERVED_NAMES
    name = name if is_usable else "repaired"
    template = _format_structure(trace.structure)
    return LiftedFormula(
        _pack_outputs(outputs),
        body,
        _is_rowwise(body, parameters) and not lengths.fixed_lengths & {*parameters[0].shape[:1]},
        dict(zip(by_name, lengths.arrays, strict=True)),
        ranges,
        _collect_names(
            {node: x.term for node, x in lifter.lifted.items() if isinstance(x, AxisLayout)}
        ),
        Interface(name, signature, docstring, preconditions, template, writer.bindings),
        container,
    )


def _pack_outputs(outputs: Sequence[Term]) -> Term:
    return outputs[0] if len(outputs) == 1 else make_term("tuple", *outputs, shape=())


def _list_shape_preconditions(
    parameters: Sequence[Term], fixed_lengths: set[int], has_fixed_rank: bool
) -> list[tuple[str, str]]:
    required = {f"{x.attribute}.ndim": len(x.shape) for x in parameters if has_fixed_rank}
    for x in parameters:
        axes = enumerate(x.shape, -len(x.shape))
        required |= {f"{x.attribute}.shape[{axis}]": n for axis, n in axes if n in fixed_lengths}
    return [(f"{size} != {n}", f"{size} must be {n}") for size, n in required.items()]


def _holds_at_other_ranks(lifter: Lifter) -> bool:
    """Whether the terms equal the function with a leading axis added or removed, if both run."""
    arrays, outputs = lifter.lengths.arrays, list(map(lifter.lift_array, lifter.graph.outputs))
    names = [x.attribute for x in lifter.parameters.values()]
    higher = [np.stack([x, np.flip(x), x]) for x in arrays]
    lower = [np.asarray(x[0]) if x.ndim else x for x in arrays]
    for reshaped in (higher, lower):
        if (trace := lifter.lengths.try_trace(reshaped)) is None:
            continue
        with suppress(*EVALUATION_ERRORS):
            actual = evaluate_floats(
                lower_terms(outputs, dict(zip(names, reshaped, strict=True))), reshaped
            )
            for x, y in zip(actual, evaluate_floats(trace.graph, trace.inputs), strict=True):
                if x.shape != y.shape or not np.allclose(x, y, 1e-4, 0, equal_nan=True):
                    return False
    return True


def _require_constant_guard(guard: Guard, lifter: Lifter, ranges: Ranges) -> None:
    """Only the traced branch is emitted, and no sampling could show that another is never taken."""
    location, node = guard.source_location, guard.node
    is_label_check = node.op in ("reduce_min", "reduce_max") and "one_hot(" in location.source
    if is_label_check or PurePath(location.file).as_posix().endswith(VALIDATION_FILES):
        return
    with suppress(UnsupportedError):
        low, high = ranges.get_interval(lifter.lift_layout(node).term)
        if low == high and (guard.value == low).all():
            return
    raise UnsupportedError(
        f"{location}: Python code depends here on a value that may change within the domain. "
        "Use `where`, or narrow the domain to one branch"
    )


def _is_rowwise(root: Term, parameters: Sequence[Term]) -> bool:
    """Whether all arguments have the same first axis, and no operation mixes along it."""
    lengths = {x.shape[:1] for x in (*parameters, *list_outputs(root))}
    if len(lengths) > 1 or not (first := lengths.pop()):
        return False
    for term in list_subterms(root):
        if term.op == "size" and term.inputs[0].shape[term.attribute] == first[0]:
            return False
        has_rows = [x for x in term.inputs if x.shape[:1] == first]
        if has_rows and not term.is_elementwise and term.op not in ("size", "tuple"):
            is_along_rows = term.attribute is None or -len(has_rows[0].shape) in term.attribute
            if term.shape[:1] != first or (is_along_rows and term.op != "one_hot"):
                return False
            if term.op == "index" and len(term.attribute) > len(term.shape):
                return False
    return True


def _strip_batch_reduction(root: Term, parameters: Sequence[Term], floats: set[Term]) -> Term:
    term = root
    while term.op in ("mean", "reduce_sum", "negative", "multiply", "divide", "index"):
        if _is_rowwise(term, parameters):
            break
        if len(arrays := [x for x in term.inputs if floats & {*list_subterms(x)}]) != 1:
            break
        (term,) = arrays
    return term if _is_rowwise(term, parameters) else root


def _format_structure(structure: Any) -> str:
    """The result as a template, with a numbered field for each output."""
    if type(structure) is OutputIndex:
        return f"{{{int(structure)}}}"
    if type(structure) in (tuple, list):
        items = "".join(f"{_format_structure(x)}, " for x in structure)
        return f"({items})" if type(structure) is tuple else f"[{items}]"
    if type(structure) is dict and all(type(key) is str for key in structure):
        keys = (repr(key).replace("{", "{{").replace("}", "}}") for key in structure)
        pairs = map("{}: {}".format, keys, map(_format_structure, structure.values()), strict=True)
        return "{{" + ", ".join(pairs) + "}}"
    raise UnsupportedError(
        f"the result has a {type(structure).__name__} in it; expected arrays, alone or in tuples, "
        "lists or dicts"
    )


def _collect_names(lifted: Mapping[Node, Term]) -> dict[Term, str]:
    """An assignment names the last value that its lines compute."""
    find_assignments = functools.cache(_find_assignments)
    last_terms: dict[tuple[str, int, str], Term] = {}
    for node in sorted(lifted, key=lambda x: x.serial):
        file, line, _ = node.source_location
        if assignment := find_assignments(file).get(line):
            last_terms[file, *assignment] = lifted[node]
    return {term: name for (_, _, name), term in last_terms.items() if term.inputs}


def _has_lambda(value: ast.expr | None) -> bool:
    return value is not None and any(isinstance(x, ast.Lambda) for x in ast.walk(value))


def _find_assignments(file: str) -> dict[int, tuple[int, str]]:
    """For each line of a simple assignment in the file, its first line and its variable."""
    by_line: dict[int, tuple[int, str]] = {}
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
            match node:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                    if len(name) <= MAX_NAME_LENGTH and not _has_lambda(value):
                        lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
                        by_line |= dict.fromkeys(lines, (node.lineno, name))
    return by_line
