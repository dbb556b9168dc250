"""Every decoder must pass the same tests."""

import importlib.util
import wave
from fractions import Fraction

import av
import numpy as np
import pytest
from helpers import noise_video
from PIL import Image

from tssl import read_frames
from tssl._core.errors import VideoError
from tssl.video.frames import with_times
from tssl.video.writer import write_video

FORMATS = {
    "upright.mov": (3, 568, 320),
    "rotated_90.mov": (3, 320, 568),
    "no_frame_count.mkv": (310, 426, 240),
    "vp9_odd_width.webm": (52, 427, 240),
    "vp9_1080p.webm": (107, 1920, 1080),
    "av1.mkv": (125, 640, 360),
    "hevc_10bit.mp4": (30, 200, 200),
    "bt709_full_range.mp4": (30, 1280, 720),
    "edit_list.mp4": (25, 64, 64),
    "hmdb51_packed_b_frames.avi": (72, 560, 240),
    "ucf101.avi": (240, 320, 240),
    "kinetics.mp4": (250, 454, 256),
}


@pytest.fixture(params=["pyav", "decord"])
def decoder(request):
    if request.param == "decord" and not importlib.util.find_spec("decord"):
        pytest.skip("decord has no build for this platform")
    return request.param


@pytest.mark.parametrize("name", FORMATS)
def test_real_formats(data, decoder, name):
    frames = read_frames(data / "formats" / name, decoder=decoder)
    if (decoder, name) == ("decord", "av1.mkv"):
        with pytest.raises(VideoError, match="use decoder pyav"):
            next(frames)
        return
    count, width, height = FORMATS[name]
    seconds, shapes = zip(*((frame.seconds, frame.pixels.shape) for frame in frames), strict=True)
    assert (len(seconds), set(shapes)) == (count, {(height, width, 3)})
    assert seconds[0] == 0
    assert 1 / 61 < np.diff(seconds).min() <= np.diff(seconds).max() < 0.1


@pytest.mark.parametrize(
    "name", ["rotated_90.mov", "bt709_full_range.mp4", "edit_list.mp4", "hevc_10bit.mp4"]
)
def test_the_decoders_agree_on_pixels(data, name):
    pytest.importorskip("decord")
    ours, theirs = (next(read_frames(data / "formats" / name, decoder=d)).pixels for d in ("pyav", "decord"))
    assert np.abs(ours.astype(int) - theirs).mean() < 4


def test_order_times_and_a_still_ending(tmp_path, decoder):
    levels = [20, 60, 100, 140, 180, 180, 180, 180]
    write_video(tmp_path / "a.mp4", (np.full((32, 48, 3), level, np.uint8) for level in levels), fps=10)
    frames = list(read_frames(tmp_path / "a.mp4", decoder=decoder))
    np.testing.assert_allclose([frame.pixels.mean() for frame in frames], levels, atol=3)
    np.testing.assert_allclose([frame.seconds for frame in frames], np.arange(8) / 10, atol=1e-6)


def encode_yuv(path, yuv, colorspace=2, color_range=1, aspect=None):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 25, options={"qp": "1"}, width=64, height=48)
        stream.codec_context.colorspace, stream.codec_context.color_range = colorspace, color_range
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        planes = np.repeat(np.rint(yuv).astype(np.uint8), [64 * 48, 32 * 24, 32 * 24]).reshape(72, 64)
        for _ in range(3):
            frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
            frame.colorspace, frame.color_range = colorspace, color_range
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(("colorspace", "red", "blue"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114)])
def test_colours_follow_the_stream_s_matrix_and_range(tmp_path, decoder, colorspace, red, blue, full):
    rgb = np.array([210, 40, 90])
    luma = rgb @ [red, 1 - red - blue, blue]
    chroma = np.array([(rgb[2] - luma) / (2 - 2 * blue), (rgb[0] - luma) / (2 - 2 * red)])
    yuv = [luma, *(128 + chroma)] if full else [16 + luma * 219 / 255, *(128 + chroma * 224 / 255)]
    encode_yuv(tmp_path / "a.mp4", yuv, colorspace, 2 if full else 1)
    pixels = next(read_frames(tmp_path / "a.mp4", decoder=decoder)).pixels
    np.testing.assert_allclose(pixels.mean((0, 1)), rgb, atol=3)


def test_anamorphic_video_gets_square_pixels(tmp_path, decoder):
    encode_yuv(tmp_path / "a.mp4", [100, 128, 128], aspect=Fraction(3, 2))
    assert next(read_frames(tmp_path / "a.mp4", decoder=decoder)).pixels.shape == (48, 96, 3)


def test_sampling_by_step_and_by_time(tmp_path, decoder):
    path = noise_video(tmp_path / "a.mkv", frames=31, fps=30)

    def numbers(**options):
        return [round(30 * frame.seconds) for frame in read_frames(path, decoder=decoder, **options)]

    assert numbers(frame_step=4) == list(range(0, 31, 4))
    assert numbers(fps=10) == list(range(0, 31, 3))
    assert numbers(fps=60) == list(range(31))


def test_bad_files_name_their_cause(tmp_path, decoder):
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "text.mp4").write_text("not a video\n" * 50)
    noise_video(tmp_path / "other.mp4")
    (tmp_path / "playlist.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with wave.open(str(tmp_path / "sound.avi"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(16000))
    causes = {
        "empty.mp4": "is empty",
        "text.mp4": "no video",
        "sound.avi": "audio only",
        "gone.mp4": "No such",
        "playlist.mp4": "no video",
    }
    for name, cause in causes.items():
        with pytest.raises(VideoError, match=f"{name}: .*{cause}"):
            list(read_frames(tmp_path / name, decoder=decoder))


def test_a_folder_of_frames(tmp_path):
    Image.new("RGB", (8, 6), (10, 10, 10)).save(tmp_path / "1.png")
    Image.new("L", (16, 12), 20).save(tmp_path / "2.png")
    Image.fromarray(np.full((6, 8), 100 << 8, np.uint16)).save(tmp_path / "10.png")
    frames = [(f.seconds, f.pixels.shape, f.pixels.mean()) for f in read_frames(tmp_path)]
    assert frames == [(0, (6, 8, 3), 10), (0.04, (6, 8, 3), 20), (0.08, (6, 8, 3), 100)]
    (tmp_path / "3.png").write_text("broken")
    assert [frame.pixels.mean() for frame in read_frames(tmp_path)] == [10, 20, 20, 100]
    with pytest.raises(VideoError, match=r"3\.png is unreadable"):
        list(read_frames(tmp_path / "3.png"))


def test_swapped_missing_and_repeated_stamps():
    stamps = [5, 7, 6, 8, None, 9, 12]
    expected = list(zip([0, 1, 2, 3, 4, 5, 7], "abcdefg", strict=True))
    assert list(with_times(zip(stamps, "abcdefg", strict=True), fps=1)) == expected
