import os
import shutil
import threading

import av
import numpy as np
import pytest
import timm
import torch
from helpers import Notes, StopAt, cosines, noise_video, save_encoder
from PIL import Image

import tssl
from tssl import TsslError
from tssl.engines.base import TorchEngine
from tssl.extraction import embedder, frames


@pytest.fixture
def videos(tmp_path):
    for seed, name in enumerate(["a/x.mp4", "b/x.mp4", "c.mkv"]):
        noise_video(tmp_path / "videos" / name, frames=5 + seed, seed=seed)
    return tmp_path / "videos"


def timm_pipeline(name, path, step=1, **arguments):
    model = timm.create_model(name, pretrained=True, **arguments).eval()
    size = {"input_size": (3, *model.patch_embed.img_size)}
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model) | size)
    with av.open(str(path)) as container, torch.no_grad():
        frames = list(container.decode(video=0))[::step]
        matrix = "ITU709" if frames[0].height >= 720 else None  # as players take HD
        images = [transform(frame.to_image(src_colorspace=matrix)) for frame in frames]
        return model.forward_features(torch.stack(images))[:, 0].numpy()


def test_view_0_is_timm_s_pipeline(tmp_path, videos, encoder):
    cache = tssl.extract(videos, tmp_path / "cache", encoder=encoder, fit="crop", views=3, frame_step=2).cache
    assert cache.video_ids == ["a/x.mp4", "b/x.mp4", "c.mkv"]
    tokens = cache.tokens("c.mkv")
    assert tokens.shape == (4, 3, 48)
    assert cosines(tokens[:, 0], timm_pipeline(f"local-dir:{encoder}", videos / "c.mkv", 2)).min() > 0.9999
    np.testing.assert_allclose(cache.timestamps("c.mkv"), [0, 0.08, 0.16, 0.24])


@pytest.mark.parametrize("name", ["ucf101.avi", "vp9_1080p.webm", "bt709_full_range.mp4"])
def test_view_0_is_timm_s_pipeline_with_real_weights(tmp_path, data, name):
    path = data / "formats" / name
    cache = tssl.extract(path, tmp_path, fit="crop", views=1, frame_step=25, precision="fp32").cache
    expected = timm_pipeline(cache.spec.encoder.name, path, 25, img_size=196)
    assert cosines(cache.tokens(name)[:, 0], expected).min() > 0.999


def test_each_video_is_decoded_once(tmp_path, videos, encoder, monkeypatch):
    decoded, isolated = [], frames.isolated
    monkeypatch.setattr(
        frames, "isolated", lambda *a, **options: decoded.append(a[1]) or isolated(*a, **options)
    )
    tssl.extract(videos, tmp_path / "cache", encoder=encoder, views=4)
    assert len(decoded) == len(set(decoded)) == 3


def test_a_rerun_does_what_is_new_changed_or_failed(tmp_path, videos, encoder, monkeypatch):
    out, notes = tmp_path / "cache", Notes()
    (videos / "bad.mp4").touch()
    first = tssl.extract(videos, out, encoder=encoder, views=3, frame_step=1, progress=notes)
    assert (len(first.extracted), list(first.skipped)) == (3, ["bad.mp4"])
    assert "bad.mp4: the file is empty" in notes.text
    assert "MB on disk" in notes.text

    noise_video(videos / "bad.mp4", seed=5)
    noise_video(videos / "new.mp4", seed=6)
    noise_video(videos / "a/x.mp4", frames=9, seed=7)
    os.utime(videos / "c.mkv", (0, 0))
    second = tssl.extract(videos, out)
    assert (sorted(second.extracted), second.unchanged) == (["a/x.mp4", "bad.mp4", "new.mp4"], 2)
    assert second.cache.tokens("a/x.mp4").shape == (9, 3, 48)

    monkeypatch.setattr(embedder, "stored_engine", None)  # nothing to do must load nothing
    assert tssl.extract(shutil.copytree(videos, tmp_path / "copy"), out).unchanged == 5


def test_an_interrupted_video_resumes_to_the_same_tokens(tmp_path, encoder, monkeypatch):
    video = noise_video(tmp_path / "long.mp4", frames=60)
    clean = tssl.extract(video, tmp_path / "clean", encoder=encoder, flow=False).cache
    monkeypatch.setattr("tssl._core.artefact.SAVE_SECONDS", 0.0)
    with pytest.raises(KeyboardInterrupt):
        tssl.extract(video, tmp_path / "cache", encoder=encoder, flow=False, progress=StopAt(20))
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("tssl")]
    assert tssl.FeatureCache.open(tmp_path / "cache").video_ids == []
    resumed = tssl.extract(video, tmp_path / "cache")
    assert resumed.crops == 120 - 40
    np.testing.assert_array_equal(resumed.cache.tokens("long.mp4"), clean.tokens("long.mp4"))
    np.testing.assert_array_equal(resumed.cache.timestamps("long.mp4"), clean.timestamps("long.mp4"))


def test_ctrl_c_keeps_what_was_finished(tmp_path, videos, encoder):
    with pytest.raises(KeyboardInterrupt):
        tssl.extract(videos, tmp_path / "cache", encoder=encoder, progress=StopAt(12))
    assert len(tssl.FeatureCache.open(tmp_path / "cache")) == 3


def test_other_settings_are_refused_by_name(tmp_path, videos, encoder):
    out = tmp_path / "cache"
    tssl.extract(videos, out, encoder=encoder)
    for options, message in [
        ({"views": 4}, "views 2, not 4"),
        ({"fit": "crop"}, "fit whole, not crop"),
        ({"fps": 5}, "fps 2.0, not 5"),
        ({"encoder": "resnet18.a1_in1k"}, "not resnet18"),
        ({"encoder": save_encoder(tmp_path / "other", seed=1)}, "made with weights"),
    ]:
        with pytest.raises(TsslError, match=message):
            tssl.extract(videos, out, **options)
    assert tssl.extract(videos, out, encoder=shutil.copytree(encoder, tmp_path / "moved")).unchanged == 3


def test_like_takes_the_settings_and_reuses_view_0(tmp_path, videos, encoder, monkeypatch):
    options = {"encoder": encoder, "fit": "crop", "frame_step": 2}
    tssl.extract(videos, tmp_path / "a", **options)
    direct = tssl.extract(videos, tmp_path / "b", views=3, **options).cache
    embedded, embed = [], TorchEngine.run
    monkeypatch.setattr(
        TorchEngine, "run", lambda self, crops: embedded.append(len(crops)) or embed(self, crops)
    )
    copied = tssl.extract(videos, tmp_path / "c", like=tmp_path / "a", views=3).cache
    assert copied.spec == direct.spec
    assert sum(embedded) == 2 * direct.frame_counts.sum()
    np.testing.assert_allclose(copied.tokens("c.mkv"), direct.tokens("c.mkv"), atol=2e-3)


def test_clashing_ids_never_replace_tokens(tmp_path, videos, encoder):
    tssl.extract(videos / "a", tmp_path / "cache", encoder=encoder)
    with pytest.raises(TsslError, match=r"has the id x\.mp4 from"):
        tssl.extract(videos / "b", tmp_path / "cache")


def test_someone_else_s_folder_is_left_alone(videos, encoder):
    before = sorted(videos.rglob("*"))
    with pytest.raises(TsslError, match="is not a tssl cache"):
        tssl.extract(videos, videos, encoder=encoder)
    assert sorted(videos.rglob("*")) == before


def test_tokens_that_overflow_are_never_stored(tmp_path, videos, encoder, monkeypatch):
    monkeypatch.setattr(TorchEngine, "run", lambda self, crops: torch.full((len(crops), 17, 48), 1e6))
    result = tssl.extract(videos, tmp_path / "cache", encoder=encoder)
    assert (len(result.cache), len(result.skipped)) == (0, 3)


def test_bad_files_do_not_stop_calibration(tmp_path, videos, encoder):
    for number in range(6):
        (videos / f"bad{number}.mp4").write_text("no video")
    result = tssl.extract(videos, tmp_path / "cache", encoder=encoder, precision="int8")
    assert (len(result.cache), len(result.skipped)) == (3, 6)
    with pytest.raises(TsslError, match=r"none of the 1 videos .*bad0\.mp4: it is damaged"):
        tssl.extract(videos / "bad0.mp4", tmp_path / "none", encoder=encoder)
    assert not (tmp_path / "none").exists()


def test_a_broken_image_costs_that_frame_alone(tmp_path, encoder):
    for name in ("good", "bad", "worse"):
        (tmp_path / "v" / name).mkdir(parents=True)
        for number in range(3):
            Image.effect_noise((300, 300), 60).save(tmp_path / f"v/{name}/{number}.png")
    for broken in (tmp_path / "v/bad/1.png", tmp_path / "v/worse/0.png"):
        data = broken.read_bytes()
        broken.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    result = tssl.extract(tmp_path / "v", tmp_path / "cache", encoder=encoder, precision="int8")
    assert (sorted(result.extracted), sorted(result.damaged)) == (["bad", "good", "worse"], ["bad", "worse"])
    assert "(1.png)" in result.damaged["bad"]


def test_a_moved_collection_and_encoder_carry_on(tmp_path, videos, encoder):
    first, notes = shutil.copytree(encoder, tmp_path / "encoder"), Notes()
    tssl.extract(videos, tmp_path / "cache", encoder=str(first))
    moved = videos.rename(tmp_path / "moved")
    noise_video(moved / "c.mkv", seed=9)
    (moved / "b/x.mp4").unlink()
    result = tssl.extract(
        moved, tmp_path / "cache", encoder=first.rename(tmp_path / "elsewhere"), progress=notes
    )
    assert result.extracted == ["c.mkv"]
    assert "such as b/x.mp4, are gone from disk" in notes.text
    assert tssl.build_index(result.cache, tmp_path / "index").retrieve(moved / "c.mkv")[0].video == "c.mkv"


def test_the_working_directory_can_be_the_output(tmp_path, videos, encoder, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    assert len(tssl.extract(videos, ".", encoder=encoder).cache) == 3
