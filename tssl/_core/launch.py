"""Find out how this process was started, without importing torch."""

import os

from tssl._core.errors import SettingError


def under_torchrun() -> bool:
    """Return whether torchrun started this process as one of several."""
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["WORLD_SIZE"]) > 1


def check_alone(command: str) -> None:
    if under_torchrun():
        raise SettingError(f"`tssl {command}` is one process's work; start it without torchrun")
