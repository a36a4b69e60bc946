from huggingface_hub.dataclasses import strict

from .configuration_vqa import VQAConfig


@strict
class BANConfig(VQAConfig):
    """The bilinear attention network (Kim et al. 2018), at OpenVQA's sizes.

    Args:
        rank_factor: The bilinear products are this many times as wide as `hidden_size`.
        use_counter: Add the counting module of Zhang et al. 2018, which needs boxes.
        openvqa_padding: Pad to 14 words and leave them unmasked, as weights from OpenVQA expect.
    """

    model_type = "ban"

    hidden_size: int = 1024
    num_glimpses: int = 4
    rank_factor: int = 3
    fused_size: int = 2048
    use_counter: bool = False
    dropout: float | int = 0.2
    classifier_dropout: float | int = 0.5
    openvqa_padding: bool = False
