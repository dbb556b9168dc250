import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tssl import TemporalSettings
from tssl.temporal import samplers
from tssl.temporal.contrast import contrastive_loss
from tssl.temporal.settings import fitting_skips
from tssl.temporal.tasks.ofl import OutOfOrderFrames
from tssl.temporal.tasks.tsp import Skiprates


@given(
    st.lists(st.integers(0, 300), min_size=1, max_size=30),
    st.integers(1, 6),
    st.integers(1, 9),
    st.integers(3, 70),
)
def test_ofl_clips_against_the_definition(extra, stride, nearest, reach):
    farthest = nearest + reach
    task = OutOfOrderFrames(TemporalSettings(stride=stride, min_distance=nearest, max_distance=farthest))
    clips, replaced = task.sample(np.random.default_rng(0), lengths := task.min_frames + np.array(extra))
    for length, clip, wrong in zip(lengths, clips, replaced, strict=True):
        step = max(s for s in range(1, stride + 1) if length - (7 * s + 1) - 2 * (nearest - 1) >= 4)
        (first,) = set((clip - step * np.arange(8))[~wrong])
        last = first + 7 * step
        assert 0 <= min(first, *clip) <= max(last, *clip) < length
        assert len(set(clip)) == 8
        assert wrong.sum() <= 4
        assert all(nearest <= max(first - frame, frame - last) <= farthest for frame in clip[wrong])


@pytest.mark.parametrize("length", [12, 20, 40, 300])
def test_ofl_labels_do_not_depend_on_length_or_position(length):
    _, replaced = OutOfOrderFrames(TemporalSettings(stride=4)).sample(
        np.random.default_rng(0), np.full(20_000, length)
    )
    np.testing.assert_allclose(replaced.mean(0), 0.25, atol=0.012)
    np.testing.assert_allclose(np.bincount(replaced.sum(1)) / 20_000, 0.2, atol=0.012)


@pytest.mark.parametrize("skips", [(1, 4, 8), (1, 2, 4), (2, 4)])
def test_tsp_classes_are_uniform_in_the_shortest_video(skips):
    task = Skiprates(TemporalSettings(skips=skips))
    clips, classes = task.sample(np.random.default_rng(0), np.full(20_000, length := task.min_frames))
    np.testing.assert_array_equal(np.diff(clips), np.array(skips)[classes])
    assert (clips.min(), clips.max()) == (0, length - 1)
    for column in classes.T:
        np.testing.assert_allclose(np.bincount(column) / 20_000, 1 / len(skips), atol=0.015)


@pytest.mark.parametrize(
    ("length", "skips"), [(57, (1, 4, 8)), (56, (1, 2, 4)), (28, (1, 2, 3)), (9, (1, 2))]
)
def test_short_videos_get_a_smaller_skip_set(length, skips):
    assert fitting_skips((1, 4, 8), np.full(5, length)) == skips


@given(st.integers(1, 500))
def test_spread_clips_are_ordered_and_inside(length):
    clips = samplers.spread_clips(np.full(9, length), np.random.default_rng(0).random((9, 8)))
    assert (np.diff(clips) >= 0).all()
    assert 0 <= clips.min() <= clips.max() < length


def test_losses_and_their_gradients_against_plain_loops():
    torch.manual_seed(0)
    settings, outputs = TemporalSettings(skips=(1, 2, 4)), torch.randn(3, 8, 5, requires_grad=True)
    ofl, tsp = OutOfOrderFrames(settings), Skiprates(settings)
    first, second = ofl.output_layer(5), tsp.output_layer(5)
    wrong, classes = torch.rand(3, 8) < 0.3, torch.randint(3, (3, 7))
    chance = [[first(outputs[i, j])[0].sigmoid() for j in range(8)] for i in range(3)]
    equation_1 = [
        -(chance[i][j] if wrong[i, j] else 1 - chance[i][j]).log() for i in range(3) for j in range(8)
    ]
    skip_terms = [
        -second(outputs[i, j + 1] - outputs[i, j]).softmax(0)[classes[i, j]].log()
        for i in range(3)
        for j in range(7)
    ]
    for found, terms in (
        (ofl.loss(first, outputs, wrong), equation_1),
        (tsp.loss(second, outputs, classes), skip_terms),
    ):
        expected = torch.stack(terms).mean()
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(loss, outputs) for loss in (found, expected)))

    def d(u, v):
        return math.exp(torch.cosine_similarity(u, v, dim=0) / 0.2)

    a, b = torch.randn(2, 5, 4)
    terms = [
        -math.log(d(x[i], y[i]) / sum(d(x[i], v) for v in y)) for x, y in ((a, b), (b, a)) for i in range(5)
    ]
    assert contrastive_loss(a, b, 0.2).item() == pytest.approx(np.mean(terms), abs=1e-5)
