from itertools import groupby

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from tssl.metrics.classification import fitted_temperature
from tssl.metrics.timelines import timeline_scores


def runs(timeline):
    position = 0
    for label, frames in groupby(timeline):
        yield label, position, (position := position + len(list(frames)))


def levenshtein(a, b):
    table = np.add.outer(np.arange(len(a) + 1), np.arange(len(b) + 1))
    for i, j in np.ndindex(len(a), len(b)):
        table[i + 1, j + 1] = min(table[i, j + 1] + 1, table[i + 1, j] + 1, table[i, j] + (a[i] != b[j]))
    return table[-1, -1]


def plain_f1(predicted, true, overlap):
    guesses, truths, matched = list(runs(predicted)), list(runs(true)), set()
    for label, start, stop in guesses:
        ious = [
            (c == label) * (min(stop, b) - max(start, a)) / (max(stop, b) - min(start, a))
            for c, a, b in truths
        ]
        if max(ious) >= overlap:
            matched.add(np.argmax(ious))
    precision, recall = len(matched) / len(guesses), len(matched) / len(truths)
    return 200 * precision * recall / (precision + recall) if matched else 0


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2), st.integers(1, 6)), min_size=1, max_size=25))
def test_scores_equal_plain_loops(pieces):
    *labels, lengths = np.transpose(pieces)
    predicted, true = (each.repeat(lengths) for each in labels)
    a, b = ([label for label, *_ in runs(timeline)] for timeline in (predicted, true))
    expected = {
        "accuracy": 100 * np.mean(predicted == true),
        "edit": 100 - 100 * levenshtein(a, b) / max(len(a), len(b)),
    }
    expected |= {f"f1_{k}": plain_f1(predicted, true, k / 100) for k in (10, 25, 50)}
    assert timeline_scores(predicted, true) == pytest.approx(expected)


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("factor", [0.5, 3])
def test_the_temperature_undoes_a_wrong_scale(factor, multi_label):
    rng = np.random.default_rng(0)
    logits = 2 * rng.normal(size=(4000, 4))
    truth = rng.multinomial(1, softmax(logits, axis=1)) > 0
    truth = rng.logistic(size=logits.shape) < logits if multi_label else truth
    assert fitted_temperature(factor * logits, truth, multi_label, 4000) == pytest.approx(factor, rel=0.13)
