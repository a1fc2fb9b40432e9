import re

import numpy as np

from al_experiments import select
from al_experiments.study.labelling_progress import format_class_counts
from analysis.files.labels import find_classes


def test_cross_validation_tests_only_on_held_out_labels(rng):
    """The model can memorise these random labels, so a leak would give an accuracy near 100%."""
    labels, notes = [*rng.integers(2, size=90), None], []
    select(rng.normal(size=(91, 50)), labels, 1, strategy="margin", note=notes.append)
    accuracy = re.match(r"cross-validated accuracy (\d+)%, on 90 labels", notes[1])[1]
    assert 30 <= int(accuracy) <= 70


def test_class_counts_list_the_largest_and_the_smallest_of_many_classes():
    text = format_class_counts(find_classes(np.repeat(np.arange(1, 31), np.arange(1, 31))))
    listed = text.removeprefix("labels per class: ").split(", ")
    expected = [f"{k} ({k})" for k in range(30, 0, -1)]
    assert listed == [*expected[:10], "...", *expected[-10:]]
