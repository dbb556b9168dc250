import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from timm.data import create_transform

from tssl.video import render
from tssl.video.views import Augmentation, plan_view


def smooth(count, height, width):
    coarse = np.random.default_rng(0).integers(0, 256, (count, 6, 8, 3), np.uint8)
    return np.stack([Image.fromarray(c).resize((width, height), Image.Resampling.BICUBIC) for c in coarse])


@given(st.integers(0, 500), st.integers(1, 20), st.text(max_size=5))
def test_a_frame_s_view_does_not_depend_on_its_chunk(first, count, video):
    everything = Augmentation(frame_colour=True, frame_flip=True)
    whole, part = plan_view(everything, 0, video, 1, 0, 520), plan_view(everything, 0, video, 1, first, count)
    for name, values in vars(part).items():
        np.testing.assert_array_equal(values, getattr(whole, name)[first : first + count])


def test_eq_6_only_the_crop_changes_within_a_clip():
    plans = [plan_view(Augmentation(), 0, str(video), 1, 0, 8) for video in range(400)]
    for plan in plans:
        assert len(np.unique(plan.boxes, axis=0)) == 8
        assert len(np.unique(plan.colours, axis=0)) == len(set(plan.flips)) == 1
    boxes = np.concatenate([plan.boxes for plan in plans])
    assert 0 <= boxes.min() < boxes.max() <= 1
    assert np.prod(boxes[:, 2:] - boxes[:, :2], axis=1).mean() == pytest.approx(0.7 * 0.8, abs=0.02)
    assert np.mean([plan.flips[0] for plan in plans]) == pytest.approx(0.5, abs=0.07)
    assert np.mean([plan.erased.any() for plan in plans]) == pytest.approx(0.25, abs=0.07)
    grey = [np.allclose(plan.colours[0], plan.colours[0][:, :1], atol=1e-4) for plan in plans]
    assert np.mean(grey) == pytest.approx(0.2, abs=0.07)


def test_seed_video_and_view_each_change_the_view():
    keys = [(0, "a", 1), (1, "a", 1), (0, "b", 1), (0, "a", 2)]
    assert len({plan_view(Augmentation(), *key, 0, 1).boxes.tobytes() for key in keys}) == 4


def test_consistent_crops_and_patches():
    full = plan_view(Augmentation(frame_crop=False), 0, "a", 1, 0, 8).boxes
    patch = plan_view(Augmentation(frame_crop=False, patch=1 / 7), 0, "a", 1, 0, 8).boxes
    assert len(np.unique(full, axis=0)) == 1
    np.testing.assert_allclose(7 * (patch[:, 2:] - patch[:, :2]), full[:, 2:] - full[:, :2])


@given(st.integers(20, 150), st.integers(20, 150), st.sampled_from([0.875, 0.9, 1.0]))
def test_the_plain_view_is_timm_s_transform(height, width, fraction):
    frames = smooth(1, height, width)
    timm_s = create_transform(48, crop_pct=fraction, interpolation="bicubic", normalize=False)
    expected = timm_s(Image.fromarray(frames[0])).permute(1, 2, 0).int()
    ours = render.plain_view(torch.from_numpy(frames), 48, fraction, True, "bicubic")[0]
    assert (ours - expected).abs().max() <= 2


@pytest.mark.parametrize("video", "abcdefgh")
def test_an_augmented_view_equals_a_plain_loop(video):
    frames, plan = smooth(3, 60, 80), plan_view(Augmentation(frame_flip=True), 0, video, 1, 0, 3)
    crops = render.augmented_view(torch.from_numpy(frames), plan, 32).numpy()
    for i, frame in enumerate(frames):
        box = np.rint(plan.boxes[i] * [80, 60, 80, 60]).astype(int).tolist()
        pixels = np.asarray(Image.fromarray(frame).crop(box).resize((32, 32), Image.Resampling.BILINEAR))
        pixels = np.clip(pixels @ plan.colours[i, :3] + plan.colours[i, 3], 0, 255)
        left, top, right, bottom = np.rint(32 * plan.erased[i]).astype(int)
        pixels[top:bottom, left:right] = 127
        assert np.abs(crops[i] - (pixels[:, ::-1] if plan.flips[i] else pixels)).max() <= 4


@pytest.mark.parametrize("size", [32, 96])
def test_the_gpu_s_way_of_cropping_agrees_with_the_cpu_s(size):
    frames, boxes = torch.from_numpy(smooth(2, 60, 80)), np.array([[5, 3, 70, 50], [0, 10, 40, 60]])
    difference = render.crop_batched(frames, boxes, size).int() - render.crop_each(frames, boxes, size)
    assert difference.abs().float().mean() < 1
