"""The one training loop: mixed precision, schedules, validation, checkpoints and exact resuming."""

import io
import json
import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from tssl.artefact import write_file
from tssl.errors import TsslError
from tssl.hardware import has_bf16
from tssl.progress import Progress

CHECKPOINT = "checkpoint.pt"
METRICS = "metrics.jsonl"
CHECKPOINT_SECONDS = 50.0
_PLATEAU_PATIENCE = 3  # validations without a new best, before the rate is halved


class Task(Protocol):
    model: nn.Module

    def loss(self, step: int) -> Tensor:
        """The loss of this step's batch, which depends on the step and the seed alone."""

    def measure(self) -> dict[str, dict[str, float]]:
        """Figures with a "loss" among them, under "train" and, if any videos are held out, "unseen"."""


@dataclass(frozen=True)
class Schedule:
    steps: int
    warmup: int
    measure_every: int
    learning_rate: float
    weight_decay: float
    decay: str  # "cosine", or "plateau" for halving on one
    keep: str  # "last", or "best" by the loss on unseen videos
    seed: int


@dataclass
class _State:
    step: int
    history: list[dict[str, Any]]
    scale: float = 1.0  # what plateaus have left of the learning rate
    waited: int = 0
    best_loss: float = math.inf
    best_step: int = 0
    best_weights: dict[str, Tensor] | None = None


def _learning_rate(schedule: Schedule, state: _State) -> float:
    if state.step < schedule.warmup:
        return schedule.learning_rate * (state.step + 1) / schedule.warmup
    if schedule.decay == "plateau":
        return schedule.learning_rate * state.scale
    through = (state.step - schedule.warmup) / max(1, schedule.steps - schedule.warmup)
    return schedule.learning_rate * (1 + math.cos(math.pi * through)) / 2


def _measure(task: Task, schedule: Schedule, state: _State) -> None:
    task.model.eval()
    with torch.no_grad():
        figures = task.measure()
    task.model.train()
    state.history.append({"step": state.step, "learning_rate": _learning_rate(schedule, state), **figures})
    loss = figures.get("unseen", figures["train"])["loss"]
    if loss < state.best_loss:
        state.best_loss, state.best_step, state.waited = loss, state.step, 0
        if schedule.keep == "best":
            state.best_weights = {name: value.clone() for name, value in task.model.state_dict().items()}
    elif state.step > schedule.warmup:
        state.waited += 1
        if state.waited >= _PLATEAU_PATIENCE:
            state.scale, state.waited = state.scale / 2, 0


def make_optimiser(model: nn.Module, weight_decay: float) -> torch.optim.Optimizer:
    """AdamW, which without decay is the paper's Adam. Biases and norms never decay."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, fused=True)


def autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=has_bf16(device))


def take_step(task: Task, optimiser: torch.optim.Optimizer, step: int, device: torch.device) -> Tensor:
    with autocast(device):
        loss = task.loss(step)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    return loss.detach()


def _board(folder: Path, first_step: int) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise TsslError("TensorBoard is not installed; install the `tensorboard` extra") from None
    return SummaryWriter(str(folder / "tensorboard"), purge_step=first_step or None)


def train(
    task: Task, schedule: Schedule, folder: Path, device: torch.device, progress: Progress, tensorboard: bool
) -> dict[str, Any]:
    """Train `task.model` in place, from the checkpoint in `folder` if there is one.

    Returns the line of the metrics file that belongs to the weights that were kept.
    """
    model, checkpoint = task.model.to(device).train(), folder / CHECKPOINT
    optimiser = make_optimiser(model, schedule.weight_decay)
    state = _State(0, [])
    if checkpoint.exists():
        try:
            saved = torch.load(checkpoint, map_location=device, weights_only=True)
        except Exception:  # a cut or altered file fails in the zip reader or the unpickler, in many ways
            raise TsslError(f"{checkpoint} is damaged; delete it to train from the start") from None
        model.load_state_dict(saved["model"])
        optimiser.load_state_dict(saved["optimiser"])
        state = _State(**saved["state"])
        progress.note(f"Resuming from step {state.step:,}.")
    board = _board(folder, state.step and state.step + 1) if tensorboard else None

    def record() -> None:
        _measure(task, schedule, state)
        write_file(folder / METRICS, "".join(json.dumps(line) + "\n" for line in state.history).encode())
        if board:
            for side in ("train", "unseen"):
                for name, value in state.history[-1].get(side, {}).items():
                    board.add_scalar(f"{name}/{side}", value, state.step)

    def save() -> None:
        buffer = io.BytesIO()
        torch.save(
            {"model": model.state_dict(), "optimiser": optimiser.state_dict(), "state": vars(state)}, buffer
        )
        write_file(checkpoint, buffer.getvalue())

    progress.start("Training", "steps", schedule.steps, state.step)
    saved_at, total = time.monotonic(), torch.zeros((), device=device)
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            while state.step < schedule.steps:
                for group in optimiser.param_groups:
                    group["lr"] = _learning_rate(schedule, state)
                seed_torch(schedule.seed * 1_000_003 + state.step, device)  # so a resumed run is the same
                total += take_step(task, optimiser, state.step, device)
                state.step += 1
                measures = state.step % schedule.measure_every == 0 or state.step == schedule.steps
                saves = time.monotonic() - saved_at > CHECKPOINT_SECONDS
                if (measures or saves) and not total.isfinite():  # not every step: it would stall a GPU
                    raise TsslError(
                        f"the loss stopped being finite by step {state.step}; "
                        f"train {folder} again with a lower learning_rate and --overwrite"
                    )
                if measures:
                    record()
                if saves:
                    save()
                    saved_at = time.monotonic()
                progress.update(state.step, schedule.steps)
            if not state.history:
                record()
    finally:
        progress.finish()
        if board:
            board.close()
    model.eval()
    if state.best_weights is None or "unseen" not in state.history[-1]:
        return state.history[-1]
    model.load_state_dict(state.best_weights)
    return next(line for line in state.history if line["step"] == state.best_step)


def seed_torch(seed: int, device: torch.device) -> None:
    """Seed the generators in use. `torch.manual_seed` also queues work for devices that never start."""
    torch.default_generator.manual_seed(seed % 2**63)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed % 2**63)
    elif device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed % 2**63)
