"""Calls of torch's operators. These functions run for every operation, where pytrees are slow."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload


def get_dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def list_tensors(tree: object) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    tensors = []
    if isinstance(tree, (tuple, list, dict)):
        for item in tree.values() if isinstance(tree, dict) else tree:
            if isinstance(item, Tensor):
                tensors.append(item)
            elif isinstance(item, (tuple, list, dict)) and item:
                tensors += list_tensors(item)
    return tensors


def map_arguments(
    kind: type | tuple[type, ...], convert: Callable[[Any], Any], tree: object
) -> Any:
    """Return `tree` with `convert` applied to each leaf that is an instance of `kind`."""
    if isinstance(tree, (tuple, list)):
        items = [map_arguments(kind, convert, item) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    if isinstance(tree, dict):
        return {key: map_arguments(kind, convert, item) for key, item in tree.items()}
    return convert(tree) if isinstance(tree, kind) else tree


@functools.cache
def get_operator_name(operator: OpOverload) -> str:
    return operator.overloadpacket.__name__


class OperatorCall(NamedTuple):
    """A call as a dispatch mode receives it. The operator's schema gives the arguments' types."""

    operator: OpOverload
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    @property
    def name(self) -> str:
        """The same for an in-place operator and its functional variant."""
        return get_operator_name(self.operator).removesuffix("_")

    @property
    def tensors(self) -> list[Tensor]:
        return list_tensors((self.args, self.kwargs))

    def execute(self) -> Any:
        return self.operator(*self.args, **self.kwargs)

    def convert_tensors(self, convert: Callable[[Tensor], object]) -> OperatorCall:
        return OperatorCall(self.operator, *map_arguments(Tensor, convert, self[1:]))

    def bind_arguments(self) -> dict[str, Any]:
        names = (argument.name for argument in self.operator._schema.arguments)
        return dict(zip(names, self.args, strict=False)) | dict(self.kwargs)
