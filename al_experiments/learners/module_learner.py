"""Training with a custom module, loss or optimiser: one model at a time, with autograd."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

from al_experiments.learners.interface import LabelledRows, Task
from al_experiments.learners.network_learner import NetworkLearner, get_dropout_rate
from al_experiments.learners.predictions import Positions
from al_experiments.runtime.chunks import map_chunks
from al_experiments.runtime.randomness import Purpose, Streams, shuffle_epochs

CHUNK_ROW_COUNT = 1024
EMBEDDING_METHODS = ("embeddings", "embed")


class ModuleLearner(NetworkLearner):
    def __init__(self, task: Task, inputs: Tensor, seeds: Sequence[int]) -> None:
        super().__init__(task, inputs, seeds)
        self._modules: dict[tuple[int, int], nn.Module] = {}

    def fit(self, labelled: LabelledRows, round_index: int) -> None:
        self.round, labels = round_index, self.scatter_by_row(labelled.rows, labelled.labels)
        for (run, seed), member in itertools.product(enumerate(self.seeds), range(self.members)):
            streams = Streams(seed, round_index, member)
            with streams.seed_globals(Purpose.WEIGHTS, self.inputs.device):
                if not (self.settings.warm_start and (run, member) in self._modules):
                    self._modules[run, member] = build_module(self.task, self.inputs[:2])
                self._train_module(self._modules[run, member], labelled.rows[run], labels, streams)

    def compute_logits(self, run: int, inputs: Tensor) -> Tensor:
        modules = (self._modules[run, member].eval() for member in range(self.members))
        with self._seed_globals(run, Purpose.EVALUATION):
            return torch.stack([_apply_in_chunks(module, self.task, inputs) for module in modules])

    def compute_dropout_logits(self, run: int, inputs: Tensor, block: int | None) -> Tensor:
        module = self._modules[run, 0].eval()
        passes = range(self.settings.dropout_passes)
        if block is None:
            draws = (partial(self._forward_with_shared_masks, run, draw) for draw in passes)
            return torch.stack([_apply_in_chunks(draw, self.task, inputs) for draw in draws])
        for layer in _list_dropout_layers(module):
            layer.train()
        with self._seed_globals(run, Purpose.SCORING_DROPOUT, block):
            return torch.stack([_apply_in_chunks(module, self.task, inputs) for _ in passes])

    def _forward_with_shared_masks(self, run: int, draw: int, inputs: Tensor) -> Tensor:
        module = self._modules[run, 0]
        with self._seed_globals(run, Purpose.SCORING_DROPOUT, draw), ExitStack() as hooks:
            for layer in _list_dropout_layers(module):
                hooks.enter_context(layer.register_forward_hook(_apply_shared_mask))
            return module(inputs)

    def embed(self, run: int, inputs: Tensor) -> Tensor:
        module = self._modules[run, 0].eval()
        # A submodule of such a name is a layer, such as a table of tokens.
        methods = filter(inspect.ismethod, (getattr(module, n, None) for n in EMBEDDING_METHODS))
        embed = next(methods, partial(_capture_last_linear_input, module))
        with self._seed_globals(run, Purpose.EVALUATION):
            embeddings = _apply_in_chunks(embed, self.task, inputs)
        if len(embeddings) != len(inputs):
            raise ValueError(
                f"model must give one embedding per row; got {len(embeddings)} "
                f"embeddings for {len(inputs)} rows"
            )
        return embeddings.reshape(len(inputs), -1)

    def _seed_globals(
        self, run: int, purpose: Purpose, block: int = 0
    ) -> AbstractContextManager[None]:
        return Streams(self.seeds[run], self.round, block).seed_globals(purpose, self.inputs.device)

    def _train_module(
        self, module: nn.Module, rows: Positions, labels: Tensor, streams: Streams
    ) -> None:
        optimizer = build_optimizer(self.task, module.train())

        def backpropagate(batch: Tensor, epoch: int) -> Tensor:
            module.zero_grad()
            loss = self.task.custom.loss or partial(
                self.compute_losses, kl_weight=self.get_kl_weight(epoch)
            )
            mean = loss(
                module(_reshape_inputs(self.task, self.inputs[batch])), labels[batch]
            ).mean()
            mean.backward()
            return mean.detach()

        orders = torch.from_numpy(shuffle_epochs(streams, rows, self.settings.epochs))
        for epoch, order in enumerate(orders.to(self.inputs.device)):
            for batch in order.split(self.settings.batch_size):
                # Some optimisers, such as L-BFGS, evaluate the loss several times a step.
                optimizer.step(partial(backpropagate, batch, epoch))  # type: ignore[arg-type]


def build_module(task: Task, probe: Tensor) -> nn.Module:
    """Build a module, and validate its output on `probe` and its layers for the family."""
    module = (
        task.custom.model(task.sample_shape, task.classes)
        if task.custom.model
        else _build_mlp(task)
    )
    if not isinstance(module, nn.Module):
        raise ValueError(f"the model must return a torch module; got {type(module).__name__}")
    shape = tuple(_apply_in_chunks(module.to(probe.device).eval(), task, probe).shape)
    if shape != (len(probe), task.classes):
        raise ValueError(
            f"the model must give logits of shape (batch, {task.classes}); got {shape}"
        )
    if task.family == "dropout" and not _list_dropout_layers(module):
        raise ValueError(
            "a dropout strategy needs a model with torch.nn.Dropout layers; got a "
            f"{type(module).__name__} with none"
        )
    return module


def build_optimizer(task: Task, module: nn.Module) -> torch.optim.Optimizer:
    if task.custom.optimizer is None:
        return torch.optim.Adam(module.parameters(), task.settings.learning_rate, fused=True)
    optimizer = task.custom.optimizer(list(module.parameters()))
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise ValueError(f"optimizer must return a torch optimiser; got {type(optimizer).__name__}")
    return optimizer


def validate_components(task: Task) -> None:
    """Raise for invalid custom components, before anything is trained or written."""
    for name in task.custom.names:
        if not callable(component := getattr(task.custom, name)) or (
            name == "model" and isinstance(component, nn.Module)
        ):
            raise ValueError(
                f"{name} must be a function (see docs/studies.md); got {type(component).__name__}"
            )
    probe = torch.zeros(2, task.features)
    with Streams(0).seed_globals(Purpose.PROBE, probe.device):
        first, second = build_module(task, probe), build_module(task, probe)
        build_optimizer(task, first)
        logits = torch.zeros(2, task.classes, requires_grad=True)
        loss = task.custom.loss(logits, torch.arange(2)) if task.custom.loss else logits
    if not (isinstance(loss, Tensor) and loss.requires_grad):
        raise ValueError(
            f"loss must return a tensor with a gradient with respect to the logits; got {loss!r}"
        )
    if _list_state_ids(first) & _list_state_ids(second):
        raise ValueError(
            "the model returns the same layers on each call, so one run would start from "
            "another's weights; return a copy.deepcopy of them"
        )


def _reshape_inputs(task: Task, inputs: Tensor) -> Tensor:
    # A copy, since a module may change its input in place.
    return inputs.to(torch.float32, copy=True).view(-1, *task.sample_shape)


def _build_mlp(task: Task) -> nn.Module:
    """Build the built-in model as a module. With no hidden layer, dropout is on the inputs."""
    widths, layers = (task.features, *task.settings.hidden), list[nn.Module]()
    for inputs, outputs in itertools.pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(get_dropout_rate(task))]
    layers = layers or [nn.Dropout(get_dropout_rate(task))]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(widths[-1], task.classes))


@torch.no_grad()
def _apply_in_chunks(function: Callable[[Tensor], Tensor], task: Task, inputs: Tensor) -> Tensor:
    return map_chunks(lambda chunk: function(_reshape_inputs(task, chunk)), inputs, CHUNK_ROW_COUNT)


def _capture_last_linear_input(module: nn.Module, inputs: Tensor) -> Tensor:
    """Return the input of the last linear layer called, whatever the definition order."""
    last: list[Tensor] = []

    def record_input(_layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        last[:] = arguments

    with ExitStack() as hooks:
        for layer in module.modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_pre_hook(record_input))
        module(inputs)
    if not last:
        raise ValueError("the model has no torch.nn.Linear; give it a method `embeddings(inputs)`")
    return last[0]


def _list_state_ids(module: nn.Module) -> set[int]:
    statistics = (buffer for name, buffer in module.named_buffers() if "running_" in name)
    return {id(x) for x in (*(p for p in module.parameters() if p.requires_grad), *statistics)}


def _apply_shared_mask(layer: nn.Module, _arguments: object, values: Tensor) -> Tensor:
    """Apply one mask to all rows. Every kind of dropout is a random scale and shift."""
    layer.train()
    with torch.random.fork_rng([values.device] if values.is_cuda else []):
        shift = layer.forward(torch.zeros_like(values[:1]))
    scale = layer.forward(torch.ones_like(values[:1])) - shift
    layer.eval()
    return values * scale + shift


def _list_dropout_layers(module: nn.Module) -> list[nn.Module]:
    return [layer for layer in module.modules() if isinstance(layer, _DropoutNd)]
