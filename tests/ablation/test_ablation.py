import csv
import json
import statistics

import pytest
from helpers import SMALL_HEAD, Recurrent, smoothness
from PIL import Image

import tssl
from tssl import TsslError
from tssl._core.artefact import read_json
from tssl.ablation import runner
from tssl.ablation.plan import plan_variants, read_plan
from tssl.ablation.report import summarise
from tssl.ablation.studies import STUDIES

QUICK = SMALL_HEAD | {"steps": 4}


@pytest.fixture
def ablate(tmp_path, clips, finished):
    def call(dataset=clips / "dataset.csv", **options):
        return tssl.ablate(
            finished / "cache", dataset, tmp_path / "out", **{"seeds": 1, "jobs": 1} | QUICK | options
        )

    return call


def test_a_grid_equals_single_runs_and_shares_its_heads(tmp_path, clips, finished, ablate, monkeypatch):
    grid = {"width": [16, 32], "temporal-weight": [1, 4]}
    result = ablate(grid=grid, seeds=[0, 5])
    assert len(result.scores) == 2 + 4
    assert len(list(tmp_path.glob("out/heads/*"))) == 2 * 2

    table, singles = clips / "dataset.csv", []
    for seed in (0, 5):
        options = QUICK | {"width": 16, "temporal_weight": 4, "seed": seed}
        head = tssl.pretrain_temporal(finished / "cache", tmp_path / str(seed), dataset=table, **options)
        singles.append(tssl.evaluate(finished / "cache", table, head))
    row, aps = result.scores["width=16, temporal_weight=4"], [s["pretext"]["ofl_ap"] for s in singles]
    assert list(row["r1"].seeds.values()) == pytest.approx([s["features"]["fused"]["r1"] for s in singles])
    assert (row["ofl_ap"].mean, row["ofl_ap"].spread) == pytest.approx(
        (statistics.mean(aps), statistics.stdev(aps))
    )

    out = tmp_path / "out"
    assert json.loads((out / "results.json").read_text())["scores"]["static"]["r1"]["spread"] is None
    assert [r["variant"] for r in csv.DictReader((out / "results.csv").read_text().splitlines())] == list(
        result.scores
    )
    assert f"| {row['r1']} |" in (out / "results.md").read_text()
    assert Image.open(out / "results.png").width > 500

    monkeypatch.setattr(runner, "_carry_out", None)  # a rerun has nothing to do
    assert ablate(grid=grid, seeds=[0, 5]) == result


def test_a_study_extracts_the_views_that_it_needs(tmp_path, ablate):
    result = ablate(study="table2", encoder_steps=2)
    assert list(result.scores) == ["drift", *STUDIES["table2"].variants]
    tuned, cache, frame_wise = sorted(
        map(tssl.FeatureCache.open, tmp_path.glob("out/caches/*")),
        key=lambda c: (c.views, c.spec.settings.augmentation.frame_crop),
    )
    assert set(frame_wise.frame_counts) == {24}  # a head of tokens gets every frame
    (folder,) = tmp_path.glob("out/encoders/*")
    assert tuned.spec.encoder.name == str(folder)
    assert len(trained := read_json(folder / "videos.json")) == 12
    assert not any("_02" in video for video in trained)  # the test rows
    video = cache.video_ids[0]
    assert not cache.spec.settings.augmentation.frame_crop
    assert (cache.tokens(video) == frame_wise.tokens(video)).all((0, 2)).tolist() == [True, False]


def test_stage_one_follows_the_preset_and_each_seed(tmp_path, ablate):
    variants = {"(a)": STUDIES["table2"].variants["(a) stage one: static"]}
    result = ablate(variants=variants, encoder_steps=1, preset="paper", seeds=[3, 4])
    asked = [read_json(path)["asked"] for path in tmp_path.glob("out/encoders/*/encoder.json")]
    assert sorted((each["seed"], each["blocks"], each["cross_weight"]) for each in asked) == [
        (3, None, 1),
        (4, None, 1),
    ]
    assert list(result.scores["(a)"]["r1"].seeds) == [3, 4]


def test_a_variant_of_the_tokens_is_compared_on_its_own_cache(tmp_path, ablate):
    ablate(grid={"frame_step": [1, 2]})
    caches = map(tssl.FeatureCache.open, tmp_path.glob("out/caches/*"))
    assert sorted(set(cache.frame_counts).pop() for cache in caches) == [12, 24]


def test_folds_never_read_test_rows_or_train_on_their_queries(tmp_path, clips, finished, ablate):
    result = ablate(folds=2, holdout=0)
    cache = tssl.FeatureCache.open(finished / "cache")
    first, second = (
        tssl.Head.load(tmp_path / "out/heads" / h).has_seen(cache, cache.video_ids)
        for h in result.heads["default"]
    )
    assert not (first & second).any()
    assert (first | second).tolist() == ["_02" not in video for video in cache.video_ids]
    assert "12 videos in 2 folds" in result.notes[0]


def test_own_models_and_losses_run_in_other_processes(ablate):
    variants = {
        "gru": {"model": Recurrent},
        "narrow": {"model": lambda dim: Recurrent(dim, 4), "loss": smoothness},
    }
    result = ablate(variants=variants, jobs=2)
    assert result.heads["gru"] != result.heads["narrow"]
    assert result.scores["gru"]["ofl_ap"] != result.scores["narrow"]["ofl_ap"]


def test_an_empty_list_of_tasks_reuses_the_default_head(ablate):
    result = ablate(variants={"default": {}, "none": {"tasks": []}})
    assert result.heads["none"] == result.heads["default"]


def test_tokenizers_of_one_name_and_version_do_not_share_a_run():
    variants = {"a": {"tokenizer": lambda frames: 0}, "b": {"tokenizer": lambda frames: 1}}
    common = {"pretrain_masked": True, "code_version": "v1", "vocabulary": 2}
    first, second = (
        [variant.masked["code_version"] for variant in plan_variants(None, variants, None, common)]
        for _ in range(2)
    )
    assert first == second
    assert len(set(first)) == 2


@pytest.mark.parametrize("study", STUDIES)
def test_each_study_s_rows_differ(study):
    variants = plan_variants(study, None, None, {})
    assert (
        len({repr((v.feature, v.settings, v.tokens, v.views, v.masked)) for v in variants})
        == len(variants)
        > 1
    )


def test_a_toml_plan(tmp_path):
    text = "\ufeffSeeds = [1, 2]\r\n[Set]\r\nSteps = 5\r\n"
    text += '[grid]\r\nskips = [[1, 2], [2, 4]]\r\n[variants."No OFL"]\r\nofl = 0\r\n'
    (tmp_path / "plan.toml").write_bytes(text.encode())
    plan = read_plan(tmp_path / "plan.toml")
    variants = plan_variants(None, plan["variants"], plan["grid"], plan["set"])
    assert [(v.name, (s := v.settings(True)).steps, s.ofl, s.skips) for v in variants] == [
        ("No OFL, skips=[1, 2]", 5, 0, (1, 2)),
        ("No OFL, skips=[2, 4]", 5, 0, (2, 4)),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[grid]\nlayer = [1]", "did you mean layers"),
        ("[grid]\nlayers = 1, 2", "not valid TOML"),
        ("[grid]\nlayers = []", "number of variants"),
        ("[grid]\nseed = [1, 2]", "not a variant"),
        ("", "is empty"),
        ("study = 'table99'", "must be one of"),
        ("[set]\nmodel = 'os.system'", "Python callables"),
        ("seeds = 'three'", "seeds must be"),
        (f"[grid]\nwidth = {list(range(4, 400, 4))}\nlayers = {list(range(1, 99))}", "between 1 and 1000"),
    ],
)
def test_bad_plans_name_the_file_and_the_cause(tmp_path, text, message):
    (tmp_path / "plan.toml").write_text(text)
    with pytest.raises(TsslError, match=rf"plan\.toml.*{message}"):
        read_plan(tmp_path / "plan.toml")


def test_folds_are_pooled_tables_averaged_and_names_stay_text():
    def fold(r1, queries):
        return {"r1": r1, "queries": queries, "head": None}

    name = r"=1|<b>$\x$"
    result = summarise("t", [], {(name, 0, 0): [fold(100, 1), fold(0, 3)], (name, 0, 1): [fold(75, 9)]})
    assert result.scores[name]["r1"].mean == 50
    assert result.csv().splitlines()[1].startswith("'=1")
    assert r"| =1\|\<b\>\$\\x\$ |" in result.markdown()
    assert result.png().startswith(b"\x89PNG")
