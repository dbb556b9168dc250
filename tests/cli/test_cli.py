import inspect
import json
import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pytest
import typer
from helpers import command, noise_video
from tssl_cli import guide, main

import tssl
from tssl import ExtractSettings, TemporalSettings
from tssl.bevt.settings import MaskedSettings
from tssl.propagation.tracker import PropagationSettings
from tssl.train.settings import FinetuneSettings, FrameSettings, JointSettings

ROOT = Path(__file__).parents[2]
VIDEO = "fall/fall_00.mp4"


def test_the_stages_one_by_one(tmp_path, clips, encoder, capsys):
    cache, head, index = tmp_path / "cache", tmp_path / "head", tmp_path / "index"
    table = clips / "dataset.csv"

    def output(*arguments):
        done = command(capsys, *arguments)
        assert done.code == 0, done.err
        return json.loads(done.out) if "--json" in arguments else done.out

    assert "18 extracted" in output(
        "extract", clips / "videos", "--out", cache, "--encoder", encoder, "--views", 3
    )
    info = output("info", cache, "--json")
    assert (info["videos"], info["frames"], info["views"], info["dim"]) == (18, 18 * 4, 3, 48)
    assert "4 to 4 a video" in output("info", cache)
    training = ("--dataset", table, "--steps", 5, "--set", "skips=1,2", "--set", "Pre-Norm=False")
    assert "unseen videos: OFL AP" in output("pretrain-temporal", cache, "--out", head, *training)
    assert (tssl.Head.load(head).settings.skips, tssl.Head.load(head).settings.pre_norm) == ((1, 2), False)
    output("index", cache, "--head", head, "--out", index)
    hits = output("retrieve", VIDEO, "--index", index, "-k", 3, "--json")
    assert hits == [{"video": hit.video, "score": hit.score} for hit in tssl.retrieve(VIDEO, index, 3)]
    assert f"{hits[0]['score']:.3f}  {hits[0]['video']}" in output("retrieve", VIDEO, "--index", index)
    scores = output("evaluate", cache, "--dataset", table, "--head", head, "--json")
    assert scores == tssl.evaluate(cache, table, head)
    assert list(scores["features"]) == ["static", "drift", "temporal", "fused"]
    grid = "--grid", "skips=[1,2],[1,3]", "--seeds", 1, "--steps", 2, "--jobs", 1, "--out", tmp_path / "grid"
    assert "skips=[1, 3]" in output("ablate", cache, "--dataset", table, *grid)


def test_run_skips_bad_files_resumes_and_follows_new_videos(tmp_path, clips, encoder, capsys):
    videos = shutil.copytree(clips / "videos", tmp_path / "videos")
    (videos / "[red]bad\x1b.mp4").touch()
    arguments = ("run", videos, "--out", tmp_path / "out", "--encoder", encoder, "--steps", 3)
    first = command(capsys, *arguments)
    assert first.code == 3
    assert r"[red]bad\x1b.mp4: the file is empty" in first.err
    (videos / "[red]bad\x1b.mp4").unlink()
    second = command(capsys, *arguments)
    assert (second.code, "already trained" in second.err, "0 extracted" in second.out) == (0, True, True)
    noise_video(videos / "new.mp4")
    assert "trained again" in command(capsys, *arguments).err
    assert len(tssl.VideoIndex.open(tmp_path / "out/index")) == 19


def test_the_demo_says_that_it_is_synthetic_and_motion_wins(tmp_path, monkeypatch, encoder, capsys):
    monkeypatch.setattr(tssl, "demo", partial(tssl.demo, steps=20, precision="fp32"))
    tssl.synthetic_clips(tmp_path / "synthetic", per_class=4)  # fewer than it would make itself
    done = command(capsys, "demo", "--out", tmp_path, "--encoder", encoder)
    assert (done.code, "synthetic" in done.out) == (0, True)
    features = json.loads((tmp_path / "scores.json").read_text())["features"]
    assert features["temporal"]["linear_top1"] > features["static"]["linear_top1"] + 15


def test_a_demo_that_skips_a_video_exits_with_3(tmp_path, monkeypatch, clips, encoder, capsys):
    own = shutil.copytree(clips, tmp_path / "clips")
    (own / "videos/empty.mp4").touch()
    monkeypatch.setattr("tssl.pipeline.synthetic_clips", lambda folder: own)
    monkeypatch.setattr(tssl, "demo", partial(tssl.demo, steps=1))
    assert command(capsys, "demo", "--out", tmp_path / "out", "--encoder", encoder).code == 3


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("extract nowhere --out c", 1, "nowhere does not exist"),
        ("extract {videos} --out c --encoder vit_nope", 1, "unknown encoder"),
        ("extract {videos} --out {run}/cache --views 5", 1, "views 2, not 5"),
        ("extract {videos} --out c --views 0", 2, "views must be between 1 and 64"),
        ("extract {videos} --out c --fps 5 --frame-step 2", 2, "give one of them"),
        ("extract {videos} --out c --device tpu", 2, "unknown device"),
        ("run {videos} --out c --dataset missing.csv", 1, "missing.csv does not exist"),
        ("run {videos} --out c --pretrain-frames --views 0", 2, "views must be between 1 and 64"),
        ("run {videos} --out c --set out=x", 2, "unknown setting"),
        ("info {run}/head", 1, "is not a tssl cache"),
        ("index {run}/cache --out {run}/head", 1, "is not a tssl index"),
        ("index {run}/cache --out {run}/scores.json/x", 1, "Not a directory"),
        ("retrieve x --index {run}/index -k 0", 2, "k must be at least 1"),
    ],
)
def test_bad_input_is_one_line(tmp_path, monkeypatch, clips, finished, capsys, arguments, code, message):
    monkeypatch.chdir(tmp_path)
    done = command(
        capsys, *(word.format(videos=clips / "videos", run=finished) for word in arguments.split())
    )
    assert (done.code, done.out, done.err.count("\n")) == (code, "", 1)
    assert message in done.err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "arguments", ["--help", "info cache", f"retrieve {VIDEO} --index index", "extract {} --out cache"]
)
def test_quick_commands_import_nothing_slow(clips, finished, arguments):
    call = [sys.executable, "-X", "importtime", "-c", "from tssl_cli.main import main; main()"]
    words = [word.format(clips / "videos") for word in arguments.split()]
    done = subprocess.run([*call, *words], cwd=finished, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "timm", "sklearn", "zarr", "openvino", "av"}


@pytest.mark.parametrize("name", [name for name in tssl.__all__ if name != "TsslError"])
def test_public_signatures_can_be_read(name):
    """An annotation that names a class which is imported only for type checking would raise NameError."""
    public = getattr(tssl, name)
    methods = [getattr(public, method) for method in vars(public) if not method.startswith("_")]
    assert all(inspect.signature(call) for call in (public, *methods) if callable(call))


@pytest.mark.parametrize(
    ("call", "settings", "typo", "nearest"),
    [
        ("extract", ExtractSettings, "frame_stp", "frame_step"),
        ("pretrain_temporal", TemporalSettings, "overwrit", "overwrite"),
        ("pretrain_frames", FrameSettings, "encodr", "encoder"),
        ("pretrain_joint", JointSettings, "layer", "layers"),
        ("pretrain_masked", MaskedSettings, "backbones", "backbone"),
        ("finetune", FinetuneSettings, "test_clip", "test_clips"),
        ("propagate_masks", PropagationSettings, "refin", "refine"),
        ("propagate_pose", PropagationSettings, "datset", "dataset"),
        ("ablate", MaskedSettings, "fold", "folds"),
        ("run", TemporalSettings, "view", "views"),
        ("demo", ExtractSettings, "step", "steps"),
    ],
)
def test_public_calls_list_their_settings_and_refuse_a_misspelt_one(call, settings, typo, nearest):
    parameters = inspect.signature(getattr(tssl, call)).parameters
    assert parameters.keys() >= set(settings.names())
    assert all(parameter.annotation not in (Any, parameter.empty) for parameter in parameters.values())
    with pytest.raises(tssl.TsslError, match=rf"{typo}'; did you mean {nearest}\?"):
        getattr(tssl, call)(**{typo: 1})


def test_a_built_wheel_runs_outside_the_checkout(tmp_path, clips, encoder):
    source = tmp_path / "source"
    for name in ("tssl", "cli"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    modules = {str(file.relative_to(source)).replace("cli/", "tssl_cli/") for file in source.rglob("*.py*")}
    uv = [sys.executable, "-m", "uv", "--quiet", "--offline", "--no-cache"]
    here = ["--python", sys.executable]
    subprocess.run(
        [*uv, "build", *here, "--wheel", "--no-build-isolation", "-o", tmp_path, source], check=True
    )
    (wheel,) = tmp_path.glob("temporal_ssl-*.whl")
    assert {name for name in zipfile.ZipFile(wheel).namelist() if name.endswith((".py", ".pyi"))} == modules
    subprocess.run(
        [*uv, "pip", "install", *here, "--no-deps", "--target", tmp_path / "site", wheel], check=True
    )
    arguments = ["run", clips / "videos/fall", "--out", "out", "--encoder", encoder, "--steps", "2"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run(
        [sys.executable, tmp_path / "site/bin/tssl", *arguments], cwd=tmp_path, env=environment, check=True
    )
    assert len(tssl.retrieve("fall_00.mp4", tmp_path / "out/index")) == 2


def parsed(line):
    """Parse a command line as the program would, without running it."""
    command, words = typer.main.get_command(main.app), shlex.split(line)
    while hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    return command.make_context("tssl", words).params


@pytest.mark.parametrize("name", guide.COMMANDS)
def test_each_example_and_each_next_step_is_a_valid_command(name, capsys):
    example = guide.COMMANDS[name][1].example
    assert example in " ".join(command(capsys, *name.split(), "--help").out.split())
    following = guide.next_step(name, parsed(example)).removeprefix("Next: ")
    assert not following.startswith("tssl ") or parsed(following.removeprefix("tssl "))


def test_help_is_grouped_by_job_and_there_is_a_version(capsys):
    text = command(capsys, "--help").out
    assert sorted(guide.JOBS, key=lambda job: text.index(f" {job} ─")) == list(guide.JOBS)
    assert command(capsys, "--version").out == f"tssl {version('temporal-ssl')}\n"


def test_a_run_s_folder_stands_for_its_cache_head_and_index(tmp_path, finished, clips, capsys):
    out, table = shutil.copytree(finished, tmp_path / "my run"), clips / "dataset.csv"
    assert tssl.evaluate(out, table) == tssl.evaluate(out / "cache", table, out / "head")
    assert tssl.retrieve(VIDEO, out) == tssl.retrieve(VIDEO, out / "index")
    assert (
        tssl.embed(clips / "videos" / VIDEO, out) == tssl.embed(clips / "videos" / VIDEO, out / "head")
    ).all()
    assert tssl.fit(out, table, tmp_path / "model", folds=0).head is not None
    assert len(tssl.classify(out, tmp_path / "model").rows) == tssl.verify(out).videos == 18
    for words in (("extract", clips / "videos", "--out", out), ("index", out, "--out", out), ("info", out)):
        assert (done := command(capsys, *words)).code == 0
    assert done.err == f"Next: tssl verify '{out}'\n"


def test_a_run_among_its_videos_hides_none_that_came_later(tmp_path, finished, clips):
    videos = shutil.copytree(clips / "videos/fall", tmp_path / "videos")
    tssl.extract(videos, videos / "cache", like=finished)
    noise_video(videos / "new.mp4")
    model = tssl.fit(finished, clips / "dataset.csv", tmp_path / "model", folds=0)
    assert "new.mp4" in tssl.classify(videos, model).chances
