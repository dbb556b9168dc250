"""The default tokenizer: k-means over a frozen encoder's patch tokens, fitted on the user's frames."""

import numpy as np
import torch
from torch import Tensor, nn

from tssl.encoders.image import FrameEncoder
from tssl.encoders.patches import PatchEncoder, patch_layers
from tssl.engines.choice import float_engine
from tssl.video import render

VOCABULARY = 1024
_PATCHES_A_TOKEN, _MOST_PATCHES = 96, 2**20  # that k-means sees
_COARSEST = 16  # pixels a patch


class Codebook(nn.Module):
    """[crop, size, size, 3] uint8 to [crop, grid, grid]: the nearest centroid to each patch, by cosine."""

    mean: Tensor
    centroids: Tensor

    def __init__(self, encoder: FrameEncoder, grid: int, vocabulary: int) -> None:
        """It reads the last layer that is as fine as the grid, or as a ViT's patches."""
        super().__init__()
        layers = patch_layers(encoder)
        strides = [layers[number]["reduction"] for number in range(len(layers))]
        limit = max(min(strides), min(_COARSEST, encoder.info.image_size // grid))
        layer = max(number for number, stride in enumerate(strides) if stride <= limit)
        self.size, self.vocabulary, self.grid = grid * strides[layer], vocabulary, grid
        self.patches = PatchEncoder(encoder, self.size, self.size, layer + 1)
        self.register_buffer("mean", torch.zeros(layers[layer]["num_chs"]))
        self.register_buffer("centroids", torch.zeros(vocabulary, len(self.mean)))

    @property
    def crops_to_fit(self) -> int:
        return -(-min(_PATCHES_A_TOKEN * self.vocabulary, _MOST_PATCHES) // self.grid**2)

    def fit(self, crops: Tensor, precision: str, device: torch.device, seed: int) -> dict[str, Tensor]:
        """The mean and the centroids."""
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
