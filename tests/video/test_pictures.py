"""A video is read as a player shows it, and no file is passed over in silence."""

import av
import cv2
import numpy as np
import pytest
from helpers import encode
from PIL import Image

import tssl
from tssl._core.progress import Progress
from tssl.video.reader import decode
from tssl.video.sources import find_videos, is_image
from tssl.video.writer import write_video

RAMP = np.linspace(0, 200, 32 * 48).reshape(32, 48).astype(np.uint8)


def pictures(path, **options):
    return np.array([frame.pixels for frame in tssl.read_frames(path, **options)], int)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_thumbnail_stream_is_not_the_video(tmp_path, name):
    with av.open(tmp_path / name, "w") as file:
        streams = {count: file.add_stream("libx264", 25, width=64, height=64) for count in (1, 12)}
        for count, stream in streams.items():
            for _ in range(count):
                file.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((64, 64, 3), np.uint8))))
            file.mux(stream.encode())
    assert len(pictures(tmp_path / name)) == len(pictures(tmp_path / name, decoder="decord")) == 12


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_turns_and_mirrors(tmp_path, turns, mirrored):
    picture = (
        np.kron(np.arange(6).reshape(2, 3) * 40, np.ones((16, 16)))[..., None].repeat(3, 2).astype(np.uint8)
    )
    with av.open(tmp_path / "a.mp4", "w") as file:
        stream = file.add_stream("libx264", 25, width=48, height=32)
        stream.set_display_rotation(90 * turns, hflip=mirrored)  # anticlockwise, and then mirrored
        file.mux([*stream.encode(av.VideoFrame.from_ndarray(picture)), *stream.encode()])
    expected = np.rot90(picture, turns)[:, :: -1 if mirrored else 1]
    for decoder in ("pyav", "decord"):
        assert np.abs(pictures(tmp_path / "a.mp4", decoder=decoder)[0] - expected).mean() < 3


@pytest.mark.parametrize(
    ("size", "matrix"), [((720, 1280), "ITU709"), ((1280, 720), "ITU709"), ((480, 640), "ITU601")]
)
def test_an_untagged_stream_has_the_usual_matrix_of_its_size(tmp_path, size, matrix):
    red = np.full((*size, 3), [200, 60, 40], np.uint8)
    planes = (
        av.VideoFrame.from_ndarray(red)
        .reformat(format="yuv420p", dst_colorspace=matrix, dst_color_range="MPEG")
        .to_ndarray()
    )
    with av.open(tmp_path / "a.mp4", "w") as file:
        stream = file.add_stream(
            "libx264", 25, height=size[0], width=size[1], options={"preset": "ultrafast"}
        )
        file.mux([*stream.encode(av.VideoFrame.from_ndarray(planes, "yuv420p")), *stream.encode()])
    write_video(tmp_path / "ours.mp4", [red])
    for name in ("a.mp4", "ours.mp4"):
        assert np.abs(pictures(tmp_path / name) - red).max() <= 4


@pytest.mark.parametrize("bits", [10, 12, 16])
def test_fewer_bits_in_a_file_of_16(tmp_path, bits):
    """The first frames are dark, so one frame would not tell the scale."""
    expected = np.array([RAMP // 8] * 60 + [RAMP] * 20)
    deep = expected.astype(np.uint16) << bits - 8
    with av.open(tmp_path / "a.mkv", "w") as file:
        stream = file.add_stream("ffv1", 25, width=48, height=32, pix_fmt="gray16le")
        for frame in deep:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "gray16le")))
    for name in ("grey", "colour"):
        (tmp_path / name).mkdir()
    for number, frame in enumerate(deep):
        cv2.imwrite(tmp_path / f"grey/{number}.png", frame)
        cv2.imwrite(tmp_path / f"colour/{number}.png", np.dstack([0 * frame, frame, frame]))
    cv2.imwritemulti(tmp_path / "stack.tif", list(deep))
    for name in ("a.mkv", "grey", "colour", "stack.tif"):
        np.testing.assert_array_equal(pictures(tmp_path / name)[..., 0], expected, name)
        assert pictures(tmp_path / name, span=(2.0, 2.02)).max() == expected[50].max()
    assert not pictures(tmp_path / "colour")[..., 2].any()


@pytest.mark.parametrize("white", [1, 255, 4095])
@pytest.mark.parametrize("channels", [1, 3])
def test_float_images(tmp_path, white, channels):
    values = (RAMP * (white / 255))[..., None].repeat(channels, 2).astype(np.float32)
    values[0, 0] = np.nan
    cv2.imwrite(tmp_path / "a.tif", values, [cv2.IMWRITE_TIFF_COMPRESSION, 1])
    assert np.abs(pictures(tmp_path / "a.tif")[0] - RAMP[..., None]).max() <= 1


def test_every_kind_of_video_is_found_and_the_rest_is_summed_up(tmp_path):
    grey, image, notes = [np.full((32, 32, 3), 9, np.uint8)] * 5, Image.fromarray(RAMP), []
    encode(tmp_path / "raw.h264", grey)
    encode(tmp_path / "raw.hevc", grey, "libx265", options={"x265-params": "log-level=none"})
    encode(tmp_path / "raw.mjpeg", grey, "mjpeg", "yuvj420p")
    names = [f"{folder}/{n}.png" for folder in ("frames", "frames/masks") for n in range(5)]
    for name in (*names, "figure1.png", "figure2.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        image.save(tmp_path / name)
    for name in ("cell1.tif", "cell2.TIFF"):
        image.save(tmp_path / name, save_all=True, append_images=[image] * 4)
    image.save(tmp_path / "photo.tif", save_all=True, append_images=[image.resize((6, 4))])
    (progress := Progress()).note = notes.append
    found = find_videos(tmp_path, progress)
    assert {source.id: len(list(decode(source.path))) for source in found} == dict.fromkeys(
        ["raw.h264", "raw.hevc", "raw.mjpeg", "frames", "frames/masks", "cell1.tif", "cell2.TIFF"], 5
    )
    assert "Not taken for videos: 2 .png, 1 .tif" in notes[0]
    assert [source.id for source in find_videos(tmp_path / "frames")] == ["frames", "masks"]
    assert [is_image(tmp_path / name) for name in ("photo.tif", "cell1.tif")] == [True, False]
