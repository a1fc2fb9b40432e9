import contextlib
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn

from approx.testing import check_training_step


class StatefulModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4), nn.Dropout())
        self.register_buffer("average", torch.zeros(4))
        self.call_count, self.history = 0, []

    def forward(self, batch):
        self.layers[0].weight.data.clamp_(-0.2, 0.2)
        self.layers[0].bias.data = self.layers[0].bias.data * 0.5
        outputs = self.layers(batch)
        self.average = 0.9 * self.average + 0.1 * outputs.detach().mean(0)
        self.call_count += 1
        self.history.append(outputs)
        self.register_forward_hook(lambda *_: None)
        return outputs * self.call_count


def capture_state(model, tensors, generator):
    tensors = [*tensors, *model.parameters(), *model.buffers(), model.layers[0].weight.grad]
    return {
        "tensors": [
            (id(t), t.data_ptr(), t.tolist(), t.dtype, t.requires_grad, t._version) for t in tensors
        ],
        "gradients": [id(parameter.grad) for parameter in model.parameters()],
        "attributes": (model.call_count, len(model.history), model.training),
        "hooks": (len(model._forward_hooks), len(model.layers[0].weight._backward_hooks)),
        "random": (random.getstate(), str(np.random.get_state())),  # noqa: NPY002
        "torch": (torch.get_rng_state().tolist(), generator.get_state().tolist()),
        "modes": (torch.get_default_dtype(), torch.is_autocast_enabled("cpu")),
    }


@pytest.mark.parametrize(
    ("offset", "interrupted_run", "diagnosis"),
    [(0, None, "correct"), (1e7, None, "unstable"), (0, 0, None), (0, 1, None), (1e7, 5, None)],
)
def test_step_check_restores_all_state(batch, offset, interrupted_run, diagnosis):
    model, generator, total = StatefulModel(), torch.Generator(), torch.zeros(())
    weight, hook_calls, run_indices = model.layers[0].weight, [], itertools.count()
    weight.grad = torch.ones_like(weight)
    weight.register_hook(hook_calls.append)
    weight.register_post_accumulate_grad_hook(hook_calls.append)

    def closure():
        nonlocal total
        model.zero_grad(set_to_none=False)
        model.zero_grad()
        batch.mul_(random.random() + np.random.rand() + torch.rand((), generator=generator))  # noqa: NPY002
        loss = ((model(batch) + offset) - offset).exp().mean()
        total += loss
        model.eval()
        if next(run_indices) == interrupted_run:
            raise KeyboardInterrupt
        return loss

    expected = capture_state(model, [batch, total], generator)
    with contextlib.nullcontext() if diagnosis else pytest.raises(KeyboardInterrupt):
        result = check_training_step(closure, model)
        assert result.diagnosis == diagnosis, str(result)
    assert capture_state(model, [batch, total], generator) == expected
    assert hook_calls == []


def test_step_check_keeps_an_earlier_autograd_graph_usable(batch):
    model = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4))
    loss = model(batch).exp().mean()
    expected = torch.autograd.grad(loss, model[0].weight, retain_graph=True)[0]
    with torch.no_grad():
        check_training_step(lambda: model(batch).exp().mean(), model).require()
    loss.backward()
    assert torch.equal(model[0].weight.grad, expected)


@pytest.mark.parametrize("offset", [0, 1e7])
def test_step_check_restores_a_rebound_batch_and_an_indexed_total(model, batch, offset):
    inputs, totals = {"batch": batch}, torch.zeros(2)

    def closure():
        inputs["batch"] = inputs["batch"].to("cpu").float()
        loss = ((model(inputs["batch"]) + offset) - offset).exp().mean()
        totals[0] += loss
        return loss

    result = check_training_step(closure, model)
    assert result.diagnosis == ("unstable" if offset else "correct"), str(result)
    assert inputs["batch"] is batch
    assert (totals.tolist(), totals.requires_grad) == ([0, 0], False)


def test_step_check_rejects_a_lazy_model_without_initialising_it(batch):
    model = nn.LazyLinear(4)
    with pytest.raises(ValueError, match="lazy parameters"):
        check_training_step(lambda: model(batch).mean(), model)
    assert model.has_uninitialized_params()
