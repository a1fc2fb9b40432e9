"""Training the built-in MLP: many at once as a CUDA graph on a GPU, one by one on the CPU."""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from al_experiments.learners.host_mlp import HostMlp
from al_experiments.learners.interface import LabelledRows, Task
from al_experiments.learners.network_learner import NetworkLearner, get_dropout_rate
from al_experiments.learners.stacked_mlp import StackedMlp
from al_experiments.runtime.chunks import map_chunks
from al_experiments.runtime.randomness import DropoutMasks, Purpose, Streams, shuffle_epochs

CHUNK_ROW_COUNTS = {"cpu": 2048, "cuda": 65_536}
"""For predictions: activations stay in cache on the CPU, and launches are few on a GPU."""

# torch allows one capture at a time in a process.
_capture_lock = threading.Lock()


class MlpLearner(NetworkLearner):
    """`stacked` trains every model in one stack, and `graphed` replays epochs as a CUDA graph.

    Both are for GPUs. On the CPU a single model stays in cache, and its result cannot depend on
    which others are trained with it.
    """

    def __init__(
        self,
        task: Task,
        inputs: Tensor,
        seeds: Sequence[int],
        *,
        stacked: bool,
        graphed: bool = False,
    ) -> None:
        super().__init__(task, inputs, seeds)
        self._graphed, self._device, self._dropout_rate = (
            graphed,
            inputs.device,
            get_dropout_rate(task),
        )
        self._models = [
            Streams(seed, 0, member) for seed in seeds for member in range(self.members)
        ]
        self._graph: torch.cuda.CUDAGraph | None = None
        self._per_stack = len(self._models) if stacked else 1
        self._is_trained = False
        widths = [task.features, *self.settings.hidden, task.classes]
        rates = self.settings.learning_rate, self._dropout_rate
        is_host = inputs.is_cpu and inputs.dtype == torch.float32 and not stacked
        stack_type = HostMlp if is_host else StackedMlp
        self.stacks = [
            stack_type(self._per_stack, widths, *rates, inputs.dtype, self._device)
            for _ in range(0, len(self._models), self._per_stack)
        ]

    def fit(self, labelled: LabelledRows, round_index: int) -> None:
        rows = labelled.rows.repeat(self.members, axis=0)
        labels = self.scatter_by_row(labelled.rows, labelled.labels)
        weights = (
            None
            if labelled.weights is None
            else self.scatter_by_row(labelled.rows, labelled.weights)
        )
        for position, stack in enumerate(self.stacks):
            part = slice(position * self._per_stack, (position + 1) * self._per_stack)
            streams = [model._replace(round=round_index) for model in self._models[part]]
            if not (self._is_trained and self.settings.warm_start):
                stack.initialise(
                    [stream.create_torch_rng(Purpose.WEIGHTS, self._device) for stream in streams]
                )
            for optimizer in stack.optimizers:
                optimizer.reset_state()
            self._train_stack(stack, rows[part], streams, labels, weights)
        self.round, self._is_trained = round_index, True

    def compute_logits(self, run: int, inputs: Tensor) -> Tensor:
        models = range(run * self.members, (run + 1) * self.members)
        return torch.cat([self._evaluate_layer(model, inputs, -1) for model in models])

    def embed(self, run: int, inputs: Tensor) -> Tensor:
        return self._evaluate_layer(run * self.members, inputs, -2)[0]

    def compute_dropout_logits(self, run: int, inputs: Tensor, block: int | None) -> Tensor:
        stack, model_slice = self._locate_model(run)
        streams = Streams(self.seeds[run], self.round, block or 0)
        passes = self.settings.dropout_passes
        masks, parts = self._create_masks(streams, Purpose.SCORING_DROPOUT), []

        def draw_masks(rows: int) -> Iterator[list[Tensor]]:
            return ([masks.draw(rows, n) for n in stack.hidden_widths] for _ in range(passes))

        shared = list(draw_masks(1)) if block is None else None
        for chunk in self._split_chunks(inputs):
            hidden, drawn = (
                stack.forward_first_layer(chunk, model_slice),
                shared or draw_masks(chunk.shape[1]),
            )
            parts.append(
                torch.cat([stack.forward_later_layers(hidden, x, model_slice)[-1] for x in drawn])
            )
        return torch.cat(parts, 1)

    def _evaluate_layer(self, model: int, inputs: Tensor, layer: int) -> Tensor:
        stack, model_slice = self._locate_model(model)

        def evaluate_chunk(chunk: Tensor) -> Tensor:
            return stack.forward_later_layers(
                stack.forward_first_layer(chunk[None], model_slice), (), model_slice
            )[layer][0]

        return map_chunks(evaluate_chunk, inputs, CHUNK_ROW_COUNTS[self._device.type])[None]

    def _train_stack(
        self,
        stack: StackedMlp,
        rows: NDArray[np.intp],
        streams: Sequence[Streams],
        labels: Tensor,
        weights: Tensor | None,
    ) -> None:
        epochs, count, size = self.settings.epochs, rows.shape[1], self.settings.batch_size
        orders = [
            shuffle_epochs(stream, labelled, epochs)
            for stream, labelled in zip(streams, rows, strict=True)
        ]
        schedule = torch.from_numpy(np.stack(orders, axis=1)).to(self._device)
        dropout_streams = streams if self._dropout_rate else []
        sources = [
            self._create_masks(stream, Purpose.TRAINING_DROPOUT) for stream in dropout_streams
        ]

        # All that changes between epochs lives in these buffers, so a graph freezes none of it.
        order = torch.empty_like(schedule[0])
        kl_weight = torch.zeros((), dtype=torch.float64, device=self._device)
        masks = torch.empty(
            (len(sources), count, sum(stack.hidden_widths)), dtype=torch.bool, device=self._device
        )

        def compute_gradients(batch: Tensor, targets: Tensor, logits: Tensor) -> Tensor:
            return self.compute_logit_gradients(
                logits, targets, kl_weight, None if weights is None else weights[batch]
            )

        def train_epoch() -> None:
            batches = (part.split(size, 1) for part in (order, labels[order], masks))
            for batch, targets, mask in zip(*batches, strict=True):
                stack.train_step(
                    self.inputs,
                    batch,
                    mask.split(stack.hidden_widths, 2) if len(mask) else (),
                    partial(compute_gradients, batch, targets),
                )

        run_epoch: Callable[[], None] = train_epoch
        for epoch in range(epochs):
            order.copy_(schedule[epoch])
            kl_weight.fill_(self.get_kl_weight(epoch))
            for mask, source in zip(masks, sources, strict=True):
                mask.copy_(source.draw(*mask.shape))
            # Epoch 0 is the warm-up that capture needs, and is real training.
            if self._graphed and epoch == 1:
                run_epoch = self._capture_graph(run_epoch)
            run_epoch()

    def _create_masks(self, streams: Streams, purpose: Purpose) -> DropoutMasks:
        return DropoutMasks(streams, purpose, self._dropout_rate, self._device)

    def _locate_model(self, model: int) -> tuple[StackedMlp, slice]:
        stack, position = divmod(model, self._per_stack)
        return self.stacks[stack], slice(position, position + 1)

    def _split_chunks(self, inputs: Tensor) -> Sequence[Tensor]:
        return inputs[None].split(CHUNK_ROW_COUNTS[self._device.type], 1)

    def _capture_graph(self, function: Callable[[], None]) -> Callable[[], None]:
        """Record the kernels of `function` without running them, and return their replay.

        `torch.cuda.graph` would wait for the whole device, on which other jobs are running.
        """
        graph = torch.cuda.CUDAGraph()
        memory = None if self._graph is None else self._graph.pool()
        with _capture_lock:
            graph.capture_begin(memory, capture_error_mode="thread_local")
            try:
                function()
            finally:
                graph.capture_end()
            self._graph = graph
        return graph.replay
