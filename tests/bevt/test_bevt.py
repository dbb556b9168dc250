import json
import shutil

import dall_e
import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import BOTH, StopAt, command, cosines, shaken
from PIL import Image

import tssl
from tssl import TsslError
from tssl._core.progress import SILENT
from tssl.bevt.pretrain import make_streams
from tssl.bevt.settings import MaskedSettings
from tssl.bevt.tokenizer import own_tokenizer
from tssl.encoders.video.loading import as_backbone, load_model
from tssl.train.collection import Collection
from tssl.train.settings import finetune_settings
from tssl.train.start import Start
from tssl.video import render
from tssl.video.sources import find_videos

QUICK = {"steps": 2, "vocabulary": 4, "frames": 4, "image_batch": 4, "mixed_precision": False}


class Brightness(torch.nn.Module):
    vocabulary = 4

    def forward(self, images):
        return (F.avg_pool2d(images.mean(1), 8) * 3.99).long()


@pytest.fixture(scope="module")
def few(clips, tmp_path_factory):
    return shutil.copytree(clips / "videos/rise", tmp_path_factory.mktemp("few") / "videos")


@pytest.fixture(scope="module", params=["timesformer", "swin"])
def trained(request, tmp_path_factory, clips, starts):
    options = QUICK | {"encoder": starts[request.param], "dataset": clips / "dataset.csv", "encoder_rate": 5}
    return tssl.pretrain_masked(clips / "videos", tmp_path_factory.mktemp("masked"), **options)


@BOTH
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_loss_and_its_gradients_are_those_of_logits_at_every_position(
    tmp_path, few, starts, kind, checkpointing
):
    start = Start.load({"encoder": starts[kind]}, tmp_path)
    videos = Collection(find_videos(few), start.spec, None, SILENT)
    settings = MaskedSettings(
        **QUICK | {"frames": 8}, anchor_weight=0, batch=3, video_weight=0.5, checkpointing=checkpointing
    )
    tokenizer, _ = own_tokenizer(Brightness(), None, 32, 4, torch.device("cpu"))
    with make_streams(
        as_backbone(start.encoder, 8), tokenizer, videos, videos, settings, tmp_path
    ) as streams:
        model, expected = shaken(streams.model).train(), 0
        for task, stream, batch, weight in (
            (streams.image, model.image, 1, 1),
            (streams.video, model.video, 0, 0.5),
        ):
            crops, plan = task.loader.crops(task._numbered(batch))
            losses = []
            for clip, mask in zip(crops[:, 0], torch.from_numpy(plan.targets["mask"][:, 0]), strict=True):
                patches = model.encoder.patches(clip[None])
                hidden = F.interpolate(mask[None].float(), patches.shape[2:4])[..., None]
                maps = model.encoder.maps(patches * (1 - hidden) + stream.mask_token * hidden)
                rows = stream.rows(maps, torch.ones_like(mask)[None])
                logits = stream.classify(rows).view(len(mask), 4, 4, -1, 4)
                tokens, each = Brightness()(clip.permute(0, 3, 1, 2) / 255), len(clip) // len(mask)
                losses += [
                    F.cross_entropy(logits[time, row, column, n], tokens[time * each + n, row, column])
                    for time, row, column in mask.nonzero()
                    for n in range(each)
                ]
            expected = expected + weight * torch.stack(losses).mean()
        results = [
            [loss, *torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)]
            for loss in (streams.loss(0), expected)
        ]
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


def test_it_learns_to_beat_the_commonest_token_on_validation_videos(tmp_path, encoder):
    from tssl.video.writer import write_video

    for number in range(24):
        write_video(
            tmp_path / f"v/{number}.mp4", [np.full((32, 32, 3), 20 + number % 4 * 64 + number, np.uint8)] * 4
        )
    options = QUICK | {"steps": 24, "learning_rate": 0.02, "holdout": 0.5}
    result = tssl.pretrain_masked(
        tmp_path / "v", tmp_path / "out", encoder=encoder, tokenizer=Brightness(), **options
    )
    figures = result.kept["unseen"]
    assert figures["video_accuracy"] > 95 > 60 > figures["video_commonest"]
    assert figures["video_nearest"] == 100


def test_the_image_stream_is_a_timm_encoder(tmp_path, trained, few):
    cache = tssl.extract(few, tmp_path, encoder=trained, precision="fp32", views=1).cache
    assert len({(trained.path / name).stat().st_mode for name in ("config.json", "model.safetensors")}) == 1
    model = timm.create_model(f"local-dir:{trained.path}", pretrained=True).eval()
    frame = render.squares(render.batch_of(next(iter(tssl.read_frames(few / "rise_00.mp4"))).pixels), 32)
    expected = model(load_model(str(trained.path)).normalised(frame)).detach()
    assert cosines(cache.tokens("rise_00.mp4")[0], expected) > 0.9999


def test_clip_features_are_cached_scored_and_searched(tmp_path, trained, clips):
    copy = shutil.copytree(trained.video, tmp_path / "model")
    cache = tssl.extract(clips / "videos", tmp_path / "cache", encoder=copy, precision="fp32").cache
    model, video = load_model(str(copy)), clips / "videos/rise/rise_00.mp4"
    assert (cache.spec.settings.views, cache.spec.settings.fps) == (1, model.fps)
    frames = [frame.pixels for frame in tssl.read_frames(video, fps=model.fps)]
    filled = np.stack(frames + frames[-1:] * (-len(frames) % 4))
    expected = model(render.squares(torch.from_numpy(filled), 32))[: len(frames)]
    np.testing.assert_allclose(cache.tokens("rise/rise_00.mp4")[:, 0], expected, atol=3e-3)
    scores = tssl.evaluate(cache, clips / "dataset.csv")["features"]
    assert scores["fused"] == scores["static"]
    index = tssl.build_index(cache, tmp_path / "index")
    with pytest.raises(TsslError, match="without a head"):
        tssl.pretrain_temporal(cache, tmp_path / "head")
    with pytest.raises(TsslError, match="needs no head"):
        tssl.run(clips / "videos", tmp_path / "run", encoder=copy)
    shutil.rmtree(copy)
    (best,) = index.retrieve(video, k=1)
    assert (best.video, best.score) == ("rise/rise_00.mp4", pytest.approx(1, abs=1e-3))


def test_the_fast_engine_gives_pytorch_s_clip_features(trained):
    from tssl.engines.choice import float_engine

    model = load_model(str(trained.video))
    crops = torch.randint(256, (12, 32, 32, 3), dtype=torch.uint8)
    engine = float_engine(model, 32, "fp32", torch.device("cpu"), 10**4)
    assert engine.name == "OpenVINO" or model.kind == "swin"  # one this small may be miscompiled
    np.testing.assert_allclose(engine.embed_all(crops), model(crops), atol=1e-4)


def test_fine_tuning_takes_the_video_model_and_stores_one(tmp_path, trained, clips):
    options = {"steps": 2, "frames": 8, "test_clips": 1, "blocks": None, "encoder_rate": 1}
    result = tssl.finetune(clips / "videos", clips / "dataset.csv", tmp_path, encoder=trained, **options)
    before, after = (load_model(str(path)) for path in (trained.video, result.path))
    assert (after.kind, after.frames, after.fps, result.scores["videos"]) == (before.kind, 8, before.fps, 6)
    assert not torch.equal(*(list(model.parameters())[-1] for model in (before, after)))
    predicted = tssl.Classifier.load(tmp_path).predict(clips / "videos/rise/rise_00.mp4")
    (probabilities,) = predicted.chances.values()
    assert sum(probabilities.values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("preset", "backbone", "expected"),
    [
        ("paper", "swin", {"frames": 32, "epochs": 60, "batch": 64, "schedule": "cosine", "blocks": None}),
        ("paper", "timesformer", {"frames": 8, "epochs": 30, "test_clips": 1, "test_crops": 3}),
        ("paper-ssv2", "timesformer", {"epochs": 15, "flip": False}),
        ("paper-ssv2", "swin", {"epochs": 60, "flip": False}),
    ],
)
def test_the_appendix_s_presets(preset, backbone, expected):
    assert vars(finetune_settings(backbone, {"preset": preset})).items() >= expected.items()


@pytest.mark.parametrize("phase", ["Training on images", "Training both streams"])
def test_a_run_that_is_stopped_in_either_phase_resumes_exactly(tmp_path, few, starts, monkeypatch, phase):
    class Stop(StopAt):
        def start(self, label, *_):
            self.done = 2 if label == phase else 99

    options = QUICK | {"encoder": starts["swin"], "steps": 3, "image_steps": 3}
    tssl.pretrain_masked(few, tmp_path / "clean", **options)
    monkeypatch.setattr("tssl._core.artefact.SAVE_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        tssl.pretrain_masked(few, tmp_path / "stopped", progress=Stop(99), **options)
    tssl.pretrain_masked(few, tmp_path / "stopped", progress=(notes := StopAt(99)), **options)
    assert "Resuming from step 2" in notes.text
    for name in ("model.safetensors", "video/model.safetensors"):
        assert (tmp_path / "clean" / name).read_bytes() == (tmp_path / "stopped" / name).read_bytes()
    assert not list(tmp_path.rglob("checkpoint.pt"))


def test_the_command_takes_dall_e_and_a_folder_of_images(tmp_path, few, encoder, capsys):
    torch.save(dall_e.Encoder(n_hid=64, n_blk_per_group=1, vocab_size=512), tmp_path / "encoder.pkl")
    (images := tmp_path / "images/deep").mkdir(parents=True)
    for number, name in enumerate(["cat.JPG", "dog.png", "bird.webp"]):
        Image.new("L" if number else "CMYK", (40 + number, 30), 60 * number).save(images / name)
    (images / "cut.jpg").write_bytes(b"\xff\xd8")
    arguments = "pretrain-masked", few, "--out", tmp_path / "out", "--encoder", encoder
    arguments += "--images", images.parent
    arguments += "--preset", "paper", "--steps", 2, "--set", "frames=2", "--set", "mixed_precision=false"
    arguments += "--set", "batch=2", "--set", "image_batch=2"
    done = command(capsys, *arguments, "--tokenizer", tmp_path / "encoder.pkl")
    assert (done.code, "cut.jpg" in done.err, "nearest visible" in done.out) == (3, True, True)
    assert json.loads((tmp_path / "out/encoder.json").read_text())["tokenizer"].startswith("DALL-E")
    assert "was trained with tokenizer DALL-E" in " ".join(command(capsys, *arguments).err.split())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenizer": "missing.pkl"}, "missing.pkl is no file"),
        ({"tokenizer": torch.nn.Identity()}, r"must take \[2, 3, 32, 32\] images to \[2, 4, 4\] integers"),
        ({"tokenizer": torch.nn.Identity(), "vocabulary": None}, "no `vocabulary` attribute"),
        ({"frames": 1}, "TimeSformer takes clips of 2 to"),
        ({"backbone": "swin"}, "makes a timesformer, not a swin"),
        ({"images": "nowhere"}, "nowhere is no folder of images"),
    ],
)
def test_a_wrong_option_is_refused_before_anything_is_written(tmp_path, few, encoder, options, message):
    with pytest.raises(TsslError, match=message):
        tssl.pretrain_masked(few, tmp_path / "out", encoder=encoder, **QUICK | options)
    assert not (tmp_path / "out").exists()


def test_the_lambda_study_trains_a_video_model_for_each_weight(tmp_path, finished, clips):
    options = QUICK | {"steps": 1, "precision": "fp32"}
    table = clips / "dataset.csv"
    result = tssl.ablate(finished / "cache", table, tmp_path, study="bevt-lambda", seeds=1, jobs=1, **options)
    names = [row[0] for row in result.cells()[1:]]
    assert names == ["static", "drift", "lambda 0.5", "lambda 1.0", "lambda 2.0"]
    stored = [json.loads(path.read_text()) for path in tmp_path.glob("encoders/*/encoder.json")]
    assert sorted(manifest["asked"]["video_weight"] for manifest in stored) == [0.5, 1, 2]
    seen = {
        video for path in tmp_path.glob("encoders/*/videos.json") for video in json.loads(path.read_text())
    }
    assert len(seen) == 12  # the train rows
    with pytest.raises(TsslError, match="add pretrain_masked=true"):
        tssl.ablate(finished / "cache", table, tmp_path, grid={"video_weight": [1, 2]})


def test_the_cls_token_stays_near_the_starting_encoder_s(tmp_path, few, encoder):
    frames = np.array([frame.pixels for frame in tssl.read_frames(find_videos(few)[0].path)])
    crops, distances = render.squares(torch.from_numpy(frames[:4]), 32), []
    for weight in (0, 10):
        options = QUICK | {"steps": 16, "learning_rate": 0.02, "anchor_weight": weight}
        trained = tssl.pretrain_masked(few, tmp_path / str(weight), encoder=encoder, **options)
        before, after = (load_model(str(name))(crops).mean(0) for name in (encoder, trained.video))
        distances.append(1 - F.cosine_similarity(before, after, 0))
    assert distances[1] < distances[0] / 2
