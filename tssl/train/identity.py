"""Telling one user's model or loss from another, so that a stored run is never taken for a changed one."""

import sys
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from tssl._core.artefact import fingerprint

_MAX_DEPTH = 12


def _is_users(module: str | None) -> bool:
    """Whether a module is the user's own: a notebook, a script, or anything else that is not installed."""
    name = module or ""
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    library = name.partition(".")[0] in {"tssl", *sys.stdlib_module_names}
    return name == "__main__" or not (library or "-packages" in file)


def _names(code: CodeType) -> tuple[str, ...]:
    """The globals and attributes that a function uses, in its lambdas and comprehensions too."""
    return code.co_names + tuple(
        n for inner in code.co_consts if isinstance(inner, CodeType) for n in _names(inner)
    )


def _describe(value: Any, depth: int = 0, names: tuple[str, ...] = ()) -> Any:
    """Bytecode and constants, and the values and the user's code that they refer to by `names`."""

    def each(*items: Any) -> list[Any]:
        return [_describe(item, depth + 1, names) for item in items]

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
    if isinstance(value, FunctionType) and _is_users(value.__module__):
        code = value.__code__
        free = zip(code.co_freevars, value.__closure__ or (), strict=True)
        captured = [cell.cell_contents for name, cell in free if name != "__class__"]
        names = _names(code)
        used = [value.__globals__[name] for name in names if name in value.__globals__]
        return each(code, value.__defaults__, value.__kwdefaults__, *captured, *used)
    if isinstance(value, type) and _is_users(value.__module__):
        return each(dict(vars(value)), value.__bases__)
    if isinstance(value, ModuleType) and _is_users(value.__name__):
        return each(*(vars(value)[name] for name in names if name in vars(value)))
    if isinstance(value, staticmethod | classmethod | property):
        return each(value.fget if isinstance(value, property) else value.__func__)
    if hasattr(value, "__name__"):  # a library's function, class or module
        return value.__name__
    return each(type(value), value.tolist() if hasattr(value, "tolist") else getattr(value, "__dict__", None))


def code_name(code: Any) -> str | None:
    """A callable's name and a digest of what it does. Two lambdas differ, and so does an edited class."""
    if code is None:
        return None
    inner = code.func if isinstance(code, partial) else code
    name = getattr(inner, "__name__", type(inner).__name__)
    return f"{name} ({fingerprint(_describe(code))[:8]})"
