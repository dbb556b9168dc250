import json
import math
import runpy
import shutil
import subprocess
import sys
from functools import partial
from itertools import count, product
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from helpers import MODELS, Notes, StopAt, command, noise_video, save_encoder

import tssl
from tssl import TsslError
from tssl.encoders.image import load_encoder
from tssl.train import frames
from tssl.train.frames import FrameObjective

QUICK = {"steps": 4, "batch": 4, "blocks": 1, "device": "cpu"}
EXACT = QUICK | {"mixed_precision": False, "keep": "last", "min_cosine": -1}


def weights(folder, name="model.safetensors"):
    return safetensors.torch.load_file(Path(folder, name))


def changed(before, after):
    return {name for name in before if not torch.equal(before[name], after[name])}


def d(a, b):
    return torch.exp(a @ b / (a.norm() * b.norm()) / 0.1)


def equation_2(f, g):
    clips, times = range(len(f)), range(f.shape[1])
    terms = [
        torch.log(d(f[i, j], g[i, k]) / sum(d(f[i, j], g[m, n]) for m, n in product(clips, times) if m != i))
        for i, j, k in product(clips, times, times)
    ]
    return -sum(terms) / len(terms)


def equation_4(f, g):
    terms = [
        torch.log(d(f[i, j], g[i, j]) / sum(d(f[i, j], other) for other in g[i]))
        for i, j in product(range(len(f)), range(f.shape[1]))
    ]
    return -sum(terms) / len(terms)


@pytest.mark.parametrize("shape", [(2, 2, 3), (3, 4, 16)])
@pytest.mark.parametrize(
    ("ours", "plain"),
    [
        (lambda f, g: frames.cross_clip_loss(f, g, 0.1), equation_2),
        (lambda f, g: frames.within_clip_loss(f, g, 0.1), equation_4),
    ],
)
def test_each_loss_and_its_gradient_is_the_equation_s(ours, plain, shape):
    views = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0)).requires_grad_()
    found, expected = ours(*views), plain(*views.double()).float()
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(*(torch.autograd.grad(x, views) for x in (found, expected)), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("kind", "learns"), [("vit", "blocks.1."), ("swin", "layers.1.blocks."), ("cnn", "layer4.")]
)
def test_stage_one_trains_the_last_block_and_gives_a_plain_timm_model(tmp_path, clips, kind, learns):
    start = save_encoder(tmp_path / "start", *MODELS[kind][:2])
    result = tssl.pretrain_frames(clips / "videos", tmp_path / "out", encoder=start, **EXACT)
    moved = changed(weights(start), weights(result))
    assert any(name.startswith(learns) for name in moved)
    assert all(name.startswith((learns, "norm.")) and "running" not in name for name in moved)
    plain = timm.create_model(f"local-dir:{result.path}", pretrained=True)
    assert not changed(plain.state_dict(), weights(result))
    assert tssl.extract(clips / "videos/rise", tmp_path / "cache", encoder=result).extracted


def test_stage_one_lowers_the_loss_of_the_tokens_themselves(tmp_path, clips, encoder):
    options = EXACT | {"steps": 30, "batch": 8, "encoder_rate": 1, "holdout": 0.25, "cross_weight": 1}
    result = tssl.pretrain_frames(clips / "videos", tmp_path, encoder=encoder, **options)
    assert result.kept["train"]["token_loss"] < result.first["train"]["token_loss"] - 0.05
    assert result.kept["unseen"]["loss"] < result.first["unseen"]["loss"]


def test_the_cross_clip_loss_counts_a_tenth_by_default(tmp_path, clips, encoder):
    figures = tssl.pretrain_frames(clips / "videos", tmp_path, encoder=encoder, steps=0).kept["train"]
    assert figures["loss"] == pytest.approx(0.1 * figures["cross"] + figures["within"])


def test_an_encoder_whose_own_tokens_got_worse_is_not_kept(tmp_path, clips, encoder, monkeypatch):
    terms, worse = FrameObjective.terms, count()
    monkeypatch.setattr(FrameObjective, "terms", lambda *given: terms(*given) | {"token_loss": next(worse)})
    train = partial(tssl.pretrain_frames, clips / "videos", encoder=encoder, **QUICK | {"steps": 25})
    assert not changed(weights(encoder), weights(train(tmp_path / "nine", holdout=0.5)))
    assert train(tmp_path / "two", holdout=0.1).kept["step"] == 25  # so few videos decide nothing


def test_an_encoder_that_strays_is_not_kept(tmp_path, clips, encoder):
    notes, options = Notes(), QUICK | {"steps": 60, "encoder_rate": 100}
    result = tssl.pretrain_frames(clips / "videos", tmp_path, encoder=encoder, progress=notes, **options)
    assert "By step 25 the tokens had moved" in notes.text
    assert not changed(weights(encoder), weights(result))


@pytest.mark.parametrize("train", ["pretrain_frames", "pretrain_joint"])
def test_a_resumed_run_and_checkpointing_change_nothing(tmp_path, clips, encoder, monkeypatch, train):
    def run(name, **more):
        return getattr(tssl, train)(
            clips / "videos", tmp_path / name, encoder=encoder, accumulate=2, **EXACT | more
        )

    class Stop(StopAt):
        def update(self, done, total):
            if total == 4:
                super().update(done, total)

    monkeypatch.setattr("tssl._core.artefact.SAVE_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        run("cut", progress=Stop(2))
    with pytest.raises(TsslError, match="has not finished"):
        load_encoder(str(tmp_path / "cut"))
    with pytest.raises(TsslError, match="was trained with batch 4, not 5"):
        run("cut", batch=5)
    resumed, whole = run("cut", progress=(notes := Notes())), run("whole")
    assert "Resuming from step 2" in notes.text
    assert not changed(weights(whole), weights(resumed))
    assert resumed.first == whole.first
    torch.testing.assert_close(weights(run("lean", checkpointing=True)), weights(whole), atol=1e-6, rtol=0)


def test_a_loss_that_turns_nan_keeps_the_last_good_checkpoint(tmp_path, clips, encoder, monkeypatch):
    calls, sound = [], frames.within_clip_loss

    def failing(*arguments):
        calls.extend([1] * torch.is_grad_enabled())
        return sound(*arguments) * (math.nan if len(calls) > 2 else 1)

    monkeypatch.setattr("tssl._core.artefact.SAVE_SECONDS", 0)
    monkeypatch.setattr(frames, "within_clip_loss", failing)
    with pytest.raises(TsslError, match=r"finite by step 3.*last good state"):
        tssl.pretrain_frames(clips / "videos", tmp_path, encoder=encoder, **QUICK)
    saved = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
    assert saved["state"]["step"] == 2
    assert all(value.isfinite().all() for value in saved["model"].values())


def test_videos_that_fail_before_or_during_training_are_reported(tmp_path, clips, encoder, capsys):
    videos = shutil.copytree(clips / "videos/rise", tmp_path / "videos")
    (videos / "empty.mp4").touch()
    noise_video(videos / "single.mp4", 1)
    options = "--encoder", encoder, "--steps", 2, "--set", "holdout=0"
    for _ in range(2):  # a finished run still says so
        assert command(capsys, "pretrain-frames", videos, "--out", tmp_path / "a", *options).code == 3

    class Vandal(Notes):
        def start(self, label, *_):
            if label == "Training":
                (videos / "rise_00.mp4").unlink()

    result = tssl.pretrain_frames(
        videos, tmp_path / "b", encoder=encoder, progress=Vandal(), holdout=0, **QUICK
    )
    assert sorted(result.skipped) == ["empty.mp4", "rise_00.mp4"]


def test_joint_training_gives_an_encoder_and_a_head_that_the_rest_accepts(tmp_path, clips, encoder, capsys):
    videos, table, out = clips / "videos", clips / "dataset.csv", tmp_path / "joint"
    options = "--encoder", encoder, "--dataset", table, "--steps", 3, "--image-size", 48, "--set", "keep=last"
    done = command(capsys, "pretrain-joint", videos, "--out", out, "--set", "blocks=all", *options)
    assert (done.code, "OFL AP" in done.out) == (0, True)
    cache = tssl.extract(videos, tmp_path / "cache", encoder=out, precision="fp32").cache
    scores = tssl.evaluate(cache, table, out)
    assert (cache.spec.encoder.image_size, scores["queries_seen_by_head"]) == (48, 0)
    assert tssl.Head.load(out).has_seen(cache, cache.video_ids).sum() >= 10
    assert len(tssl.build_index(cache, tmp_path / "index", out).retrieve(videos / "rise/rise_00.mp4")) == 10
    assert tssl.finetune(videos, table, tmp_path / "tuned", encoder=out, **QUICK).scores["videos"] == 6
    assert json.loads((tmp_path / "tuned/classifier.json").read_text())["head"]["change_width"] == 0


def test_a_run_that_still_counts_as_finished_keeps_its_head(tmp_path, clips, encoder, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    tssl.pretrain_joint(clips / "videos", tmp_path, encoder=encoder, **EXACT)
    monkeypatch.setattr("tssl.train.run.write_manifest", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tssl.pretrain_frames(clips / "videos", tmp_path, encoder=encoder, overwrite=True, **EXACT)
    assert tssl.Head.load(tssl.pretrain_joint(clips / "videos", tmp_path, encoder=encoder, **EXACT).path)


@pytest.mark.parametrize("train", ["pretrain_frames", "pretrain_joint"])
def test_the_paper_s_preset_runs(tmp_path, clips, encoder, train):
    result = getattr(tssl, train)(clips / "videos", tmp_path, encoder=encoder, preset="paper", steps=1)
    assert "patch_embed.proj.weight" in changed(weights(encoder), weights(result))


def test_run_chains_both_stages_and_keeps_its_encoder(tmp_path, clips, encoder):
    videos = shutil.copytree(clips / "videos", tmp_path / "videos")
    options = {
        "encoder": encoder,
        "pretrain_frames": True,
        "encoder_steps": 2,
        "steps": 2,
        "precision": "fp32",
    }
    first = tssl.run(videos, tmp_path / "out", **options)
    assert first.extraction.cache.spec.encoder.name == str(tmp_path / "out/encoder")
    noise_video(videos / "new.mp4", 20)
    manifest = tmp_path / "out/encoder/encoder.json"  # as if it had been trained under other defaults
    manifest.write_text(manifest.read_text().replace('"cross_weight": 0.1,', ""))
    assert tssl.run(videos, tmp_path / "out", **options).extraction.extracted == ["new.mp4"]


def test_two_ranks_have_the_losses_of_one(tmp_path, clips, encoder, finished, monkeypatch):
    script = tmp_path / "train.py"
    script.write_text(f"""
import sys, tssl
out, videos = sys.argv[1], {str(clips / "videos")!r}
common = dict(steps=3, batch=5, accumulate=2, mixed_precision=False, keep="last", device="cpu")
pixels = dict(common, encoder={encoder!r}, encoder_rate=1, blocks=1)
tssl.pretrain_temporal({str(finished / "cache")!r}, out + "/head", **common)
tssl.pretrain_frames(videos, out + "/frames", min_cosine=-1, **pixels)
tssl.pretrain_joint(videos, out + "/joint", min_cosine=-1, **pixels)
tssl.finetune(videos, {str(clips / "dataset.csv")!r}, out + "/tuned", **pixels)
tssl.pretrain_masked(videos, out + "/masked", frames=2, vocabulary=2, image_batch=3, **pixels)
""")
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--local-addr=127.0.0.1",
    ]
    monkeypatch.setattr(sys, "argv", [script, str(tmp_path / "one")])
    runpy.run_path(script)
    subprocess.run(
        [sys.executable, *torchrun, "--rdzv-endpoint=127.0.0.1:0", script, tmp_path / "two"], check=True
    )
    for name in ("head", "frames", "joint", "tuned", "masked"):
        one, two = (
            json.loads((tmp_path / n / name / "metrics.jsonl").read_text().splitlines()[-1])
            for n in ("one", "two")
        )
        assert two["step"] == 3
        np.testing.assert_allclose(two["train"]["loss"], one["train"]["loss"], rtol=2e-4, err_msg=name)
    assert (tmp_path / "one/tuned/scores.json").read_text() == (
        tmp_path / "two/tuned/scores.json"
    ).read_text()
