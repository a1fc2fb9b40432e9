import random
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from al_experiments import Protocol, Strategy, pick_batch, pool_alpha, run_study, select
from al_experiments.activeml import EvidentialClassifier
from al_experiments.runtime import torch_state

PROTOCOL = Protocol(("margin",), seeds=1, rounds=1, epochs=3)


@contextmanager
def override_setting(write, value, original):
    write(value)
    try:
        yield
    finally:
        write(original)


def read_global_state():
    settings = torch_state._list_process_settings("cuda", "float32")
    return (
        [item.read() for item in settings],
        torch.get_num_threads(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.get_default_device(),
        torch_state._flushes_subnormals(),
        torch.get_rng_state().numpy().tobytes(),
        random.getstate(),
    )


def run_entry_points(blobs, directory):
    inputs, labels = blobs.train_inputs, np.where(np.arange(200) < 30, blobs.train_labels, np.nan)
    noisy = Strategy("noisy", lambda alpha: torch.rand(len(alpha)))
    custom = {"model": lambda shape, k: nn.Sequential(nn.Linear(6, 99), nn.Linear(99, k))}
    return [
        run_study(blobs, PROTOCOL, out=directory / "a", workers=1, device="cpu").log_loss.tolist(),
        run_study(
            blobs, PROTOCOL, out=directory / "b", strategies=[noisy], device="cpu", **custom
        ).log_loss.tolist(),
        select(inputs, labels, 9, protocol=PROTOCOL).to_numpy().tolist(),
        pick_batch(np.ones(200), 9, features=inputs).tolist(),
        pool_alpha(blobs, PROTOCOL, range(9)).tolist(),
        EvidentialClassifier(PROTOCOL, random_state=0)
        .fit(inputs, labels)
        .predict_freq(inputs)
        .tolist(),
    ]


@pytest.fixture(scope="module")
def default_results(blobs, tmp_path_factory):
    return run_entry_points(blobs, tmp_path_factory.mktemp("default_results"))


@pytest.mark.parametrize(
    "mode",
    [
        partial(override_setting, torch.set_default_dtype, torch.float64, torch.float32),
        partial(override_setting, torch.set_default_dtype, torch.bfloat16, torch.float32),
        partial(override_setting, torch.set_float32_matmul_precision, "medium", "highest"),
        partial(override_setting, torch.set_num_threads, 3, torch.get_num_threads()),
        partial(override_setting, torch.set_flush_denormal, True, False),
        partial(override_setting, torch.manual_seed, 5, 6),
        partial(torch.autocast, "cpu"),
        partial(torch.device, "meta"),
        torch.inference_mode,
        torch.no_grad,
    ],
)
def test_callers_torch_state_is_ignored_and_restored(blobs, tmp_path, default_results, mode):
    with mode():
        before = read_global_state()
        assert run_entry_points(blobs, tmp_path) == default_results
        assert read_global_state() == before


def test_float32_turns_tf32_off_in_convolutions_until_the_last_job_ends():
    settings = torch_state._list_process_settings("cuda", "float32")
    first, second = (torch_state.shared_settings.apply_settings(settings) for _ in range(2))
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"
