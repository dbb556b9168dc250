"""The head is the paper's temporal transformer E. On tokens, a change layer stands beside it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tssl._core import ranks
from tssl._core.errors import SettingError
from tssl.temporal.custom import NO_CODE, CustomCode
from tssl.temporal.samplers import CLIP_FRAMES
from tssl.temporal.settings import TemporalSettings
from tssl.temporal.tubes import TUBE_WIDTH


class ChannelDropout(nn.Module):
    """Drop the same channels from every frame of a clip, so that no clip can be learned by heart."""

    def __init__(self, share: float) -> None:
        super().__init__()
        self.keep = 1 - share

    def forward(self, tokens: Tensor) -> Tensor:
        if not self.training or self.keep == 1:
            return tokens
        return tokens * (torch.rand(tokens[:, :1].shape, device=tokens.device) < self.keep).div(self.keep)


class Distances(nn.Module):
    """Tell each frame how far it is from the other seven. Unlike a token, that does not reveal the video."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(2 * CLIP_FRAMES, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, tokens: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, enabled=False):  # near frames cancel in bf16
            products = tokens @ tokens.mT / tokens.shape[-1]
        norms, own = products.diagonal(0, 1, 2), torch.eye(CLIP_FRAMES, device=tokens.device)
        squared = (norms[:, None] + norms[:, :, None] - 2 * products).clamp(min=0)
        return self.embed(torch.cat([(squared + 0.05).log() * (1 - own), own.expand_as(squared)], dim=-1))


class TemporalTransformer(nn.Module):
    """As in Appendix C.1.1, it has a linear layer with GELU, learned positions and transformer layers."""

    def __init__(self, dim: int, settings: TemporalSettings) -> None:
        super().__init__()
        width = settings.width
        self.reduce = nn.Sequential(nn.Linear(dim, width), nn.GELU())
        self.positions = nn.Embedding(CLIP_FRAMES, width)
        self.distances = Distances(width) if settings.distances else None
        self.layers = nn.Sequential()
        arguments = width, settings.heads, settings.mlp_ratio * width, settings.dropout
        for _ in range(settings.layers):
            layer = nn.TransformerEncoderLayer(*arguments, batch_first=True, norm_first=settings.pre_norm)
            self.layers.append(layer)
        self.norm = nn.LayerNorm(width) if settings.pre_norm else nn.Identity()
        if settings.pre_norm:
            nn.init.normal_(self.positions.weight, std=0.2)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.reduce(tokens) + self.positions.weight
        return self.norm(self.layers(x + self.distances(tokens) if self.distances else x))


class ChangeLayer(nn.Module):
    """Each unit of this wide layer detects one direction of change from an earlier frame to a later one."""

    pairs: Tensor

    def __init__(self, dim: int, settings: TemporalSettings) -> None:
        super().__init__()
        self.directions = nn.Parameter(torch.randn(dim, settings.change_width) / dim**0.5)
        frames = torch.eye(CLIP_FRAMES)
        self.register_buffer("pairs", torch.cat([frames[gap:] - frames[:-gap] for gap in (2, 4, 6)]), False)

    def forward(self, tokens: Tensor) -> Tensor:
        """Return the [clip, change_width] mean response to 12 pairs of frames of [clip, 8, dim] tokens."""
        scales = torch.rsqrt((self.pairs @ tokens).square().mean(-1, keepdim=True) + 1e-4)
        # Differences are taken after the wide product, which then has 8 rows a clip and not 12.
        return ((self.pairs * scales) @ (tokens @ self.directions)).sub_(0.5).relu_().mean(1)


class TemporalModel(nn.Module):
    whitening: Tensor | None

    def __init__(self, dim: int, settings: TemporalSettings, code: CustomCode = NO_CODE) -> None:
        super().__init__()
        self.settings, self.code, self.tasks = settings, code, code.all_tasks(settings)
        projected, dim = (dim, TUBE_WIDTH) if settings.motion else (128, dim)
        self.register_buffer("whitening", torch.eye(dim) if settings.whiten else None)
        # This layer is made first, so that its initial weights do not depend on the transformer's size.
        self.change = ChangeLayer(dim, settings) if settings.change_width else None
        self.backbone = TemporalTransformer(dim, settings) if code.model is None else code.model(dim)
        self.dropout = ChannelDropout(settings.channel_dropout)
        with torch.no_grad():
            shape = self.backbone.eval()(torch.zeros(2, CLIP_FRAMES, dim)).shape
        if len(shape) != 3 or shape[:2] != (2, CLIP_FRAMES):
            raise SettingError(f"a model must map [2, 8, {dim}] to [2, 8, width]; this gave {list(shape)}")
        width = shape[-1]
        self.output_layers = {task.name: task.output_layer(width) for task in self.tasks}
        # The modules of a user's loss and tasks are kept apart, so that the head loads without their code.
        self.custom = nn.ModuleDict(code.modules())
        for task in self.tasks:
            owner, name = (self.custom, f"{task.name} layer") if task in code.tasks else (self, task.name)
            owner.add_module(name, self.output_layers[task.name])
        if settings.contrast and self.change is None:
            pooled = 2 * width
            self.project = nn.Sequential(nn.Linear(pooled, pooled), nn.ReLU(), nn.Linear(pooled, projected))
        self.train()

    def prepare(self, tokens: Tensor) -> Tensor:
        if self.settings.centre:
            tokens = tokens - tokens.mean(1, keepdim=True)
        if self.whitening is not None:
            tokens = (tokens @ self.whitening).float()
        if self.settings.centre:
            tokens = tokens * torch.rsqrt(tokens.square().mean((1, 2), keepdim=True) + 1e-6)
        return tokens

    def _through(self, part: nn.Module, prepared: Tensor) -> Tensor:
        """Apply `part`. In training, channels are dropped and each rank computes its share of the clips."""
        return ranks.shared(part, self.dropout(prepared)) if self.training else part(prepared)

    def forward(self, tokens: Tensor) -> Tensor:
        """Map the [clip, 8, dim] frame tokens f, or tubes, to the [clip, 8, width] outputs e."""
        return self._through(self.backbone, self.prepare(tokens))

    def ofl_logits(self, outputs: Tensor) -> Tensor:
        """Return [clip, 8] logits that each frame was replaced, for a look at what the head learned."""
        return self.output_layers["ofl"](outputs)[..., 0]

    def tsp_logits(self, outputs: Tensor) -> Tensor:
        """Return [clip, 7, class] logits of each skip, for a look at what the head learned."""
        return self.output_layers["tsp"](outputs.diff(dim=1))

    def embedding(self, tokens: Tensor) -> Tensor:
        """Return what the contrastive loss compares: the change layer's response, or the pooled outputs."""
        if self.change is None:
            return self.project(pool(self(tokens), "halves"))
        # The response is standardised over the batch, as it will be over the collection at read-out.
        return F.batch_norm(self.read_out(tokens, "change").float(), None, None, training=True)

    @property
    def components(self) -> tuple[str, ...]:
        """Return the names of the vectors that are joined into the temporal feature."""
        return ("order",) if self.change is None else ("order", "change")

    def read_out(self, tokens: Tensor, component: str) -> Tensor:
        """Return one component of the temporal feature, as [clip, the component's width]."""
        if component == "change" and self.change is not None:
            return self._through(self.change, self.prepare(tokens))
        return pool(self(tokens), self.settings.pooling)


def pool(outputs: Tensor, pooling: str) -> Tensor:
    """Return one vector for each clip. A plain mean loses the direction of time, which two halves keep."""
    parts = 2 if pooling == "halves" else 1
    return outputs.unflatten(1, (parts, -1)).mean(2).flatten(1)
