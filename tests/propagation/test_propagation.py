import json
import math
import shutil

import cv2
import numpy as np
import pytest
import scipy.io
import timm
import torch
import torch.nn.functional as F
from helpers import MODELS, command, save_encoder
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import tssl
from tssl import TsslError
from tssl.encoders.image import load_encoder
from tssl.encoders.patches import PatchEncoder
from tssl.metrics import propagation as metrics
from tssl.propagation import pose
from tssl.propagation.masks import PALETTE, _protocol_readout, _refined_readout, input_shape, read_mask
from tssl.propagation.nearest import Propagator
from tssl.video.writer import write_video


def dense(tokens, first, radius):
    """Follow the protocol with one full affinity matrix for each frame."""
    _, rows, columns, _ = tokens.shape
    tokens, labels = F.normalize(tokens, dim=-1).flatten(1, 2), [first.flatten(0, 1)]
    cells = torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).double()
    near = torch.cdist(cells, cells, math.inf) <= radius
    for now in range(1, len(tokens)):
        context = [0, *range(max(1, now - 7), now)]
        affinity = torch.cat([torch.exp(tokens[c] @ tokens[now].T / 0.1) * near for c in context])
        affinity[affinity < affinity.topk(min(5, len(affinity)), dim=0)[0][-1]] = 0
        labels.append((affinity / affinity.sum(0)).T @ torch.cat([labels[c] for c in context]))
    return torch.stack(labels[1:]).unflatten(1, (rows, columns))


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 4), st.integers(0, 99))
def test_propagation_equals_the_dense_rule(rows, columns, radius, seed):
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randn(11, rows, columns, 6, generator=generator).double()
    first = torch.randn(rows, columns, 3, generator=generator).double()
    propagator = Propagator(tokens[0], first, radius)
    torch.testing.assert_close(
        torch.stack([propagator.step(t) for t in tokens[1:]]), dense(tokens, first, radius)
    )


def test_patch_tokens_are_timm_s(encoder):
    frames, loaded = torch.randint(256, (1, 32, 32, 3), dtype=torch.uint8), load_encoder(encoder)
    model = timm.create_model(f"local-dir:{encoder}", pretrained=True).eval()
    expected = model.forward_features(loaded.normalised(frames))[:, 1:].unflatten(1, (4, 4))
    torch.testing.assert_close(PatchEncoder(loaded, 32, 32)(frames), expected, atol=1e-4, rtol=0)
    assert input_shape(480, 854, 480, 16) == (480, 832)
    assert input_shape(854, 480, 480, 16) == (832, 480)


@given(st.integers(0, 99))
def test_f_equals_the_dilation_of_boundary_maps(seed):
    rng = np.random.default_rng(seed)
    found, true = (np.kron(rng.random((20, 30)) < 0.3, np.ones((9, 9))) > 0 for _ in range(2))
    found = np.roll(found, seed % 7, axis=1)

    def edges(mask):
        east, south, both = (np.zeros_like(mask) for _ in range(3))
        east[:, :-1], south[:-1], both[:-1, :-1] = mask[:, 1:], mask[1:], mask[1:, 1:]
        edge = (mask ^ east) | (mask ^ south) | (mask ^ both)
        edge[-1], edge[:, -1], edge[-1, -1] = (mask ^ east)[-1], (mask ^ south)[:, -1], False
        return edge

    disk = (np.hypot(*np.mgrid[-3:4, -3:4]) <= 3).astype("u1")  # 0.008 x 324.5, rounded up
    p, r = (
        cv2.dilate(edges(b).astype("u1"), disk)[edges(a)].mean() for a, b in ((found, true), (true, found))
    )
    assert metrics.boundary_similarity(found, true) == pytest.approx(2 * p * r / (p + r))


def test_j_and_pck_on_cases_worked_by_hand():
    a, none = np.array([[True, True, False]]), np.zeros((1, 3), bool)
    assert [metrics.region_similarity(*pair) for pair in ((a, a[:, ::-1]), (none, none))] == [1 / 3, 1]
    assert [metrics.boundary_similarity(none, other) for other in (a, none)] == [0, 1]
    true = np.array([[[0, 0], [30, 40]]] * 2, float)  # the unit is 0.6 x 50 = 30
    found = true + np.array([[[3, 0], [0, 10]], [[0, 5], [np.nan, np.nan]]])
    errors = metrics.joint_errors(found, true, box_of_all=True)
    assert list(metrics.pck(errors).values()) == [25, 50, 50, 100, 100]
    assert list(metrics.pck(errors, count_lost=True).values()) == [25, 50, 50, 75, 75]


def test_the_protocol_s_box_leaves_out_a_lost_joint():
    true = np.array([[[0, 0], [30, 40], [300, 400]]], float)
    found = true + np.array([[3, 0], [0, 6], [np.nan, np.nan]])
    np.testing.assert_allclose(metrics.joint_errors(found, true), [[0.1, 0.2, np.nan]])


def test_heat_maps_give_their_joints_back_and_lose_those_outside():
    joints = np.array([[100.0, 60.0], [7.5, 233.5], [-90, 0]])
    found = pose.positions(pose.heat_maps(joints, (240, 320), 20, 20), (240, 320))
    np.testing.assert_allclose(found[:2], joints[:2], atol=3)
    assert np.isnan(found[2]).all()


def scene(frames=6):
    """Return frames and masks of a red and a green square that move by a patch in each frame."""
    masks = np.zeros((frames, 64, 96), np.uint8)
    for number, mask in enumerate(masks):
        mask[8:24, 8 * number : 8 * number + 16], mask[40:56, 72 - 8 * number : 88 - 8 * number] = 1, 2
    return np.array([[0, 0, 90], [255, 0, 0], [0, 255, 0]], np.uint8)[masks], masks


def save_mask(path, mask):
    image = Image.fromarray(mask)
    image.putpalette(PALETTE.tobytes())
    image.save(path)


@pytest.fixture(scope="module")
def davis(tmp_path_factory):
    root = tmp_path_factory.mktemp("davis")
    for folder in ("ImageSets/2017", "JPEGImages/480p/two", "Annotations/480p/two"):
        (root / folder).mkdir(parents=True)
    (root / "ImageSets/2017/val.txt").write_text("two\n")
    for number, (pixels, mask) in enumerate(zip(*scene(), strict=True)):
        Image.fromarray(pixels).save(root / f"JPEGImages/480p/two/{number:05}.jpg", quality=98, subsampling=0)
        mask = mask * (number < 5)  # a wrong last frame, which must not count
        mask[:, 92:] = 255
        save_mask(root / f"Annotations/480p/two/{number:05}.png", mask)
    return root


@pytest.mark.parametrize("options", [(), ("--refine",)])
def test_two_objects_are_followed_and_stored_for_the_toolkit(tmp_path, davis, encoder, capsys, options):
    arguments = "propagate", "masks", davis, "--out", tmp_path, "--encoder", encoder, "--size", 64, *options
    scores = json.loads(command(capsys, *arguments, "--json").out)
    assert scores["j"] > 85
    assert list(scores["sequences"]["two"]) == ["1", "2"]
    stored = Image.open(tmp_path / "two/00003.png")
    assert (stored.mode, stored.getpalette()[:12]) == ("P", [0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0])
    assert len(list(tssl.read_frames(tmp_path / "two.mp4"))) == 6
    written = (tmp_path / "two.mp4").stat().st_mtime_ns
    assert f"J&F {scores['jf']:.1f}" in command(capsys, *arguments).out
    assert (tmp_path / "two.mp4").stat().st_mtime_ns == written


def test_refining_shrinks_no_small_object():
    labels, pixels = torch.zeros(12, 12, 3), np.zeros((192, 192, 3), np.uint8)
    labels[2, 2, 1] = labels[6:10, 6:10, 2] = 1
    labels[..., 0] = 1 - labels.sum(2)
    plain, refined = (
        read(labels, (192, 192), pixels).long().flatten().bincount()
        for read in (_protocol_readout, _refined_readout)
    )
    np.testing.assert_allclose(refined, plain, rtol=0.05)


@pytest.mark.parametrize("kind", MODELS)
def test_any_encoder_follows_a_mask_through_a_user_s_video(tmp_path, kind):
    frames, masks = scene(3)
    write_video(tmp_path / "my clip.mp4", frames)
    Image.fromarray(255 * (masks[0] == 1).astype("u1")).save(tmp_path / "mask.png")
    encoder = save_encoder(tmp_path / "encoder", *MODELS[kind][:2])
    options = {"encoder": encoder, "size": 64, "precision": "fp32"}
    result = tssl.propagate_masks(
        tmp_path / "my clip.mp4", tmp_path / "out", first=tmp_path / "mask.png", **options
    )
    assert result["jf"] is None
    np.testing.assert_array_equal(read_mask(tmp_path / "out/my clip/00000.png"), masks[0] == 1)
    assert read_mask(tmp_path / "out/my clip/00002.png").shape == (64, 96)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (np.ones((10, 10), "u1"), "10 x 10 and the frames are 96 x 64"),
        (np.zeros((64, 96), "u1"), "marks 0 objects"),
        (np.tile(np.arange(96, dtype="u1"), (64, 1)), "96 colours"),
    ],
)
def test_a_bad_first_mask_is_named(tmp_path, davis, encoder, mask, message):
    Image.fromarray(mask).save(first := tmp_path / "mask.png")
    with pytest.raises(TsslError, match=rf"mask\.png.*{message}"):
        tssl.propagate_masks(davis / "JPEGImages/480p/two", tmp_path / "out", first=first, encoder=encoder)


def test_joints_are_followed_in_jhmdb_s_layout_and_in_a_user_s_video(tmp_path, encoder, capsys):
    write_video(video := tmp_path / "videos/run/a.avi", scene()[0])
    true = np.array([[[7.5 + 8 * n, 15.5]] * 8 + [[79.5 - 8 * n, 47.5]] * 7 for n in range(5)])
    (folder := tmp_path / "joint_positions/run/a").mkdir(parents=True)
    scipy.io.savemat(folder / "joint_positions.mat", {"pos_img": true.T + 1})
    options = "--out", tmp_path / "out", "--encoder", encoder, "--size", 96
    scores = json.loads(command(capsys, "propagate", "pose", tmp_path, *options, "--json").out)
    assert (scores["pck"]["0.5"], scores["joints"], scores["lost"]) == (100, 60, 0)
    (first := tmp_path / "joints.json").write_text('{"hand": [7.5, 15.5]}')
    assert command(capsys, "propagate", "pose", video, "--first", first, *options).code == 0
    found = json.loads((tmp_path / "out/a/joints.json").read_text())
    np.testing.assert_allclose(np.array(found)[:5, 0], true[:, 0], atol=8)
    first.write_text("[1, 2, 3]")
    assert "holds no joints" in command(capsys, "propagate", "pose", video, "--first", first, *options).err


def test_results_never_replace_what_is_the_user_s(tmp_path, encoder):
    (frames, masks), out = scene(2), tmp_path / "out"
    save_mask(first := tmp_path / "mask.png", masks[0])
    (joints := tmp_path / "joints.json").write_text("[[1, 2]]")
    write_video(video := tmp_path / "clip.mp4", frames)
    tssl.propagate_masks(video, out, first=first, encoder=encoder, size=64)
    for name in ("...mp4", "linked.mp4", "out/own.mp4"):
        shutil.copy(video, tmp_path / name)
    (out / "linked").symlink_to(tmp_path)
    tssl.propagate_masks(tmp_path / "...mp4", out, first=first, encoder=encoder, size=64)
    assert (out / "...mp4/00001.png").is_file()  # not in the folder above
    before = sorted(tmp_path.rglob("*"))
    for source, mask, message in [
        (video, out / "clip/00000.png", "would be replaced"),
        (out / "own.mp4", first, "not a result of tssl"),
        (tmp_path / "linked.mp4", first, "cannot name its results"),
        (video, joints, "mask is unreadable"),
    ]:
        with pytest.raises(TsslError, match=message):
            tssl.propagate_masks(source, out, first=mask, encoder=encoder, size=64)
    with pytest.raises(TsslError, match="holds masks"):
        tssl.propagate_pose(video, out, first=joints, encoder=encoder)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_rerun_writes_deleted_results_again(tmp_path, davis, encoder):
    scores = tssl.propagate_masks(davis, tmp_path, encoder=encoder, size=64)
    shutil.rmtree(tmp_path / "two")
    assert tssl.propagate_masks(davis, tmp_path, encoder=encoder, size=64) == scores
    assert (tmp_path / "two/00005.png").is_file()
    (tmp_path / "two.mp4").unlink()
    tssl.propagate_masks(davis, tmp_path, encoder=encoder, size=64)
    assert (tmp_path / "two.mp4").is_file()


def test_a_grey_mask_keeps_its_ids_and_its_void(tmp_path):
    Image.fromarray(mask := np.array([[0, 2, 255]], "u1")).save(tmp_path / "mask.png")
    np.testing.assert_array_equal(read_mask(tmp_path / "mask.png"), mask)


def test_an_object_that_is_found_in_the_void_counts_as_wrong(tmp_path, davis, encoder):
    """For this task the toolkit takes void for background."""
    root = shutil.copytree(davis, tmp_path / "davis")
    for path in sorted(root.glob("Annotations/480p/two/*.png"))[1:]:
        save_mask(path, np.where((mask := np.asarray(Image.open(path))) == 2, 255, mask).astype("u1"))
    scores = tssl.propagate_masks(root, tmp_path / "out", encoder=encoder, size=64)["sequences"]["two"]
    assert (scores["1"]["j"] > 80, scores["2"]["j"]) == (True, 0)
