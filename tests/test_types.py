import os
import subprocess
import sys
from pathlib import Path

PROGRAM = """
from typing import assert_type
import numpy as np, pandas as pd, torch
import approx
from approx.backends.containers import Reals

assert_type(approx.bald(torch.ones(3), workers=1), torch.Tensor)
assert_type(approx.taylor_bald(pd.DataFrame(), order=4), "pd.Series[float]")
assert_type(approx.remainder([1.0, 2.0]), Reals)
assert_type(approx.decompose(torch.ones(3)).bald, torch.Tensor)
assert_type(approx.to_alpha(torch.ones(3)), torch.Tensor)
# These would be no errors if the configuration made a library's types Any.
number: int = torch.ones(3)  # type: ignore[assignment]
number = pd.DataFrame()  # type: ignore[assignment]
number = np.ones(3)  # type: ignore[assignment]
"""
# Following every import would analyse 2,700 modules.
CONFIGURATION = """
[mypy]
strict = True
follow_imports = skip
[mypy-approx.*,torch,torch._tensor]
follow_imports = silent
"""


def test_result_type_matches_the_input_type(tmp_path):
    (script := tmp_path / "script.py").write_text(PROGRAM)
    (configuration := tmp_path / "mypy.ini").write_text(CONFIGURATION)
    options = ["--config-file", configuration, "--cache-dir", os.devnull]
    command = [sys.executable, "-m", "mypy", *options, script]
    root = Path(__file__).parents[1]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
