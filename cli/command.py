"""A command declares its own options and its shared groups of them, and gets them all as keywords."""

import re
import tomllib
from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from tssl._core.settings import given, setting_name

from .console import ConsoleProgress, say
from .guide import COMMANDS, next_step

SKIPPED = 3
type Keywords = dict[str, Any]


class _ByJob(TyperGroup):
    def list_commands(self, _: Any) -> list[str]:
        return list(dict.fromkeys(name.split()[0] for name in COMMANDS))


app = typer.Typer(
    cls=_ByJob,
    help="Search and label videos by how they look and move, with few labels or none. "
    "Wherever a cache, a head or an index is asked for, the folder of a `run` will do.",
    epilog="`tssl COMMAND --help` has a command's options and an example.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        say(f"tssl {version('temporal-ssl')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    pass


def command(*groups: type, settings: Callable[[], list[str]] = list, under: typer.Typer = app) -> Callable:
    """Register a function whose first parameter gets the options as keywords for its `tssl` call.

    Each group is a class of options. `--set` takes the names that `settings` returns, checked before the
    call's slow imports. If the function returns skipped videos, the exit code says so.
    """

    def register(function: Callable[..., Any]) -> None:
        word = function.__name__.strip("_").replace("_", "-")
        name = word if under is app else f"{under.info.name} {word}"
        job, entry = COMMANDS[name]
        _, *own = signature(function).parameters.values()
        shared = [
            Parameter(name, Parameter.KEYWORD_ONLY, default=getattr(group, name), annotation=hint)
            for group in groups
            for name, hint in group.__annotations__.items()
        ]

        @wraps(function)
        def call(**values: Any) -> None:
            keywords = given({k: value for k, value in values.items() if k not in ("json", "changes")})
            for setting, value in parse_settings(values.get("changes")).items():
                keywords[setting_name(setting, settings())] = value
            skipped = function(
                keywords | {"progress": (progress := ConsoleProgress())}, *(values[p.name] for p in own)
            )
            if not values.get("json"):
                progress.note(next_step(name, values))
            if skipped:
                raise typer.Exit(SKIPPED)

        call.__signature__ = Signature([*own, *shared])  # type: ignore[attr-defined]
        call.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *shared)}
        under.command(word, epilog=f"Example: tssl {entry.example}", rich_help_panel=job)(call)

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
