import math

import cv2
import numpy as np
import pytest
import torch
from helpers import scene
from hypothesis import given
from hypothesis import strategies as st

from tssl.temporal import tubes
from tssl.video.flow import FlowMeter, changed
from tssl.video.frames import FLOW_FPS, FLOW_UNIT, thumbnail
from tssl.video.histograms import flow_histograms, frame_histograms, mirrored, speeds

SQUARE = np.s_[..., 11:17, 11:17]  # the cells that the square of `scene` covers around its middle second
BORDER = np.s_[..., :5, :]


def measured(frames, fps):
    """Return the times of the rows, and their flow in thumbnail pixels a second."""
    meter, rows = FlowMeter(), []
    for number, frame in enumerate(frames):
        if meter.wants(number / fps):
            rows += meter.add(number / fps, thumbnail(frame))
    rows += meter.finish(empty=not rows)
    times, flow = map(np.array, zip(*rows, strict=True))
    return times, FLOW_FPS * speeds(torch.from_numpy(flow)).numpy()


def square_speed(frames, fps):
    times, flow = measured(frames, fps)
    return np.median(flow[abs(times - 0.5) < 0.21][SQUARE].mean(0), axis=(1, 2)), flow


@pytest.mark.parametrize("fps", [6, 12, 25, 29.97, 60, 240])
@pytest.mark.parametrize("shape", [(112, 112), (96, 256), (64, 48)])
def test_a_known_speed_is_found_at_any_frame_rate_and_size(fps, shape):
    frames = [cv2.resize(frame, shape[::-1]) for frame in scene(fps, velocity=(20, -10))]
    speed, flow = square_speed(frames, fps)
    np.testing.assert_allclose(speed, (20, -10), rtol=0.25)
    assert np.abs(flow[BORDER]).mean() < 0.5


@pytest.mark.parametrize("pan", [(30, 0), (-15, 15)])
def test_the_camera_s_motion_is_taken_out(pan):
    speed, flow = square_speed(scene(30, velocity=(20, 0), pan=pan), 30)
    np.testing.assert_allclose(speed, np.add((20, 0), pan), atol=8)  # relative to the background
    assert np.abs(flow[BORDER]).mean() < 1


def test_repeated_frames_give_a_steady_speed():
    frames = [frame for frame in scene(5, velocity=(20, 0)) for _ in range(6)]
    times, flow = measured(frames, 30)
    np.testing.assert_allclose(np.median(flow[abs(times - 0.5) < 0.2, 0][SQUARE], axis=(1, 2)), 20, rtol=0.25)


def test_dark_and_noisy_footage_keeps_its_motion_and_gains_little():
    rng = np.random.default_rng(0)

    def darkened(frames):
        return [(0.1 * f + 4 + rng.normal(0, 1, f.shape)).clip(0).astype(np.uint8) for f in frames]

    speed, flow = square_speed(darkened(scene(30, velocity=(30, 0))), 30)
    assert speed[0] > 15
    assert np.abs(flow[BORDER]).mean() < 1
    assert np.abs(measured(darkened(scene(30)), 30)[1]).mean() < 0.5


def test_a_cut_is_not_motion():
    assert not measured([*scene(15, seed=1), *scene(15, seed=2)], 15)[1].any()


@pytest.mark.parametrize("count", [1, 2, 3])
def test_the_shortest_and_blankest_clips_have_a_row(count):
    times, flow = measured([np.zeros((8, 8, 3), np.uint8)] * count, 30)
    assert (len(times), flow.any()) == (1, False)


def test_noise_is_no_change_but_a_small_spot_is():
    rng, still = np.random.default_rng(0), scene(1)[0]
    before, after = ((still + rng.normal(0, 3, still.shape)).clip(0, 255).astype(np.uint8) for _ in range(2))
    assert not changed(before, after)
    after[50:52, 50:52] ^= 128
    assert changed(before, after)


def stored_flow(seed, ticks):
    return torch.from_numpy(np.random.default_rng(seed).integers(-127, 128, (ticks, 2, 28, 28), np.int8))


@given(st.integers(0, 10**6))
def test_histograms_equal_a_plain_loop(seed):
    stored, expected = stored_flow(seed, 1)[..., :4, :4], np.zeros((2, 2, 8))
    for row, column in np.ndindex(4, 4):
        x, y = (value * abs(value) / FLOW_UNIT**2 for value in stored[0, :, row, column].tolist())
        direction, part = divmod(math.atan2(y, x) / (2 * math.pi) * 8, 1)
        vote = math.sqrt(max(0, math.hypot(x, y) - 0.05)) / 4
        expected[row // 2, column // 2, int(direction) % 8] += vote * (1 - part)
        expected[row // 2, column // 2, int(direction + 1) % 8] += vote * part
    np.testing.assert_allclose(flow_histograms(stored)[0], expected, atol=1e-4)


def test_mirroring_a_tube_equals_mirroring_its_flow():
    flow, clips = stored_flow(0, 8), torch.arange(8)[None]
    (own, weights), (other, other_weights) = (
        tubes.moving_tubes(frame_histograms(f), clips) for f in (flow, mirrored(flow))
    )
    np.testing.assert_allclose(weights, other_weights, rtol=1e-4)
    np.testing.assert_allclose(tubes.mirrored_tubes(own), other, atol=0.02)


def test_training_and_the_read_out_see_the_same_tubes():
    flow = torch.zeros(8, 2, 28, 28, dtype=torch.int8)
    flow[..., 12:16, 12:16] = stored_flow(0, 8)[..., :4, :4]
    read = tubes.moving_tubes(frame_histograms(flow), torch.arange(8)[None])[0][0]
    sampled = tubes.sample_tubes(flow.expand(32, -1, -1, -1, -1).contiguous(), np.random.default_rng(0))
    gaps = torch.cdist(sampled.flatten(1), torch.cat([read, tubes.mirrored_tubes(read)]).flatten(1))
    assert (gaps.min(1).values < 0.2).float().mean() > 0.8  # a few are drawn at places that move less


@given(st.integers(1, 200))
def test_the_read_out_covers_every_tick(ticks):
    assert set(tubes.readout_clips(ticks).ravel()) == set(range(ticks))
