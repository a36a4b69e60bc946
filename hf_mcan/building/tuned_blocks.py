"""Hands the end of a pretrained image encoder, or all of it, to a new model."""

import torch
from transformers import BatchFeature

from ..models.answer_head import VQAForAnswering
from ..processing.backbones import cell_shares
from ..processing.processor import Encoded, MCANProcessor
from ..processing.regions import Regions
from ..processing.tuned_encoder import TunedEncoder

SAMPLED_IMAGES = 200
BATCH_SIZE = 8


class TunedBlocks:
    def __init__(self, encoder: TunedEncoder) -> None:
        self.encoder = encoder
        self.source = encoder.grid_encoder()
        self.count = 0 if encoder.gives_pixels else int(encoder.tuned_blocks)
        with torch.no_grad():
            states, leading, pooled = self.source.tokens(torch.zeros(1, 3, encoder.image_size, encoder.image_size))
        tokens = states.shape[1]
        self.width = states.shape[2]
        self.pooled = pooled is not None
        cells = torch.nn.functional.pad(cell_shares(tokens - leading, self.source.grid), (leading, 0))
        whole = torch.eye(1, tokens) if leading else torch.full((1, tokens), 1 / tokens)
        self.shares = cells if self.pooled else torch.cat([cells, whole])

    @property
    def config_fields(self) -> dict:
        network = self.source.model
        left_out = ("_name_or_path", "stage_names", "out_features", "out_indices")  # the last three name its layers
        config = {name: value for name, value in network.config.to_dict().items() if name not in left_out}
        parts = {name: path for name, path in self.encoder.backbone.parts.items() if name != "head" or self.pooled}
        blocks = {
            "network": type(network).__name__,
            "config": config | ({"num_hidden_layers": self.count} if self.count else {}),
            "call": self.source.keywords(self.encoder.image_size),
            "parts": parts if self.count else None,
            "pooled": self.pooled,
            "shares_shape": list(self.shares.shape),
            "regions": len(self.source.boxes),
        }
        return {"visual_feat_dim": self.width, "image_blocks_config": blocks}

    def load_into(self, model: VQAForAnswering) -> None:
        blocks = model.base_model.image_blocks
        blocks.pretrained.load_state_dict(blocks.parts_of(self.source.model, self.count).state_dict())
        blocks.shares.copy_(self.shares)
        blocks.boxes.copy_(self.source.boxes)

    @torch.no_grad()
    def regions(self, model: VQAForAnswering, processor: MCANProcessor, pictures: list[Encoded]) -> list[Regions]:
        """What the blocks give before training, for some of these pictures."""
        blocks = model.base_model.image_blocks.to(self.encoder.device)
        pictures = pictures[:SAMPLED_IMAGES]
        features: list = []
        for start in range(0, len(pictures), BATCH_SIZE):
            inputs = processor.pad_regions(pictures[start : start + BATCH_SIZE])
            features += blocks(**BatchFeature(inputs, tensor_type="pt").to(self.encoder.device))[0]
        return [Regions(one, whole=len(one) - 1) for one in features]
