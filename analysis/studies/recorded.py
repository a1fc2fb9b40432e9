"""The recorded results. scripts/record_results.py made them, and lists the commands."""

import atexit
import shutil
import tarfile
import tempfile
from functools import cache
from importlib import resources
from pathlib import Path

RECORDED = "recorded:"
ORIGIN = "Recorded runs, on CIFAR-10 images that went through JPEG"
TITLES = {
    "paper": "CIFAR-10, the paper's protocol",
    "paper-32": "32 labels per round",
    "best": "Tuned learning rate",
    "candidates-128": "128 candidates per round",
    "candidates-500": "500 candidates per round",
    "candidates-5000": "5,000 candidates per round",
    "cnn": "Convolutional network",
    "fashion-mnist": "Fashion-MNIST",
    "features": "Pretrained features",
    "batches": "CIFAR-10",
    "batches-digits": "Digits",
    "batches-fashion-mnist": "Fashion-MNIST",
}
"""The label of each study in figures."""


@cache
def extract_recorded_studies() -> dict[str, Path]:
    """Extract the studies for the lifetime of this process, and return their directories."""
    root = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    archive = resources.files(__package__) / "recorded.tar.xz"
    with archive.open("rb") as stream, tarfile.open(fileobj=stream, mode="r|xz") as tar:
        for member in tar:
            if content := tar.extractfile(member):
                (root / member.name).parent.mkdir(parents=True, exist_ok=True)
                (root / member.name).write_bytes(content.read())
    return {directory.name: directory for directory in sorted(root.iterdir())}
