"""Self-supervised video representations from a cache of frame tokens.

Names are imported when they are first used, so that `import tssl` does not import PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tssl._core.errors import TsslError as TsslError
    from tssl._core.progress import Progress as Progress
    from tssl.ablation.runner import ablate as ablate
    from tssl.bevt.pretrain import pretrain_masked as pretrain_masked
    from tssl.cache.reader import FeatureCache as FeatureCache
    from tssl.cache.spec import ExtractSettings as ExtractSettings
    from tssl.cache.upkeep import compact as compact
    from tssl.cache.upkeep import drop as drop
    from tssl.cache.upkeep import verify as verify
    from tssl.datasets.convert import make_table as make_table
    from tssl.evaluation.robustness import robustness as robustness
    from tssl.evaluation.scores import evaluate as evaluate
    from tssl.extraction.extract import extract as extract
    from tssl.extraction.importing import import_features as import_features
    from tssl.features.export import export as export
    from tssl.pipeline import demo as demo
    from tssl.pipeline import run as run
    from tssl.propagation.masks import propagate_masks as propagate_masks
    from tssl.propagation.pose import propagate_pose as propagate_pose
    from tssl.search.build import build_index as build_index
    from tssl.search.duplicates import find_duplicates as find_duplicates
    from tssl.search.index import Query as Query
    from tssl.search.index import VideoIndex as VideoIndex
    from tssl.search.index import retrieve as retrieve
    from tssl.temporal.batches import ClipBatches as ClipBatches
    from tssl.temporal.head import Head as Head
    from tssl.temporal.settings import TemporalSettings as TemporalSettings
    from tssl.train.classifier import Classifier as Classifier
    from tssl.train.finetune import finetune as finetune
    from tssl.train.frames import pretrain_frames as pretrain_frames
    from tssl.train.frames import pretrain_joint as pretrain_joint
    from tssl.train.temporal import pretrain_temporal as pretrain_temporal
    from tssl.video.reader import read_frames as read_frames
    from tssl.video.synthetic import synthetic_clips as synthetic_clips
    from tssl.video.views import Augmentation as Augmentation
    from tssl.web.app import create_app as create_app
    from tssl.web.app import serve as serve

_MODULES = {
    "Augmentation": "video.views",
    "Classifier": "train.classifier",
    "ClipBatches": "temporal.batches",
    "ExtractSettings": "cache.spec",
    "FeatureCache": "cache.reader",
    "Head": "temporal.head",
    "Progress": "_core.progress",
    "Query": "search.index",
    "TemporalSettings": "temporal.settings",
    "TsslError": "_core.errors",
    "VideoIndex": "search.index",
    "ablate": "ablation.runner",
    "build_index": "search.build",
    "compact": "cache.upkeep",
    "create_app": "web.app",
    "demo": "pipeline",
    "drop": "cache.upkeep",
    "evaluate": "evaluation.scores",
    "export": "features.export",
    "extract": "extraction.extract",
    "find_duplicates": "search.duplicates",
    "finetune": "train.finetune",
    "import_features": "extraction.importing",
    "make_table": "datasets.convert",
    "pretrain_frames": "train.frames",
    "pretrain_joint": "train.frames",
    "pretrain_masked": "bevt.pretrain",
    "pretrain_temporal": "train.temporal",
    "propagate_masks": "propagation.masks",
    "propagate_pose": "propagation.pose",
    "read_frames": "video.reader",
    "retrieve": "search.index",
    "robustness": "evaluation.robustness",
    "run": "pipeline",
    "serve": "web.app",
    "synthetic_clips": "video.synthetic",
    "verify": "cache.upkeep",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'tssl' has no attribute {name!r}")
    return getattr(import_module(f"tssl.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
