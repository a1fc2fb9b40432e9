import json
import os
import runpy
import subprocess
import sys

import pytest
import torch

from al_experiments import Protocol, run_study
from al_experiments.learners import networks
from al_experiments.study.fingerprints import compute_fingerprint

# A value with no digest would differ from every other, and so pass the tests of changes.
pytestmark = pytest.mark.filterwarnings("error:your code references")

SCRIPT = '''
import argparse, dataclasses, enum, functools, logging, re, threading, typing
import numba, numpy as np, torch
import user_layers
lazy import user_lazy
from torch import nn

ARGUMENTS = argparse.Namespace(rate=0.5, seeds=2)
WEIGHTS, NAMES, LOCK = torch.tensor([1.25]), {"a", "b", "c", "d"}, threading.Lock()
TABLE, LOGGER, PATTERN = {"scale": np.array([3.5])}, logging.getLogger("x"), re.compile("y")

class Mode(enum.Enum):
    FAST = 11

@dataclasses.dataclass
class Config:
    width: int = 12
    layers: list = dataclasses.field(default_factory=list)

class Shape(typing.NamedTuple):
    height: int = 20

@functools.cache
def get_depth():
    return 13

@numba.njit
def scale(x):
    return 14 * x

class Net(nn.Linear):
    """A docstring."""
    @torch.no_grad()
    def embeddings(self, x):
        return x[:, :15]
    @property
    def size(self):
        return 16
    @staticmethod
    def get_bias(*, offset=17):
        return offset

class Decaying(torch.optim.SGD):
    def step(self, closure=None):
        self.param_groups[0]["lr"] *= 0.75
        return super().step(closure)

class Inheriting(torch.optim.Rprop):
    pass

def create_part(captured):
    def part(rate=18):
        """A docstring."""
        from user_local import LIMIT
        class Inner:
            """A docstring."""
        weights = nn.Linear(1, 1).parameters
        return (Net(1, 1), Decaying(weights()), Inheriting(weights()), Config(), Mode.FAST, LOCK,
                get_depth(), scale, WEIGHTS, NAMES, TABLE, LOGGER, PATTERN, ARGUMENTS.rate,
                user_layers.get_width(), user_lazy.VALUE, captured, LIMIT, part, Shape, torch.relu)
    return part

part = create_part(19)
'''
FILES = {
    "script.py": SCRIPT,
    "user_layers.py": "WIDTH, UNUSED = 21, 22\ndef get_width(): return WIDTH",
    "user_local.py": "LIMIT = 23",
    "user_lazy.py": "VALUE = 24",
}


@pytest.fixture
def load_part(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def unload_modules():
        for name in FILES:
            sys.modules.pop(name.removesuffix(".py"), None)

    def load_edited(old="", new=""):
        assert any(old in source for source in FILES.values())
        for name, source in FILES.items():
            (tmp_path / name).write_text(source.replace(old, new))
        unload_modules()
        return runpy.run_path(str(tmp_path / "script.py"))["part"]

    yield load_edited
    unload_modules()


@pytest.mark.parametrize(
    "old", ["0.5", "1.25", '"d"', "3.5", "0.75", *map(str, [*range(11, 22), 23, 24])]
)
def test_fingerprint_changes_with_any_referenced_code_or_value(load_part, old):
    assert compute_fingerprint(load_part()) != compute_fingerprint(load_part(old, "99"))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\nclass Mode", "# A comment.\n" * 300 + "class Mode"),
        ("A docstring.", "Another one."),
        ("seeds=2", "seeds=3"),
        ("22", "99"),
    ],
)
def test_fingerprint_ignores_comments_and_unreferenced_values(load_part, old, new):
    assert compute_fingerprint(load_part()) == compute_fingerprint(load_part(old, new))


def test_fingerprint_is_the_same_after_use_and_in_a_new_process(load_part, tmp_path):
    expected = compute_fingerprint(part := load_part())
    part()
    assert compute_fingerprint(part) == expected
    code = SCRIPT + "from al_experiments.study.fingerprints import compute_fingerprint\n"
    code += "print(compute_fingerprint(part))"
    environment = os.environ | {"PYTHONHASHSEED": "5", "PYTHONPATH": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.strip() == expected


def test_stateless_fingerprint_detects_an_edit_and_ignores_state(load_part):
    expected = compute_fingerprint(part := load_part(), includes_state=False)
    part.__globals__["NAMES"].add("e")
    assert compute_fingerprint(part, includes_state=False) == expected
    assert compute_fingerprint(load_part("21", "99"), includes_state=False) != expected


def test_value_that_cannot_be_inspected_counts_as_changed():
    rates = (rate for rate in (0.1, 0.2))
    with pytest.warns(UserWarning, match="generator"):
        assert compute_fingerprint(lambda: next(rates)) != compute_fingerprint(lambda: next(rates))


@pytest.fixture
def run_small_study(blobs, tmp_path):
    protocol = Protocol(("random",), seeds=1, rounds=0, epochs=1)
    return lambda **options: run_study(
        blobs, protocol, out=tmp_path, device="cpu", workers=1, **options
    )


def update_settings(directory, **settings):
    manifest = json.loads((directory / "study.json").read_text())
    manifest["settings"] |= settings
    (directory / "study.json").write_text(json.dumps(manifest))


@pytest.mark.parametrize("stored_precision", ["float32", "auto"])
def test_resolved_precision_must_match(run_small_study, tmp_path, monkeypatch, stored_precision):
    run_small_study()
    update_settings(tmp_path, precision=stored_precision)
    monkeypatch.setattr(networks.hardware, "has_bfloat16", lambda: True)
    monkeypatch.setattr(networks, "BFLOAT16_FROM_FEATURES", 1)
    with pytest.raises(ValueError, match="precision is 'float32' there and 'bfloat16' here"):
        run_small_study(seeds=2)
    assert len(run_small_study(seeds=2, precision="float32")) == 2


def test_fingerprint_of_an_earlier_release_is_not_resumed(run_small_study, tmp_path):
    run_small_study(optimizer=torch.optim.SGD)
    update_settings(tmp_path, optimizer=[0.1, 0.2, 0.3])
    with pytest.raises(ValueError, match="no digest of its code"):
        run_small_study(optimizer=torch.optim.SGD)
