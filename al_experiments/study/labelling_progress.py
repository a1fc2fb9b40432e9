"""Labelling progress: the label count of each class, and a cross-validated accuracy."""

import numpy as np

from al_experiments.acquisition.pool import Pool
from al_experiments.learners.interface import split_prediction_rows
from al_experiments.study.single_model import SingleModel
from analysis.files.labels import UNLABELLED, Classes

FOLD_COUNT, MIN_LABELS, SUFFICIENT_TEST_SIZE, MAX_LISTED_CLASSES = 3, 10, 1000, 20


def format_class_counts(classes: Classes) -> str:
    """List classes by decreasing count. A long list is elided in the middle."""
    counts = np.bincount(classes.codes[classes.codes != UNLABELLED], minlength=len(classes.names))
    names = classes.format_names()
    listed = [f"{names[k]} ({counts[k]:,})" for k in np.argsort(-counts, kind="stable")]
    if len(listed) > MAX_LISTED_CLASSES:
        listed[MAX_LISTED_CLASSES // 2 : -MAX_LISTED_CLASSES // 2] = ["..."]
    return f"labels per class: {', '.join(listed) or 'none yet'}"


def format_accuracy(single_model: SingleModel, pool: Pool) -> str:
    if len(pool.labels) < MIN_LABELS:
        return f"a cross-validated accuracy needs {MIN_LABELS} labels"
    try:
        correct, tested = cross_validate(single_model, pool)
    except ValueError as error:
        # A user's model may fail on fewer labels, and the picks must still be returned.
        return f"the accuracy could not be cross-validated: {error}"
    return (
        f"cross-validated accuracy {correct / tested:.0%}, on {tested:,} labels; picked rows are "
        "harder than average, so this is no estimate for the whole pool"
    )


def cross_validate(single_model: SingleModel, pool: Pool) -> tuple[int, int]:
    """Return the counts of correct and of all predictions on held-out labels."""
    shuffled = np.random.default_rng(0).permutation(len(pool.labels))
    by_class = shuffled[np.argsort(pool.labels[shuffled], kind="stable")]
    inputs, correct, tested = pool.samples.inputs, 0, 0
    for fold in range(FOLD_COUNT):
        held_out = by_class[fold::FOLD_COUNT]
        training = np.delete(np.arange(len(pool.labels)), held_out)
        model = single_model.trainer.fit_model(
            inputs, pool.labelled[training], pool.labels[training], single_model.streams
        )
        blocks = split_prediction_rows(len(held_out), model.draws * model.classes)
        for index, rows in enumerate(held_out[block] for block in blocks):
            prediction = model.predict(inputs[pool.labelled[rows]], index)
            correct += int((prediction.probabilities.argmax(1) == pool.labels[rows]).sum())
        if (tested := tested + len(held_out)) >= SUFFICIENT_TEST_SIZE:
            break
    return correct, tested
