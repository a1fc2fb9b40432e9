"""Device selection, the cache directory, and environment metadata for runs."""

import os
import platform
from pathlib import Path

import numba
import numpy as np
import platformdirs
import torch

from analysis.version import __version__


def choose_device(requested: str, *, remote: bool) -> str:
    """Resolve `auto`. A cluster's GPUs are not visible here, so they must be requested."""
    if requested == "auto":
        return "cuda" if torch.cuda.is_available() and not remote else "cpu"
    choices = ["auto", "cpu"]
    if remote or torch.cuda.is_available():
        choices += ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if requested not in choices:
        raise ValueError(f"device {requested!r} is not available; choose from {', '.join(choices)}")
    return requested


def get_cache_directory() -> Path:
    return Path(os.environ.get("EVIBALD_DATA_DIR") or platformdirs.user_cache_dir("evibald"))


def has_bfloat16() -> bool:
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))


def collect_environment(device: str, precision: str) -> dict[str, object]:
    return {
        "versions": {
            "evibald": __version__,
            "python": platform.python_version(),
            **{library.__name__: str(library.__version__) for library in (torch, np, numba)},
        },
        "system": f"{platform.system()} {platform.machine()}",
        "processor": torch.cpu.get_capabilities().get("cpu_name", platform.processor()),
        "cores": os.cpu_count(),
        "gpu": None if device == "cpu" else torch.cuda.get_device_name(device),
        "precision": precision,
    }
