import json
from pathlib import Path

import pytest

SCRIPT = """
import torch

def create_step(offset=0):
    print("loading")
    model, batch = torch.nn.Linear(3, 2), torch.ones(5, 3)
    return lambda: ((model(batch) + offset) - offset).exp().mean(), model

def create_faulty_step():
    return create_step(1e8)

def create_model():
    return torch.nn.Linear(3, 2)
"""


@pytest.fixture(autouse=True)
def write_script(run_cli):
    Path("step.py").write_text(SCRIPT)


def test_check_step_passes_a_healthy_step(run_cli):
    assert "passed at rtol 0.01" in run_cli("check-step step.py:create_step --rtol 0.01").out


def test_check_step_prints_only_json_for_a_faulty_step(run_cli):
    report = json.loads(run_cli("check-step step.py:create_faulty_step --json", 1).out)
    assert [(Path(c["file"]).name, c["line"]) for c in report["culprits"]] == [("step.py", 7)]


def test_check_step_repairs_a_culprit_on_request(run_cli):
    output = run_cli("check-step step.py:create_faulty_step --repair", 1).out
    assert "repaired and verified" in output


def test_check_step_rejects_a_function_that_returns_no_closure(run_cli):
    assert "(closure, model); got Linear" in run_cli("check-step step.py:create_model", 2).err
