"""The members that the results of all checks share.

They are assigned and not inherited, since IPython ignores an inherited `_repr_pretty_`.
"""

import math
from collections.abc import Mapping
from typing import Any, Protocol


class Printer(Protocol):
    def text(self, text: str, /) -> None: ...


class HasInputs(Protocol):
    @property
    def inputs(self) -> Mapping[str, Any]: ...


def require_pass(self: object) -> None:
    """Fail a test with the whole report, unless the result is true."""
    __tracebackhide__ = True
    if not self:
        raise AssertionError(str(self))


def print_report(self: object, printer: Printer, _cycle: bool) -> None:
    printer.text(str(self))


def get_first_row(self: HasInputs) -> tuple[float, ...]:
    """The row of the first argument."""
    first = next(iter(self.inputs.values()))
    return tuple(first) if isinstance(first, list) else (first,)


def replace_non_finite(value: object) -> Any:
    if isinstance(value, dict):
        return {key: replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(replace_non_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
