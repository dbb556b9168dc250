import pickle
import warnings

import numpy as np
import pytest
import zarr
from helpers import token_cache, token_spec, walks
from hypothesis import given
from hypothesis import strategies as st

from tssl import FeatureCache, TsslError
from tssl.cache.records import Record, catalogue
from tssl.cache.writer import CacheWriter, create_cache


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 5), st.booleans()), min_size=1, max_size=10))
def test_interleaved_videos_read_back_across_parts(tmp_path_factory, writes):
    path, spec, rng = tmp_path_factory.mktemp("cache"), token_spec(2, 3), np.random.default_rng(0)
    create_cache(path, spec, [])
    writer, expected = CacheWriter(path, spec), {}
    for step, (video, frames, flush) in enumerate(writes):
        if video not in expected:
            writer.begin(video, 0, 0, "", "", "")
        before = expected.get(video, np.empty((0, 2, 3), np.float16))
        expected[video] = np.concatenate([before, rng.normal(size=(frames, 2, 3)).astype(np.float16)])
        ends = all(later != video for later, _, _ in writes[step + 1 :])
        writer.add(video, expected[video][-frames:], len(before) + np.arange(frames, dtype=float), ends)
        if flush:
            writer.flush()
    writer.flush()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tssl.cache.stream_reader._MAX_OPEN_PARTS", 2)
        cache = FeatureCache.open(path)
        assert cache.video_ids == sorted(expected)
        for video, tokens in expected.items():
            np.testing.assert_array_equal(cache.tokens(video), tokens)
            np.testing.assert_array_equal(cache.timestamps(video), np.arange(len(tokens)))
        videos, views = rng.integers(len(cache), size=30), rng.integers(2, size=30)
        frames = rng.integers(cache.frame_counts[videos])
        by_loop = [expected[cache.video_ids[v]][f, w] for v, f, w in zip(videos, frames, views, strict=True)]
        np.testing.assert_array_equal(cache.gather(videos, frames, views), by_loop)


def test_plain_zarr_reads_the_cache(finished):
    cache = FeatureCache.open(finished / "cache")
    with warnings.catch_warnings(action="error"):
        root = zarr.open_group(finished / "cache", mode="r")
        list(root.members(max_depth=None))
    found = set()
    for _, part in root["parts"].groups():
        table = part.attrs
        for video, first, frames, row in zip(
            *(table[k] for k in ("video", "first", "frames", "row")), strict=True
        ):
            rows, stretch = slice(row, row + frames), slice(first, first + frames)
            np.testing.assert_array_equal(part["tokens"][rows], cache.tokens(video)[stretch])
            np.testing.assert_array_equal(part["seconds"][rows], cache.timestamps(video)[stretch])
            found.add(video)
        assert part["tokens"].dtype == np.float16
    assert len(found) == 18


def record(revision, first, frames, ends):
    return Record("v", revision, first, frames, ends)


@pytest.mark.parametrize(
    ("records", "visible", "unfinished"),
    [
        ([record(0, 0, 5, False)], None, 5),
        ([record(0, 0, 5, False), record(0, 7, 2, True)], None, 5),
        ([record(0, 0, 5, True), record(1, 0, 3, False)], 5, 3),
        ([record(1, 0, 3, True), record(0, 0, 5, True)], 3, None),
        ([record(0, 0, 5, True), record(1, 0, 0, True)], None, None),
        ([record(0, 0, 6, False), record(0, 0, 4, False), record(0, 4, 5, True)], 9, None),
    ],
    ids=["unfinished", "gap", "replacement begun", "superseded", "deleted", "two writers"],
)
def test_which_revision_counts(records, visible, unfinished):
    found = catalogue(records)
    assert [getattr(side.get("v"), "frames", None) for side in (found.videos, found.unfinished)] == [
        visible,
        unfinished,
    ]


def test_reading_outside_a_video_is_an_error(tmp_path):
    cache = pickle.loads(pickle.dumps(token_cache(tmp_path, walks(2, frames=5))))
    with pytest.raises(IndexError, match="outside its video"):
        cache.gather(np.array([0]), np.array([5]))
    with pytest.raises(TsslError, match="no video 'v9'; ids look like 'v00"):
        cache.tokens("v9")


def test_a_new_writer_sweeps_dead_parts_and_leaves_living_ones(tmp_path):
    spec = token_spec(1, 8192)
    create_cache(tmp_path, spec, [])
    writers = [CacheWriter(tmp_path, spec) for _ in range(2)]
    for video, writer in zip("ab", writers, strict=True):
        writer.begin(video, 0, 0, "", "", "")
        writer.add(video, np.ones((2, 1, 8192)), np.arange(2.0), ends=True)
    writers[0]._streams["tokens"].file.close()
    writers[0]._streams["tokens"]._held.close()  # as a kill would
    with pytest.MonkeyPatch.context() as patch:  # another machine may not see the locks, so it waits
        patch.setattr("tssl.cache.writer._HOST", "other")
        CacheWriter(tmp_path, spec)
    assert len(list(tmp_path.glob("incoming/*/"))) == 2
    CacheWriter(tmp_path, spec)
    writers[1].flush()
    assert FeatureCache.open(tmp_path).video_ids == ["b"]
    assert not list(tmp_path.glob("incoming/*/"))
