from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from tssl.cache.streams import Track
from tssl.features import steps as step_features
from tssl.labelling import markov, timeline
from tssl.labelling.timeline import TimelineModel
from tssl.metrics.timelines import timeline_scores


@given(st.integers(0, 1000), st.integers(1, 6))
def test_viterbi_finds_the_best_of_all_paths(seed, length):
    evidence, changes = np.split(np.random.default_rng(seed).normal(size=(length + 3, 3)), [length])
    paths = np.array(list(product(range(3), repeat=length)))
    totals = evidence[np.arange(length), paths].sum(1) + changes[paths[:, :-1], paths[:, 1:]].sum(1)
    assert markov.viterbi(evidence, changes).tolist() == paths[totals.argmax()].tolist()


def test_the_discriminant_equals_scikit_learn_s():
    rng, labels = np.random.default_rng(0), np.arange(300) % 3
    rows = (rng.normal(size=(300, 5)) @ rng.normal(size=(5, 5)) + labels[:, None]).astype(np.float32)
    reference = LinearDiscriminantAnalysis("lsqr", shrinkage=0.5).fit(rows, labels)
    ours = markov.Discriminant(rows, labels, 3, np.zeros((5, 5)))
    np.testing.assert_allclose(2 * ours.weights.T, reference.coef_, rtol=1e-3, atol=1e-4)


def test_sparse_rows_are_interpolated():
    seconds, rows = np.arange(9) / 2, np.random.default_rng(0).normal(size=(9, 1))
    times = step_features.step_times(5.0)
    found = step_features.resampled(Track(rows, seconds), times)
    np.testing.assert_allclose(found[:, 0], np.interp(times, seconds, rows[:, 0]), atol=1e-4)


def recordings(count, seed, noise, pattern):
    """Each class has a direction, and each recording an offset. `pattern` gives classes and their lengths."""
    rng, centres = np.random.default_rng(seed), np.random.default_rng(0).normal(size=(4, 2, 32))
    marks = [np.repeat(*pattern(rng)) for _ in range(count)]
    rows = (
        centres[own] + noise * rng.normal(size=(len(own), 2, 32)) + rng.normal(size=(2, 32)) for own in marks
    )
    return [(0.1 * each).astype(np.float16) for each in rows], marks


def procedure(rng):
    return np.tile([0, 1, 2], 3), rng.integers(8, 30, 9)


def mean_scores(model, steps, marks):
    return np.mean(
        [list(timeline_scores(model(x)[0], y).values()) for x, y in zip(steps, marks, strict=True)], 0
    )


def test_unlabelled_recordings_make_up_for_labels(monkeypatch):
    steps, marks = recordings(12, 1, 8, procedure)
    few = [marks[0], *(np.full_like(own, -1) for own in marks[1:])]
    test = recordings(6, 2, 8, procedure)
    with_others = mean_scores(TimelineModel.train(steps, few, 3, 0), *test)[0]
    monkeypatch.setattr(timeline, "_guessed", lambda steps, marks, *_: marks)
    assert with_others > max(75, 2 + mean_scores(TimelineModel.train(steps, few, 3, 0), *test)[0])


@pytest.mark.parametrize("unlabelled", [0, 6])
def test_a_rare_class_of_half_a_second_is_found(unlabelled):
    def blinks(rng):
        return [0, 3, 0, 1, 0, 3, 1], [rng.integers(60, 90), 2, 70, 80, rng.integers(60, 90), 2, 60]

    steps, marks = recordings(2 + unlabelled, 1, 1.2, blinks)
    model = TimelineModel.train(steps, marks[:2] + [np.full_like(own, -1) for own in marks[2:]], 4, 0)
    steps, marks = recordings(5, 2, 1.2, blinks)
    found, true = np.concatenate([model(own)[0] for own in steps]) == 3, np.concatenate(marks) == 3
    assert found[true].mean() >= 0.8
    assert true[found].mean() >= 0.7


def test_a_long_recording_is_read_in_pieces_that_leave_no_trace(monkeypatch):
    (steps,), _ = recordings(1, 1, 1, procedure)
    model = TimelineModel(timeline.TimelineNetwork(64, 3).eval())
    whole = model(steps)[1]
    monkeypatch.setattr(timeline, "_STEPS_AT_ONCE", 20)
    np.testing.assert_allclose(model(steps)[1], whole, atol=1e-5)
