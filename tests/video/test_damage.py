"""Damaged files, and clocks that jump. Each frame shows its own number, so its true time is known."""

import re

import numpy as np
import pytest
from helpers import SMALL_HEAD, command, encode, token_cache, walks

import tssl
from tssl.video.damage import Damage
from tssl.video.reader import decode, frames_at, header

FORMATS = {
    "mp4": {"muxing": {"movflags": "faststart"}},
    "fragments.mp4": {"muxing": {"movflags": "frag_keyframe+empty_moov"}},
    "mkv": {},
    "webm": {"codec": "libvpx"},
    "avi": {"codec": "mjpeg", "pixel_format": "yuvj420p"},
    "ts": {},
    "flv": {},
}


def numbered(path, count=100, first=0, **options):
    """The top of frame n has the level 20 + 2n. Noise below it makes every packet large."""
    pictures = np.random.default_rng(0).integers(256, size=(count, 64, 64, 3), dtype=np.uint8)
    pictures[:, :32] = 20 + 2 * (first + np.arange(count))[:, None, None, None]
    tuning = {"g": "10", "qmin": "2", "qmax": "12"} | ({"crf": "10"} if path.suffix != ".avi" else {})
    return encode(path, pictures, options=tuning, **FORMATS[path.name.partition(".")[2]] | options)


def number_of(pixels):
    return round((np.median(pixels[:16]) - 20) / 2)


def read(path, threads=1):
    damage = Damage()
    frames = [(25 * time, number_of(pixels())) for time, pixels in decode(path, 0, "pyav", threads, damage)]
    return *np.transpose(frames), damage


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("kind", FORMATS)
def test_what_can_be_read_is_kept_at_its_true_time_and_the_rest_is_named(tmp_path, kind, threads):
    data = (path := numbered(tmp_path / f"a.{kind}")).read_bytes()
    ticks, numbers, damage = read(path, threads)
    assert (len(ticks), damage.loss(), damage.remark()) == (100, "", "")

    path.write_bytes(data[: len(data) * 6 // 10 | 1])
    ticks, numbers, damage = read(path, threads)
    assert 55 <= len(ticks) <= 62
    assert np.abs(ticks - numbers)[:-3].max() < 1.1
    assert float(re.search(r"at (\S+) s", damage.loss())[1]) == pytest.approx(2.4, abs=0.2)

    path.write_bytes(
        data[: (half := len(data) // 2)] + bytes(len(data) // 20) + data[half + len(data) // 20 :]
    )
    ticks, numbers, damage = read(path, threads)
    if kind not in ("flv", "fragments.mp4"):  # their demuxers do not find their way back
        assert 75 <= len(ticks) < 100
        np.testing.assert_allclose([ticks[-20:], numbers[-20:]], [np.arange(80, 100)] * 2, atol=1.01)
        assert ticks[-1] == pytest.approx(99)
    assert re.search(r"no frames from [12]\.|breaks off at [12]\.", damage.loss())


def test_frames_keep_their_times_if_the_first_are_lost(tmp_path):
    data = (path := numbered(tmp_path / "a.mp4")).read_bytes()
    start = data.index(b"mdat") + 4
    path.write_bytes(data[:start] + b"\xff" * (len(data) // 20) + data[start + len(data) // 20 :])
    ticks, _, damage = read(path)
    assert ticks[-1] == pytest.approx(99)
    assert "no frames from 0.00" in damage.loss()
    assert number_of(*frames_at(path, [3.0])) == pytest.approx(75, abs=1)


def test_an_avi_that_is_cut_between_two_frames(tmp_path):
    data = (path := numbered(tmp_path / "a.avi")).read_bytes()
    path.write_bytes(data[: data.index(b"00dc", len(data) // 2)])
    assert re.search(r"breaks off at [12]\.\d s of 4.0 s", read(path)[2].loss())


@pytest.mark.parametrize(
    ("kind", "mark", "offset"), [("avi", b"strh", 40), ("mp4", b"mvhd", 20), ("mkv", b"\x44\x89\x88", 3)]
)
def test_a_header_that_overstates_is_no_damage(tmp_path, kind, mark, offset):
    data = bytearray((path := numbered(tmp_path / f"a.{kind}")).read_bytes())
    longer = {
        "avi": (130).to_bytes(4, "little"),
        "mp4": (5200).to_bytes(4),
        "mkv": np.array(5200, ">f8").tobytes(),
    }[kind]
    data[(at := data.index(mark) + offset) : at + len(longer)] = longer
    path.write_bytes(data)
    ticks, _, damage = read(path)
    assert (len(ticks), damage.loss()) == (100, "")


def test_a_pause_and_a_live_recording_are_no_damage(tmp_path):
    numbered(path := tmp_path / "a.webm", 20, stamps=[*range(10), *range(2500, 2510)], muxing={"live": "1"})
    ticks, _, damage = read(path)
    assert (ticks[10], damage.loss(), damage.remark()) == (2500, "", "")


@pytest.mark.parametrize("how", ["jump.ts", "jump.mkv", "jump.mp4", "reset.ts"])
def test_a_clock_that_jumps_or_is_reset_runs_on(tmp_path, how):
    if how == "reset.ts":
        halves = [numbered(tmp_path / "half.ts", 50, first).read_bytes() for first in (0, 50)]
        (path := tmp_path / how).write_bytes(b"".join(halves))
    else:
        path = numbered(tmp_path / how, stamps=[*range(50), *range(900_000, 900_050)])
    ticks, _, damage = read(path)
    np.testing.assert_allclose(ticks, np.arange(100), atol=0.03)
    assert (damage.loss(), damage.remark()[:24]) == ("", "its clock jumps at 2.0 s")
    assert header(path)[0] / header(path)[1] < 6
    assert number_of(*frames_at(path, [3.0])) == pytest.approx(75, abs=1)


def test_damage_is_named_recorded_and_exits_with_3(tmp_path, encoder, capsys):
    (videos := tmp_path / "videos").mkdir()
    data = numbered(videos / "whole.mkv").read_bytes()
    (videos / "cut.mkv").write_bytes(data[: len(data) // 2])
    (videos / "notes.txt").touch()
    for _ in range(2):
        said = command(capsys, "extract", videos, "--out", tmp_path / "cache", "--encoder", encoder)
        assert said.code == 3
        assert re.search(r"Damaged \S+cut.mkv: .*breaks off at [12]\.\d s of 4.0 s", said.err)
        assert "Not taken for videos: 1 .txt" in said.err
    assert list(tssl.compact(tmp_path / "cache").info()["damaged_videos"]) == ["cut.mkv"]
    trained = tssl.pretrain_frames(videos, tmp_path / "encoder", encoder=encoder, steps=1, batch=2)
    assert list(trained.skipped) == ["cut.mkv"]
    (videos / "cut.mkv").write_bytes(data)
    assert tssl.extract(videos, tmp_path / "cache").cache.losses() == {}


@pytest.mark.parametrize("options", [{}, {"frame_step": 100_000}])
def test_a_run_ends_with_an_index_whatever_the_clock_and_the_step(tmp_path, encoder, options):
    (videos := tmp_path / "videos").mkdir()
    numbered(videos / "jump.ts", stamps=[*range(50), *range(900_000, 900_050)])
    encode(videos / "slow.mkv", np.zeros((40, 32, 32, 3), np.uint8), stamps=range(0, 6000, 150))
    index = tssl.run(videos, tmp_path / "out", encoder=encoder, steps=2, **SMALL_HEAD, **options).index
    assert index.duration("jump.ts") < 4.1
    assert [hit.video for hit in index.retrieve("jump.ts")] == ["slow.mkv"]


def test_frames_too_far_apart_for_windows_still_give_an_index(tmp_path):
    cache = token_cache(tmp_path / "cache", walks(3, frames=2), fps=1 / 3600)
    assert (len(index := tssl.build_index(cache, tmp_path / "index")), index.window) == (3, 0)
    with pytest.raises(tssl.TsslError, match="too sparse"):
        tssl.build_index(cache, tmp_path / "index", window=2)
