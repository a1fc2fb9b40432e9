"""The palette, and the assignment of a distinct colour to each strategy."""

import colorsys
import zlib
from collections.abc import Iterable

import numpy as np
from matplotlib.colors import to_hex, to_rgb

# Okabe and Ito's palette, which readers with any common colour blindness can distinguish.
BLUE, ORANGE, GREEN, PINK, SKY, RED, GOLD = (
    "#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#999933",
)  # fmt: skip
PALETTE = (BLUE, ORANGE, GREEN, PINK, SKY, RED, GOLD)
INDIGO, WINE = "#332288", "#882255"  # From Paul Tol's colour-blind safe palette.
STRATEGY_COLOURS = {
    "evi-bald": BLUE,
    "exact-bald": RED,
    "random": "#222222",
    "entropy": ORANGE,
    "margin": GREEN,
    "dropout-bald": PINK,
    "ensemble-bald": SKY,
    "ensemble-varr": GOLD,
    "dropout-random": "#777777",
    "ensemble-random": "#AAAAAA",
    "badge": "#663300",
    "batch-bald": "#AA4499",
    "margin-coverage": INDIGO,
    "exact-bald-coverage": WINE,
    "coverage": "#44AA99",
    # The logistic strategies take the colours of their neural counterparts.
    "information-gain": BLUE,
    "mutual-information": RED,
    "boundary": GREEN,
}

TINTS = {"-power": ("#FFFFFF", 0.45), "-coverage": ("#000000", 0.4)}
"""A batch method tints its score's colour."""
EXTENDED_PALETTE = (*PALETTE, INDIGO, WINE)
MIN_DISTANCE = 0.3
GOLDEN_RATIO_CONJUGATE = (5**0.5 - 1) / 2


def sort_strategies(strategies: Iterable[str]) -> list[str]:
    present = set(strategies)
    known = [name for name in STRATEGY_COLOURS if name in present]
    return known + sorted(present.difference(known))


def assign_colours(strategies: Iterable[str]) -> dict[str, str]:
    """Give each name its fixed colour, unless that is too similar to another in the figure."""
    colours: dict[str, str] = {}
    for name in sort_strategies(strategies):
        candidates = [
            _get_preferred_colour(name),
            *(_hash_colour(name, attempt) for attempt in range(1, 40)),
        ]
        distances = [
            min((_compute_distance(x, y) for y in colours.values()), default=1) for x in candidates
        ]
        is_built_in = name in STRATEGY_COLOURS and distances[0] > 0
        colours[name] = candidates[
            0 if is_built_in else int(np.minimum(distances, MIN_DISTANCE).argmax())
        ]
    return colours


def _get_preferred_colour(name: str) -> str:
    if name in STRATEGY_COLOURS:
        return STRATEGY_COLOURS[name]
    for suffix, (tint, weight) in TINTS.items():
        if base := STRATEGY_COLOURS.get(name.removesuffix(suffix)):
            red, green, blue = np.average([to_rgb(base), to_rgb(tint)], 0, [1 - weight, weight])
            return to_hex((red, green, blue))
    return _hash_colour(name, 0)


def _hash_colour(name: str, attempt: int) -> str:
    """Try the palette first, then vary hue and lightness, for colour-blind readers."""
    if attempt < len(EXTENDED_PALETTE):
        return EXTENDED_PALETTE[(zlib.crc32(name.encode()) + attempt) % len(EXTENDED_PALETTE)]
    hue = (zlib.crc32(name.encode()) / 2**32 + attempt * GOLDEN_RATIO_CONJUGATE) % 1
    return to_hex(colorsys.hls_to_rgb(hue, (0.42, 0.28, 0.62)[attempt % 3], 0.65))


def _compute_distance(first: str, second: str) -> float:
    return float(np.linalg.norm(np.subtract(to_rgb(first), to_rgb(second))))
