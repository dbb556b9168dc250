"""Choose the lowest precision whose tokens stay faithful to PyTorch fp32 on the user's frames."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from tssl._core import hardware
from tssl._core.errors import SettingError, TsslError
from tssl._core.progress import SILENT, Progress
from tssl.encoders.info import DEFAULT_ENCODER
from tssl.engines.base import ConversionError, Engine, TorchEngine

if TYPE_CHECKING:
    from tssl.encoders.image import FrameEncoder, WithPatches

# The least cosine and centred cosine. Means over frames and patches bear more error than single tokens, and
# a ranking by words bears the most.
_FAITHFUL = {"tokens": (0.995, 0.97), "means": (0.99, 0.95), "words": (0.98, 0.94)}

MIN_CROPS_TO_CONVERT = 200  # for fewer, converting to OpenVINO costs more time than it saves


@dataclass(frozen=True)
class Trial:
    """A trial records an engine's fidelity on frames that it was not calibrated on."""

    precision: str
    cosine: float
    centred_cosine: float

    def faithful(self, use: str) -> bool:
        least = _FAITHFUL[use]
        return self.cosine >= least[0] and self.centred_cosine >= least[1]

    def __str__(self) -> str:
        return (
            f"{self.precision}: cosine to fp32 {self.cosine:.4f}, {self.centred_cosine:.3f} without the mean"
        )


def fidelity(tokens: np.ndarray, reference: np.ndarray, clip_lengths: list[int]) -> tuple[float, float]:
    """Return the mean cosine of the tokens, and that of their change within clips, which a head sees.

    The second is pooled over all clips, so that a still clip, whose change is only noise, weighs little.
    With patch tokens the read-out uses means, so each frame's token is joined with its mean patch, and the
    second figure is the cosine of their differences from the mean of all clips.
    """
    if tokens.ndim == 3:
        tokens, reference = (np.hstack([rows[:, 0], rows[:, 1:].mean(1)]) for rows in (tokens, reference))
        clip_lengths = [len(tokens)]

    def cosine(a: np.ndarray, b: np.ndarray) -> float:
        return float(np.mean(np.vecdot(a, b) / (np.sqrt(np.vecdot(a, a) * np.vecdot(b, b)) + 1e-12)))

    def change(rows: np.ndarray) -> np.ndarray:
        clips = np.split(rows.astype(np.float64), np.cumsum(clip_lengths)[:-1])
        return np.concatenate([clip - clip.mean(0) for clip in clips]).ravel()

    expected = change(reference)
    still = np.linalg.norm(expected) <= 1e-4 * np.linalg.norm(reference)
    return cosine(tokens, reference), 1.0 if still else cosine(change(tokens), expected)


def _runs_here(precision: str, device: torch.device) -> bool:
    return {
        "fp32": True,
        "fp16": device.type == "cuda",
        "bf16": hardware.has_bf16(device),
        "int8": device.type == "cpu",
    }[precision]


def _agrees(engine: Engine, encoder: nn.Module, size: int | tuple[int, int]) -> bool:
    """Tell whether most of the engine's outputs match PyTorch's. OpenVINO miscompiles some small Swins."""
    shape = engine.group_crops, *((size, size) if isinstance(size, int) else size), 3
    crops = torch.from_numpy(np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))
    expected = TorchEngine(encoder, "fp32", engine.device).embed(crops)
    tolerance = (3e-4 if engine.precision == "fp32" else 0.2) * expected.std()
    return bool(np.median(np.abs(engine.embed(crops) - expected)) <= tolerance)


def float_engine(
    encoder: nn.Module,
    size: int | tuple[int, int],
    precision: str,
    device: torch.device,
    crops: int,
    progress: Progress = SILENT,
    repeatable: bool = True,
) -> Engine:
    """Return an engine for a floating-point precision, or for fp32 if the hardware lacks that precision.

    Engines round bf16 differently, so a `repeatable` bf16 job is converted to OpenVINO however small it is.
    """
    precision = precision if _runs_here(precision, device) else "fp32"
    if device.type == "cpu" and ((precision == "bf16" and repeatable) or crops >= MIN_CROPS_TO_CONVERT):
        from tssl.engines import openvino as openvino_engine

        try:
            engine = openvino_engine.OpenVinoEngine(openvino_engine.convert(encoder, size), precision)
            if _agrees(engine, encoder, size):
                return engine
            raise ConversionError("OpenVINO converts this encoder wrongly")
        except ConversionError as error:
            progress.note(f"{error}, so it runs in PyTorch fp32, which is slower.")
        precision = "fp32"
    return TorchEngine(encoder, precision, device)


def _precisions(precision: str, device: torch.device, crops: int) -> list[str]:
    """Return the precisions to try before fp32, the fastest first."""
    if precision != "auto":
        if not _runs_here(precision, device):
            raise SettingError(f"this {device.type.upper()} cannot run {precision}; use precision auto")
        return [precision] * (precision != "fp32")
    if device.type != "cpu":
        return ["fp16"] * (device.type == "cuda")
    fast = ["int8"] * hardware.has_fast_int8() + ["bf16"] * hardware.has_bf16(device)
    return fast if crops >= MIN_CROPS_TO_CONVERT else []


def _engine_maker(
    encoder: nn.Module, size: int, device: torch.device, calibration: Callable[[], Tensor]
) -> Callable[[str], Engine]:
    """Return a function that makes the engine of a precision. The encoder is converted only once."""
    if device.type != "cpu":
        return lambda precision: TorchEngine(encoder, precision, device)
    from tssl.engines.openvino import OpenVinoEngine, convert
    from tssl.engines.quantisation import quantise

    graph = cache(lambda: convert(encoder, size))
    return lambda name: OpenVinoEngine(quantise(graph(), calibration()) if name == "int8" else graph(), name)


def choose_engine(
    encoder: FrameEncoder | WithPatches,
    size: int,
    precision: str,
    device: torch.device,
    crops: int,
    calibration: Callable[[], Tensor],
    held_out: Callable[[], list[Tensor]],
    progress: Progress,
    for_words: bool = False,
) -> tuple[Engine, list[Trial]]:
    """Return the engine for a new cache of about `crops` crops, and the trials behind the choice.

    `calibration` gives crops to calibrate int8 on, and `held_out` gives clips of other frames.
    """
    trials: list[Trial] = []
    if not (precisions := _precisions(precision, device, crops)):
        return float_engine(encoder, size, "fp32", device, crops, progress), trials
    progress.note(f"Checking {precisions[0]} against PyTorch fp32 on your frames.")
    clips = held_out()
    with ThreadPoolExecutor(1) as pool:  # converting and calibrating mostly keep one core busy
        sample = pool.submit(calibration if "int8" in precisions else torch.Tensor)
        expected = pool.submit(TorchEngine(encoder, "fp32", device).embed_all, torch.cat(clips))
        make = _engine_maker(encoder, size, device, sample.result)
        for name in precisions:
            try:
                engine = make(name)
            except ConversionError as error:
                if encoder.info.name == DEFAULT_ENCODER:
                    raise TsslError(
                        f"{error}. That is a fault of tssl, since this is its default encoder. Install the "
                        "versions in its constraints.txt, or choose precision fp32, which is much slower"
                    ) from None
                if precision != "auto":
                    raise TsslError(f"{error}; choose precision auto or fp32") from None
                progress.note(f"{error}, so extraction will be slower.")
                return float_engine(encoder, size, "fp32", device, crops), trials
            tokens = engine.embed_all(torch.cat(clips))
            use = "words" if for_words else "means" if tokens.ndim == 3 else "tokens"
            lengths = [len(tokens)] if for_words else list(map(len, clips))
            trials.append(Trial(name, *fidelity(tokens, expected.result(), lengths)))
            faithful = trials[-1].faithful(use)
            progress.note(f"{trials[-1]}{'' if faithful else ' (not faithful)'}.")
            if faithful or precision != "auto":
                return engine, trials
    return float_engine(encoder, size, "fp32", device, crops, progress), trials
