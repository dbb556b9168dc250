"""`tssl.embed` turns a video file into its vector, with a head and no cache or index."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from tssl._core.artefact import PathLike
from tssl._core.errors import TsslError
from tssl._core.hardware import pick_device
from tssl._core.progress import SILENT, Progress
from tssl.cache.spec import CacheSpec
from tssl.extraction.query import QueryEmbedder
from tssl.features.fusion import feature_mixes, fuse
from tssl.features.readout import span_components
from tssl.features.spans import WHOLE_VIDEO
from tssl.temporal.head import Head


def embed(
    video: PathLike, head: PathLike | Head, *, device: str = "auto", progress: Progress = SILENT
) -> np.ndarray:
    """Return the fused feature of a video file or a folder of frames, which has unit length.

    For many videos, pass a loaded `Head`, which then keeps its encoder.
    """
    head = Head.load(head, device=pick_device(device))
    if not head.fitted:
        raise TsslError(
            f"{head.path} has no read-out of its own, as heads from before 0.3.0 and from joint training; "
            "train a head with `tssl pretrain-temporal`, or use an index's `embed`"
        )
    if device not in head.embedders:
        spec = CacheSpec.from_json(head.manifest["spec"])
        if spec.settings.precision == "int8":  # the quantised models stay with their cache
            spec = replace(spec, settings=replace(spec.settings, precision="fp32"))
        if spec.text and spec.text.precision == "int8":
            spec = replace(spec, text=replace(spec.text, precision="fp32"))
        head.embedders[device] = QueryEmbedder(spec, head.path / "head.json", device, progress)
    components = span_components([(head.embedders[device].tracks(Path(video)), WHOLE_VIDEO)], head)
    return fuse(components, feature_mixes(head, None)["fused"])[0]
