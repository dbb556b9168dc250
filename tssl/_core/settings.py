"""Checking settings by name, as they arrive from options, TOML, JSON or Python."""

import difflib
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from tssl._core.errors import SettingError

_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def setting_name(typed: str, known: Iterable[str]) -> str:
    """`Frame-Step` means `frame_step`."""
    name, known = typed.strip().lower().replace("-", "_").replace(" ", "_"), list(known)
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"did you mean {close[0]}?" if close else f"use one of {', '.join(known)}"
        raise SettingError(f"unknown setting {typed!r}; {hint}")
    return name


def _convert(name: str, value: Any, wanted: Any) -> Any:
    options = get_args(wanted) if isinstance(wanted, UnionType) else (wanted,)
    kind = options[0]
    if NoneType in options and (
        value is None or (isinstance(value, str) and value.lower() in ("auto", "all"))
    ):
        return None
    if get_origin(kind) is tuple and isinstance(value, list | tuple):
        return tuple(_convert(name, item, get_args(kind)[0]) for item in value)
    if get_origin(kind) is None and isinstance(value, bool) == (kind is bool):
        if isinstance(value, {int: Integral, float: Real}.get(kind, kind)):
            return kind(value) if kind in _WORDS else value
        if kind is int and isinstance(value, float) and value.is_integer():
            return int(value)
    raise SettingError(f"{name} must be {_WORDS.get(kind, 'a list such as [1, 4, 8]')}; got {value!r}")


def convert_fields(settings_class: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """`values` under the names and with the types of a dataclass's fields."""
    types = get_type_hints(settings_class)
    named = {setting_name(name, types): value for name, value in values.items()}
    return {name: _convert(name, value, types[name]) for name, value in named.items()}
