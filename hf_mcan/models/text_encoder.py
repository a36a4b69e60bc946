"""Token ids to vectors, through a pretrained text encoder."""

from typing import Self

import torch
import transformers
from torch import Tensor, nn

from .layers import register_part


class TextEncoder(nn.Module):
    """A BERT-like model or an image-text model's text tower, less the pooling layer that nothing here reads."""

    def __init__(self, config: dict, frozen: bool) -> None:
        super().__init__()
        self.frozen = frozen
        text_config = transformers.AutoConfig.for_model(**config)
        # `AutoModel` does not know the towers. The default type is the one that the whole model is being loaded in.
        model_class = transformers.MODEL_MAPPING.get(type(text_config), None) or getattr(
            transformers, type(text_config).__name__.replace("Config", "Model")
        )
        self.model = model_class._from_config(text_config, dtype=torch.get_default_dtype())
        for name, nothing in (("pooler", None), ("head", nn.Identity())):
            if hasattr(self.model, name):
                setattr(self.model, name, nothing)
        self.train()

    def train(self, mode: bool = True) -> Self:
        # A frozen encoder has no dropout, so that its outputs can be computed once.
        return super().train(mode and not self.frozen)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, inputs_embeds: Tensor | None = None) -> Tensor:
        inputs = {"input_ids": input_ids} if inputs_embeds is None else {"inputs_embeds": inputs_embeds}
        return self.model(**inputs, attention_mask=attention_mask, return_dict=True).last_hidden_state


register_part("text_encoder", TextEncoder)
