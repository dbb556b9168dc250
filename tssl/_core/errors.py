"""These errors are the input's fault. Each message names the file, the cause and the way out."""


class TsslError(Exception):
    """The user can put this error right. The CLI shows it as one line."""


class SettingError(TsslError, ValueError):
    """A setting is wrong, whatever the files hold."""


class VideoError(TsslError):
    """One video cannot be used. Extraction reports it and goes on."""

    def __init__(self, path: object, cause: str) -> None:
        super().__init__(f"{path}: {cause}")
        self.path, self.cause = path, cause

    def __reduce__(self) -> tuple[type, tuple[object, str]]:
        return VideoError, (self.path, self.cause)


def one_line(error: Exception) -> str:
    """Shorten another library's error to one line that fits into a message of ours."""
    return " ".join(str(error).split())[:300] or type(error).__name__


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise SettingError(f"{name} must be one of {', '.join(map(str, choices))}; got {value!r}")


def check_range(name: str, value: float, low: float, high: float = float("inf")) -> None:
    if not low <= value <= high:
        span = f"at least {low}" if high == float("inf") else f"between {low} and {high}"
        raise SettingError(f"{name} must be {span}; got {value}")
