import os

import numpy as np
import pytest
from decoders import treacherous
from helpers import SMALL_HEAD, encode, noise_video, token_cache
from PIL import Image

import tssl
from tssl import TsslError
from tssl.extraction import frames
from tssl.video import isolation
from tssl.video.clock import on_clock


def flat(level, count=4, shape=(32, 48)):
    return [np.full((*shape, 3), level, np.uint8)] * count


def test_awkward_but_ordinary_files_are_extracted(tmp_path, encoder):
    (videos := tmp_path / "videos").mkdir()
    encode(videos / "interlaced.ts", flat(120), options={"flags": "+ildct+ilme"})
    encode(videos / "grey.mkv", flat(120), "ffv1", "gray")
    encode(videos / "single.MP4", flat(120, 1))
    encode(videos / "видео [1] (ü) 映像.mov", flat(120))
    encode(videos / "paused.mkv", flat(120), stamps=[0, 1, 50, 51])
    Image.new("RGB", (48, 32), (120,) * 3).save(videos / "one.gif")
    (videos / os.fsdecode(b"latin\xe9.mp4")).write_bytes((videos / "single.MP4").read_bytes())
    for clutter in ("._single.MP4", "Thumbs.db", "notes.txt"):
        (videos / clutter).write_bytes(b"\0\5")
    (videos / "loop").symlink_to(videos)
    result = tssl.extract(videos, tmp_path / "cache", encoder=encoder, frame_step=1)
    assert (len(result.extracted), result.skipped) == (7, {})
    np.testing.assert_allclose(result.cache.timestamps("paused.mkv"), [0, 0.04, 2, 2.04])
    for video in result.extracted:
        assert np.abs(next(tssl.read_frames(videos / video)).pixels.astype(int) - 120).max() <= 4, video


@pytest.mark.parametrize(("transfer", "white"), [(16, 148), (18, 191)], ids=["PQ", "HLG"])
def test_hdr_s_reference_white_comes_out_bright(tmp_path, transfer, white):
    """BT.2408 puts reference white at 58% of the signal in PQ, and at 75% in HLG."""
    tags = {"color_trc": transfer, "color_primaries": 9, "colorspace": 9}
    video = encode(tmp_path / "hdr.mkv", flat(white), "ffv1", "yuv420p10le", **tags)
    assert next(tssl.read_frames(video)).pixels.mean() > 200


@pytest.mark.parametrize("name", ["cut.mp4", "cut.mkv", "cut.avi"])
def test_a_download_cut_short_gives_true_frames_or_none_and_is_redone_when_whole(tmp_path, encoder, name):
    whole = noise_video(video := tmp_path / "videos" / name, 60).read_bytes()
    noise_video(tmp_path / "videos/other.mp4")
    video.write_bytes(whole[: len(whole) // 2])
    first = tssl.extract(video.parent, tmp_path / "cache", encoder=encoder, frame_step=1)
    video.write_bytes(whole)
    tokens = tssl.extract(video.parent, tmp_path / "cache").cache.tokens(name)
    assert len(tokens) == 60
    if name not in first.skipped:
        np.testing.assert_allclose(first.cache.tokens(name)[:10], tokens[:10], atol=0.01)


def test_a_file_that_crashes_or_hangs_the_decoder_costs_that_file(tmp_path, encoder, monkeypatch):
    for name in ("a", "crash", "hang", "z"):
        noise_video(tmp_path / f"videos/{name}.mp4")
    monkeypatch.setattr(frames, "kept_frames", treacherous)
    monkeypatch.setattr(isolation, "PATIENCE_SECONDS", 3)
    result = tssl.extract(tmp_path / "videos", tmp_path / "cache", encoder=encoder)
    assert result.cache.video_ids == ["a.mp4", "z.mp4"]
    assert "crashed" in result.skipped["crash.mp4"]
    assert "no frame for 3 s" in result.skipped["hang.mp4"]


def test_frames_past_the_limit_are_refused(tmp_path):
    Image.new("L", (12_289, 2)).save(tmp_path / "wide.png")
    for path in (tmp_path / "wide.png", encode(tmp_path / "wide.mkv", flat(0, 1, (2, 12_290)), "ffv1")):
        with pytest.raises(TsslError, match="over the limit of 12288"):
            next(tssl.read_frames(path))


def test_a_skip_is_the_same_time_at_any_frame_rate(tmp_path):
    times = {f"usual{n}": np.arange(90) / 30 for n in range(5)}
    times |= {"fast": np.arange(360) / 120, "slow": np.arange(90) / 10}
    times["variable"] = np.concatenate([np.arange(45) / 30, 1.5 + np.arange(135) / 90])
    tokens = {video: seconds[:, None, None] * np.ones((1, 2, 4)) for video, seconds in times.items()}
    cache = token_cache(tmp_path / "cache", tokens, times=times)
    batches = tssl.ClipBatches(cache, tssl.TemporalSettings(batch=300))
    tsp = batches.batch(0).tsp
    assert {cache.video_ids[video] for video in tsp.videos} == times.keys() - {"slow"}
    np.testing.assert_allclose(
        30 * tsp.tokens[..., 0].diff(), np.array(batches.settings.skips)[tsp.targets], atol=0.1
    )
    head = tssl.pretrain_temporal(cache, tmp_path / "head", steps=0, **SMALL_HEAD)
    index = tssl.build_index(cache, tmp_path / "index", head)
    assert index.retrieve("fast", motion=1)[0].score > 0.999  # it is read out on the same clock


def test_rates_that_are_nearly_the_same_keep_every_frame():
    for fps in (24, 25, 29.97, 30):
        kept, steady = on_clock(np.arange(50) / fps, 30)
        assert (len(kept), steady) == (50, True)


@pytest.mark.parametrize("suffix", ["ts", "mp4", "mkv", "avi"])
def test_a_time_range_is_found_between_distant_key_frames(tmp_path, suffix):
    video = encode(tmp_path / f"v.{suffix}", flat(90, 500))
    for start in (5, 11, 15):
        seconds = [frame.seconds for frame in tssl.read_frames(video, span=(start, start + 2))]
        np.testing.assert_allclose(seconds, start + np.arange(50) / 25, atol=1e-3)
