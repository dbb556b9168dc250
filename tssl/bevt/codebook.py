"""The default tokenizer runs k-means on a frozen encoder's patch tokens of the user's frames."""

import numpy as np
import torch
from torch import Tensor, nn

from tssl.encoders.image import FrameEncoder
from tssl.encoders.patches import PatchEncoder, patch_layers
from tssl.engines.choice import float_engine
from tssl.video import render

VOCABULARY = 1024
_PATCHES_PER_TOKEN, _MAX_PATCHES = 96, 2**20  # These limit how many patches k-means sees.
_MAX_STRIDE = 16  # pixels per patch


class Codebook(nn.Module):
    """Map [crop, size, size, 3] uint8 to [crop, grid, grid], each patch's nearest centroid by cosine."""

    mean: Tensor
    centroids: Tensor

    def __init__(self, encoder: FrameEncoder, grid: int, vocabulary: int) -> None:
        """Use the last layer that is as fine as the grid, or as a ViT's patches."""
        super().__init__()
        layers = patch_layers(encoder)
        strides = [layers[number]["reduction"] for number in range(len(layers))]
        limit = max(min(strides), min(_MAX_STRIDE, encoder.info.image_size // grid))
        layer = max(number for number, stride in enumerate(strides) if stride <= limit)
        self.size, self.vocabulary, self.grid = grid * strides[layer], vocabulary, grid
        self.patches = PatchEncoder(encoder, self.size, self.size, layer + 1)
        self.register_buffer("mean", torch.zeros(layers[layer]["num_chs"]))
        self.register_buffer("centroids", torch.zeros(vocabulary, len(self.mean)))

    @property
    def crops_to_fit(self) -> int:
        return -(-min(_PATCHES_PER_TOKEN * self.vocabulary, _MAX_PATCHES) // self.grid**2)

    def fit(self, crops: Tensor, precision: str, device: torch.device, seed: int) -> dict[str, Tensor]:
        """Run k-means on the patches of these crops, and return their mean and the centroids."""
        import faiss

        engine = float_engine(self.patches, self.size, precision, device, len(crops))
        rows = engine.embed_all(render.squares(crops, self.size)).reshape(-1, len(self.mean))
        mean = rows.mean(0)
        rows = np.ascontiguousarray(rows - mean)
        faiss.normalize_L2(rows)
        kmeans = faiss.Kmeans(
            len(mean), self.vocabulary, niter=15, spherical=True, min_points_per_centroid=1, seed=seed % 2**31
        )
        kmeans.train(rows)
        return {"mean": torch.from_numpy(mean), "centroids": torch.tensor(kmeans.centroids)}

    def forward(self, crops: Tensor) -> Tensor:
        return ((self.patches(crops) - self.mean) @ self.centroids.T).argmax(-1)
