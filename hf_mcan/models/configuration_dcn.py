from huggingface_hub.dataclasses import strict

from .configuration_vqa import VQAConfig


@strict
class DCNConfig(VQAConfig):
    """The dense co-attention network (Nguyen and Okatani 2018) on regions, at the sizes of its released model.

    Args:
        lstm_size: Units in each direction. The word vectors and LSTM outputs are projected to `hidden_size` unless
            their widths already add up to it.
        num_null_slots: Learned items on each side that let an item attend to nothing.
        region_scale: The length of each projected region. At the paper's 1 the words, which are far longer, drown them
            for thousands of steps.
    """

    model_type = "dcn"

    hidden_size: int = 1024
    lstm_size: int = 362
    num_hidden_layers: int = 5
    num_attention_heads: int = 4
    num_null_slots: int = 3
    num_glimpses: int = 4
    region_scale: float | int = 1.0
    dropout: float | int = 0.3
    lstm_dropout: float | int = 0.1
