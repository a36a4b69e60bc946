from typing import Literal

from huggingface_hub.dataclasses import strict

from .configuration_vqa import VQAConfig


@strict
class MFBConfig(VQAConfig):
    """Factorised bilinear pooling with co-attention (Yu et al. 2017 and 2018), at OpenVQA's sizes.

    Args:
        high_order: Fuse with two chained blocks (MFH) instead of one (MFB).
        hidden_size: Units of the LSTM.
        pool_size: Hidden width of the attention MLPs.
        block_size, rank_factor: A block's output width, and how many products are summed into each output.
        openvqa_padding: Pad to 14 words and 100 regions, leave them unmasked, and normalise all regions as one vector,
            as weights from OpenVQA expect.
    """

    model_type = "mfb"

    high_order: bool = False
    hidden_size: int = 1024
    pool_size: int = 512
    block_size: int = 1000
    rank_factor: int = 5
    text_glimpses: int = 2
    visual_glimpses: int = 2
    dropout: float | int = 0.1
    loss: Literal["bce", "ce", "kl"] = "kl"
    openvqa_padding: bool = False
