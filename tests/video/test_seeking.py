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
from tssl.video.clock import on_clock
from tssl.video.sources import Source


def collection_of(path, **sampling):
    """Return a collection of one video, and the pixels that a plain pass finds at the ticks of its clock."""
    spec = token_spec(1, 8)
    settings, encoder = replace(spec.settings, **sampling), replace(spec.encoder, image_size=2048)
    spec = replace(spec, settings=settings, encoder=encoder)
    collection = Collection([Source("video", path)], spec, None, Notes())
    frames = list(tssl.read_frames(path, **sampling))
    numbers, _ = on_clock(np.array([frame.seconds for frame in frames]), collection.fps)
    assert collection.clock.lengths.tolist() == [len(numbers)], path
    return collection, np.stack([frames[number].pixels for number in numbers])


CODECS = {"a.mp4": "libx264", "a.mkv": "libx264", "a.ts": "libx264", "a.avi": "mpeg4", "b.avi": "libx264"}
CODECS |= {"a.mpg": "mpeg2video", "a.webm": "libvpx-vp9", "b.mp4": "libx265", "uneven.mkv": "libx264"}
CODECS |= {"slow.avi": "libx264"}


@pytest.fixture(scope="module", params=CODECS)
def long_video(tmp_path_factory, request):
    path = tmp_path_factory.mktemp("long") / request.param
    with av.open(path, "w") as container:
        options = {"g": "20", "bf": "2"}
        stream = container.add_stream(CODECS[path.name], 2 if "slow" in path.name else 30, options=options)
        stream.cctx.width = stream.cctx.height = 64
        for number in range(300):
            pixels = np.full((64, 64, 3), number % 200, np.uint8)
            pixels[number % 64] = 255
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = number + 5 * (number // 50) * ("uneven" in path.name)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path, *collection_of(path)


@given(st.sets(st.integers(0, 299), min_size=1, max_size=8))
def test_seeking_gives_the_frames_of_a_plain_pass(long_video, numbers):
    _, collection, expected = long_video
    ticks = np.array(sorted(numbers)) % len(expected)
    np.testing.assert_array_equal(collection.frames(0, ticks), expected[ticks])


def test_seeking_in_real_files(data):
    for path in (data / "formats").iterdir():
        if "1080" not in path.name and path.suffix != ".md":
            collection, expected = collection_of(path)
            ticks = np.array([len(expected) // 3, 3 * len(expected) // 4, len(expected) - 1])
            np.testing.assert_array_equal(collection.frames(0, ticks), expected[ticks])


@pytest.mark.parametrize("sampling", [{"frame_step": 7}, {"fps": 8}, {"fps": 100}])
def test_a_collection_numbers_frames_as_a_cache_does(long_video, sampling):
    collection, expected = collection_of(long_video[0], **sampling)
    np.testing.assert_array_equal(collection.frames(0, np.arange(len(expected))), expected)


def test_metadata_is_kept_until_its_video_changes(tmp_path):
    sources = [Source("a", noise_video(tmp_path / "a.mp4", 6))]
    assert Collection(sources, token_spec(1, 8), tmp_path, Notes()).clock.lengths.tolist() == [6]
    noise_video(tmp_path / "a.mp4", 9)
    assert Collection(sources, token_spec(1, 8), tmp_path, Notes()).clock.lengths.tolist() == [9]


@given(st.integers(2, 30), st.integers(2, 40), st.booleans())
def test_no_video_is_its_own_negative(count, batch, long):
    pick = epoch_order(np.arange(count), np.arange(1, count + 1) * (1000 if long else 1), 16, batch, 0)
    for number in range(20):
        assert len(set(pick(number))) == min(batch, count)
