"""Users may bring their own model, loss and pretext tasks to stage two."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from tssl._core.errors import SettingError
from tssl.temporal.settings import TemporalSettings
from tssl.temporal.tasks.base import PretextTask
from tssl.temporal.tasks.ofl import OutOfOrderFrames
from tssl.temporal.tasks.tsp import Skiprates

BUILT_IN_TASKS = (OutOfOrderFrames, Skiprates)

# A factory takes the tokens' dimension, and returns a module that maps [clip, 8, dim] to [clip, 8, width].
type ModelFactory = Callable[[int], nn.Module]
# A loss takes the `TemporalModel` and a `Batch`, and returns a further term of the objective.
type Loss = Callable[[Any, Any], Tensor]


def code_name(code: Any) -> str | None:
    """Return the name of a user's function, class or object."""
    code = getattr(code, "func", code)  # a partial takes the name of its function
    return None if code is None else getattr(code, "__name__", type(code).__name__)


@dataclass(frozen=True)
class CustomCode:
    model: ModelFactory | None = None
    loss: Loss | None = None
    tasks: Sequence[PretextTask] = ()

    def __post_init__(self) -> None:
        if not all(code is None or callable(code) for code in (self.model, self.loss)):
            raise SettingError("model and loss take Python callables; pass them from Python")
        is_list = isinstance(self.tasks, list | tuple)
        if not (is_list and all(isinstance(task, PretextTask) for task in self.tasks)):
            raise SettingError(f"tasks takes a list of instances of tssl.PretextTask; got {self.tasks!r}")
        taken = {*(kind.name for kind in BUILT_IN_TASKS), "pair", "contrast", "loss", "custom"}
        for task in self.tasks:
            if not (name := getattr(task, "name", "")).isidentifier() or name in taken:
                raise SettingError(
                    f"{code_name(task)} is named {name!r}; give it a one-word `name` of its own"
                )
            taken.add(name)

    def all_tasks(self, settings: TemporalSettings) -> list[PretextTask]:
        return [*(kind(settings) for kind in BUILT_IN_TASKS), *self.tasks]

    def names(self) -> dict[str, Any]:
        """Return what a manifest records of this code. Every value is None if there is no such code."""
        tasks = [task.name for task in self.tasks] or None
        return {"model": code_name(self.model), "loss": code_name(self.loss), "tasks": tasks}

    def modules(self) -> dict[str, nn.Module]:
        """Return the loss and the tasks that are modules, since their parameters must learn too."""
        loss = self.loss.func if isinstance(self.loss, partial) else self.loss
        owners = {"loss": getattr(loss, "__self__", loss)}  # a method brings its module
        owners |= {f"{task.name} task": task for task in self.tasks}
        return {name: owner for name, owner in owners.items() if isinstance(owner, nn.Module)}

    def trains(self, settings: TemporalSettings) -> bool:
        """Return whether the objective has any term."""
        return bool(self.loss or settings.contrast or any(task.weight for task in self.all_tasks(settings)))


NO_CODE = CustomCode()
