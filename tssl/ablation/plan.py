"""A plan lists the variants that an ablation compares. They come from a study, a grid and a TOML file."""

import math
import tomllib
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, Literal

from tssl._core.errors import SettingError, TsslError, check_choice, check_range
from tssl._core.settings import Settings, setting_name
from tssl._core.text import read_text
from tssl.ablation.studies import STUDIES
from tssl.bevt.settings import MaskedOptions, MaskedSettings
from tssl.cache.spec import ExtractOptions, ExtractSettings
from tssl.temporal.custom import NO_CODE, CustomCode, Loss, ModelFactory
from tssl.temporal.settings import TemporalOptions, TemporalSettings
from tssl.temporal.tasks.base import PretextTask
from tssl.video.views import Augmentation

MAX_VARIANTS = 1000
MAX_SEEDS = 100

_PLAN_KEYS = ("study", "seeds", "folds", "set", "grid", "variants")
_DERIVED = ("decoder", "augmentation", "moving", "adaptive", "augmented_share")  # these follow from others
_RUN_OPTIONS = ("overwrite", "tensorboard", "device", "progress", *_DERIVED)
_TOKEN_FIELDS = [name for name in ExtractSettings.names() if name not in (*_DERIVED, "seed")]
_OF_MASKED = MaskedOptions.__optional_keys__ - TemporalOptions.__optional_keys__ - set(_TOKEN_FIELDS)


class AblationOptions(TemporalOptions, MaskedOptions, ExtractOptions, total=False):
    feature: str
    frame_crop: bool
    frame_colour: bool
    frame_flip: bool
    patch: float
    model: ModelFactory | None
    loss: Loss | None
    tasks: Sequence[PretextTask]
    pretrain_frames: bool
    encoder_steps: int | None
    pretrain_masked: bool


SETTING_NAMES = [name for name in AblationOptions.__annotations__ if name not in _RUN_OPTIONS]


@dataclass(frozen=True)
class _Choices(Settings):
    pretrain_frames: bool = False
    encoder_steps: int | None = None
    pretrain_masked: bool = False
    feature: Literal["static", "drift", "temporal", "fused"] | None = None


@dataclass(frozen=True)
class Variant:
    name: str
    feature: str
    options: dict[str, Any]  # of its head
    tokens: dict[str, Any]  # changes to the cache's ExtractSettings
    views: dict[str, Any]  # changes to the cache's Augmentation
    code: CustomCode = NO_CODE
    code_version: str | None = None
    stage_one: dict[str, Any] | None = None  # its options, if it first trains the encoder on the train rows
    masked: dict[str, Any] | None = None  # BEVT's options, if it trains a video model on those rows

    @property
    def needs_head(self) -> bool:
        return self.feature in ("temporal", "fused")

    def settings(self, has_flow: bool) -> TemporalSettings:
        return TemporalSettings.for_cache(self.options, has_flow)

    @property
    def trains_encoder(self) -> bool:
        return self.stage_one is not None or self.masked is not None


def named_settings(values: Any, what: str) -> dict[str, Any]:
    if not isinstance(values, Mapping):
        raise SettingError(f"{what} must be a table of settings; got {values!r}")
    named = {setting_name(name, SETTING_NAMES): value for name, value in values.items()}
    if "seed" in named:
        raise SettingError("a seed is not a variant; give the seeds to run with `seeds`")
    return named


def _variant(name: str, options: dict[str, Any]) -> Variant:
    def take(names: Sequence[str]) -> dict[str, Any]:
        return {key: options.pop(key) for key in names if key in options}

    choices, code = _Choices.of(take(_Choices.names())), CustomCode(**take(("model", "loss", "tasks")))
    tokens, views = ExtractSettings.pick(take(_TOKEN_FIELDS)), Augmentation.pick(take(Augmentation.names()))
    ExtractSettings(**tokens, augmentation=Augmentation(**views))  # refuse bad values now, not hours later
    if not any(code.names().values()):  # as with `tasks=[]`
        code = NO_CODE
    version = str(options.pop("code_version", None) or uuid.uuid4().hex)  # without one, code counts as new
    if choices.pretrain_masked:
        if choices.feature in ("temporal", "fused") or code != NO_CODE or views or choices.pretrain_frames:
            raise SettingError(f"{name}: a video model takes no head, views or stage one; leave those out")
        options = {setting_name(key, MaskedOptions.__annotations__): value for key, value in options.items()}
        MaskedSettings.of(options)
        if callable(options.get("tokenizer")):  # two variants' functions may have the same name
            options["code_version"] = f"{version} of {name}"
        return Variant(name, choices.feature or "static", {}, tokens, views, masked=options)
    for setting in options.keys() & _OF_MASKED:
        raise SettingError(f"{name}: {setting} is a setting of masked pretraining; add pretrain_masked=true")
    if views:  # only a head that reads tokens sees how each frame is cropped
        options.setdefault("motion", False)
    if not code.trains(TemporalSettings.for_cache(options, has_flow=True)):
        options["steps"] = 0  # with every loss off, the head stays untrained
    stage_one = {"preset": options.get("preset", "default"), "steps": choices.encoder_steps}
    variant = Variant(name, choices.feature or "fused", options, tokens, views, code, version)
    return replace(variant, stage_one=stage_one) if choices.pretrain_frames else variant


def _label(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_label, value))}]"
    return str(value.name if isinstance(value, PretextTask) else getattr(value, "__name__", value))


def plan_variants(
    study: str | None,
    variants: Mapping[str, Mapping[str, Any]] | None,
    grid: Mapping[str, Sequence[Any]] | None,
    common: Mapping[str, Any],
) -> list[Variant]:
    """Return each named variant (the study's first) at each point of the grid, on top of `common`."""
    if study is not None:
        check_choice("study", study := str(study).lower(), tuple(STUDIES))
    rows = {**(STUDIES[study].variants if study else {}), **(variants or {})} or {"": {}}
    axes = {
        name: list(values) if isinstance(values, list | tuple | range) else [values]
        for name, values in named_settings(grid or {}, "grid").items()
    }
    count = len(rows) * math.prod(map(len, axes.values()))
    check_range("the number of variants", count, 1, MAX_VARIANTS)
    planned: dict[str, Variant] = {}
    for (row, changes), point in product(rows.items(), product(*axes.values())):
        chosen = dict(zip(axes, point, strict=True))
        name = ", ".join(filter(None, [row, *(f"{k}={_label(v)}" for k, v in chosen.items())])) or "default"
        if name in planned:
            raise SettingError(f"two variants are called {name!r}; drop one, or name them with `variants`")
        planned[name] = _variant(name, named_settings(common, "set") | named_settings(changes, row) | chosen)
    return list(planned.values())


def with_baselines(asked: list[Variant], common: Mapping[str, Any]) -> list[Variant]:
    """Put the static and drift baselines first, unless the variants include them already."""
    masked = {"pretrain_masked", *_OF_MASKED}
    common = {name: value for name, value in named_settings(common, "set").items() if name not in masked}
    baselines = plan_variants(None, {name: {"feature": name} for name in ("static", "drift")}, None, common)
    taken = {v.name for v in asked} | {v.feature for v in asked if v.masked is None}
    return [baseline for baseline in baselines if baseline.name not in taken] + asked


def plan_seeds(seeds: Any) -> list[int]:
    """Return the seeds to run, given either their number or a list of them."""
    if isinstance(seeds, int):
        check_range("seeds", seeds, 1, MAX_SEEDS)
        return list(range(seeds))
    if not isinstance(seeds, list | tuple | range) or not all(type(s) is int and s >= 0 for s in seeds):
        raise SettingError(f"seeds must be a count or a list of whole numbers; got {seeds!r}")
    check_range("the number of seeds", len(seeds), 1, MAX_SEEDS)
    return list(dict.fromkeys(seeds))


def read_plan(path: Path) -> dict[str, Any]:
    """Read and check a TOML file's `study`, `seeds`, `folds`, `[set]`, `[grid]` and `[variants.NAME]`."""
    try:
        if not (stored := tomllib.loads(read_text(path))):
            raise SettingError("it is empty; give it a study, a [grid] or [variants.NAME]")
        plan = {setting_name(key, _PLAN_KEYS): value for key, value in stored.items()}
        for table in ("set", "grid"):
            plan[table] = named_settings(plan.get(table, {}), table)
        if not isinstance(plan.setdefault("variants", {}), dict):
            raise SettingError("write each variant as a table, [variants.NAME]")
        plan_variants(plan.get("study"), plan["variants"], plan["grid"], plan["set"])
        plan_seeds(plan.get("seeds", 1))
    except tomllib.TOMLDecodeError as error:
        raise TsslError(f"{path} is not valid TOML ({error}); correct that line") from None
    except SettingError as error:
        raise TsslError(f"{path}: {error}") from None
    return plan
