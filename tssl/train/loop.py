"""The one training loop does mixed precision, accumulation, DDP, validation, checkpoints and resuming."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from tssl._core import ranks
from tssl._core.artefact import SaveTimer, new_file, write_file
from tssl._core.errors import TsslError
from tssl._core.hardware import has_bf16, torch_threads
from tssl._core.optimisation import OptimiserSettings
from tssl._core.progress import Phase, Progress
from tssl.datasets.folds import VALIDATION

CHECKPOINT = "checkpoint.pt"
METRICS = "metrics.jsonl"
MIN_VALIDATION_VIDEOS = 8  # the loss on fewer is too noisy to choose weights or to lower the learning rate
_PLATEAU_PATIENCE = 3  # validations without a new best, before the learning rate is halved


class Loss(Protocol):
    model: Any

    def loss(self, batch: int) -> Tensor:
        """Return the loss of the batch with this number, which depends on that and the seed alone."""


class Objective(Loss, Protocol):
    @property
    def validation_videos(self) -> int: ...

    def measure(self) -> dict[str, dict[str, float]]:
        """Return figures that include a "loss", under "train" and, if videos are held out, "unseen"."""


@dataclass
class Schedule:
    settings: OptimiserSettings
    steps: int
    warmup: int
    measure_every: int
    # With this, the starting weights compete too, and training ends once a measured "cosine" is lower.
    min_cosine: float | None = None
    not_worse: str | None = None  # a figure in which the best weights may not be worse than the starting ones
    clip_norm: float | None = None  # of all gradients together
    saves_end: bool = False  # the last step leaves a checkpoint too
    title: str = "Training"

    @classmethod
    def of(cls, settings: OptimiserSettings, epoch_clips: int) -> Schedule:
        steps, epoch = settings.total_steps(epoch_clips), settings.epoch_steps(epoch_clips)
        every = max(25, epoch if settings.schedule == "plateau" else steps // 8)
        return cls(settings, steps, steps // 16, every)  # the paper warms up for 5 epochs of 80


@dataclass
class _State:
    step: int
    history: list[dict[str, Any]]
    scale: float = 1.0  # a factor of the learning rate, which each plateau halves
    waited: int = 0  # measurements without a new best loss
    best_loss: float = math.inf
    kept: int = 0  # the line of the history whose weights training ends with
    kept_weights: dict[str, Tensor] | None = None
    strayed: bool = False  # the "cosine" has fallen below `min_cosine`


def _learning_rate(schedule: Schedule, state: _State) -> float:
    peak = schedule.settings.learning_rate
    if state.step < schedule.warmup:
        return peak * (state.step + 1) / schedule.warmup
    if schedule.settings.schedule == "plateau":
        return peak * state.scale
    elapsed = (state.step - schedule.warmup) / max(1, schedule.steps - schedule.warmup)
    return peak * (1 + math.cos(math.pi * elapsed)) / 2


def _changing(model: nn.Module) -> dict[str, Tensor]:
    """Return the model's state without its frozen parameters, which may be most of it."""
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    return {name: value for name, value in model.state_dict().items() if name not in frozen}


def _measure(objective: Objective, schedule: Schedule, state: _State) -> None:
    """Add a line to the history, watch for a plateau, and decide whether to keep these weights."""
    objective.model.eval()
    with torch.no_grad():
        figures = objective.measure()
    objective.model.train()
    state.history.append({"step": state.step, "learning_rate": _learning_rate(schedule, state), **figures})
    judged = figures.get(VALIDATION, figures["train"])
    if schedule.min_cosine is not None and state.step and not judged["cosine"] >= schedule.min_cosine:
        state.strayed = True
        return
    reliable = objective.validation_videos >= MIN_VALIDATION_VIDEOS
    if better := (loss := figures[VALIDATION if reliable else "train"]["loss"]) < state.best_loss:
        state.best_loss, state.waited = loss, 0
    elif state.step > schedule.warmup:
        state.waited += 1
        if state.waited >= _PLATEAU_PATIENCE:
            state.scale, state.waited = state.scale / 2, 0
    chooses = schedule.settings.keep == "best" and reliable
    figure = schedule.not_worse
    allowed = not chooses or figure is None or judged[figure] <= state.history[0][VALIDATION][figure]
    if not chooses or (better and allowed):
        state.kept = len(state.history) - 1
        if chooses or schedule.min_cosine is not None:
            state.kept_weights = {k: v.to("cpu", copy=True) for k, v in _changing(objective.model).items()}


def autocast(device: torch.device, settings: OptimiserSettings) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=settings.mixed_precision and has_bf16(device))


class _LossModule(nn.Module):
    """DDP wraps a forward pass, so this module presents an objective's loss as one."""

    def __init__(self, objective: Loss) -> None:
        super().__init__()
        self.model, self.loss = objective.model, objective.loss

    def forward(self, batch: int) -> Tensor:
        return self.loss(batch)


class Stepper:
    """Take steps with AdamW, which without decay is the paper's Adam. Biases and norms never decay."""

    def __init__(self, objective: Loss, schedule: Schedule, device: torch.device) -> None:
        self.settings, self.device, self.clip_norm = schedule.settings, device, schedule.clip_norm
        groups: dict[tuple[bool, bool], list[Tensor]] = {}
        for name, parameter in objective.model.to(device).train().named_parameters():
            if parameter.requires_grad:
                groups.setdefault((name.startswith("encoder."), parameter.ndim > 1), []).append(parameter)
        options = []
        for (in_encoder, decays), parameters in groups.items():
            share = vars(self.settings)["encoder_rate"] if in_encoder else 1.0  # of the learning rate
            decay = self.settings.weight_decay * decays
            options.append({"params": parameters, "share": share, "weight_decay": decay})
        self.optimiser = torch.optim.AdamW(options, fused=True)
        self.objective: Any = _LossModule(objective)
        if ranks.count() > 1:
            self.objective = DistributedDataParallel(self.objective, find_unused_parameters=True)

    def __call__(self, step: int, learning_rate: float) -> Tensor:
        accumulate = self.settings.accumulate
        losses: list[Tensor] = []
        self.optimiser.zero_grad()
        for batch in range(step * accumulate, (step + 1) * accumulate):
            seed_torch(self.settings.seed * 1_000_003 + batch, self.device)  # so a resumed run is the same
            waits = ranks.count() > 1 and len(losses) < accumulate - 1
            with self.objective.no_sync() if waits else nullcontext():
                with autocast(self.device, self.settings):
                    loss = self.objective(batch) / accumulate
                loss.backward()
            losses.append(loss.detach())
        if self.clip_norm:
            nn.utils.clip_grad_norm_(self.objective.parameters(), self.clip_norm)
        for group in self.optimiser.param_groups:
            group["lr"] = learning_rate * group["share"]
        self.optimiser.step()
        return torch.stack(losses).sum()


def _board(folder: Path, first_step: int) -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise TsslError("TensorBoard is not installed; install the `tensorboard` extra") from None
    return SummaryWriter(str(folder / "tensorboard"), purge_step=first_step or None)


def _resume(checkpoint: Path, model: nn.Module, optimiser: torch.optim.Optimizer) -> _State:
    try:
        saved = torch.load(checkpoint, map_location="cpu", weights_only=True)
    except Exception:  # a cut or altered file fails in the zip reader or the unpickler, in many ways
        raise TsslError(f"{checkpoint} is damaged; delete it to train from the start") from None
    model.load_state_dict(model.state_dict() | saved["model"])
    optimiser.load_state_dict(saved["optimiser"])
    return _State(**saved["state"])


def _check_finite(total: Tensor, model: nn.Module, step: int, checkpoint: Path) -> None:
    if not all(value.isfinite().all() for value in (total, *_changing(model).values())):
        kept = f"{checkpoint} is the last good state. " if checkpoint.exists() else ""
        raise TsslError(
            f"the loss stopped being finite by step {step}. {kept}"
            f"Train {checkpoint.parent} again with a lower learning_rate and --overwrite"
        )


def train(
    objective: Objective,
    schedule: Schedule,
    folder: Path,
    device: torch.device,
    progress: Progress,
    tensorboard: bool,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Train `objective.model` in place, from the checkpoint in `folder` if there is one.

    Return the first line of the metrics file, and the line of the weights that were kept.
    """
    take_step, model, checkpoint = Stepper(objective, schedule, device), objective.model, folder / CHECKPOINT
    state, optimiser, writes = _State(0, []), take_step.optimiser, ranks.rank() == 0
    if checkpoint.exists():
        state = _resume(checkpoint, model, optimiser)
        progress.note(f"Resuming from step {state.step:,}.")
    board = _board(folder, state.step and state.step + 1) if tensorboard and writes else None

    def record() -> None:
        _measure(objective, schedule, state)
        if writes:
            write_file(folder / METRICS, "".join(json.dumps(line) + "\n" for line in state.history).encode())
        if board:
            for split in ("train", VALIDATION):
                for name, value in state.history[-1].get(split, {}).items():
                    board.add_scalar(f"{name}/{split}", value, state.step)

    def save() -> None:
        _check_finite(total, model, state.step, checkpoint)
        saved = {"model": _changing(model), "optimiser": optimiser.state_dict(), "state": vars(state)}
        with new_file(checkpoint) as path, path.open("wb") as file:
            torch.save(saved, file)

    timer, total = SaveTimer(), torch.zeros((), device=device)
    with board or nullcontext(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        if not state.history and (schedule.min_cosine is not None or not schedule.steps):
            record()
        with Phase(progress, schedule.title, "steps", schedule.steps, state.step) as phase:
            while state.step < schedule.steps and not state.strayed:
                total += take_step(state.step, _learning_rate(schedule, state))
                state.step += 1
                if (last := state.step == schedule.steps) or state.step % schedule.measure_every == 0:
                    _check_finite(total, model, state.step, checkpoint)  # not every step: it stalls a GPU
                    record()
                if writes:
                    timer.save_if_due(save, force=last and schedule.saves_end)
                phase.advance()
    kept = state.history[state.kept]
    if state.strayed:
        progress.note(
            f"By step {state.step:,} the tokens had moved further than min_cosine {schedule.min_cosine} "
            f"allows, so training ended with the weights of step {kept['step']:,}."
        )
    model.eval().load_state_dict(model.state_dict() | (state.kept_weights or {}))
    return state.history[0], kept


def train_briefly(objective: Loss, schedule: Schedule) -> None:
    """Train a model that takes seconds on one core, and so needs no folder, measurement or checkpoint."""
    take_step = Stepper(objective, schedule, torch.device("cpu"))
    with torch.random.fork_rng([]), torch_threads(1):  # on a busy machine, two threads can take 10x as long
        for step in range(schedule.steps):
            take_step(step, _learning_rate(schedule, _State(step, [])))
    objective.model.eval()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Give the modules that are made in this block the same initial weights on every rank and device."""
    with torch.random.fork_rng([]):
        seed_torch(seed, torch.device("cpu"))
        yield


def seed_torch(seed: int, device: torch.device) -> None:
    """Seed the generators in use. `torch.manual_seed` also queues work for devices that never start."""
    torch.default_generator.manual_seed(seed % 2**63)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed % 2**63)
    elif device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed % 2**63)
