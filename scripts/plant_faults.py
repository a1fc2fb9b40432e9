"""Show that the tests can fail: plant small faults in a copy of the kernels, one at a time."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
TESTS = ["test_accuracy", "test_properties", "test_expansion", "test_arrays", "test_tensors"]

# File, the text to replace, and its faulty version.
FAULTS = [
    ("coefficients", "2.022093345849315", "2.022093345859315"),
    ("coefficients", "0.6666666666666696", "0.6666666666676696"),
    ("formulas", "alpha * (gain.value - drop)", "alpha * (gain.value + drop)"),
    ("formulas", "(t * t0 + s)", "(s + s)"),
    ("formulas", "FAST_PATH_MAX_TOTALS = 1.0,", "FAST_PATH_MAX_TOTALS = 0.9,"),
    ("formulas", "DOUBLE: 1e30", "DOUBLE: 1e45"),
    ("formulas", "scores.bald * downscale", "scores.bald"),
    ("elementary", "exponent, exponent > 0,", "exponent, exponent > -1,"),
    ("elementary", "(b - aligned + a)", "(upper - aligned)"),
    ("elementary", "b = b.clamp_min(rows.precision.tiny)", "b = b.clamp_min(1e-90)"),
    ("concentration", "where(alpha > self.rest,", "where(alpha > self.total,"),
    ("concentration", "(minimum >= 0)", "(minimum >= -1e-300)"),
    ("concentration", "2.0**-500, 2.0**400", "2.0**-420, 2.0**400"),
    ("lanes", "fraction_bits - 1)", "fraction_bits - 2)"),
    ("lane_rows", "DOUBLE: 16", "DOUBLE: 1024"),
    (
        "lane_rows",
        '">", self._tile.columns, INDEX(CACHED_COLUMN_COUNT)',
        '">", self._tile.columns, INDEX(CACHED_COLUMN_COUNT + 1)',
    ),
    ("single_row", "lanes >= lane", "lanes > lane"),
    ("single_row", '"<", INDICES', '"<=", INDICES'),
    ("expansion", "((j - 2) / (j + 1))", "((j - 2) / (j + 1.0001))"),
    ("expansion", "1.2 / x", "1.1 / x"),
    ("gradients", "t * 1.5", "t * 1.5000001"),
]


def is_caught(module: str, original: str, mutated: str) -> bool:
    with tempfile.TemporaryDirectory() as directory:
        for name in ("approx", "tests"):
            shutil.copytree(
                ROOT / name, Path(directory, name), ignore=shutil.ignore_patterns("*.pyc")
            )
        shutil.copy(ROOT / "pyproject.toml", directory)
        (path,) = (
            path
            for part in ("dirichlet", "backends")
            for path in Path(directory, "approx", part).rglob(f"{module}.py")
        )
        source = path.read_text(encoding="utf-8")
        if original not in source:
            raise LookupError(f"{path.name} no longer holds {original!r}")
        path.write_text(source.replace(original, mutated, 1), encoding="utf-8")
        # The test that regenerates the tables would catch a wrong coefficient too easily.
        command = [sys.executable, "-m", "pytest", "-x", "-k", "not script_generates"]
        tests = [next(Path(directory, "tests").rglob(f"{name}.py")) for name in TESTS]
        return subprocess.run(command + tests, cwd=directory, capture_output=True).returncode == 1


if __name__ == "__main__":
    if is_caught("formulas", "", ""):
        sys.exit("the tests fail even without a fault")
    survivors = 0
    for fault in FAULTS:
        caught = is_caught(*fault)
        survivors += not caught
        print("caught  " if caught else "SURVIVED", fault[0], fault[2].strip(), flush=True)
    sys.exit(survivors)
