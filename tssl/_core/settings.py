"""Settings are checked by name, type and range here, whether they come from options, TOML, JSON or Python."""

import difflib
import inspect
import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from functools import cache, wraps
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, get_args, get_origin, get_type_hints

from tssl._core.errors import SettingError, check_choice, check_range

_WORDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_ACCEPTED: dict[type, type] = {int: Integral, float: Real}  # These include NumPy's numbers.
_hints: Callable[..., dict[str, Any]] = cache(get_type_hints)


class Range(NamedTuple):
    low: float
    high: float = math.inf


Count = Annotated[int, Range(1)]
CountOrZero = Annotated[int, Range(0)]
Size = Annotated[int, Range(1, 2**16)]
Weight = Annotated[float, Range(0)]
Share = Annotated[float, Range(0, 1)]
PartialShare = Annotated[float, Range(0, 0.95)]


def setting_name(typed: str, known: Iterable[str]) -> str:
    """Return the known name that a user means, so that `Frame-Step` gives `frame_step`."""
    name, known = typed.strip().lower().replace("-", "_").replace(" ", "_"), list(known)
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1)
        hint = f"did you mean {close[0]}?" if close else f"use one of {', '.join(known)}"
        raise SettingError(f"unknown setting {typed!r}; {hint}")
    return name


def _alternatives(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if isinstance(hint, UnionType) else (hint,)


def _convert(name: str, value: Any, hint: Any) -> Any:
    kind, *others = _alternatives(hint)
    kind = type(get_args(kind)[0]) if get_origin(kind) is Literal else kind
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if NoneType in others and (value is None or str(value).lower() in ("auto", "all")):
        return None
    if get_origin(kind) is tuple and isinstance(value, list | tuple):
        return tuple(_convert(name, item, get_args(kind)[0]) for item in value)
    if get_origin(kind) is None and isinstance(value, bool) == (kind is bool):
        if isinstance(value, _ACCEPTED.get(kind, kind)):
            return kind(value) if kind in _WORDS else value
        if kind is int and isinstance(value, float) and value.is_integer():
            return int(value)
    wanted = "a list such as [1, 4, 8]" if get_origin(kind) else _WORDS.get(kind, f"a tssl.{kind.__name__}")
    raise SettingError(f"{name} must be {wanted}; got {value!r}")


@dataclass(frozen=True)
class Settings:
    """A subclass lists its settings as fields. A `Range` or `Literal` in a field's type is enforced."""

    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {"default": {}}

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            kind, *others = _alternatives(_hints(type(self), include_extras=True)[name])
            if value is None and NoneType in others:
                continue
            if get_origin(kind) is Literal:
                check_choice(name, value, get_args(kind))
            elif get_origin(kind) is Annotated:
                check_range(name, value, *get_args(kind)[1])

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in fields(cls)]

    @classmethod
    def pick(cls, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options that are fields of this class, converted to the fields' types."""
        hints = _hints(cls)
        return {name: _convert(name, options[name], hints[name]) for name in cls.names() if name in options}

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """Make the preset that `options` name, changed by those options that are fields."""
        check_choice("preset", preset := options.get("preset", "default"), tuple(cls.presets))
        return cls(**{**cls.presets[preset], **cls.pick(options)})


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that are not None."""
    return {name: value for name, value in options.items() if value is not None}


def named_options[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a call that ends in `**options: Unpack[...]`, so that it lists and checks each name."""
    *parameters, rest = (signature := inspect.signature(function)).parameters.values()
    for name, hint in _hints(get_args(rest.annotation)[0]).items():
        parameters.append(inspect.Parameter(name, rest.KEYWORD_ONLY, default=..., annotation=hint))
    signature = signature.replace(parameters=parameters)

    @wraps(function)
    def checked(*arguments: Any, **options: Any) -> R:
        return function(*arguments, **{setting_name(k, signature.parameters): v for k, v in options.items()})

    checked.__signature__ = signature  # type: ignore[attr-defined]
    return checked
