"""Users can bring their own tasks, models and losses."""

import json
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SMALL_HEAD, Notes, Recurrent, StopAt, command, smoothness, token_cache, walks
from torch import nn

import tssl
from tssl import TsslError

SMALL = SMALL_HEAD | {"change_width": 32}
DOCS = Path(__file__).parents[2] / "docs"


def run_example(heading, cache, groups=5):
    """Run the code of a page, or the first under a heading, and return its variables."""
    rows = [f"{v},{'ab'[i % 2]},{'train' if i % groups else 'test'}" for i, v in enumerate(cache.video_ids)]
    Path("split1.csv").write_text("\n".join(["video,label,split", *rows]))
    if heading.endswith(".md"):
        code = "".join(re.findall(r"```python\n(.*?)```", (DOCS / heading).read_text(), re.DOTALL))
        code = code.replace('"cache"', "cache").replace("table.csv", "split1.csv").replace("folds=2, ", "")
    else:
        code = re.search(
            rf"## {heading}\n.*?```python\n(.*?)```", (DOCS / "python.md").read_text(), re.DOTALL
        )[1]
    code = code.replace("steps=100", "steps=60, **SMALL").replace("seeds=2", "seeds=1, jobs=1")
    exec(code, variables := {"tssl": tssl, "cache": cache, "SMALL": SMALL_HEAD})
    return variables


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return token_cache(tmp_path_factory.mktemp("cache"), walks(40))


def test_the_manual_s_arrow_of_time_trains_is_scored_and_is_ablated(tmp_path, capsys):
    drift = np.arange(40)[:, None, None] * np.linspace(-0.3, 0.3, 24)  # it tells the direction of time
    cache = token_cache(tmp_path, {video: tokens + drift for video, tokens in walks(40).items()})
    found = run_example("walkthroughs/pretext.md", cache)
    assert found["head"].pretext["unseen"]["arrow_top1"] > 90
    assert found["table"].scores["with the arrow"]["arrow_top1"].mean > 90
    assert "arrow_top1" not in found["table"].scores["without"]
    assert "arrow top1" in found["table"].markdown()

    loaded = tssl.Head.load("arrow", tasks=[found["ArrowOfTime"]()])
    other = token_cache(tmp_path / "other", {v: t + drift for v, t in walks(40, seed=1).items()})
    assert tssl.evaluate(other, "split1.csv", loaded, report="report.html")["pretext"]["arrow_top1"] > 90
    assert command(capsys, "index", tmp_path, "--head", "arrow", "--out", "index").code == 0


def test_the_manual_s_loss_trains_although_one_validation_video_gives_no_pair(tmp_path):
    head = run_example("Your own model and loss", token_cache(tmp_path, walks(15)))["head"]
    assert (head.pretext["unseen"]["videos"], head.manifest["step"]) == (1, 60)


class Backwards(tssl.PretextTask):
    name = "backwards"

    def sample(self, rng, lengths):
        return lengths[:, None] - np.arange(8), lengths

    def output_layer(self, width):
        return nn.Identity()

    def loss(self, layer, outputs, targets):
        return outputs.mean()


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ([Backwards()], "backwards must sample .* below each video's length"),
        ([Backwards], "instances of tssl.PretextTask"),
        (Backwards(), "a list"),
        ([Backwards(), Backwards()], "a one-word `name` of its own"),
    ],
)
def test_a_wrong_task_is_refused_before_anything_is_written(tmp_path, cache, tasks, message):
    with pytest.raises(TsslError, match=message):
        tssl.pretrain_temporal(cache, tmp_path / "head", tasks=tasks, **SMALL)
    assert not (tmp_path / "head").exists()


def test_a_user_s_own_model_and_loss(tmp_path, cache):
    off = {"ofl": 0, "tsp": 0, "contrast": 0}
    head = tssl.pretrain_temporal(
        cache, tmp_path, model=Recurrent, loss=smoothness, steps=50, batch=16, **off
    )
    first, last = (
        json.loads(line)["unseen"] for line in (tmp_path / "metrics.jsonl").read_text().splitlines()
    )
    assert last["custom"] < first["custom"]
    with pytest.raises(TsslError, match="your own model, Recurrent"):
        tssl.Head.load(tmp_path)
    clip, loaded = cache.tokens("v000")[None, :8, 0], tssl.Head.load(tmp_path, model=Recurrent)
    np.testing.assert_array_equal(loaded.embed_clips("order", clip), head.embed_clips("order", clip))


class Offset(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.zeros(()))

    def forward(self, model, batch):
        return (self.offset - 1).square()


def test_a_loss_s_parameters_learn_and_are_checkpointed(tmp_path, cache, monkeypatch):
    train = partial(tssl.pretrain_temporal, cache, steps=20, code_version="v1", **SMALL)
    train(tmp_path / "clean", loss=(clean := Offset()))
    monkeypatch.setattr("tssl._core.artefact.SAVE_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "cut", loss=Offset(), progress=StopAt(11))
    train(tmp_path / "cut", loss=(resumed := Offset()), progress=(notes := Notes()))
    train(tmp_path / "cut", loss=(reused := Offset()))
    assert "Resuming from step 11" in notes.text
    assert clean.offset.item() == resumed.offset.item() == reused.offset.item() > 0.01
    assert tssl.Head.load(tmp_path / "cut").manifest["loss"] == "Offset"


@pytest.mark.parametrize("wrap", [lambda m: m.forward, partial, lambda m: partial(m.forward)])
def test_a_loss_s_parameters_learn_behind_a_method_or_a_partial(tmp_path, cache, wrap):
    tssl.pretrain_temporal(cache, tmp_path, loss=wrap(loss := Offset()), steps=2, **SMALL)
    assert loss.offset.item() > 0


def test_a_run_with_custom_code_is_reused_only_under_its_name(tmp_path, cache):
    factor = np.ones(1)

    def loss(model, batch):
        return float(factor[0]) * smoothness(model, batch)

    train = partial(tssl.pretrain_temporal, cache, tmp_path, loss=loss, steps=3, **SMALL)
    first, factor[0] = train().manifest["weights"], 9
    with pytest.raises(TsslError, match=r"your own code, which may have changed.*code_version.*overwrite"):
        train()
    second = train(overwrite=True, code_version="v2").manifest["weights"]
    assert train(code_version="v2", progress=(notes := Notes())).manifest["weights"] == second != first
    assert "already trained" in notes.text
    with pytest.raises(TsslError, match="code-version v2, not v3"):
        train(code_version="v3")


def test_an_ablation_reuses_only_named_code_and_never_trains_the_user_s_module(tmp_path, clips, finished):
    loss = Offset()

    def heads(**options):
        arguments = finished / "cache", clips / "dataset.csv", tmp_path
        result = tssl.ablate(*arguments, loss=loss, seeds=1, jobs=1, steps=2, **SMALL | options)
        return result.heads["default"]

    assert heads() != heads()
    assert heads(code_version="v1") == heads(code_version="v1") != heads(code_version="v2")
    assert loss.offset.item() == 0
