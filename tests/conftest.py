import os
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
from decoders import remembering
from helpers import NASTY, save_encoder, save_swin
from hypothesis import settings

import tssl
from tssl._core.launch import collect_rarely
from tssl.video.synthetic import write_motion_clips
from tssl.video.writer import write_video

DATA = os.environ.get("TSSL_TEST_DATA") and Path(os.environ["TSSL_TEST_DATA"]).resolve()

collect_rarely()

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


def pytest_configure(config):
    """Deprecation warnings are errors in child processes too: decoders, commands and notebooks."""
    os.environ["PYTHONWARNINGS"] = ",".join(config.getini("filterwarnings"))
    paths = [Path(__file__).with_name("children"), *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, paths))


@pytest.fixture(scope="session", autouse=True)
def shortcuts():
    """Leave out two kinds of work that change no result. Commands in processes of their own still do both."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tssl.extraction.frames.kept_frames", remembering)
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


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


@pytest.fixture(scope="session")
def site(tmp_path_factory, clips, finished):
    """An index of the clips, of a copy with an awkward name, and of 24 seconds that no browser can decode."""
    folder = tmp_path_factory.mktemp("site")
    videos = shutil.copytree(clips / "videos", folder / "videos")
    write_video(videos / NASTY, (frame.pixels for frame in tssl.read_frames(videos / "rise/rise_00.mp4")))
    pictures = [
        frame.pixels for clip in sorted(videos.glob("*/*_01.mp4")) for frame in tssl.read_frames(clip)
    ]
    with av.open(videos / "long.avi", "w") as container:
        stream = container.add_stream("ffv1", 5, width=48, height=48)
        for number, pixels in enumerate(pictures[:120]):
            pixels = np.vstack([np.full_like(pixels[:12], 2 * number), pixels[12:]])  # its top is a clock
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    cache = tssl.extract(videos, folder / "cache", like=finished / "cache").cache
    tssl.build_index(cache, folder / "index", finished / "head")
    shutil.copy(finished / "report.html", folder)
    (videos / "fall/fall_00.mp4").rename(folder / "gone.mp4")
    return folder
