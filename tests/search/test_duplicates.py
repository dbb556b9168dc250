import json
from collections import defaultdict
from contextlib import ExitStack

import cv2
import numpy as np
import pytest
from helpers import command, token_cache, walks
from scipy.ndimage import gaussian_filter1d

import tssl
from tssl.video.writer import write_video


def test_copies_are_found_with_their_offsets_and_other_cuts_of_a_scene_are_not(tmp_path, capsys):
    videos, rng = walks(30, frames=60, views=1, dim=96), np.random.default_rng(1)
    videos["long"] = walks(1, frames=2000, views=1, dim=96, seed=2)["v000"]

    def degraded(tokens):
        return tokens + 0.5 * rng.normal(size=96) + 0.2 * rng.normal(size=tokens.shape)

    videos |= {
        "copy": degraded(videos["v001"]),
        "trim": degraded(videos["v002"][20:50]),
        "same": videos["v003"],
    }
    videos |= {
        "excerpt": degraded(videos["long"][1300:1400]),
        "before": videos["v004"][:30],
        "after": videos.pop("v004")[30:],
    }
    cache = token_cache(tmp_path / "cache", videos)
    (table := tmp_path / "t.csv").write_text("video,split\ntrim,test\nv002,train\ncopy,train\nv001,train\n")
    pairs = json.loads(command(capsys, "duplicates", cache.path, "--dataset", table, "--json").out)
    assert {(pair["video"], pair["other"]): pair["offset"] for pair in pairs} == pytest.approx(
        {("copy", "v001"): 0, ("trim", "v002"): 0.8, ("same", "v003"): 0, ("excerpt", "long"): 52}
    )
    assert [pair["leak"] for pair in pairs] == ["test/train", "", "", ""]
    assert [pair["kind"] for pair in pairs] == ["excerpt", "copy", "copy", "excerpt"]


def test_stills_that_look_alike_are_no_pair(tmp_path):
    looks = np.random.default_rng(0).normal(size=(20, 1, 1, 64))
    videos = {f"v{n}": look.repeat(1 + n, 0) for n, look in enumerate(looks)}
    videos["later"] = 1.01 * looks[15].repeat(14, 0)
    assert not tssl.find_duplicates(token_cache(tmp_path, videos), parts=True)


def test_one_action_repeated_in_one_scene_is_no_copy(tmp_path):
    rng = np.random.default_rng(3)
    scene, swing = 3 * rng.normal(size=96), np.sin(np.arange(60))[:, None, None] * rng.normal(size=96)
    videos = {name: scene + swing + 0.3 * rng.normal(size=swing.shape) for name in ("first", "again")}
    videos |= walks(20, frames=60, views=1, dim=96) | {
        "copy": videos["first"] + 0.1 * rng.normal(size=swing.shape)
    }
    pairs = tssl.find_duplicates(token_cache(tmp_path, videos))
    assert [(pair.video, pair.other) for pair in pairs] == [("copy", "first")]


def take(seed, frames=75):
    """Three textured squares wander over the same scene in every take."""
    textures = [
        np.random.default_rng(n).integers(256, size=(size, size, 3), dtype=np.uint8)
        for n, size in enumerate((12, 6, 6, 6))
    ]
    scene, *squares = (
        cv2.resize(t, None, fx=scale, fy=scale) for t, scale in zip(textures, (10, 4, 4, 4), strict=True)
    )
    paths = gaussian_filter1d(np.random.default_rng(seed).normal(size=(frames, 3, 2)), 4, axis=0)
    pictures = np.repeat(scene[None], frames, 0)
    for picture, places in zip(pictures, (48 + 48 * np.tanh(2 * paths)).astype(int), strict=True):
        for square, (top, left) in zip(squares, places, strict=True):
            picture[top : top + 24, left : left + 24] = square
    return pictures


@pytest.fixture(scope="module")
def planted(tmp_path_factory, encoder):
    folder, takes = tmp_path_factory.mktemp("planted"), [take(seed) for seed in range(10)]
    videos = {f"take{n}": takes[n] for n in range(6)} | {
        "dark": takes[0] // 3,
        "mirrored": takes[0][:, :, ::-1],
        "letterboxed": np.pad(takes[1], [(0, 0), (24, 24), (0, 0), (0, 0)]),
        "trimmed": takes[2][21:60],
        "intro a": np.concatenate([takes[6][:30], takes[7]]),
        "intro b": np.concatenate([takes[6][:30], takes[8]]),
        "empty a": takes[9][[0] * 60],
        "empty b": takes[9][[0] * 70],
    }
    for name, pictures in videos.items():
        write_video(folder / f"v/{name}.mp4", pictures)
    write_video(folder / "v/slower.mp4", takes[3][np.arange(45) * 25 // 15], 15)
    return tssl.extract(folder / "v", folder / "cache", encoder=encoder).cache


def test_copies_excerpts_and_parts_in_the_default_cache(planted, capsys):
    pairs = {frozenset((p.video[:-4], p.other[:-4])): p for p in tssl.find_duplicates(planted, parts=True)}
    groups = defaultdict(set)
    for names, pair in pairs.items():
        groups[pair.group or pair.kind] |= names
    assert groups == {
        1: {"take0", "dark", "mirrored"},
        2: {"take1", "letterboxed"},
        3: {"take3", "slower"},
        "excerpt": {"take2", "trimmed"},
        "part": {"intro a", "intro b"},
    }
    assert pairs[frozenset(groups["excerpt"])].offset == pytest.approx(0.84, abs=0.05)
    assert pairs[frozenset(groups["part"])].end == pytest.approx(1.2, abs=0.4)
    assert "intro" not in command(capsys, "duplicates", planted.path, "--json").out
    assert (
        "3 groups of copies, 1 excerpts and 1 shared parts" in command(capsys, "duplicates", planted.path).out
    )


def test_without_the_files_the_cache_alone_decides(planted, capsys):
    videos = planted.path.with_name("v")
    with ExitStack() as stack:
        stack.callback(videos.rename(videos.with_name("away")).rename, videos)
        said = command(capsys, "duplicates", planted.path, "--json")
    found = {frozenset((pair["video"], pair["other"])) for pair in json.loads(said.out)}
    assert frozenset(("dark.mp4", "take0.mp4")) in found
    assert found <= {frozenset((pair.video, pair.other)) for pair in tssl.find_duplicates(planted)}
    assert "gone or changed" in said.err


def test_real_copies_empty_rooms_and_a_shared_intro(tmp_path, data):
    cache = tssl.extract(data / "awkward/copies", tmp_path, views=1, precision="fp32").cache
    assert {min(p.video, p.other): p.kind for p in tssl.find_duplicates(cache, parts=True)} == {
        "dark_crf18.mp4": "copy",
        "pour.mp4": "copy",
        "shoot_bow.mp4": "copy",
        "same_intro_1.mp4": "part",
    }
