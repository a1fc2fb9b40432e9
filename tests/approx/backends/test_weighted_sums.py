import pytest
import torch

import approx


def compute_both_routes(logits, labels, **options):
    """A leading axis makes the same rows take the general route."""
    small = approx.evidential_loss(logits, labels, **options)
    assert "WeightedSum" in small.grad_fn.name()
    return small, approx.evidential_loss(logits[None], labels[None], **options)[0]


@pytest.mark.parametrize("kl_weight", [0, 0.3])
@pytest.mark.parametrize("logit", [1.0, 1e12], ids=["ordinary", "recomputed in float64"])
def test_small_batch_loss_equals_the_general_route(logit, kl_weight, rng):
    logits = torch.tensor(rng.normal(0, 4, (40, 5)), dtype=torch.float32)
    logits[3, 2] = logit
    labels, weights = torch.arange(40) % 5, torch.linspace(-1, 2, 40)
    losses = compute_both_routes(logits.requires_grad_(), labels, kl_weight=kl_weight)
    torch.testing.assert_close(*losses, rtol=3e-7, atol=0)
    assert torch.equal(*(torch.autograd.grad(x, logits, weights)[0] for x in losses))


def test_small_batch_loss_has_second_and_batched_derivatives(rng):
    logits = torch.tensor(rng.normal(size=(2, 3)), requires_grad=True)
    derivatives = []
    for loss in compute_both_routes(logits, torch.tensor([2, 0]), kl_weight=0.5):
        weights = torch.eye(2, dtype=torch.float64)
        (batched,) = torch.autograd.grad(
            loss, logits, weights, retain_graph=True, is_grads_batched=True
        )
        (gradient,) = torch.autograd.grad(loss.sum(), logits, create_graph=True)
        derivatives.append((batched, *torch.autograd.grad(gradient.square().sum(), logits)))
    torch.testing.assert_close(*derivatives, rtol=1e-13, atol=0)


def test_small_batch_loss_rejects_an_invalid_label_and_modified_logits():
    logits = torch.ones(1, 2, requires_grad=True).clone()
    with pytest.raises(ValueError, match="label is 2; it must be"):
        approx.evidential_loss(logits, torch.tensor([2]))
    loss = approx.evidential_loss(logits, torch.tensor([1]))
    logits += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
