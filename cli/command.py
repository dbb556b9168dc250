"""A command declares its own options and its shared groups of them, and gets them all as keywords."""

import re
import tomllib
from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Any

import typer

from tssl._core.settings import given, setting_name

from .console import ConsoleProgress

SKIPPED = 3
type Keywords = dict[str, Any]

app = typer.Typer(
    help="Self-supervised video representations: cache frame tokens, train a temporal head, search.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def command(*groups: type, settings: Callable[[], list[str]] = list, under: typer.Typer = app) -> Callable:
    """Register a function whose first parameter gets the options as keywords for its `tssl` call.

    Each group is a class of options. `--set` takes the names that `settings` returns, checked before the
    call's slow imports. If the function returns skipped videos, the exit code says so.
    """

    def register(function: Callable[..., Any]) -> None:
        _, *own = signature(function).parameters.values()
        shared = [
            Parameter(name, Parameter.KEYWORD_ONLY, default=getattr(group, name), annotation=hint)
            for group in groups
            for name, hint in group.__annotations__.items()
        ]

        @wraps(function)
        def call(**values: Any) -> None:
            keywords = given({k: value for k, value in values.items() if k not in ("json", "changes")})
            for name, value in parse_settings(values.get("changes")).items():
                keywords[setting_name(name, settings())] = value
            if function(keywords | {"progress": ConsoleProgress()}, *(values[p.name] for p in own)):
                raise typer.Exit(SKIPPED)

        call.__signature__ = Signature([*own, *shared])  # type: ignore[attr-defined]
        call.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *shared)}
        under.command(function.__name__.strip("_").replace("_", "-"))(call)

    return register


def _value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text.strip().lower()}")["value"]
    except tomllib.TOMLDecodeError:
        return text.strip()


def parse_values(items: list[str] | None) -> dict[str, list[Any]]:
    """Turn ["layers=1,3", "skips=[1,4],[2,4]"] into {"layers": [1, 3], "skips": [[1, 4], [2, 4]]}."""
    parsed: dict[str, list[Any]] = {}
    for item in items or ():
        name, _, text = item.partition("=")
        if not text.strip():
            raise typer.BadParameter(f"expected NAME=VALUE, got {item!r}")
        values = re.findall(r"\[[^\]]*\]|[^,\s][^,]*", text)
        parsed.setdefault(name.strip().lower().replace("-", "_"), []).extend(map(_value, values))
    return parsed


def parse_settings(items: list[str] | None) -> dict[str, Any]:
    """Return one value for each name, so that `skips=1,4,8` is a list."""
    return {name: values[0] if len(values) == 1 else values for name, values in parse_values(items).items()}
