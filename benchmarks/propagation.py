"""Score settings of mask propagation on DAVIS, and choose one for each sequence on the other sequences alone.

python benchmarks/propagation.py DAVIS [--size 720]

All settings share one pass of the encoder. Each sequence is taken to have one object.
"""

from argparse import Namespace
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from harness import parser, report, run_parts

import tssl
from tssl.encoders.image import load_encoder
from tssl.encoders.patches import PatchEncoder, patch_size
from tssl.metrics.propagation import boundary_similarity, region_similarity
from tssl.propagation import masks
from tssl.propagation.nearest import Propagator
from tssl.propagation.tracker import LabelledVideo, PropagationSettings
from tssl.video.render import batch_of, resized

IDS = np.array([0, 1])


@torch.inference_mode()
def scores_of(job: LabelledVideo, arguments: Namespace) -> dict[str, float]:
    """Return the J&F of each layer, by the protocol and with `--refine`."""
    first, *truths = (masks.read_mask(path) == 1 for path in job.annotations[:-1])
    settings = PropagationSettings(arguments.size)
    encoder = load_encoder(settings.encoder, 0)
    shape = masks.input_shape(*first.shape, settings.size, patch_size(encoder))
    model, propagators, scores = PatchEncoder(encoder, *shape).encoder.model, {}, defaultdict(list)
    for frame, truth in zip(tssl.read_frames(job.video), [None, *truths], strict=False):
        pixels = encoder.normalised(batch_of(resized(frame.pixels, *shape, "bilinear")))
        layers = [layer - 1 for layer in arguments.layers]
        maps = model.forward_intermediates(pixels, indices=layers, norm=True, intermediates_only=True)
        for layer, tokens in zip(sorted(arguments.layers), maps, strict=True):
            tokens = tokens[0].permute(1, 2, 0)
            if truth is None:
                both = [masks._first_labels(first, IDS, soft, *tokens.shape[:2]) for soft in (False, True)]
                propagators[layer] = Propagator(tokens, torch.cat(both, 2), settings.search_radius)
                continue
            hard, soft = propagators[layer].step(tokens).chunk(2, 2)
            for name, found in (
                (f"--layer {layer}", masks._protocol_readout(hard, shape, frame.pixels)),
                (f"--layer {layer} --refine", masks._refined_readout(soft, shape, frame.pixels)),
            ):
                pair = found.numpy() == 1, truth
                scores[name] += region_similarity(*pair), boundary_similarity(*pair)
    return {name: 100 * float(np.mean(values)) for name, values in scores.items()}


def choice(arguments: Namespace, _: Path) -> None:
    """J&F of each setting on each sequence, and then with the setting that is best on the others"""
    found = [scores_of(job, arguments) for job in masks._davis_jobs(arguments.davis, "val")]
    names, table = list(found[0]), np.array([list(each.values()) for each in found])
    for name, column in zip(names, table.T, strict=True):
        report(name, f"{column.mean():.1f} ({', '.join(f'{score:.1f}' for score in column)})")
    chosen = (table.sum(0) - table).argmax(1)
    held_out = table[np.arange(len(table)), chosen].mean()
    report("chosen on the others", f"{held_out:.1f} ({', '.join(names[index] for index in chosen)})")


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("davis", type=Path)
    options.add_argument("--size", type=int, default=720)
    options.add_argument("--layers", type=int, nargs="+", default=[8, 10, 12])
    run_parts(options.parse_args(), choice)
