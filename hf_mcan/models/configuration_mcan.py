from typing import Any, Literal, Self

from huggingface_hub.dataclasses import strict

from .configuration_vqa import VQAConfig

PRESETS: dict[str, dict[str, int]] = {"small": {}, "large": {"hidden_size": 1024}}


@strict
class MCANConfig(VQAConfig):
    """MCAN (Yu et al. 2019). The defaults are the paper's small model.

    Args:
        layer: `id-ga` has guided attention alone, `sa-ga` adds the words' self-attention, and `sa-sga` the regions'.
        cascade: `encoder-decoder` guides every layer by the last question layer, `stacking` by its own.
        question_encoder: What follows the word vectors: an `lstm`, a projection plus sinusoidal `positions`, or a
            `linear` projection alone, which suits a pretrained text encoder.
        intermediate_size: Width inside the feed-forward steps; by default four times `hidden_size`.
        pool_size, num_glimpses: Hidden width and number of attention maps of the attentional reduction.
        fused_size: Width of the fused vector; by default twice `hidden_size`.
        use_boxes, box_dim: Append a `box_dim`-wide projection of each box's corners and area to its region.
        word_shortcut: Also add the attended mean of the word vectors themselves to the fused vector. It is not in the
            paper. It keeps what a narrow network would lose of a wide question encoder's states.
        bilinear_size: Also add the bilinear pooling, of this rank, of the mean word and the mean region. It is not in
            the paper either. With it, fine-tuning quickly learns answers that depend on both at once.
        bilinear_tokens: That pooling also reads the question's tokens, from a table of so many rows that they share.
    """

    model_type = "mcan"

    hidden_size: int = 512
    num_hidden_layers: int = 6
    num_attention_heads: int = 8
    layer: Literal["id-ga", "sa-ga", "sa-sga"] = "sa-sga"
    cascade: Literal["encoder-decoder", "stacking"] = "encoder-decoder"
    question_encoder: Literal["lstm", "positions", "linear"] = "lstm"
    intermediate_size: int | None = None
    pool_size: int = 512
    num_glimpses: int = 1
    fused_size: int | None = None
    use_boxes: bool = False
    box_dim: int = 2048
    dropout: float | int = 0.1
    word_shortcut: bool = False
    bilinear_size: int | None = None
    bilinear_tokens: int | None = None

    def __post_init__(self, **kwargs: object) -> None:
        if self.intermediate_size is None:
            self.intermediate_size = 4 * self.hidden_size
        if self.fused_size is None:
            self.fused_size = 2 * self.hidden_size
        super().__post_init__(**kwargs)

    @classmethod
    def preset(cls, name: str, **overrides: Any) -> Self:
        """The paper's `small` or `large` model."""
        if name not in PRESETS:
            raise ValueError(f"There is no preset {name!r}. Choose from {', '.join(PRESETS)}.")
        return cls(**PRESETS[name] | overrides)
