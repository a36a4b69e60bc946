"""Token ids to vectors, through a pretrained text encoder."""

from typing import Any, Self

from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, SiglipTextModel


class TextEncoder(nn.Module):
    """A BERT-like model or SigLIP's text tower, less the pooling layer that nothing here reads."""

    def __init__(self, config: dict[str, Any], frozen: bool) -> None:
        super().__init__()
        self.frozen = frozen
        text_config = AutoConfig.for_model(**config)
        if text_config.model_type == "siglip_text_model":
            self.model = SiglipTextModel(text_config)
            self.model.head = nn.Identity()
        else:
            self.model = AutoModel.from_config(text_config, trust_remote_code=False)
            if hasattr(self.model, "pooler"):
                self.model.pooler = None
        self.train()

    def train(self, mode: bool = True) -> Self:
        # A frozen encoder has no dropout, so that its outputs can be computed once.
        return super().train(mode and not self.frozen)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask, return_dict=True).last_hidden_state
