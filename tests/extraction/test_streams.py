import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import zarr
from helpers import MODELS, Notes, StopAt, cosines, everything, noise_video, save_encoder, scene

import tssl
from tssl.encoders.image import WithPatches, load_encoder
from tssl.extraction import agreement, embedder, forecast
from tssl.extraction.moving import pooled_patches
from tssl.video.writer import write_video

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    for seed, (name, seconds, velocity) in enumerate(
        [("a", 3, (20, 0)), ("b", 1, (0, 30)), ("c", 12, (-9, 9))]
    ):
        write_video(folder / f"{name}.mp4", scene(25, seconds, velocity, seed=seed))
    return folder


@pytest.fixture(scope="module")
def whole(tmp_path_factory, videos, encoder):
    return tssl.extract(videos, tmp_path_factory.mktemp("whole"), encoder=encoder).cache


def test_each_stream_has_its_own_times_and_plain_zarr_reads_it(whole):
    np.testing.assert_allclose(whole.timestamps("a.mp4"), [0, 0.52, 1, 1.52, 2, 2.52])
    np.testing.assert_allclose(whole.reader("flow").timestamps("a.mp4"), np.arange(1, 45) / 15)
    assert whole.tokens("b.mp4").shape == (4, 2, 48)  # a short clip gets more than 2 a second
    np.testing.assert_allclose(whole.durations, [3, 1, 12], atol=0.07)
    for name in ("flow", "moving"):
        [(_, part)] = zarr.open_group(whole.path / name, mode="r").groups()
        row, frames, video = (part.attrs[column][0] for column in ("row", "frames", "video"))
        np.testing.assert_array_equal(part[name][row : row + frames], whole.reader(name).rows(video)[:frames])


def test_the_moving_patches_fall_into_the_pool_of_their_direction(whole):
    weights = {video: whole.reader("moving").rows(video)[..., -1].mean(0) for video in whole.video_ids}
    assert [found.argmax() for found in weights.values()] == [2, 4, 3]  # sideways, down, and both


def test_pooling_takes_the_patch_that_moves():
    patches, flow = torch.randn(1, 196, 6), np.zeros((3, 2, 28, 28), np.int8)
    flow[:, 1, 4:6, 20:22] = -60
    up = pooled_patches(patches, [flow], (1.0, 1.0))[0, 0]
    np.testing.assert_allclose(up[:-1] / up[-1], patches[0, 2 * 14 + 10], atol=1e-3)


@pytest.mark.parametrize("kind", MODELS)
def test_every_family_gives_its_token_and_timm_s_patches(tmp_path, kind):
    encoder = load_encoder(save_encoder(tmp_path, *MODELS[kind][:2]))
    crops = torch.randint(256, (2, 32, 32, 3), dtype=torch.uint8)
    found = WithPatches(encoder)(crops)
    np.testing.assert_allclose(found[:, 0], encoder(crops), atol=1e-4)
    _, [maps] = encoder.model.forward_intermediates(encoder.normalised(crops), indices=1, norm=True)
    maps = encoder.model.norm(maps.flatten(2).mT) if kind == "swin" else maps.flatten(2).mT
    np.testing.assert_allclose(found[:, 1:], maps, atol=1e-3)


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_other_engines_give_the_same_streams(tmp_path, videos, encoder, whole, precision):
    if precision == "bf16" and not tssl._core.hardware.has_bf16(tssl._core.hardware.pick_device()):
        pytest.skip("this machine has no bf16")
    cache = tssl.extract(videos, tmp_path, encoder=encoder, precision=precision).cache
    ours, exact = (c.reader("moving").rows("c.mp4").reshape(24, -1) for c in (cache, whole))
    assert cosines(ours, exact).min() > 0.98


def test_a_video_s_streams_do_not_depend_on_the_others(tmp_path, videos, whole):
    for shard in ("0/2", "1/2"):
        tssl.extract(videos, tmp_path / "shards", encoder=whole.spec.encoder.name, shard=shard)
    assert everything(tmp_path / "shards") == everything(whole.path)
    assert everything(tssl.extract(videos, tmp_path / "like", like=whole.path).cache.path) == everything(
        whole.path
    )


@pytest.mark.parametrize("frames", [4, 16])
def test_an_interrupted_extraction_resumes_every_stream(tmp_path, videos, whole, monkeypatch, frames):
    monkeypatch.setattr("tssl._core.artefact.SAVE_SECONDS", 0.0)
    monkeypatch.setattr("tssl.extraction.frames._ROWS_AT_ONCE", 16)
    with pytest.raises(KeyboardInterrupt):
        tssl.extract(videos / "c.mp4", tmp_path, encoder=whole.spec.encoder.name, progress=StopAt(frames))
    assert tssl.FeatureCache.open(tmp_path).video_ids == []
    assert tssl.extract(videos / "c.mp4", tmp_path).crops <= 2 * (24 - frames)
    assert everything(tmp_path)["c.mp4"] == everything(whole.path)["c.mp4"]
    assert everything(tssl.compact(tmp_path).path)["c.mp4"] == everything(whole.path)["c.mp4"]


@pytest.mark.parametrize("stream", ["flow", "moving"])
def test_damage_to_a_stream_is_found_and_mended(tmp_path, videos, whole, stream):
    cache = shutil.copytree(whole.path, tmp_path / "cache")
    chunk = next(cache.glob(f"{stream}/*/{stream}/c.*"))
    chunk.write_bytes(chunk.read_bytes()[:-1] + b"\x55")
    [damaged] = tssl.verify(cache).damaged
    result = tssl.extract(videos, cache)
    assert (result.extracted, result.crops > 0) == ([damaged], stream == "moving")
    assert (everything(cache), tssl.verify(cache).sound) == (everything(whole.path), True)


def test_export_and_import_carry_every_stream(tmp_path, whole):
    with h5py.File(file := tssl.export(whole, tmp_path / "all.h5")) as opened:
        assert sorted(opened) == whole.video_ids
    assert everything(tssl.import_features(file, tmp_path / "again").cache.path) == everything(whole.path)


def test_flow_is_added_without_the_encoder(tmp_path, videos, whole, monkeypatch):
    before = tssl.extract(videos, tmp_path, encoder=whole.spec.encoder.name, flow=False, fps=5).cache
    tokens = before.tokens("c.mp4")
    monkeypatch.setattr(embedder, "_load", None)
    after = tssl.extract(videos, tmp_path, flow=True).cache
    np.testing.assert_array_equal(after.tokens("c.mp4"), tokens)
    np.testing.assert_array_equal(after.reader("flow").rows("c.mp4"), whole.reader("flow").rows("c.mp4"))


def test_a_cache_of_format_1_takes_new_videos_and_then_flow(tmp_path):
    folder = shutil.copytree(STORED / "1", tmp_path / "stored")
    cache = tssl.extract(folder / "query.mp4", folder / "cache", encoder=folder / "encoder").cache
    assert (list(cache.spec.streams), len(cache.tokens("query.mp4"))) == (["tokens"], 16)
    scores = [
        hit.score for hit in tssl.build_index(cache, tmp_path / "a", folder / "head").retrieve("query.mp4")
    ]
    cache = tssl.extract(folder / "query.mp4", folder / "cache", flow=True).cache
    assert len(cache) == 7  # the six whose files are gone are kept
    again = tssl.build_index(cache, tmp_path / "b", folder / "head").retrieve("query.mp4")
    assert [hit.score for hit in again] == pytest.approx(scores)
    with pytest.raises(tssl.TsslError, match="flow"):
        tssl.pretrain_temporal(cache, tmp_path / "head", steps=0)


def test_idle_frames_are_not_encoded_but_slow_and_small_changes_are(tmp_path, encoder):
    still = scene(1)[0]
    spotted = still.copy()
    spotted[20:24, 20:24] ^= 128
    kinds = {
        "idle": [still] * 80,
        "spot": [still] * 40 + [spotted] * 40,
        "fade": [(still * (1 - step / 400)).astype(np.uint8) for step in range(80)],
    }
    crops, tokens = {}, {}
    for name, frames in kinds.items():
        write_video(video := tmp_path / f"{name}.mp4", frames, 10)
        result = tssl.extract(video, tmp_path / name, encoder=encoder, views=1)
        crops[name], tokens[name] = result.crops, result.cache.tokens(video.name)[:, 0]
        every = tssl.extract(video, tmp_path / f"{name} in full", encoder=encoder, views=1, fps=2)
        assert every.crops == 16
        assert cosines(tokens[name], every.cache.tokens(video.name)[:, 0]).min() > 0.98
    assert crops["idle"] == 1 < crops["spot"] <= 3 < crops["fade"] < 16
    assert (tokens["spot"][7] != tokens["spot"][8]).any()


def test_a_faint_change_waits_at_most_two_seconds(tmp_path, encoder, monkeypatch):
    from tssl.extraction.frames import KeptFrame, kept_frames

    write_video(video := tmp_path / "still.mp4", [scene(1)[0]] * 100, 10)
    spec = tssl.extract(video, tmp_path / "cache", encoder=encoder, views=1).cache.spec
    monkeypatch.setattr("tssl.video.flow.changed", lambda before, after, margin=2: margin <= 1)
    frames = [frame for frame in kept_frames(video, spec) if isinstance(frame, KeptFrame)]
    encoded = [frame.seconds for frame in frames if frame.pixels is not None]
    assert encoded == pytest.approx([0, 0.5, 1, 1.5, 3.5, 5.5, 7.5, 9.5])


def test_only_a_part_of_a_large_collection_gets_augmented_views(tmp_path, encoder, monkeypatch):
    monkeypatch.setattr(agreement, "AUGMENTED_FRAMES", (1, 24))
    for seed in range(24):
        noise_video(tmp_path / f"videos/{seed}.mp4", 4, seed)
    result = tssl.extract(tmp_path / "videos", tmp_path / "some", encoder=encoder)
    tokens = np.concatenate(list(map(result.cache.tokens, result.cache.video_ids)))
    assert 96 < result.crops == 96 + (tokens[:, 0] != tokens[:, 1]).any(1).sum() < 96 + 48
    assert tssl.extract(tmp_path / "videos", tmp_path / "all", encoder=encoder, views=2).crops == 2 * 96


def test_a_long_job_says_its_time_and_size_first(tmp_path, videos, encoder, monkeypatch):
    monkeypatch.setattr(forecast, "_LONG_SECONDS", 10)
    cache = tssl.extract(videos, tmp_path, encoder=encoder, progress=(notes := Notes())).cache
    assert "will take about" in notes.text
    assert f"{cache.info()['bytes'] / 1e6:.1f} MB on disk" in notes.text


def test_an_empty_cache_takes_new_settings(tmp_path, videos, encoder):
    with pytest.raises(KeyboardInterrupt):
        tssl.extract(videos / "c.mp4", tmp_path, encoder=encoder, progress=StopAt(0))
    assert tssl.extract(videos, tmp_path, encoder=encoder, views=3).cache.tokens("b.mp4").shape == (4, 3, 48)
