"""These are the settings and options that every trainer has."""

from dataclasses import dataclass
from typing import Annotated, Literal, TypedDict

from tssl._core.errors import SettingError
from tssl._core.progress import Progress
from tssl._core.settings import CountOrZero, PartialShare, Range, Settings, Size, Weight


@dataclass(frozen=True)
class OptimiserSettings(Settings):
    steps: CountOrZero | None = None  # None: `epochs`, within `step_range`
    epochs: Size = 60
    step_range: tuple[int, ...] = (200, 20_000)
    batch: Size = 64  # over all ranks
    accumulate: Size = 1  # batches whose gradients make one step; negatives stay within a batch
    learning_rate: Annotated[float, Range(1e-9)] = 2e-3
    weight_decay: Weight = 0.05
    schedule: Literal["cosine", "plateau"] = "cosine"
    keep: Literal["best", "last"] = "best"  # by the loss on validation videos
    holdout: PartialShare = 0.1
    mixed_precision: bool = True  # bf16, where the hardware has it
    seed: CountOrZero = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.step_range) != 2 or not 0 <= self.step_range[0] <= self.step_range[1]:
            raise SettingError(f"step_range must be a lowest and a highest count; got {self.step_range}")

    @property
    def most_steps(self) -> int:
        return self.step_range[1] if self.steps is None else self.steps

    def epoch_steps(self, clips: int) -> int:
        """Return the number of steps that it takes to sample this many clips."""
        return -(-clips // (self.batch * self.accumulate))

    def total_steps(self, clips: int) -> int:
        """Return the length of a run on a collection that gives this many clips in an epoch."""
        fewest, most = self.step_range
        auto = min(max(self.epochs * self.epoch_steps(clips), fewest), most)
        return auto if self.steps is None else self.steps


class TrainingOptions(TypedDict, total=False):
    """Editors read a call's keywords from a TypedDict, so each class of settings has one beside it."""

    preset: str
    overwrite: bool
    code_version: str | None
    tensorboard: bool
    device: str
    progress: Progress
    steps: int | None
    epochs: int
    step_range: tuple[int, ...]
    batch: int
    accumulate: int
    learning_rate: float
    weight_decay: float
    schedule: str
    keep: str
    holdout: float
    mixed_precision: bool
    seed: int
