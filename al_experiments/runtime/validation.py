"""Validation of settings, by annotated types that describe their allowed values."""

import re
from collections.abc import Collection
from dataclasses import dataclass, fields
from functools import cache
from typing import Annotated, Any, get_args

import numpy as np
from pydantic import Field, TypeAdapter, ValidationError


def constrain_integer(minimum: int, maximum: int) -> object:
    """Create a bounded integer field. `maximum` is far above real use, and catches typos."""
    allowed = f"an integer from {minimum} to {maximum:,}"
    return Field(strict=True, ge=minimum, le=maximum, description=allowed)


def constrain_real(allowed: str, **limits: Any) -> object:
    return Field(strict=True, allow_inf_nan=False, description=allowed, **limits)


def constrain_choice(names: Collection[str]) -> object:
    pattern = f"^({'|'.join(map(re.escape, names))})$"
    return Field(pattern=pattern, description=f"from {', '.join(names)}")


Positive = Annotated[float, constrain_real("a positive number", gt=0)]
Count = Annotated[int, constrain_integer(1, 10**7)]
Flag = Annotated[bool, Field(strict=True, description="true or false")]
Seed = Annotated[int, constrain_integer(0, 2**32)]

_get_validator: Any = cache(TypeAdapter)


def validate_value(name: str, value: object, annotation: object) -> Any:
    """Validate `value` against `annotation`, whose last description lists the allowed values."""
    try:
        return _get_validator(annotation).validate_python(_convert_to_builtin(value))
    except ValidationError:
        allowed = get_args(annotation)[-1].description
        raise ValueError(f"{name} cannot be {value!r}; choose {allowed}") from None


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"unknown {name} {value!r}; choose from {', '.join(choices)}")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A base class that validates each field against its type."""

    def __post_init__(self) -> None:
        for field in fields(self):
            value = validate_value(field.name, getattr(self, field.name), field.type)
            object.__setattr__(self, field.name, value)


def _convert_to_builtin(value: object) -> object:
    if isinstance(value, list | tuple):
        return tuple(map(_convert_to_builtin, value))
    return value.item() if isinstance(value, np.generic) else value
