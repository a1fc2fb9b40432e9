import re
import sys

import numpy as np
import pandas as pd
import pytest

from evibald import cli


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capfd):
    """Run a command in a temporary directory, check its exit status, and return its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run_command(command, expected_status=0):
        status = cli.run_command(command.split())
        captured = capfd.readouterr()
        assert status == expected_status, captured.err
        if status == 2:
            assert re.fullmatch(
                r"(evibald: (note|warning): .*\n)*evibald: error: .*\n", captured.err
            )
        return captured

    return run_command


@pytest.fixture
def trees(tmp_path, rng):
    """The table in trees.csv: 60 rows, of which the first 20 are labelled."""
    u, v = rng.normal(size=(2, 60)).round(3)
    frame = pd.DataFrame({"key": [f"k{row}" for row in range(60)], "u": u, "v": v})
    frame["kind"] = pd.Series(np.where(u > 0, "oak", "elm"))[:20]
    frame.to_csv(tmp_path / "trees.csv", index=False)
    return frame
