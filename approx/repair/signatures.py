"""The signature of a user's function as source, with the imports and constants that it names."""

import ast
import builtins
import inspect
from annotationlib import Format
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from approx.interpreters.source_code import SourceText, tidy_expression
from approx.repair.modules import format_binding, get_definition, get_scope, has_literal_repr


@dataclass
class SignatureWriter:
    """`bindings` collects the statements that its annotations and defaults need."""

    function: Callable[..., object]
    bindings: dict[str, str] = field(default_factory=dict)

    def write_signature(
        self, names: Sequence[str]
    ) -> tuple[inspect.Signature, list[tuple[str, str]]]:
        """Also returns preconditions: parameters outside `names` were traced at their defaults."""
        declared = inspect.Signature()
        with suppress(TypeError, ValueError):
            declared = inspect.signature(self.function, annotation_format=Format.STRING)
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters = [
            self._write_parameter(declared.parameters.get(name, inspect.Parameter(name, kind)))
            for name in names
        ]
        preconditions, is_shifted = [], False
        for name, original in declared.parameters.items():
            if name in names:
                continue
            parameter = self._write_parameter(original)
            if (default := parameter.default) is parameter.empty:
                is_shifted = True
                continue
            parameters.append(
                parameter.replace(kind=parameter.KEYWORD_ONLY) if is_shifted else parameter
            )
            operator = "is not" if original.default is None else "!="
            message = f"this version requires {name}={default}"
            preconditions.append((f"{name} {operator} ({default})", message))
        annotation = self._write_annotation(declared.return_annotation)
        return inspect.Signature(parameters, return_annotation=annotation), preconditions

    def _write_parameter(self, parameter: inspect.Parameter) -> inspect.Parameter:
        default: Any = parameter.empty
        if has_literal_repr(parameter.default):
            default = SourceText(tidy_expression(repr(parameter.default)))
        elif parameter.default is not parameter.empty:
            default = self._write_default(parameter) or default
        annotation = self._write_annotation(parameter.annotation)
        return parameter.replace(default=default, annotation=annotation)

    def _write_default(self, parameter: inspect.Parameter) -> SourceText | None:
        """The user's own expression, if it still gives a single equal value."""
        with suppress(Exception):
            (definition,) = ast.parse(get_definition(self.function)).body
            assert isinstance(definition, ast.FunctionDef)
            args = definition.args
            positional = reversed([*args.posonlyargs, *args.args])
            pairs = [
                *zip(positional, reversed(args.defaults), strict=False),
                *zip(args.kwonlyargs, args.kw_defaults, strict=True),
            ]
            text = next(ast.unparse(x) for arg, x in pairs if x and arg.arg == parameter.name)
            if (bindings := self._list_bindings(text)) is not None:
                namespace: dict[str, Any] = {}
                exec("\n".join(bindings.values()), namespace)
                if eval(text, namespace) == parameter.default:
                    self.bindings |= bindings
                    return SourceText(tidy_expression(text))
        return None

    def _write_annotation(self, text: object) -> object:
        """It is quoted if the source cannot import a name in it, or if it would run a call."""
        if not isinstance(text, str):
            return inspect.Parameter.empty
        with suppress(SyntaxError, ValueError):
            has_call = any(isinstance(x, ast.Call) for x in ast.walk(ast.parse(text, mode="eval")))
            if not has_call and (bindings := self._list_bindings(text)) is not None:
                self.bindings |= bindings
                return SourceText(tidy_expression(text))
        return SourceText(tidy_expression(repr(text)))

    def _list_bindings(self, text: str) -> dict[str, str] | None:
        """None if a name in the expression is neither a constant nor a library's."""
        scope = get_scope(self.function)
        names = {x.id for x in ast.walk(ast.parse(text, mode="eval")) if isinstance(x, ast.Name)}
        bindings = {
            name: format_binding(name, scope[name], is_library_only=True) if name in scope else ""
            for name in names
            if name in scope or not hasattr(builtins, name)
        }
        return bindings if all(bindings.values()) else None
