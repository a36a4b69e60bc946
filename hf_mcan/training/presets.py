"""What a model is built from: which pretrained parts, and how long a small-data run lasts."""

from dataclasses import dataclass

from ..processing.grounder import DEFAULT_GROUNDER, IMAGE_SIZE
from .recipe import NO_ENCODER


@dataclass(frozen=True)
class Preset:
    summary: str
    examples_seen: int
    grounder: str = NO_ENCODER
    grounder_size: int = IMAGE_SIZE


# With a prior to lean on there is less to learn, and a longer run only learns its pictures by heart.
PRESETS = {
    "fast": Preset("co-attention on frozen encoders", 72_000),
    "balanced": Preset("co-attention, with BLIP-VQA's answers as a prior", 32_000, DEFAULT_GROUNDER),
    "best": Preset("as balanced, with BLIP-VQA at its full 384 pixels", 32_000, DEFAULT_GROUNDER, 384),
}
FAST, DEFAULT_PRESET = "fast", "balanced"
