import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import av
import cv2
import numpy as np
import pytest
import timm
import torch
from torch import nn

import tssl
from tssl._core.artefact import fingerprint
from tssl.cache.spec import CacheSpec, ExtractSettings
from tssl.cache.writer import CacheWriter, create_cache
from tssl.encoders.info import EncoderInfo
from tssl.video.writer import write_video

TINY_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 48, "depth": 2, "num_heads": 2}
NASTY = "<img src=x onerror=alert(1)> & é #?.avi"
SMALL_HEAD = {"width": 32, "layers": 1, "batch": 16}


def save_encoder(folder, architecture="vit_tiny_patch16_224", arguments=TINY_VIT, size=32, seed=0, gain=4):
    torch.manual_seed(seed)
    model = timm.create_model(architecture, num_classes=0, **arguments)
    for name, parameter in model.named_parameters():
        if "blocks" in name and parameter.ndim == 2:  # timm's initial blocks are too close to the identity
            parameter.data *= gain
    model.pretrained_cfg = model.pretrained_cfg | {"input_size": (3, size, size), "num_classes": 0}
    timm.models.save_for_hf(model, folder, model_args=arguments, safe_serialization=True)
    return str(folder)


def noise_video(path, frames=6, seed=0, shape=(48, 64), fps=25):
    rng = np.random.default_rng(seed)
    blocks = rng.integers(0, 256, (frames, shape[0] // 8, shape[1] // 8, 3), np.uint8)
    write_video(path, (np.kron(b, np.ones((8, 8, 1), np.uint8)) for b in blocks), fps)
    return path


def token_spec(views, dim):
    info = EncoderInfo("none", "0", dim, "cls", 32, 1.0, "center", "bicubic", [0.5] * 3, [0.5] * 3)
    return CacheSpec(ExtractSettings("none", 32, views, precision="fp32"), info)


def token_cache(path, videos, fps=25, times=None):
    """A cache of given [frame, view, dim] arrays, by id."""
    spec = token_spec(*next(iter(videos.values())).shape[1:])
    create_cache(path, spec, [])
    writer = CacheWriter(path, spec)
    for video, tokens in videos.items():
        writer.begin(video, 0, 0, video, "", fingerprint([video, float(tokens.sum())]))
        writer.add(video, tokens, times[video] if times else np.arange(len(tokens)) / fps, ends=True)
    writer.flush()
    return tssl.FeatureCache.open(path)


def walks(count, frames=40, views=2, dim=24, seed=0):
    """Tokens that move smoothly, with noise of their own in each view."""
    rng = np.random.default_rng(seed)
    return {
        f"v{number:03}": 3 * rng.normal(size=dim)
        + rng.normal(size=(frames, 1, dim)).cumsum(0) * 0.3
        + 0.1 * rng.normal(size=(frames, views, dim))
        for number in range(count)
    }


def cosines(a, b):
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    return (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)


class Notes(tssl.Progress):
    def __init__(self):
        self.text = ""

    def note(self, text):
        self.text += text + "\n"


class StopAt(Notes):
    """Presses Ctrl-C once a phase has got this far."""

    def __init__(self, done):
        super().__init__()
        self.done = done

    def update(self, done, total):
        if done >= self.done:
            raise KeyboardInterrupt


def command(capsys, *arguments):
    from tssl_cli.main import main

    capsys.readouterr()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["tssl", *map(str, arguments)])
        patch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it
        patch.setattr(signal, "signal", lambda *_: None)
        with pytest.raises(SystemExit) as exit:
            main()
    captured = capsys.readouterr()
    return SimpleNamespace(code=exit.value.code or 0, out=captured.out, err=captured.err)


@contextmanager
def served(index, *options):
    """Yield the process of `tssl serve`, and its address."""
    serving = [Path(sys.executable).with_name("tssl"), "serve", "--index", index, "--port", "0", *options]
    with subprocess.Popen(serving, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield server, re.search(r"http://127\.0\.0\.1:\d+", server.stderr.readline())[0]
        finally:
            server.terminate()


def save_swin(folder):
    """Three stages on maps of 8, 4 and 2 patches, with windows of 2."""
    arguments = {
        "img_size": 32,
        "embed_dim": 8,
        "depths": [2, 2, 2],
        "num_heads": [1, 2, 4],
        "window_size": 2,
    }
    return save_encoder(folder, "swin_tiny_patch4_window7_224", arguments)


MODELS = {
    "vit": ("vit_tiny_patch16_224", TINY_VIT, "cls"),
    "registers": ("vit_small_patch14_reg4_dinov2", TINY_VIT | {"init_values": 0.5, "qk_norm": True}, "cls"),
    "dinov3": ("vit_small_patch16_dinov3", TINY_VIT, "cls"),
    "swin": (
        "swin_tiny_patch4_window7_224",
        {"img_size": 32, "embed_dim": 24, "depths": (1, 1), "num_heads": (1, 2), "window_size": 4},
        "pooled",
    ),
    "cnn": ("test_resnet", {}, "pooled"),
}


def everything(path):
    """Return the rows and times of every stream, by video. The tokens' come first."""
    cache = tssl.FeatureCache.open(path)
    readers = [cache.reader(name) for name in reversed(cache.spec.streams)]
    return {
        video: tuple(array.tobytes() for r in readers for array in (r.rows(video), r.timestamps(video)))
        for video in cache.video_ids
    }


BOTH = pytest.mark.parametrize("kind", ["timesformer", "swin"])


def pixels(count, size=32):
    return torch.randint(256, (count, size, size, 3), dtype=torch.uint8, generator=torch.manual_seed(0))


def shaken(model):
    """As after training: no weight is at its starting value."""
    torch.manual_seed(1)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


class Recurrent(nn.Module):
    def __init__(self, dim, width=16):
        super().__init__()
        self.gru = nn.GRU(dim, width, batch_first=True)

    def forward(self, tokens):
        return self.gru(tokens)[0]


def smoothness(model, batch):
    return model(batch.ofl.tokens).diff(dim=1).square().mean()


def scene(fps, seconds=1, velocity=(0, 0), pan=(0, 0), seed=0):
    """Return 112 px frames of a textured square, which is in the middle at half time, on a textured ground.

    `velocity` is the square's in the frame and `pan` is the camera's, in pixels a second.
    """
    rng, frames = np.random.default_rng(seed), []
    ground, skin = (
        cv2.resize(
            rng.integers(256, size=(24, 24, 3), dtype=np.uint8), (112, 112), interpolation=cv2.INTER_CUBIC
        )
        for _ in range(2)
    )
    mask = np.pad(np.ones((36, 36, 3), np.float32), ((38, 38), (38, 38), (0, 0)))

    def moved(picture, by):
        return cv2.warpAffine(picture, np.c_[np.eye(2), by], (112, 112), borderMode=cv2.BORDER_WRAP)

    for time in np.arange(round(fps * seconds)) / fps - seconds / 2:
        cover, square = (moved(picture, time * np.array(velocity)) for picture in (mask, skin))
        frames.append((cover * square + (1 - cover) * moved(ground, -time * np.array(pan))).astype(np.uint8))
    return frames


def encode(
    path,
    pictures,
    codec="libx264",
    pixel_format="yuv420p",
    stamps=None,
    options=None,
    muxing=None,
    **attributes,
):
    with av.open(path, "w", options=muxing or {}) as container:
        stream = container.add_stream(codec, 25, options=options or {})
        stream.cctx.height, stream.cctx.width = pictures[0].shape[:2]
        stream.cctx.pix_fmt = pixel_format
        for name, value in attributes.items():
            setattr(stream.cctx, name, value)
        for number, pixels in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = number if stamps is None else stamps[number], Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
