"""Self-supervised video representations from a cache of frame tokens.

Names are imported when they are first used, so that `import tssl` does not import PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tssl.ablation.robustness import robustness as robustness
    from tssl.ablation.runner import ablate as ablate
    from tssl.cache.extract import extract as extract
    from tssl.cache.reader import FeatureCache as FeatureCache
    from tssl.cache.spec import ExtractSettings as ExtractSettings
    from tssl.datasets.convert import make_table as make_table
    from tssl.errors import TsslError as TsslError
    from tssl.evaluation.scores import evaluate as evaluate
    from tssl.models.head import Head as Head
    from tssl.pipeline import demo as demo
    from tssl.pipeline import run as run
    from tssl.pretext.batches import ClipBatches as ClipBatches
    from tssl.pretext.settings import TemporalSettings as TemporalSettings
    from tssl.progress import Progress as Progress
    from tssl.propagation.masks import propagate_masks as propagate_masks
    from tssl.propagation.pose import propagate_pose as propagate_pose
    from tssl.search.index import VideoIndex as VideoIndex
    from tssl.search.index import build_index as build_index
    from tssl.search.index import retrieve as retrieve
    from tssl.training.temporal import pretrain_temporal as pretrain_temporal
    from tssl.tuning.classifier import Classifier as Classifier
    from tssl.tuning.finetune import finetune as finetune
    from tssl.tuning.pretrain import pretrain_frames as pretrain_frames
    from tssl.tuning.pretrain import pretrain_joint as pretrain_joint
    from tssl.video.reader import read_frames as read_frames
    from tssl.video.views import Augmentation as Augmentation

_MODULES = {
    "Augmentation": "video.views",
    "Classifier": "tuning.classifier",
    "ClipBatches": "pretext.batches",
    "ExtractSettings": "cache.spec",
    "FeatureCache": "cache.reader",
    "Head": "models.head",
    "Progress": "progress",
    "TemporalSettings": "pretext.settings",
    "TsslError": "errors",
    "VideoIndex": "search.index",
    "ablate": "ablation.runner",
    "build_index": "search.index",
    "demo": "pipeline",
    "evaluate": "evaluation.scores",
    "extract": "cache.extract",
    "finetune": "tuning.finetune",
    "make_table": "datasets.convert",
    "pretrain_frames": "tuning.pretrain",
    "pretrain_joint": "tuning.pretrain",
    "pretrain_temporal": "training.temporal",
    "propagate_masks": "propagation.masks",
    "propagate_pose": "propagation.pose",
    "read_frames": "video.reader",
    "retrieve": "search.index",
    "robustness": "ablation.robustness",
    "run": "pipeline",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'tssl' has no attribute {name!r}")
    return getattr(import_module(f"tssl.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
