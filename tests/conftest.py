import gc
import os

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
lazy import torch

from al_experiments import Dataset
from evibald.cli import GC_THRESHOLD
lazy from tests.tiny_models import save_image_model, save_text_model

# As in the command line: compilers and SymPy allocate millions of objects.
gc.set_threshold(GC_THRESHOLD)

# The first call of a kernel compiles it, so examples have no deadline.
common = {"deadline": None, "database": None, "suppress_health_check": [HealthCheck.too_slow]}
settings.register_profile("quick", max_examples=150, derandomize=True, **common)
settings.register_profile("deep", max_examples=10_000, derandomize=False, **common)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    """Share a kernel cache between this run's processes, apart from the user's cache."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ["EVIBALD_KERNEL_CACHE"] = str(shared / "kernels")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def blobs():
    """Three classes that a small MLP separates well."""
    generator = np.random.default_rng(1)
    labels = np.arange(300) % 3
    inputs = generator.normal(size=(300, 6)) + 3 * np.eye(3, 6)[labels]
    return Dataset.from_arrays(inputs[:200], labels[:200], inputs[200:], labels[200:])


@pytest.fixture(scope="session")
def image_model(tmp_path_factory):
    return save_image_model(tmp_path_factory.mktemp("image-model"))


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("text-model"))


@pytest.fixture
def isolated_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EVIBALD_DATA_DIR", str(tmp_path / "cache"))
