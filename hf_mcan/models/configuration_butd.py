from huggingface_hub.dataclasses import strict

from .configuration_vqa import VQAConfig


@strict
class BUTDConfig(VQAConfig):
    """Bottom-up and top-down attention (Anderson et al. 2018), in OpenVQA's form.

    Args:
        openvqa_padding: Pad to 14 words and 100 regions and leave them unmasked, as weights from OpenVQA expect.
    """

    model_type = "butd"

    hidden_size: int = 1024
    fused_size: int = 2048
    dropout: float | int = 0.2
    classifier_dropout: float | int = 0.5
    openvqa_padding: bool = False
