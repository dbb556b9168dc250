"""What an ablation compares: variants, from a study, a grid, a TOML file or all three."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import product
from pathlib import Path
from typing import Any

from tssl._core.errors import SettingError, TsslError, check_choice, check_range
from tssl._core.settings import convert_fields, setting_name
from tssl._core.text import read_text
from tssl.ablation.studies import STUDIES
from tssl.bevt.settings import MaskedSettings, masked_settings
from tssl.cache.spec import ExtractSettings
from tssl.temporal.settings import TEMPORAL_FIELDS, TemporalSettings, temporal_settings
from tssl.video.views import Augmentation

MAX_VARIANTS = 1000
MAX_SEEDS = 100

_VIEW_FIELDS = tuple(f.name for f in fields(Augmentation))
_TOKEN_FIELDS = ("encoder", "image_size", "views", "frame_step", "fps", "fit", "precision", "perturbation")
_STAGE_ONE = ("pretrain_frames", "encoder_steps")
_MASKED_OPTIONS = ("backbone", "tokenizer", "images")
_OF_CACHES = (
    *TEMPORAL_FIELDS,
    *_VIEW_FIELDS,
    *_TOKEN_FIELDS,
    "preset",
    "feature",
    "model",
    "loss",
    *_STAGE_ONE,
)
_OF_MASKED = tuple(
    name
    for name in ("pretrain_masked", *_MASKED_OPTIONS, *(f.name for f in fields(MaskedSettings)))
    if name not in _OF_CACHES
)
_NAMES = (*_OF_CACHES, *_OF_MASKED)


@dataclass(frozen=True)
class Variant:
    name: str
    feature: str  # static, drift, temporal or fused
    settings: TemporalSettings
    tokens: dict[str, Any] = field(default_factory=dict)  # changes to the cache's ExtractSettings
    views: dict[str, Any] = field(default_factory=dict)  # and to its Augmentation
    model: Any = None
    loss: Any = None
    pretrain_frames: bool = False  # stage one first trains the encoder on the train rows
    encoder_steps: int | None = None
    pretrain_masked: bool = False  # BEVT trains a video model on the train rows, whose features are scored
    masked: dict[str, Any] = field(default_factory=dict)  # its options

    @property
    def needs_head(self) -> bool:
        return self.feature in ("temporal", "fused")


def named_settings(values: Any, what: str) -> dict[str, Any]:
    if not isinstance(values, Mapping):
        raise SettingError(f"{what} must be a table of settings; got {values!r}")
    named = {setting_name(name, _NAMES): value for name, value in values.items()}
    if "seed" in named:
        raise SettingError("a seed is not a variant; give the seeds to run with `seeds`")
    return named


def _variant(name: str, changes: dict[str, Any]) -> Variant:
    def take(names: Sequence[str]) -> dict[str, Any]:
        return {key: changes.pop(key) for key in names if key in changes}

    masked = convert_fields(Variant, take(("pretrain_masked",))).get("pretrain_masked", False)
    feature, code = changes.pop("feature", "static" if masked else "fused"), take(("model", "loss"))
    check_choice("feature", feature, ("static", "drift", "temporal", "fused"))
    if not all(value is None or callable(value) for value in code.values()):
        raise SettingError("model and loss take Python callables; pass them to tssl.ablate")
    tokens, views = (
        convert_fields(ExtractSettings, take(_TOKEN_FIELDS)),
        convert_fields(Augmentation, take(_VIEW_FIELDS)),
    )
    ExtractSettings(**tokens, augmentation=Augmentation(**views))  # refused now, and not after hours
    stage_one = convert_fields(Variant, take(_STAGE_ONE))
    if masked:
        if feature not in ("static", "drift") or code or views or stage_one:
            raise SettingError(f"{name}: a video model takes no head, views or stage one; leave those out")
        options = take(_MASKED_OPTIONS)
        masked_settings(**changes)
        return Variant(
            name, feature, temporal_settings(), tokens, pretrain_masked=True, masked=options | changes
        )
    for setting in changes.keys() & _OF_MASKED:
        raise SettingError(f"{name}: {setting} is a setting of masked pretraining; add pretrain_masked=true")
    settings = temporal_settings(**changes)
    if not (settings.ofl or settings.tsp or settings.contrast or code.get("loss")):
        settings = replace(settings, steps=0)  # every loss off is the untrained head
    return Variant(name, feature, settings, tokens, views, **code, **stage_one)


def _label(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return str(list(value) if isinstance(value, tuple) else getattr(value, "__name__", value))


def plan_variants(
    study: str | None,
    variants: Mapping[str, Mapping[str, Any]] | None,
    grid: Mapping[str, Sequence[Any]] | None,
    common: Mapping[str, Any],
) -> list[Variant]:
    """Every named variant (the study's, then your own) at every point of the grid, on top of `common`."""
    if study is not None:
        check_choice("study", study := str(study).lower(), tuple(STUDIES))
    rows = {**(STUDIES[study].variants if study else {}), **(variants or {})} or {"": {}}
    axes = {
        name: list(values) if isinstance(values, list | tuple | range) else [values]
        for name, values in named_settings(grid or {}, "grid").items()
    }
    count = len(rows)
    for values in axes.values():
        count *= len(values)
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
    """Static and drift come first, unless they are asked for."""
    common = {name: value for name, value in named_settings(common, "set").items() if name not in _OF_MASKED}
    baselines = plan_variants(None, {name: {"feature": name} for name in ("static", "drift")}, None, common)
    taken = {v.name for v in asked} | {v.feature for v in asked if not v.pretrain_masked}
    return [baseline for baseline in baselines if baseline.name not in taken] + asked


def plan_seeds(seeds: Any) -> list[int]:
    """A count, or the seeds themselves."""
    if isinstance(seeds, int):
        check_range("seeds", seeds, 1, MAX_SEEDS)
        return list(range(seeds))
    if not isinstance(seeds, list | tuple | range) or not all(type(s) is int and s >= 0 for s in seeds):
        raise SettingError(f"seeds must be a count or a list of whole numbers; got {seeds!r}")
    check_range("the number of seeds", len(seeds), 1, MAX_SEEDS)
    return list(dict.fromkeys(seeds))


def read_plan(path: Path) -> dict[str, Any]:
    """A TOML file's `study`, `seeds`, `folds`, `[set]`, `[grid]` and `[variants.NAME]`, checked."""
    try:
        if not (stored := tomllib.loads(read_text(path))):
            raise SettingError("it is empty; give it a study, a [grid] or [variants.NAME]")
        plan = {
            setting_name(k, ("study", "seeds", "folds", "set", "grid", "variants")): v
            for k, v in stored.items()
        }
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
