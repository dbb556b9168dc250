import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import command, everything, noise_video, token_cache, walks
from hypothesis import given
from hypothesis import strategies as st

import tssl
from tssl import FeatureCache, TsslError
from tssl.cache import parts
from tssl.video.sources import Source


def flip(file, index=-1):
    data = bytearray(file.read_bytes())
    data[index] ^= 1
    file.write_bytes(data)


@pytest.fixture
def made(tmp_path, encoder):
    """Return a cache with three videos of 6 frames in one part."""
    for seed, name in enumerate("abc"):
        noise_video(tmp_path / f"videos/{name}.mp4", seed=seed)
    return tmp_path / "videos", tssl.extract(
        tmp_path / "videos", tmp_path / "cache", encoder=encoder
    ).cache.path


@pytest.mark.parametrize("array", ["tokens", "seconds", "checks"])
@pytest.mark.parametrize(
    ("damage", "count"),
    [(flip, 1), (lambda file: file.write_bytes(file.read_bytes()[:-3]), 1), (Path.unlink, 3)],
)
def test_damage_is_named_and_only_that_is_redone(made, capsys, array, damage, count):
    videos, cache = made
    before = everything(cache)
    damage(next(cache.glob(f"parts/*/{array}/c.*")))
    done = command(capsys, "verify", cache, "--json")
    damaged = json.loads(done.out)["damaged"]
    assert (done.code, len(damaged)) == (1, count)
    with pytest.raises(TsslError, match=f"affects {count} videos \\({damaged[0]}"):
        everything(cache), FeatureCache.open(cache).gather(np.arange(3), 5, 1)
    assert sorted(tssl.extract(videos, cache).extracted) == damaged
    assert (everything(cache), command(capsys, "verify", cache).code) == (before, 0)


def test_an_altered_table_is_noticed_and_set_aside(made):
    videos, cache = made
    before, table = everything(cache), next(cache.glob("parts/*/zarr.json"))
    table.write_text(table.read_text().replace("a.mp4", "z.mp4"))
    with pytest.raises(TsslError, match="is damaged"):
        FeatureCache.open(cache)
    assert len(tssl.extract(videos, cache).extracted) == 3
    assert (everything(cache), len(list(cache.glob("incoming/*.damaged")))) == (before, 1)


@given(st.integers(1, 9), st.integers(0, 10**6))
def test_any_flipped_bit_changes_a_token_s_check(dim, seed):
    rng = np.random.default_rng(seed)
    token = rng.normal(size=(1, 1, dim)).astype("<f2")
    altered = token.copy()
    altered.view("u1")[0, 0, rng.integers(2 * dim)] ^= np.uint8(1 << rng.integers(8))
    assert parts.row_checks(altered) != parts.row_checks(token)
    assert parts.row_checks(0 * abs(token)) != 0  # a zeroed disk block does not pass


def test_dropping_and_compacting_beside_a_reader(made, monkeypatch, capsys):
    videos, cache = made
    for seed, name in enumerate("ade"):
        noise_video(videos / f"{name}.mp4", 9, seed + 5)
        tssl.extract(videos, cache)
    (videos / "b.mp4").unlink()
    assert "2 dropped" in command(capsys, "drop", cache, "c.mp4", "--missing").out
    before, reader = everything(cache), FeatureCache.open(cache)
    assert list(before) == ["a.mp4", "d.mp4", "e.mp4"]
    info = tssl.compact(cache).info()
    assert (info["parts"], everything(cache)) == (3, before)  # a part for each stream
    assert info["streams"]["tokens"] == 3 * 4 * (2 * (96 + 4) + 8)
    assert (
        reader.gather(np.zeros((4, 1), int), np.arange(4)[:, None], np.arange(2)).tobytes()
        == before["a.mp4"][0]
    )
    assert tssl.extract(videos, cache).extracted == ["c.mp4"]


@pytest.mark.parametrize("removed", range(3))
def test_a_compaction_that_is_cut_short_revives_and_loses_nothing(tmp_path, monkeypatch, removed):
    monkeypatch.setattr("tssl._core.artefact.SAVE_SECONDS", -1)
    cache, calls, remove = token_cache(tmp_path, walks(3)).path, [], parts.Part.remove
    tssl.drop(cache, "v001")
    before = everything(cache)

    def cut(part):
        if len(calls) == removed:
            raise KeyboardInterrupt
        calls.append(remove(part))

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(parts.Part, "remove", cut) or tssl.compact(cache)
    assert everything(cache) == before
    assert (tssl.compact(cache).info()["bytes"], everything(cache)) == (80 * (2 * (48 + 4) + 8), before)


def test_a_moved_collection_is_read_once_and_never_dropped_whole(made, monkeypatch):
    videos, cache = made
    moved = shutil.move(videos, videos.with_name("moved"))
    with pytest.raises(TsslError, match="every video"):
        tssl.drop(cache, missing=True)
    assert tssl.extract(moved, cache).cache.source("a.mp4") == moved / "a.mp4"
    monkeypatch.setattr(Source, "digest", None)
    assert tssl.extract(moved, tssl.compact(cache).path).unchanged == 3
    assert tssl.verify(cache).sound


def test_a_reader_misses_only_what_was_dropped(tmp_path):
    reader = token_cache(tmp_path, videos := walks(3))
    tssl.drop(tmp_path, "v001")
    tssl.compact(tmp_path)
    np.testing.assert_array_equal(reader.gather(np.array(2), np.array(5)), videos["v002"][5, 0].astype("f2"))
    with pytest.raises(TsslError, match="v001 has left"):
        reader.tokens("v001")


def test_two_writers_that_give_one_id_to_different_videos_are_stopped(made, tmp_path):
    class Meanwhile(tssl.Progress):
        def start(self, *_):
            tssl.extract(noise_video(tmp_path / "one/x.mp4", seed=8), made[1])

    with pytest.raises(TsslError, match=r"another writer has given 1 ids .*\(x\.mp4\)"):
        tssl.extract(noise_video(tmp_path / "two/x.mp4", seed=9), made[1], progress=Meanwhile())
