"""Undo the side effects of one run of a training step."""

import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._ops import OpOverload

from approx.tracing.torch_calls import OperatorCall, list_tensors

# The schemas of batch normalisation do not declare that these arguments are written.
RUNNING_STATISTICS = ("running_mean", "running_var")
CONTAINER_TYPES = {list, set, deque, dict, OrderedDict, defaultdict}


@cache
def list_written_arguments(operator: OpOverload) -> tuple[str, ...]:
    return tuple(
        argument.name
        for argument in operator._schema.arguments
        if argument.is_write or argument.name in RUNNING_STATISTICS
    )


@cache
def returns_new_tensors(operator: OpOverload) -> bool:
    return not any(output.alias_info for output in operator._schema.returns)


class UndoLog:
    """Saves each tensor that existed before the run, ahead of the first write to it."""

    def __init__(self, callbacks: ExitStack) -> None:
        self.callbacks = callbacks
        self.new_storages: set[int] = set()
        self.saved_storages: set[int] = set()

    def save_written_arguments(self, call: OperatorCall) -> None:
        if names := list_written_arguments(call.operator):
            arguments = call.bind_arguments()
            for tensor in list_tensors([arguments.get(name) for name in names]):
                self.save_tensor(tensor)

    def register_outputs(self, operator: OpOverload, outputs: object) -> None:
        if returns_new_tensors(operator):
            self.new_storages.update(
                tensor.untyped_storage()._cdata
                for tensor in list_tensors(outputs)
                if tensor.layout == torch.strided
            )

    def save_tensor(self, tensor: Tensor) -> None:
        if tensor.layout != torch.strided:
            return
        storage = tensor.untyped_storage()
        if storage._cdata in self.new_storages:
            return
        if tensor._base is not None:
            self.save_metadata(tensor._base)
        self.save_metadata(tensor)
        if storage._cdata not in self.saved_storages:
            self.saved_storages.add(storage._cdata)
            self.callbacks.callback(_restore_storage, storage, storage.clone())

    def save_metadata(self, tensor: Tensor) -> None:
        if not tensor.is_inference():
            state = (tensor.data, tensor._version, tensor.requires_grad)
            self.callbacks.callback(_restore_metadata, tensor, *state)

    def save_generator(self, generator: torch.Generator) -> None:
        self.callbacks.callback(generator.set_state, generator.get_state())


def _restore_storage(storage: torch.UntypedStorage, saved: torch.UntypedStorage) -> None:
    if storage.nbytes() != saved.nbytes():
        storage.resize_(saved.nbytes())
    storage.copy_(saved)


def _restore_metadata(tensor: Tensor, data: Tensor, version: int, requires_grad: bool) -> None:
    # `total += loss` attaches `total` to the graph of the run.
    if tensor.requires_grad and not requires_grad and not tensor._is_view():
        tensor.detach_()
    if tensor.is_leaf:
        tensor.data = data
        tensor.requires_grad_(requires_grad)
    # A graph that the caller built before the check stays usable.
    torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def _restore_containers(pairs: Iterable[tuple[Any, Any]]) -> None:
    for container, saved in pairs:
        container.clear()
        if saved:
            (container.extend if isinstance(container, list | deque) else container.update)(saved)


def _restore_gradient_state(
    parameter: Tensor, gradient: Tensor | None, hooks: Mapping[str, dict[int, object]]
) -> None:
    parameter.grad = gradient
    for name, saved in hooks.items():
        if (current := getattr(parameter, name)) is not None:
            _restore_containers([(current, saved)])


@contextmanager
def preserve_state(model: torch.nn.Module) -> Iterator[UndoLog]:
    """Restore `model`, the random state and all that the yielded log saves, on exit.

    The parameters' gradient hooks are suspended, since the reference differentiates float64
    copies, which have none.
    """
    with ExitStack() as callbacks:
        undo_log = UndoLog(callbacks)
        tensors = [*model.parameters(), *model.buffers()]
        callbacks.callback(random.setstate, random.getstate())
        callbacks.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        undo_log.save_generator(torch.default_generator)
        for device in {tensor.device for tensor in tensors if tensor.device.type != "cpu"}:
            callbacks.enter_context(torch.random.fork_rng([device], device_type=device.type))
        containers = [
            (value, value.copy() if value else ())
            for module in model.modules()
            for value in (vars(module), *vars(module).values())
            if type(value) in CONTAINER_TYPES
        ]
        callbacks.callback(_restore_containers, containers)
        for parameter in model.parameters():
            hooks = {
                name: dict(getattr(parameter, name) or {})
                for name in ("_backward_hooks", "_post_accumulate_grad_hooks")
            }
            callbacks.callback(_restore_gradient_state, parameter, parameter.grad, hooks)
            undo_log.save_metadata(parameter)
            if parameter._backward_hooks:
                parameter._backward_hooks.clear()
        for buffer in model.buffers():
            undo_log.save_tensor(buffer)
        yield undo_log
