"""Telling one user's model or loss from another, so that a stored run is never taken for a changed one."""

from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from tssl.artefact import fingerprint

_MAX_DEPTH = 8


def _describe(value: Any, home: str, depth: int) -> Any:
    """Bytecode and constants, and the plain values and code of the module `home` that they refer to."""

    def each(*items: Any) -> list[Any]:
        return [_describe(item, home, depth + 1) for item in items]

    if value is None or isinstance(value, bool | int | float | str):
        return value
    if depth > _MAX_DEPTH:
        return None
    if isinstance(value, list | tuple):
        return each(*value)
    if isinstance(value, dict):
        return {str(key): each(item) for key, item in value.items() if not str(key).startswith("__")}
    if isinstance(value, partial):
        return each(value.func, value.args, value.keywords)
    if isinstance(value, MethodType):
        return each(value.__func__, value.__self__)
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, *each(*value.co_consts)]
    if isinstance(value, FunctionType) and value.__module__ == home:
        code = value.__code__
        free = zip(code.co_freevars, value.__closure__ or (), strict=True)
        captured = [cell.cell_contents for name, cell in free if name != "__class__"]
        used = [value.__globals__[name] for name in code.co_names if name in value.__globals__]
        return each(code, value.__defaults__, value.__kwdefaults__, *captured, *used)
    if isinstance(value, type) and value.__module__ == home:
        return {name: each(item) for name, item in vars(value).items() if isinstance(item, FunctionType)}
    if hasattr(value, "__name__"):  # a library's function, class or module
        return value.__name__
    return each(type(value), value.tolist() if hasattr(value, "tolist") else getattr(value, "__dict__", None))


def code_name(code: Any) -> str | None:
    """A callable's name and a digest of what it does. Two lambdas differ, and so does an edited class."""
    if code is None:
        return None
    inner = code.func if isinstance(code, partial) else code
    name = getattr(inner, "__name__", type(inner).__name__)
    return f"{name} ({fingerprint(_describe(code, inner.__module__, 0))[:8]})"
