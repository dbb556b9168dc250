import os
from pathlib import Path

import pytest
from helpers import save_encoder, save_swin
from hypothesis import settings

import tssl
from tssl.video.synthetic import write_motion_clips

DATA = os.environ.get("TSSL_TEST_DATA") and Path(os.environ["TSSL_TEST_DATA"]).resolve()

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    """Deprecation warnings are errors in child processes too: decoders, commands and notebooks."""
    os.environ["PYTHONWARNINGS"] = ",".join(config.getini("filterwarnings"))


@pytest.fixture(autouse=True)
def elsewhere(tmp_path_factory, monkeypatch):
    """What a command writes by default stays out of the checkout."""
    monkeypatch.chdir(tmp_path_factory.mktemp("cwd"))


@pytest.fixture(scope="session")
def data():
    if not DATA or not DATA.is_dir():
        pytest.skip("TSSL_TEST_DATA does not name a folder of real videos")
    return DATA


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """A tiny ViT with random weights, as a folder."""
    return save_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="session")
def starts(tmp_path_factory, encoder):
    """For each video backbone, a tiny image encoder that inflates to it."""
    return {"timesformer": encoder, "swin": save_swin(tmp_path_factory.mktemp("swin"))}


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    """18 generated clips of 24 frames under `videos`, and `dataset.csv`."""
    folder = tmp_path_factory.mktemp("clips")
    write_motion_clips(folder, per_class=3, frames=24, size=48)
    return folder


@pytest.fixture(scope="session")
def finished(tmp_path_factory, clips, encoder):
    """The folder of a whole run. Tests must not change it."""
    out = tmp_path_factory.mktemp("run")
    tssl.run(
        clips / "videos", out, dataset=clips / "dataset.csv", encoder=encoder, precision="fp32", steps=10
    )
    return out


@pytest.fixture(scope="session")
def dense(tmp_path_factory, clips, encoder):
    """The same without flow: every frame has tokens, and the head reads them."""
    out, options = tmp_path_factory.mktemp("dense"), {"precision": "fp32", "flow": False, "steps": 10}
    tssl.run(clips / "videos", out, dataset=clips / "dataset.csv", encoder=encoder, **options)
    return out
