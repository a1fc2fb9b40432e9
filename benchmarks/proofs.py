"""Proofs of error bounds, and the search for rare violations of a property, beside simpler tools.

Times are processor seconds. Run it as `python -m benchmarks.proofs`.
"""

import math
import time
from collections import deque
from functools import partial
from random import Random

import numpy as np
from flint import arb
from hypothesis import Phase, find, settings
from hypothesis.errors import NoSuchExample
from scipy.special import digamma

from analysis.remainder.root_score import root_bald
from approx import textbook
from approx.testing import Alpha, Reals, alphas, check_property, prove_bound
from benchmarks.timing import print_table

PEER_TIMEOUT, SEED_COUNT = 10.0, 10


def approximate_digamma(x):
    return np.log(x) - 1 / (2 * x) - 1 / (12 * x * x)


def list_proofs():
    yield (
        "ψ(x) within 0.01 of its asymptotic series, on [1, 1e6]",
        partial(prove_bound, approximate_digamma, digamma, inputs=Reals(1, 1e6), atol=0.01),
    )
    for name, formula, rtol in (("T", "taylor_bald", 0.19), ("`root_bald`", root_bald, 0.005)):
        for classes in (2, 3, 10, 100, 1000):
            yield (
                f"{name} within {rtol:.1%} of I, K = {classes:,}",
                partial(
                    prove_bound, formula, "bald", inputs=Alpha(1, 1e6), classes=classes, rtol=rtol
                ),
            )


def bisect_in_arb():
    """The share of [1, 1e6]² on which plain ball arithmetic proves T within 19% of I in time."""
    side = math.log(1e6)
    queue, proved_area = deque([(0.0, 0.0, side)]), 0.0
    deadline = time.process_time() + PEER_TIMEOUT
    while queue and time.process_time() < deadline:
        x, y, width = queue.popleft()
        alpha = [arb(start).exp().union(arb(start + width).exp()) for start in (x, y)]
        total = sum(alpha)
        information = sum(
            a / total * ((a + 1).digamma() - (total + 1).digamma() - (a / total).log())
            for a in alpha
        )
        if abs(1 / (2 * (total + 1)) - information) <= 0.19 * information:
            proved_area += width**2 * (1 if x == y else 2)
        else:
            half = width / 2
            corners = ((x + i * half, y + j * half) for i in (0, 1) for j in (0, 1))
            queue += [(a, b, half) for a, b in corners if a <= b]
    return proved_area / side**2


def is_refuted_by_hypothesis(predicate, seed):
    options = settings(max_examples=100, database=None, phases=[Phase.generate])
    try:
        find(
            alphas(),
            lambda alpha: not predicate(alpha).all(),
            settings=options,
            random=Random(seed),
        )
    except NoSuchExample:
        return False
    return True


def measure_time(call):
    start = time.process_time()
    return call(), time.process_time() - start


def main():
    proofs = list(list_proofs())
    proofs[0][1]()  # Imports are not timed.
    rows = []
    for name, prove in proofs:
        proof, seconds = measure_time(prove)
        low, high = proof.error_bounds
        rows.append(
            [name, proof.status, f"{low:.4g} to {high:.4g}", proof.box_count, f"{seconds:.2g}"]
        )
    print_table(["Bound", "Status", "Largest error", "Boxes", "Seconds"], rows)
    print(f"Bisection in Arb, K = 2, {PEER_TIMEOUT:g} s: {bisect_in_arb():.2%} of the domain")
    properties = {
        "sign": lambda alpha: textbook.bald(alpha) >= 0,
        "monotonicity": lambda alpha: textbook.bald(2 * alpha) <= textbook.bald(alpha),
    }
    for name, predicate in properties.items():
        searches = {
            "check_property": lambda seed, p=predicate: (
                check_property(p, seed=seed).diagnosis == "unstable"
            ),
            "Hypothesis": partial(is_refuted_by_hypothesis, predicate),
        }
        for tool, search in searches.items():
            refutations, seconds = zip(
                *(measure_time(partial(search, x)) for x in range(SEED_COUNT)), strict=True
            )
            count = sum(refutations)
            print(f"{name}, {tool}: {count} of {SEED_COUNT} seeds, {np.mean(seconds):.2g} s")


if __name__ == "__main__":
    main()
