"""Choosing an engine: the fastest whose tokens stay faithful to PyTorch fp32 on the user's frames."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from time import perf_counter

import numpy as np
import torch
from torch import Tensor, nn

from tssl import hardware
from tssl.encoder.engine import Engine, TorchEngine
from tssl.errors import SettingError, TsslError
from tssl.progress import Progress

MIN_COSINE = 0.995
MIN_CENTRED_COSINE = 0.97
MIN_SPEED_UP = 1.1  # a less exact engine must be faster by more than timing noise

# Below these numbers of crops, converting and calibrating cost more than they save.
MIN_CROPS_TO_CONVERT = 200
MIN_CROPS_TO_CALIBRATE = 2000


@dataclass(frozen=True)
class Trial:
    """One engine on frames that it was not calibrated on."""

    precision: str
    crops_per_second: float
    cosine: float
    centred_cosine: float

    @property
    def faithful(self) -> bool:
        return self.cosine >= MIN_COSINE and self.centred_cosine >= MIN_CENTRED_COSINE

    def __str__(self) -> str:
        return (
            f"{self.precision}: {self.crops_per_second:.0f} crops/s, cosine to fp32 {self.cosine:.4f}, "
            f"or {self.centred_cosine:.3f} without the clip's mean"
        )


def fidelity(tokens: np.ndarray, reference: np.ndarray, clip_lengths: list[int]) -> tuple[float, float]:
    """The mean cosine of tokens, and the cosine of their change within clips, which is what a head sees.

    The second is pooled over all clips, so that a still clip, whose change is only noise, weighs little.
    """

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


def half_precision(device: torch.device) -> str:
    return "fp16" if device.type == "cuda" else "bf16"


def _agrees(engine: Engine, encoder: nn.Module, size: int | tuple[int, int]) -> bool:
    """Whether most of a converted model's outputs are PyTorch's. OpenVINO miscompiles some small Swins."""
    shape = engine.together, *((size, size) if isinstance(size, int) else size), 3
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
    repeatable: bool = True,
) -> Engine:
    """An engine for a floating-point precision. Where the hardware lacks that one, fp32 stands in.

    Engines round bf16 differently, so unless it need not be `repeatable`, even a small job is converted.
    """
    precision = precision if _runs_here(precision, device) else "fp32"
    if device.type == "cpu" and ((precision == "bf16" and repeatable) or crops >= MIN_CROPS_TO_CONVERT):
        from tssl.encoder import openvino_engine

        with suppress(TsslError):
            engine = openvino_engine.OpenVinoEngine(openvino_engine.convert(encoder, size), precision)
            if _agrees(engine, encoder, size):
                return engine
        precision = "fp32"
    return TorchEngine(encoder, precision, device)


def _precisions(precision: str, device: torch.device, crops: int) -> list[str]:
    """What is worth trying, most exact first."""
    if precision != "auto":
        if not _runs_here(precision, device):
            raise SettingError(f"this {device.type.upper()} cannot run {precision}; use precision auto")
        return [precision]
    if device.type == "cuda":
        return ["fp32", "fp16"]
    if device.type != "cpu" or crops < MIN_CROPS_TO_CONVERT:
        return ["fp32"]
    int8 = hardware.has_int8() and crops >= MIN_CROPS_TO_CALIBRATE
    return ["bf16" if hardware.has_bf16(device) else "fp32", *["int8"] * int8]


def _engines(
    encoder: nn.Module,
    size: int,
    precisions: list[str],
    device: torch.device,
    calibration: Callable[[], Tensor],
) -> Iterator[Engine]:
    if device.type != "cpu":
        yield from (TorchEngine(encoder, precision, device) for precision in precisions)
        return
    from tssl.encoder.openvino_engine import OpenVinoEngine, convert, quantise

    graph = convert(encoder, size)
    for precision in precisions:
        yield OpenVinoEngine(quantise(graph, calibration()) if precision == "int8" else graph, precision)


def _rates(engines: list[Engine], frames: Tensor) -> list[float]:
    """Crops per second at best. Engines take turns, so that a busy moment does not decide for hours."""
    rates = [0.0] * len(engines)
    for _ in range(3):
        for place, engine in enumerate(engines):
            timed = frames[torch.arange(engine.workers * engine.batch_crops) % len(frames)]
            started = perf_counter()
            engine.embed_all(timed)
            rates[place] = max(rates[place], len(timed) / (perf_counter() - started))
    return rates


def choose_engine(
    encoder: nn.Module,
    size: int,
    precision: str,
    device: torch.device,
    crops: int,
    calibration: Callable[[], Tensor],
    held_out: Callable[[], list[Tensor]],
    progress: Progress,
) -> tuple[Engine, list[Trial]]:
    """The engine for a new cache of about `crops` crops, and the trials behind the choice.

    `calibration` gives crops to calibrate int8 on, and `held_out` gives clips of other frames.
    """
    precisions = _precisions(precision, device, crops)
    if precisions == ["fp32"]:
        return float_engine(encoder, size, "fp32", device, crops), []

    progress.note(f"Checking {', '.join(precisions)} against PyTorch fp32 on your frames.")
    clips = held_out()
    frames = torch.cat(clips)
    engines: list[Engine] = []
    with ThreadPoolExecutor(1) as beside:  # converting and calibrating mostly keep one core busy
        expected = beside.submit(TorchEngine(encoder, "fp32", device).embed_all, frames)
        try:
            engines.extend(_engines(encoder, size, precisions, device, calibration))
        except TsslError as error:
            if precision != "auto":
                raise
            progress.note(f"Going on without it: {error}.")
    lengths = [len(clip) for clip in clips]
    cosines = [fidelity(engine.embed_all(frames), expected.result(), lengths) for engine in engines]
    trials = [
        Trial(engine.precision, rate, *found)
        for engine, rate, found in zip(engines, _rates(engines, frames), cosines, strict=True)
    ]
    best, best_rate = None, 0.0
    for engine, trial in zip(engines, trials, strict=True):
        progress.note(f"{trial}{'' if trial.faithful else ' (not faithful)'}.")
        if precision != "auto" or (trial.faithful and trial.crops_per_second > MIN_SPEED_UP * best_rate):
            best, best_rate = engine, trial.crops_per_second
    return best or float_engine(encoder, size, "fp32", device, crops), trials
