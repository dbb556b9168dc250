import itertools
import json
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from helpers import SMALL_HEAD, Notes, StopAt, token_cache, walks
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tssl
from tssl import TsslError
from tssl._core.optimisation import OptimiserSettings
from tssl.datasets.folds import hold_out
from tssl.datasets.table import Row
from tssl.temporal.batches import derive
from tssl.temporal.custom import NO_CODE
from tssl.temporal.model import ChangeLayer, TemporalModel
from tssl.temporal.objective import pretext_scores
from tssl.train import loop
from tssl.train.temporal import TemporalObjective

SMALL = SMALL_HEAD | {"change_width": 32}


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return token_cache(tmp_path_factory.mktemp("cache"), walks(40))


def weights(head):
    return (head.path / "head.safetensors").read_bytes()


def curves(head):
    return [json.loads(line) for line in (head.path / "metrics.jsonl").read_text().splitlines()]


def test_batches_hold_the_cache_s_tokens(cache):
    batches = tssl.ClipBatches(cache, tssl.TemporalSettings(batch=16), cache.video_ids[:20])
    batch = next(iter(batches))
    for clips in (batch.ofl, batch.tsp, *batch.pair):
        assert clips.videos.max() < 20
        for tokens, video, frames, view in zip(
            clips.tokens, clips.videos, clips.frames, clips.views, strict=True
        ):
            np.testing.assert_array_equal(tokens, cache.tokens(cache.video_ids[video])[frames, view])
    first, second = batch.pair
    assert (first.videos == second.videos).all()
    assert (first.views != second.views).all()
    assert len(set(first.videos)) == 16
    assert torch.equal(batches.batch(0).ofl.tokens, batch.ofl.tokens)
    assert not torch.equal(batches.batch(1).ofl.tokens, batch.ofl.tokens)


def test_one_long_video_gives_pairs_from_separate_stretches(tmp_path):
    first, second = tssl.ClipBatches(token_cache(tmp_path, walks(1, frames=800))).batch(0).pair
    stretches = np.hstack([first.frames, second.frames]) // 80
    assert (stretches == stretches[:, :1]).all()
    assert sorted(stretches[:, 0]) == list(range(10))


@pytest.mark.parametrize(
    ("fps", "frames", "expected"),
    [(30, 200, (4, (1, 4, 8), 48)), (25, 40, (4, (1, 2, 4), 40)), (8, 200, (1, (1, 2, 4), 16))],
)
def test_clip_settings_follow_frame_rate_and_length(tmp_path, fps, frames, expected):
    batches = tssl.ClipBatches(token_cache(tmp_path, walks(2, frames), fps))
    assert (batches.settings.stride, batches.settings.skips, batches.settings.window) == expected


def test_the_head_learns_both_tasks_on_validation_videos(tmp_path, cache):
    head = tssl.pretrain_temporal(cache, tmp_path, steps=200, learning_rate=5e-3, **SMALL)
    validation = head.pretext["unseen"]
    assert validation["ofl_ap"] > 70
    assert validation["tsp_top1"] > validation["tsp_chance"] + 15
    assert head.has_seen(cache, cache.video_ids).sum() == 40 - validation["videos"] == 36
    first, *_, last = curves(head)
    assert all(last[split]["loss"] < first[split]["loss"] for split in ("train", "unseen"))


@pytest.mark.parametrize("preset", tssl.TemporalSettings.presets)
def test_both_tasks_stay_at_chance_on_validation_random_tokens(tmp_path, preset):
    rng = np.random.default_rng(0)
    noise = token_cache(
        tmp_path / "cache", {f"v{i:03}": rng.normal(size=(rng.integers(6, 70), 2, 24)) for i in range(300)}
    )
    options = {"preset": preset, "steps": 200, "holdout": 0.5, "learning_rate": 5e-3, "keep": "last"}
    validation = tssl.pretrain_temporal(noise, tmp_path / "head", **options, **SMALL_HEAD).pretext["unseen"]
    assert validation["ofl_ap"] == pytest.approx(validation["ofl_chance"], abs=1.5)
    assert validation["tsp_top1"] == pytest.approx(100 / 3, abs=1.5)


def test_pretext_scores_of_a_model_that_knows_the_answer(tmp_path):
    numbered = token_cache(tmp_path, {"v": np.tile(np.arange(100.0)[:, None, None], (1, 2, 1))})

    class Oracle(nn.Module):
        def __init__(self):
            super().__init__()
            self.settings, self.anchor = tssl.TemporalSettings(skips=(1, 4, 8)), nn.Linear(1, 1)
            self.tasks = NO_CODE.all_tasks(self.settings)
            self.output_layers = {
                "ofl": self.ofl,
                "tsp": lambda skips: -(skips - torch.tensor([1, 4, 8])).abs(),
            }

        def forward(self, tokens):
            return tokens

        def ofl(self, frames):
            starts = frames[..., 0] - 4 * torch.arange(8)
            return -(starts[:, :, None] == starts[:, None]).sum(-1)

    scores = pretext_scores(Oracle(), numbered, ["v"])
    assert scores == pytest.approx(
        {"ofl_ap": 100, "ofl_chance": 25, "tsp_top1": 100, "tsp_chance": 33.5}, abs=1
    )


def test_the_paper_s_preset_is_appendix_c():
    settings = tssl.TemporalSettings.of({"preset": "paper"})
    model = TemporalModel(1024, settings)
    reference = nn.TransformerEncoder(nn.TransformerEncoderLayer(512, 8, batch_first=True), 6).eval()
    reference.layers.load_state_dict(model.backbone.layers.state_dict())
    tokens, linear = torch.randn(2, 8, 1024), model.backbone.reduce[0]
    expected = reference(nn.functional.gelu(linear(tokens)) + model.backbone.positions(torch.arange(8)))
    torch.testing.assert_close(model(tokens), expected, atol=1e-4, rtol=1e-4)
    assert (settings.stride, settings.max_distance, settings.skips) == (4, 64, (1, 4, 8))
    assert (settings.learning_rate, settings.weight_decay) == (1e-4, 0)
    assert (settings.batch, settings.epochs) == (128, 80)


def test_the_change_layer_against_a_plain_loop():
    layer, tokens = ChangeLayer(6, tssl.TemporalSettings(change_width=5)).eval(), torch.randn(1, 8, 6)
    steps = [tokens[0, i + gap] - tokens[0, i] for gap in (2, 4, 6) for i in range(8 - gap)]
    responses = [(step / step.square().mean().sqrt() @ layer.directions - 0.5).relu() for step in steps]
    torch.testing.assert_close(layer(tokens)[0], torch.stack(responses).mean(0), atol=1e-3, rtol=1e-3)


class Scripted:
    """This objective's validation loss follows a list, and its one weight counts the steps."""

    def __init__(self, losses, validation_videos=8):
        self.validation_videos = validation_videos
        self.model, self.losses = nn.Linear(1, 1), iter(losses)

    def loss(self, step):
        self.model.weight.data.fill_(step + 1)
        return 0 * self.model.weight.sum()

    def measure(self):
        return {"train": {"loss": 0}, "unseen": {"loss": next(self.losses)}}


def test_warm_up_halving_on_a_plateau_and_keeping_the_best(tmp_path):
    task = Scripted([5, 4, 3, 2, 3, 3, 3, 3, 3, 3])
    schedule = loop.Schedule(
        OptimiserSettings(learning_rate=1.0, weight_decay=0, schedule="plateau"), 10, 4, 1
    )
    _, kept = loop.train(task, schedule, tmp_path, torch.device("cpu"), Notes(), False)
    rates = [
        json.loads(line)["learning_rate"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()
    ]
    assert rates == [0.5, 0.75, 1, 1, 1, 1, 1, 0.5, 0.5, 0.5]
    assert kept["step"] == task.model.weight.item() == 4


def test_a_few_validation_videos_choose_nothing(tmp_path):
    task, schedule = Scripted([1, 2, 3, 4], 2), loop.Schedule(OptimiserSettings(weight_decay=0), 4, 0, 1)
    _, kept = loop.train(task, schedule, tmp_path, torch.device("cpu"), Notes(), False)
    assert kept["step"] == task.model.weight.item() == 4


@given(st.integers(20, 400), st.floats(0.05, 0.95))
def test_about_the_share_that_is_asked_for_is_held_out(count, share):
    splits = hold_out([Row(str(i), group=str(i)) for i in range(count)], share)
    assert sorted(map(int, splits["train"] + splits["unseen"])) == list(range(count))
    assert len(splits["unseen"]) / count == pytest.approx(share, abs=0.03 + 5 / count)


@pytest.mark.parametrize("share", [0.1, 0.4, 0.9])
def test_a_round_share_is_held_out_exactly(share):
    assert (
        len(hold_out([Row(str(i), group=str(i // 2)) for i in range(2000)], share)["unseen"]) == 2000 * share
    )


def test_pickled_batches_read_the_same_videos_or_refuse(tmp_path):
    batches = tssl.ClipBatches(token_cache(tmp_path, walks(6)))
    pickled, expected = pickle.dumps(batches), batches.batch(0).ofl.tokens
    token_cache(tmp_path, {"a first one": walks(1, seed=1)["v000"]})
    assert torch.equal(pickle.loads(pickled).batch(0).ofl.tokens, expected)
    tssl.drop(tmp_path, ["v002"])
    with pytest.raises(TsslError, match="changed or left since it was pickled"):
        pickle.loads(pickled)


def test_the_same_seed_gives_the_same_head_also_when_resumed(tmp_path, cache, monkeypatch):
    train = partial(tssl.pretrain_temporal, cache, steps=60, dropout=0.1, **SMALL)
    state = torch.get_rng_state()
    clean, other = train(tmp_path / "clean"), train(tmp_path / "other", seed=1)
    assert torch.equal(state, torch.get_rng_state())
    monkeypatch.setattr("tssl._core.artefact.SAVE_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "resumed", progress=StopAt(33))
    with pytest.raises(TsslError, match="has not finished training"):
        tssl.Head.load(tmp_path / "resumed")
    resumed = train(tmp_path / "resumed", overwrite=True, progress=(notes := Notes()))
    assert "Resuming from step 33" in notes.text
    assert weights(resumed) == weights(clean) != weights(other)
    assert curves(resumed) == curves(clean)


def test_a_stored_head_is_replaced_only_on_request(tmp_path, cache):
    train = partial(tssl.pretrain_temporal, out=tmp_path / "head", **SMALL)
    before = weights(train(cache, steps=2))
    with pytest.raises(TsslError, match="trained with steps 2, not 3"):
        train(cache, steps=3)
    with pytest.raises(TsslError, match="other videos"):
        train(token_cache(tmp_path / "other", walks(5)), steps=2)
    reweighted = train(cache, steps=2, temporal_weight=7)
    assert (weights(reweighted), reweighted.settings.temporal_weight) == (before, 7)
    assert weights(train(cache, steps=3, overwrite=True)) != before


def test_only_train_rows_are_read_and_never_a_label(tmp_path):
    videos, heads = walks(20), []
    for number, label in enumerate(("a", "")):
        rows = [f"{v},{label},{'train' if i < 12 else 'test'},g{i // 2}" for i, v in enumerate(videos)]
        (tmp_path / "t.csv").write_text("\n".join(["video,label,split,group", *rows]))
        changed = {
            v: tokens if i < 12 else tokens * (1 + number) for i, (v, tokens) in enumerate(videos.items())
        }
        cache = token_cache(tmp_path / f"cache{number}", changed)
        heads.append(
            tssl.pretrain_temporal(
                cache, tmp_path / f"head{number}", dataset=tmp_path / "t.csv", steps=5, **SMALL
            )
        )
    assert weights(heads[0]) == weights(heads[1])
    seen = heads[1].has_seen(cache, cache.video_ids)
    assert (seen.sum(), seen[12:].any()) == (10, False)
    assert (seen[::2] == seen[1::2]).all()


@pytest.mark.parametrize(("count", "frames", "views"), [(6, 40, 1), (1, 40, 2), (5, 5, 2), (5, 15, 3)])
def test_small_caches_train(tmp_path, count, frames, views):
    cache, notes = token_cache(tmp_path / "cache", walks(count, frames, views)), Notes()
    head = tssl.pretrain_temporal(cache, tmp_path / "head", steps=3, progress=notes, **SMALL)
    assert np.isfinite(curves(head)[-1]["train"]["loss"])
    assert ("give no OFL clip" in notes.text) == (frames < 12)
    assert np.isfinite(tssl.build_index(cache, tmp_path / "index", head).vector("v000")).all()


@pytest.mark.parametrize(
    "changes", [{"clip_level": True}, {"shuffle_frames": True}, {"change_width": 0}, {"min_distance": 8}]
)
def test_study_settings_change_the_head(tmp_path, cache, changes):
    heads = [
        tssl.pretrain_temporal(cache, tmp_path / str(len(c)), steps=2, **SMALL | c) for c in ({}, changes)
    ]
    assert weights(heads[0]) != weights(heads[1])


def test_training_under_bf16_autocast(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(loop, "has_bf16", lambda device: True)
    half = tssl.pretrain_temporal(cache, tmp_path / "half", steps=20, **SMALL)
    monkeypatch.setattr(loop, "has_bf16", lambda device: False)
    full = tssl.pretrain_temporal(cache, tmp_path / "full", steps=20, **SMALL)
    assert weights(half) != weights(full)
    assert curves(half)[-1]["train"]["loss"] == pytest.approx(curves(full)[-1]["train"]["loss"], rel=0.02)


def test_a_loss_that_diverges_stops_with_a_message(tmp_path, cache):
    with pytest.raises(TsslError, match="stopped being finite"):
        tssl.pretrain_temporal(
            cache, tmp_path, steps=5, loss=lambda model, batch: torch.tensor(np.nan), **SMALL
        )


def test_tensorboard_gets_the_curves(tmp_path, cache):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    head = tssl.pretrain_temporal(cache, tmp_path, steps=30, tensorboard=True, **SMALL)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("ofl_ap/unseen")
    assert [(e.step, e.value) for e in events] == [
        (c["step"], pytest.approx(c["unseen"]["ofl_ap"])) for c in curves(head)
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer": 1}, "did you mean layers"),
        ({"layers": 1.5}, "whole number"),
        ({"heads": 7}, "multiple of heads"),
        ({"skips": [2, 2]}, "different"),
        ({"ofl": "x"}, "a number"),
    ],
)
def test_wrong_settings_are_named(tmp_path, cache, changes, message):
    with pytest.raises(TsslError, match=message):
        tssl.pretrain_temporal(cache, tmp_path, **changes)


def test_short_held_out_videos_keep_the_head_s_skips(tmp_path):
    cache = token_cache(tmp_path, walks(4, frames=60) | {"short": walks(1, frames=30)["v000"]})
    network = TemporalModel(cache.dim, derive(tssl.TemporalSettings(**SMALL), cache, cache.video_ids))
    task = TemporalObjective(
        network, cache, {"train": cache.video_ids[1:], "unseen": ["short"]}, torch.device("cpu")
    )
    assert ["tsp" in figures for figures in task.measure().values()] == [True, False]


@pytest.mark.parametrize("names", list(itertools.permutations("abc")))
def test_a_large_group_is_never_the_held_out_one(names):
    rows = [Row(str(i), group=group) for i, group in enumerate(np.repeat(names, [90, 5, 5]))]
    assert len(hold_out(rows, 0.1)["unseen"]) == 5
