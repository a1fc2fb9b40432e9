import pytest
import torch
from torch import nn

from approx.testing import check_training_step


def create_step(depth, dtype=torch.bfloat16, transform=lambda outputs: outputs):
    """Each batch normalisation amplifies rounding errors, so `depth` sets the conditioning."""
    blocks = (nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.GELU()) for _ in range(depth))
    model, batch, targets = nn.Sequential(*blocks), torch.randn(16, 32), torch.randn(16, 32)

    def closure():
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            outputs = model(batch).float()
        return (transform(outputs) - targets).square().mean()

    return closure, model


def test_step_check_excuses_ill_conditioning_only_at_the_default_rtol():
    step = create_step(14)
    result = check_training_step(*step)
    assert result.passed
    assert result.rtol < result.gradient_error < 3 * result.sensitivity
    assert "ill-conditioned" in result.notes[0]
    assert check_training_step(*step, rtol=result.rtol).diagnosis == "unstable"


@pytest.mark.parametrize("transform", [torch.clone, lambda outputs: outputs**3])
def test_step_check_is_undecided_if_ill_conditioning_could_hide_a_fault(transform):
    result = check_training_step(*create_step(30, transform=transform))
    assert (result.diagnosis, result.culprits) == ("undecided", ())
    assert result.gradient_error > 0.5


@pytest.mark.parametrize(("dtype", "offset"), [(torch.float32, 100), (torch.bfloat16, 1000)])
def test_step_check_locates_a_fault_in_an_ill_conditioned_network(dtype, offset):
    def round_outputs(outputs):
        return (outputs.bfloat16() + offset) - offset

    result = check_training_step(*create_step(14, dtype, round_outputs))
    assert result.diagnosis == "unstable"
    assert ["offset" in culprit.source for culprit in result.culprits] == [True]
