"""Run the forward and the backward pass once, under a dtype policy and without side effects."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.autograd.graph import _engine_run_backward
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from approx.testing.training_step import monitors
from approx.testing.training_step.branches import (
    SELECTOR_INDICES,
    Branch,
    align_branch,
    record_branch,
)
from approx.testing.training_step.locations import SourceLine, locate_call
from approx.testing.training_step.promotion import DtypeRecorder, Float64Promotion, TorchCall
from approx.testing.training_step.random_draws import (
    RandomDraw,
    ReplayError,
    is_random,
    record_draw,
    replay_draw,
)
from approx.testing.training_step.state import UndoLog, preserve_state
from approx.tracing.torch_calls import OperatorCall

type DtypePolicy = Callable[[TorchCall], Any]


@dataclass
class StepOutput:
    """What one run computed. `exceptions` has the descriptions for each monitored line."""

    loss: float = 0.0
    gradients: dict[str, Tensor] = field(default_factory=dict)
    lowest_dtype: torch.dtype = torch.float64
    precision: monitors.PrecisionTracker = field(default_factory=monitors.PrecisionTracker)
    draws: list[RandomDraw] = field(default_factory=list)
    branches: list[Branch] = field(default_factory=list)
    exceptions: dict[SourceLine, dict[str, None]] = field(default_factory=dict)


class CallInterceptor(TorchFunctionMode):
    """Passes each torch call to `policy`. It sees calls before autocast and autograd do."""

    def __init__(self, policy: DtypePolicy, model: torch.nn.Module, undo_log: UndoLog) -> None:
        super().__init__()
        self.policy, self.undo_log = policy, undo_log
        self.module_names = {id(module): name for name, module in model.named_modules()}
        self.calls: list[tuple[int, SourceLine]] = []

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func in (Tensor.backward, torch.autograd.backward):
            raise ValueError("closure called backward(); expected it to return the loss only")
        call = TorchCall(func, args, kwargs or {}, *locate_call(self.module_names))
        for value in (*call.args, *call.kwargs.values()):
            if isinstance(value, torch.Generator):
                self.undo_log.save_generator(value)
        self.calls.append((torch._C._autograd._get_sequence_nr(), call.source_line))
        return self.policy(call)

    def locate_operator(self) -> tuple[SourceLine | None, str]:
        """Return the line that the running operator belongs to, and the name of the pass."""
        node = torch._C._current_autograd_node()
        if node is None:
            return (self.calls[-1][1] if self.calls else None), "forward"
        index = bisect_right(self.calls, node._sequence_nr(), key=itemgetter(0))
        return self.calls[index - 1][1], "backward"


@dataclass(eq=False)
class OperatorInterceptor(TorchDispatchMode):
    """Logs writes, records or replays draws, and applies the monitors, below autograd."""

    calls: CallInterceptor
    output: StepOutput
    replayed_draws: Iterator[RandomDraw] | None
    is_perturbed: bool
    branches: Iterator[Branch]
    branch_rtol: float

    def __post_init__(self) -> None:
        TorchDispatchMode.__init__(self)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """The run is eager, so no operation needs the wrapper that disables the compiler."""
        return False

    def __torch_dispatch__(
        self,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        call = OperatorCall(func, args, kwargs or {})
        with torch._C.DisableTorchFunction():
            self.calls.undo_log.save_written_arguments(call)
            if func in SELECTOR_INDICES:
                call = align_branch(next(self.branches, None), call, self.branch_rtol)
            if not is_random(call):
                result = call.execute()
                self._apply_monitors(call, result)
            elif self.replayed_draws is None:
                result = call.execute()
                self.output.draws.append(record_draw(func, result))
            else:
                result = replay_draw(next(self.replayed_draws, None), call)
            self.calls.undo_log.register_outputs(func, result)
            if isinstance(self.calls.policy, DtypeRecorder):
                self.output.precision.propagate_dtype(call, result)
        return result

    def _apply_monitors(self, call: OperatorCall, result: object) -> None:
        operator, is_reference = call.operator, isinstance(self.calls.policy, Float64Promotion)
        if self.is_perturbed:
            monitors.perturb_output(call, result)
        elif is_reference and (dtype := monitors.find_narrow_dtype(operator, result)):
            raise TypeError(f"{operator} returned {dtype}, in code that cannot be promoted")
        elif is_reference and operator in SELECTOR_INDICES:
            self.output.branches.append(record_branch(call))
        if self.output.exceptions:
            source_line, pass_name = self.calls.locate_operator()
            if source_line in self.output.exceptions:
                for kind in monitors.classify_exceptions(call, result):
                    self.output.exceptions[source_line][f"{kind} in the {pass_name} pass"] = None


@dataclass
class StepRunner:
    """Runs `closure` repeatedly from the same state, and counts the runs."""

    closure: Callable[[], Tensor]
    model: torch.nn.Module
    run_count: int = 0

    @property
    def parameters(self) -> dict[str, Tensor]:
        return {name: p for name, p in self.model.named_parameters() if p.requires_grad}

    def run_step(
        self,
        policy: DtypePolicy,
        draws: Sequence[RandomDraw] | None = None,
        *,
        is_perturbed: bool = False,
        branches: Sequence[Branch] = (),
        branch_rtol: float = 0.0,
        monitored_lines: Collection[SourceLine] = (),
    ) -> StepOutput:
        """Run the step with the recorded `draws`, or record them if `draws` is None."""
        self.run_count += 1
        output = StepOutput(exceptions={line: {} for line in monitored_lines})
        replayed_draws = None if draws is None else iter(draws)
        parameters = self.parameters
        leaves = list(parameters.items())
        if isinstance(policy, Float64Promotion):
            leaves += [(name, policy.get_copy(parameter)) for name, parameter in leaves]
        with (
            preserve_state(self.model) as undo_log,
            torch.enable_grad(),
            torch.compiler.set_stance("force_eager"),
        ):
            for _, wide in policy.parameters if isinstance(policy, Float64Promotion) else ():
                undo_log.save_metadata(wide)
            calls = CallInterceptor(policy, self.model, undo_log)
            operators = OperatorInterceptor(
                calls, output, replayed_draws, is_perturbed, iter(branches), branch_rtol
            )
            with operators, calls:
                loss = self.closure()
            if isinstance(policy, Float64Promotion) and isinstance(loss, Tensor):
                loss = policy.get_copy(loss)
            _validate_loss(loss)
            output.loss, seed = loss.item(), torch.ones_like(loss)
            # `torch.autograd.grad` would suspend `calls`, which custom backward functions and
            # checkpoints need. The graph is retained because a part may belong to the caller.
            with operators, calls:
                gradients = _engine_run_backward(
                    (loss,), (seed,), True, False, tuple(leaf for _, leaf in leaves), True, False
                )
            for (name, _), gradient in zip(leaves, gradients, strict=True):
                if gradient is not None:
                    previous = output.gradients.get(name)
                    dense = gradient.detach().to_dense()
                    output.gradients[name] = dense if previous is None else previous + dense
        output.lowest_dtype = output.precision.get_lowest_dtype([loss, *output.gradients.values()])
        if replayed_draws is not None and (unused := next(replayed_draws, None)):
            raise ReplayError(f"the rerun did not draw from {unused.operator}; the first run did")
        return output


def _validate_loss(loss: object) -> None:
    if not isinstance(loss, Tensor):
        raise TypeError(f"closure returned {type(loss).__name__}; expected the loss, as a tensor")
    if loss.numel() != 1 or not loss.is_floating_point():
        raise ValueError(
            f"closure returned shape {tuple(loss.shape)} and {loss.dtype}; "
            "expected one floating-point value"
        )
    if not loss.requires_grad:
        raise ValueError("closure returned a loss with requires_grad=False; expected True")
