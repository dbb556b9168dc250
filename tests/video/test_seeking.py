from dataclasses import replace

import av
import numpy as np
import pytest
from helpers import Notes, noise_video, token_spec
from hypothesis import given
from hypothesis import strategies as st

import tssl
from tssl.train.collection import Collection
from tssl.train.loader import epoch_order
from tssl.video.seeking import frames_at, read_metadata
from tssl.video.sources import Source


@pytest.fixture(scope="module")
def long_video(tmp_path_factory):
    path = tmp_path_factory.mktemp("long") / "long.mp4"
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 30, options={"g": "20"})
        stream.cctx.width = stream.cctx.height = 32
        for number in range(300):
            pixels = np.full((32, 32, 3), number % 200, np.uint8)
            pixels[number % 32] = 255
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return path, read_metadata(path), np.stack([f.pixels for f in tssl.read_frames(path)])


@given(st.sets(st.integers(0, 299), min_size=1, max_size=8))
def test_seeking_gives_the_frames_of_a_plain_pass(long_video, numbers):
    path, known, expected = long_video
    assert (known.frames, round(known.fps), len(known.landmarks) > 4) == (300, 30, True)
    np.testing.assert_array_equal(list(frames_at(path, known, sorted(numbers))), expected[sorted(numbers)])


def test_a_seek_that_misses_its_landmark_starts_again(long_video):
    path, known, expected = long_video
    wrong = replace(known, landmarks=[[100, known.landmarks[1][1] + 1]])
    np.testing.assert_array_equal(list(frames_at(path, wrong, [110, 290])), expected[[110, 290]])


def test_seeking_in_real_files(data):
    for path in (data / "formats").iterdir():
        if "1080" not in path.name and path.suffix != ".md":
            expected, known = [frame.pixels for frame in tssl.read_frames(path)], read_metadata(path)
            assert known.frames == len(expected), path
            numbers = sorted({known.frames // 3, 3 * known.frames // 4, known.frames - 1})
            np.testing.assert_array_equal(
                list(frames_at(path, known, numbers)), [expected[n] for n in numbers]
            )


@pytest.mark.parametrize("sampling", [{"frame_step": 7}, {"fps": 8}, {"fps": 100}])
def test_a_collection_numbers_frames_as_a_cache_does(long_video, sampling):
    spec = token_spec(1, 8)
    spec = replace(spec, settings=replace(spec.settings, **sampling))
    collection = Collection.of([Source("long", long_video[0])], spec, None, Notes())
    expected = [frame.pixels for frame in tssl.read_frames(long_video[0], **sampling)]
    assert collection.lengths.tolist() == [len(expected)]
    np.testing.assert_array_equal(collection.frames(0, np.arange(len(expected))), expected)


def test_a_survey_is_kept_until_its_video_changes(tmp_path):
    sources = [Source("a", noise_video(tmp_path / "a.mp4", 6))]
    assert Collection.of(sources, token_spec(1, 8), tmp_path, Notes()).lengths.tolist() == [6]
    noise_video(tmp_path / "a.mp4", 9)
    assert Collection.of(sources, token_spec(1, 8), tmp_path, Notes()).lengths.tolist() == [9]


@given(st.integers(2, 30), st.integers(2, 40), st.booleans())
def test_no_video_is_its_own_negative(count, batch, long):
    pick = epoch_order(np.arange(count), np.arange(1, count + 1) * (1000 if long else 1), 16, batch, 0)
    for number in range(20):
        assert len(set(pick(number))) == min(batch, count)
