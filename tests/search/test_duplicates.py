import json

import numpy as np
import pytest
from helpers import command, token_cache, walks

import tssl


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


def test_stills_are_compared_by_their_looks(tmp_path):
    looks = np.random.default_rng(0).normal(size=(20, 1, 1, 64))
    videos = {f"v{n}": look.repeat(1 + n, 0) for n, look in enumerate(looks)} | {
        "copy": 1.01 * looks[5].repeat(4, 0)
    }
    assert [(p.video, p.other) for p in tssl.find_duplicates(token_cache(tmp_path, videos))] == [
        ("copy", "v5")
    ]


def test_one_action_repeated_in_one_scene_is_no_copy(tmp_path):
    rng = np.random.default_rng(3)
    scene, swing = 3 * rng.normal(size=96), np.sin(np.arange(60))[:, None, None] * rng.normal(size=96)
    videos = {name: scene + swing + 0.3 * rng.normal(size=swing.shape) for name in ("first", "again")}
    videos |= walks(20, frames=60, views=1, dim=96) | {
        "copy": videos["first"] + 0.1 * rng.normal(size=swing.shape)
    }
    pairs = tssl.find_duplicates(token_cache(tmp_path, videos))
    assert [(pair.video, pair.other) for pair in pairs] == [("copy", "first")]
