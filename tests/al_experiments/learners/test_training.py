from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from al_experiments import Protocol
from al_experiments.acquisition.scores import score_margin, score_sample_bald, score_variation_ratio
from al_experiments.data.scaling import convert_to_tensor, prepare_data
from al_experiments.learners import heads
from al_experiments.learners.adam import Adam
from al_experiments.learners.host_mlp import HostMlp
from al_experiments.learners.interface import CustomComponents, LabelledRows
from al_experiments.learners.mlp_learner import MlpLearner
from al_experiments.learners.network_learner import get_dropout_rate
from al_experiments.runtime.randomness import DropoutMasks, Purpose, Streams, shuffle_epochs
from al_experiments.runtime.torch_state import configure_torch
from approx import HEADS, to_alpha
from approx.dirichlet.losses import LOSSES

# 42 labels in batches of 32 leave a short batch, and the KL weight moves in every epoch.
PROTOCOL = Protocol(hidden=(16, 8), epochs=5, kl_weight=0.5, ensemble_size=2, learning_rate=0.01)
LABELLED = np.arange(84).reshape(2, 42)
FAMILIES = ["evidential", "dropout", "ensemble"]
CPU = torch.device("cpu")


def train_learner(blobs, family, device="cpu", precision="float32", protocol=PROTOCOL, **mode):
    arrays = vars(prepare_data(blobs, 0, precision))
    names = ("pool", "pool_labels", "held_out")
    data = SimpleNamespace(**{name: convert_to_tensor(arrays[name], device) for name in names})
    task = protocol.create_task(family, CustomComponents(), blobs.train_inputs.shape, 3)
    learner = MlpLearner(task, data.pool, [3, 4], **({"stacked": False} | mode))
    learner.fit(LabelledRows(LABELLED, blobs.train_labels[LABELLED]), 0)
    return learner, data


def compute_outputs(learner, data):
    return torch.stack([learner.compute_logits(run, data.held_out) for run in range(2)])


@pytest.mark.parametrize("family", ["evidential", "dropout"])
def test_training_equals_reference_pytorch(blobs, family):
    learner, data = train_learner(blobs, family)
    rate, streams = get_dropout_rate(learner.task), Streams(3)
    generator = streams.create_torch_rng(Purpose.WEIGHTS, CPU)
    layers = nn.ModuleList([nn.Linear(6, 16), nn.Linear(16, 8), nn.Linear(8, 3)])
    for layer in layers:
        for array in (layer.weight.data.T, layer.bias.data):
            bound = layer.in_features**-0.5
            array.copy_(torch.empty(array.shape).uniform_(-bound, bound, generator=generator))

    def forward(x, masks=(1, 1)):
        for layer, mask in zip(layers[:-1], masks, strict=True):
            x = layer(x).relu() * mask
        return layers[-1](x)

    optimizer = torch.optim.Adam(layers.parameters(), PROTOCOL.learning_rate)
    source = DropoutMasks(streams, Purpose.TRAINING_DROPOUT, rate, CPU)
    for epoch, order in enumerate(torch.tensor(shuffle_epochs(streams, LABELLED[0], 5))):
        masks = source.draw(42, 24) / (1 - rate)
        for rows, mask in zip(order.split(32), masks.split(32), strict=True):
            optimizer.zero_grad()
            logits = forward(data.pool[rows], mask.split([16, 8], 1))
            learner.compute_losses(
                logits, data.pool_labels[rows], 0.5 * epoch / 10
            ).mean().backward()
            optimizer.step()
    torch.testing.assert_close(learner.compute_logits(0, data.held_out)[0], forward(data.held_out))


@pytest.mark.parametrize("family", FAMILIES)
def test_gpu_style_training_equals_one_by_one(blobs, family, monkeypatch):
    sequential = compute_outputs(*train_learner(blobs, family))
    monkeypatch.setattr(Adam, "step", Adam.step_with_torch)
    torch.testing.assert_close(
        compute_outputs(*train_learner(blobs, family, stacked=True)), sequential
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_host_mlp_equals_stacked_mlp_bit_for_bit(blobs, family, monkeypatch):
    learner, data = train_learner(blobs, family)
    assert isinstance(learner.stacks[0], HostMlp)
    monkeypatch.delattr(HostMlp, "_forward_batch")
    monkeypatch.delattr(HostMlp, "_backpropagate_layer")
    expected = compute_outputs(*train_learner(blobs, family))
    assert torch.equal(compute_outputs(learner, data), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_a_cuda_graph_equals_eager_training_one_by_one(blobs, family):
    with configure_torch("cuda", "float32"):
        graphed = compute_outputs(
            *train_learner(blobs, family, "cuda", stacked=True, graphed=True)
        ).cpu()
    assert torch.equal(
        graphed, compute_outputs(*train_learner(blobs, family, "cuda", stacked=True)).cpu()
    )
    torch.testing.assert_close(
        graphed, compute_outputs(*train_learner(blobs, family, "cuda")).cpu()
    )


def test_bfloat16_stays_near_float32(blobs):
    learner, data = train_learner(blobs, "evidential", precision="bfloat16")
    exact = compute_outputs(*train_learner(blobs, "evidential"))
    assert 0 < (compute_outputs(learner, data) - exact).norm() < 0.02 * exact.norm()
    optimizer = learner.stacks[0].optimizers[0]
    torch.testing.assert_close(optimizer.working.float(), optimizer.weights, rtol=2**-8, atol=0)


@pytest.mark.parametrize("warm_start", [False, True])
def test_only_a_warm_start_carries_state_between_rounds(blobs, warm_start):
    protocol = Protocol(**{**vars(PROTOCOL), "warm_start": warm_start})
    results = []
    for first in (LABELLED, LABELLED + 50):
        learner, data = train_learner(blobs, "evidential", protocol=protocol)
        learner.fit(LabelledRows(first, blobs.train_labels[first]), 1)
        learner.fit(LabelledRows(LABELLED, blobs.train_labels[LABELLED]), 2)
        results.append(compute_outputs(learner, data))
    assert torch.equal(*results) != warm_start


def test_members_and_passes_differ_but_evaluations_do_not(blobs):
    assert not torch.allclose(*compute_outputs(*train_learner(blobs, "ensemble"))[0])
    learner, data = train_learner(blobs, "dropout")
    before = compute_outputs(learner, data)
    passes = learner.compute_dropout_logits(0, data.held_out[[0, 0]], 0)
    assert len(passes.flatten(0, 1).unique(dim=0)) > 35
    assert torch.equal(compute_outputs(learner, data), before)


def test_dropout_masks_keep_the_expected_fraction():
    kept = DropoutMasks(Streams(0), Purpose.SCORING_DROPOUT, 0.3, CPU).draw(999, 1001)
    assert kept.float().mean() == pytest.approx(0.7, abs=0.002)


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("loss", LOSSES)
def test_extreme_logits_give_finite_losses_and_gradients(blobs, head, loss):
    logits = torch.tensor(
        [[100.0, 0, -100], [-1e4, 1e4, 0], [-1e4, -1e4, -1e4]], requires_grad=True
    )
    protocol = Protocol(head=head, loss=loss, kl_weight=1, epochs=1, hidden=(4,))
    learner, _ = train_learner(blobs, "evidential", protocol=protocol)
    values = learner.compute_losses(logits, torch.tensor([2, 0, 1]), 1.0)
    values.sum().backward()
    assert values.isfinite().all()
    assert logits.grad.square().isfinite().all()


def test_scores_match_hand_computed_values():
    same = torch.tensor([[[0.1, 0.2, 0.7]]], dtype=torch.float64).repeat(5, 1, 1)
    assert score_sample_bald(same).item() == 0
    opposed = torch.eye(3, dtype=torch.float64)[:2, None]
    assert score_sample_bald(opposed).item() == pytest.approx(np.log(2))
    assert score_variation_ratio(torch.eye(3)[[0, 0, 1, 2, 0], None]).item() == pytest.approx(0.4)
    assert score_margin(np.array([[5.0, 1, 4], [8, 1, 1]])).tolist() == pytest.approx([-0.1, -0.7])


def test_identical_draws_score_exactly_zero(rng):
    draws = torch.tensor(rng.dirichlet(np.full(50, 0.1), 2000)).expand(7, -1, -1)
    assert score_sample_bald(draws).unique().tolist() == [0]


@pytest.mark.parametrize("head", HEADS)
def test_logits_are_not_capped_while_alpha_fits_float64(head):
    logits = torch.tensor([[350.0, 320, -400], [-350, -320, -400]])
    assert torch.equal(heads.compute_scoring_alpha(logits, head), to_alpha(logits, head))


@pytest.mark.parametrize(
    ("head", "sign"), [("exp", 1), ("exp+1", 1), ("exp", -1), ("softplus", -1)]
)
def test_rows_beyond_float64_keep_their_probabilities_and_their_order(head, sign):
    logits = sign * torch.tensor([[1e3], [2e3], [1e6]]) + torch.tensor([0.0, -1, -3])
    alpha, expected = heads.compute_scoring_alpha(logits, head), logits.double().softmax(1)
    torch.testing.assert_close(alpha / alpha.sum(1, keepdim=True), expected)
    torch.testing.assert_close(heads.compute_log_alpha(logits, head).softmax(1), expected)
    assert (sign * alpha.sum(1).diff() > 0).all()
