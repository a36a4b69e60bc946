from typing import Literal

from huggingface_hub.dataclasses import strict

from .configuration_vqa import VQAConfig


@strict
class HieCoAttConfig(VQAConfig):
    """Hierarchical co-attention (Lu et al. 2016).

    Args:
        co_attention: `parallel` learns its attention maps, `parallel-max` takes the maximum over the affinity matrix,
            and `alternating` attends to the question, the image and the question again.
        fused_size: Width of the answer encoder's last step.
        question_attention, image_attention: Without one, that side is averaged at every level.
        word_level_attention, phrase_level_attention, question_level_attention: Without one, both sides are averaged
            at that level.
        phrase_convolution: Without it, the phrase level reads the single words again.
    """

    model_type = "hiecoatt"

    word_dim: int = 512
    hidden_size: int = 512
    fused_size: int = 1024
    co_attention: Literal["parallel", "parallel-max", "alternating"] = "parallel"
    question_attention: bool = True
    image_attention: bool = True
    word_level_attention: bool = True
    phrase_level_attention: bool = True
    question_level_attention: bool = True
    phrase_convolution: bool = True
    dropout: float | int = 0.5
    loss: Literal["bce", "ce", "kl"] = "ce"
