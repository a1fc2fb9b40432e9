"""Record random draws and replay them, since the values for one seed depend on the dtype."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload

from approx.tracing.torch_calls import OperatorCall, list_tensors

aten = torch.ops.aten


class ReplayError(RuntimeError):
    """A rerun cannot use the random draws of the first run."""


class RandomDraw(NamedTuple):
    operator: OpOverload
    values: Tensor


@cache
def _is_seeded(operator: OpOverload) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags


def is_random(call: OperatorCall) -> bool:
    if not _is_seeded(call.operator):
        return False
    # Fused attention and recurrent kernels have the tag even when their dropout is off.
    arguments = call.bind_arguments()
    names = {argument.name for argument in call.operator._schema.arguments} & {
        "dropout",
        "dropout_p",
    }
    is_training = arguments.get("train", arguments.get("training")) is not False
    return is_training and all(arguments.get(name) for name in names)


def record_draw(operator: OpOverload, outputs: object) -> RandomDraw:
    index = 1 if operator is aten.native_dropout.default else 0
    return RandomDraw(operator, list_tensors(outputs)[index].clone())


def replay_draw(draw: RandomDraw | None, call: OperatorCall) -> object:
    """Return the outputs of `call`, with the values of `draw` in place of new ones."""
    operator, args, _ = call
    if draw is None or draw.operator is not operator:
        expected = "no further draw" if draw is None else draw.operator
        raise ReplayError(f"the rerun drew from {operator}; the first run had {expected}")
    outputs = call.execute()
    if operator is aten.native_dropout.default:
        values, probability = args[:2]
        return values * draw.values * (1 / (1 - probability) if probability < 1 else 0), draw.values
    if not isinstance(outputs, Tensor) or "rrelu" in operator.name():
        raise ReplayError(f"{operator} draws inside a fused kernel, which cannot be replayed")
    if outputs.shape != draw.values.shape:
        raise ReplayError(
            f"{operator} drew shape {tuple(outputs.shape)} in the rerun, "
            f"and {tuple(draw.values.shape)} in the first run"
        )
    return outputs.copy_(draw.values)
