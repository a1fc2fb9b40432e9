"""A term as the source of a standalone function."""

import ast
import builtins
import inspect
import keyword
import re
import textwrap
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np

from approx.interpreters.source_code import (
    IMPORTS,
    Library,
    format_imports,
    format_number,
    format_operation,
    tidy_expression,
)
from approx.repair.evaluation import format_term
from approx.repair.modules import format_header
from approx.repair.naming import SUM_OPS, suggest_names
from approx.repair.rewriting import Note
from approx.repair.subroutines import MAX_LINE_LENGTH, SUBROUTINES, format_list, format_subroutine
from approx.repair.terms import (
    REDUCTIONS,
    Term,
    list_outputs,
    list_subterms,
    make_term,
    map_consumers,
)

MAX_EXPRESSION_LENGTH, MAX_NAME_LENGTH = 62, 19
POLYNOMIAL_SOURCE = '''def _evaluate_polynomial(coefficients, x):
    """By Horner's rule. The constant term is first."""
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total'''
MODULE_ALIASES = {"F": "functional", "special": "scipy_special", "np": "numpy"}
"""For a module whose usual name is that of a parameter."""
PARAMETER_PREFIX = "_parameter_"


@dataclass(frozen=True)
class Interface:
    """What the emitted function shares with the user's.

    Attributes
    ----------
    preconditions
        Each a Python condition under which the source would be wrong, and an error message.
    result_template
        The returned expression, with `{0}` and so on for the outputs.
    bindings
        For each name in the signature's annotations and defaults, the statement that defines it.
    """

    name: str
    signature: inspect.Signature
    docstring: str
    preconditions: Sequence[tuple[str, str]]
    result_template: str
    bindings: Mapping[str, str]


@dataclass
class FunctionWriter:
    """A value gets a variable if it is used twice, if the user named it, or to shorten a line."""

    library: Library
    names: Mapping[Term, str]
    notes: Sequence[Note]
    used_names: set[str]
    lines: list[str] = field(default_factory=list)
    expressions: dict[Term, str] = field(default_factory=dict)
    pending_comments: dict[Term, list[str]] = field(default_factory=dict)
    consumers: dict[Term, list[Term]] = field(default_factory=dict)

    def write_body(self, root: Term, result_template: str) -> list[str]:
        outputs = list_outputs(root)
        terms = [x for x in list_subterms(root) if x.op != "tuple"]
        uses = Counter([x for term in terms for x in term.inputs] + list(outputs))
        self.consumers = map_consumers(root)
        self._attach_comments(terms, outputs[0])
        for term in terms:
            self._write_term(term)
            is_trivial = not term.inputs or (term.op == "negative" and not term.inputs[0].inputs)
            if not is_trivial and (uses[term] > 1 or (term in self.names and term not in outputs)):
                self._assign_variable(term)
        result = result_template.format(*(f"({self.expressions[x]})" for x in outputs))
        if len(tidy_expression(result)) > MAX_LINE_LENGTH - len("    return "):
            result = result_template.format(*map(self._assign_variable, outputs))
        for output in outputs:
            self._write_comments(output)
        result = tidy_expression(result)
        is_tuple = isinstance(ast.parse(result, mode="eval").body, ast.Tuple) and len(outputs) > 1
        return [*self.lines, f"    return {result[1:-1] if is_tuple else result}"]

    def _attach_comments(self, terms: Sequence[Term], output: Term) -> None:
        """Each to the first operation that contains all that survives of its rewrite."""
        for comment, introduced in dict(reversed(self.notes)).items():
            introduced_terms = set(list_subterms(introduced))
            surviving = {x for x in terms if x in introduced_terms and x.inputs and x.is_array}
            owners = (x for x in terms if surviving and surviving <= {*list_subterms(x)})
            self.pending_comments.setdefault(next(owners, output), []).insert(0, comment)

    def _write_comments(self, term: Term) -> None:
        for subterm in list_subterms(term):
            for comment in self.pending_comments.pop(subterm, []):
                prefix = "    # "
                self.lines += textwrap.wrap(
                    comment, MAX_LINE_LENGTH, initial_indent=prefix, subsequent_indent=prefix
                )

    def _write_term(self, term: Term) -> None:
        if term.op in ("parameter", "constant"):
            is_parameter = term.op == "parameter"
            self.expressions[term] = (
                _mark_parameter(term.attribute) if is_parameter else format_number(term.attribute)
            )
            return
        if term.op == "array":
            name = self._reserve_name("constants")
            self.lines.append(format_list(name, list(map(Fraction, np.ravel(term.attribute)))))
            array = format_operation("array", [], [], name, self.library)
            self.expressions[term] = array + f".reshape{term.shape}" * (len(term.shape) > 1)
            return
        if term.op == "polynomial":
            name = self._reserve_name("coefficients")
            self.lines.append(format_list(name, term.attribute))
            self.expressions[term] = (
                f"_evaluate_polynomial({name}, {self._assign_variable(term.inputs[0])})"
            )
            return
        for operand in (x for x in term.inputs if x not in self.expressions):
            for subterm in list_subterms(operand):
                if subterm not in self.expressions:
                    self._write_term(subterm)
        if term.op == "one_hot":
            self._assign_variable(term.inputs[0])
        operands = sorted(term.inputs, key=lambda x: -len(self.expressions[x]))
        if term.op in SUM_OPS and term.inputs[0].op in SUM_OPS:
            # A long sum is written with one term on each line.
            operands = [
                x for x in term.inputs[1:] if len(self.expressions[x]) > MAX_EXPRESSION_LENGTH
            ]
        for longest in [None, *operands]:
            if longest is not None and len(self.expressions[longest]) > MAX_NAME_LENGTH // 2:
                self._assign_variable(longest)
            self.expressions[term] = tidy_expression(self._format_expression(term))
            if len(self.expressions[term]) <= MAX_EXPRESSION_LENGTH:
                break

    def _format_expression(self, term: Term) -> str:
        operands = [self.expressions[x] for x in term.inputs]
        if term.op in ("less", "less_equal") and not term.inputs[0].is_array:
            return f"({operands[1]}) {'>' if term.op == 'less' else '>='} ({operands[0]})"
        if term.op in SUM_OPS and (number := term.inputs[1].number) and number < 0:
            return f"({operands[0]}) {'-' if term.op == 'add' else '+'} ({format_number(-number)})"
        if _drops_reduced_axis(term):
            expression, count = re.subn(r", keepdims?=True\)$", ")", operands[0])
            if count:
                return expression
        if term.op == "cast" and term.attribute in IMPORTS:
            term = make_term("cast", *term.inputs, attribute=_mark_parameter(term.attribute))
        return format_term(term, operands, self.library)

    def _reserve_name(self, base: str) -> str:
        self.used_names.add(name := _add_number(base, self.used_names))
        return name

    def _choose_name(self, term: Term) -> str:
        variables = {
            x: text.removeprefix(PARAMETER_PREFIX)
            for x, text in self.expressions.items()
            if text.isidentifier()
        }
        names = list(suggest_names(term, variables, self.consumers))
        used_names = self.used_names | set(self.names.values())
        short = [x for x in names if len(x) <= MAX_NAME_LENGTH] or [names[-1][:MAX_NAME_LENGTH]]
        return _add_number(next((x for x in short if x not in used_names), short[0]), used_names)

    def _assign_variable(self, term: Term) -> str:
        if not (expression := self.expressions[term]).isidentifier():
            name = self.names.get(term)
            if name is None or name in self.used_names:
                name = self._choose_name(term)
            self.used_names.add(name)
            self._write_comments(term)
            self.lines.append(_format_assignment(name, expression))
            self.expressions[term] = name
        return self.expressions[term]


def _mark_parameter(name: str) -> str:
    """A prefix tells it from a module of the same name, until `_import_modules` removes that."""
    return PARAMETER_PREFIX * (name in IMPORTS) + name


def _drops_reduced_axis(term: Term) -> bool:
    """Whether it is `[..., 0]` of a reduction over the last axis, or of its negative."""
    if term.op != "index" or ", ".join(map(str, term.attribute)) != "..., 0":
        return False
    operand = term.inputs[0].inputs[0] if term.inputs[0].op == "negative" else term.inputs[0]
    return operand.op in REDUCTIONS and operand.attribute == (-1,)


def _add_number(base: str, used_names: set[str]) -> str:
    name, number = base, 1
    while name in used_names or keyword.iskeyword(name):
        name = f"{base}_{(number := number + 1)}"
    return name


def _format_assignment(name: str, expression: str) -> str:
    if len(line := f"    {name} = {expression}") <= MAX_LINE_LENGTH:
        return line
    lines, node = list[str](), ast.parse(expression, mode="eval").body
    while len(expression) + 8 > MAX_LINE_LENGTH and isinstance(node, ast.BinOp):
        if not isinstance(node.op, ast.Add | ast.Sub):
            break
        text = ast.unparse(ast.BinOp(ast.Constant(0), node.op, node.right))
        lines.insert(0, tidy_expression(text).removeprefix("0 "))
        node = node.left
    body = (f"        {text}" for text in (tidy_expression(ast.unparse(node)), *lines))
    return "\n".join([f"    {name} = (", *body, "    )"])


def _format_docstring(text: str) -> list[str]:
    escaped = text.replace("\\", "\\\\").replace('"""', r"\"\"\"")
    printable = "".join(x if x.isprintable() or x == "\n" else " " for x in escaped)
    first, *rest = [line.rstrip() for line in printable.splitlines()]
    return [f'    """{first}', *(f"    {line}".rstrip() for line in rest), '    """']


def _format_jit_decorator(signature: inspect.Signature, root: Term) -> str:
    """XLA may reorder arithmetic, so the repair is verified as compiled code."""
    used = {x.attribute for x in list_subterms(root) if x.op == "parameter"}
    static = [name for name, x in signature.parameters.items() if x.default is not x.empty]
    static = [name for name in static if name not in used]
    return f"@jax.jit(static_argnames={tidy_expression(repr(static))})" if static else "@jax.jit"


def emit_source(
    root: Term,
    interface: Interface,
    names: Mapping[Term, str],
    notes: Sequence[Note],
    library: Library,
    precision: float,
) -> str:
    """A module with its imports, the subroutines that `root` calls, and the function."""
    parameters = interface.signature.parameters
    reserved = {*IMPORTS, *MODULE_ALIASES.values(), *parameters, *dir(builtins), interface.name}

    writer = FunctionWriter(library, names, notes, reserved)
    signature = interface.signature.format(
        max_width=MAX_LINE_LENGTH - len(f"def {interface.name}:")
    )
    signature = signature.replace("\n)", ",\n)")
    lines = [f"def {interface.name}{signature}:", *_format_docstring(interface.docstring)]
    if library == "jax":
        lines.insert(0, _format_jit_decorator(interface.signature, root))
    for condition, message in interface.preconditions:
        lines.append(f"    if {tidy_expression(condition)}:")
        lines.append(f"        raise ValueError({tidy_expression(repr(message))})")
    body = writer.write_body(root, interface.result_template)
    ops = dict.fromkeys(x.op for x in list_subterms(root))
    definitions = [format_subroutine(op, library, precision) for op in ops if op in SUBROUTINES]
    definitions += [POLYNOMIAL_SOURCE] * ("polynomial" in ops)
    header = [*interface.bindings.values(), format_imports("\n".join(definitions))]
    header += [IMPORTS["jax"]] * (library == "jax")
    imports, body_text = _import_modules("\n".join(body), interface)
    code = "\n\n\n".join([*definitions, "\n".join([*lines, body_text])])
    statements = "\n".join([*header, *imports]).splitlines()
    return f"{format_header(statements)}\n\n\n{code}\n".lstrip()


def _import_modules(body: str, interface: Interface) -> tuple[list[str], str]:
    """The imports that the body needs, and the body with an alias for each shadowed module."""
    imports = []
    for name, statement in IMPORTS.items():
        if not re.search(rf"(?m)^(?!\s*#).*(?<![\w.]){name}\.", body):
            continue
        is_rebound = interface.bindings.get(name, statement) != statement
        if is_rebound or name in interface.signature.parameters:
            alias = _add_number(
                MODULE_ALIASES.get(name, f"{name}_module"), {*interface.signature.parameters}
            )
            body = re.sub(rf"(?<![\w.]){name}\.", f"{alias}.", body)
            statement = f"{statement.partition(' as ')[0]} as {alias}".replace(
                "numpy as numpy", "numpy"
            )
        imports.append(statement)
    return imports, body.replace(PARAMETER_PREFIX, "")
