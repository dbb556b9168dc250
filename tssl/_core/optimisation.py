"""The settings that every trainer has."""

from dataclasses import dataclass

from tssl._core.errors import SettingError, check_choice, check_range


@dataclass(frozen=True)
class OptimiserSettings:
    steps: int | None = None  # None: `epochs`, within `step_range`
    epochs: int = 60
    step_range: tuple[int, ...] = (200, 20_000)
    batch: int = 64  # over all ranks
    accumulate: int = 1  # batches whose gradients make one step; each has its own negatives alone
    learning_rate: float = 2e-3
    weight_decay: float = 0.05
    schedule: str = "cosine"
    keep: str = "best"  # by the loss on held-out videos
    holdout: float = 0.1
    mixed_precision: bool = True  # bf16, where the hardware has it
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("epochs", "batch", "accumulate"):
            check_range(name, getattr(self, name), 1, 2**16)
        for name in ("weight_decay", "seed"):
            check_range(name, getattr(self, name), 0)
        check_range("steps", self.steps or 0, 0)
        check_range("holdout", self.holdout, 0, 0.95)
        check_range("learning_rate", self.learning_rate, 1e-9)
        check_choice("schedule", self.schedule, ("cosine", "plateau"))
        check_choice("keep", self.keep, ("best", "last"))
        if len(self.step_range) != 2 or not 0 <= self.step_range[0] <= self.step_range[1]:
            raise SettingError(f"step_range must be a lowest and a highest count; got {self.step_range}")

    def epoch_steps(self, clips: int) -> int:
        """The steps that it takes to draw this many clips."""
        return -(-clips // (self.batch * self.accumulate))

    def total_steps(self, clips: int) -> int:
        """For a collection that gives `clips` in an epoch."""
        fewest, most = self.step_range
        auto = min(max(self.epochs * self.epoch_steps(clips), fewest), most)
        return auto if self.steps is None else self.steps
