"""What every family shares: the inputs, the answer head and the loss. A family supplies only `fuse`."""

import inspect
import shutil
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import get_relative_import_files
from transformers.utils import can_return_tuple

from .answer_text import AnswerText
from .configuration_vqa import VQAConfig
from .layers import Standardizer
from .onednn import fast_linear_layers
from .outputs import VQAModelOutput, VQAOutput
from .rows import Rows
from .words import TextEncoder

# OpenVQA pads every example to these sizes.
OPENVQA_WORDS, OPENVQA_REGIONS = 14, 100


@dataclass
class Inputs:
    """A batch as `fuse` gets it. Every question has at least one real word, and every image one real region."""

    word_vectors: Tensor  # (batch, words, word_dim), padded on the right
    words: Rows
    features: Tensor  # (rows, visual_feat_dim)
    regions: Rows
    boxes: Tensor | None  # (images, regions, 4)
    image_index: Tensor | None  # None unless the family sets `shares_images`

    def need_boxes(self) -> Tensor:
        if self.boxes is None:
            raise ValueError("This model reads boxes, and the regions have none. Pass `visual_pos`.")
        return self.boxes


class VQAPreTrainedModel(PreTrainedModel):
    base_model_prefix = "model"
    input_modalities = ("image", "text")
    _supports_sdpa = True
    uploader: ClassVar[Callable | None] = None  # set by the package, which a checkpoint's own code lacks

    def _init_weights(self, module: nn.Module) -> None:
        # The papers' recipes rely on PyTorch's own initialisation.
        if reset := getattr(module, "reset_parameters", None):
            reset()

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        loaded = super().from_pretrained(*args, **kwargs)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model.base_model.freeze_as_configured()  # loading makes every weight trainable again
        return loaded

    def save_pretrained(self, save_directory: str | Path, is_main_process: bool = True, **kwargs: Any) -> None:
        """Also copy the model's code, for `trust_remote_code=True` where this package is not installed."""
        source = Path(inspect.getfile(type(self.base_model)))
        if is_main_process and source.parent == Path(__file__).parent:
            Path(save_directory).mkdir(parents=True, exist_ok=True)
            for file in (source, *get_relative_import_files(source)):
                shutil.copyfile(file, Path(save_directory, Path(file).name))
        super().save_pretrained(save_directory, is_main_process=is_main_process, **kwargs)

    def push_to_hub(self, repo_id: str, processor: Any = None, **kwargs: Any) -> Any:
        """Upload the model with a generated card, and with `processor` or the one saved beside it."""
        if (uploader := VQAPreTrainedModel.uploader) is not None:
            return uploader(self, repo_id, processor, **kwargs)
        if processor is not None:
            processor.push_to_hub(repo_id, **kwargs)
        return super().push_to_hub(repo_id, **kwargs)

    @classmethod
    def register_for_auto_class(cls, auto_class: str = "AutoModel") -> None:
        """Nothing to do: the code is always saved."""


class VQAModel(VQAPreTrainedModel):
    """A question and an image's regions in, one fused vector of width `output_size` out."""

    output_size: int
    reads_padded_regions: ClassVar[bool] = True  # under `openvqa_padding`; every such family reads padded words
    shares_images: ClassVar[bool] = False  # whether `fuse` applies `image_index` itself, after some work on the images

    def __init__(self, config: VQAConfig) -> None:
        super().__init__(config)
        self.words: nn.Module
        if config.text_encoder_config is None:
            self.words = nn.Embedding(config.vocab_size, config.word_dim)
        else:
            self.words = TextEncoder(config.text_encoder_config, config.freeze_words)
        self.standardizer = Standardizer(config.visual_feat_dim) if config.standardize_features else nn.Identity()
        self.freeze_as_configured()

    def freeze_as_configured(self) -> None:
        self.words.requires_grad_(not self.config.freeze_words)

    def get_input_embeddings(self) -> nn.Module:
        return self.words.model.get_input_embeddings() if isinstance(self.words, TextEncoder) else self.words

    def set_input_embeddings(self, value: nn.Module) -> None:
        if isinstance(self.words, TextEncoder):
            raise ValueError("A pretrained text encoder keeps its own vocabulary.")
        self.words = value

    def fuse(self, inputs: Inputs, output_attentions: bool) -> VQAModelOutput:
        raise NotImplementedError

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        visual_feats: Tensor | None = None,
        visual_attention_mask: Tensor | None = None,
        visual_pos: Tensor | None = None,
        image_index: Tensor | None = None,
        text_feats: Tensor | None = None,
        output_attentions: bool | None = None,
    ) -> VQAModelOutput:
        """
        Args:
            input_ids: (batch, words), padded on the right.
            attention_mask: (batch, words); 1 means keep. By default, every id but the padding id.
            visual_feats: (images, regions, visual_feat_dim).
            visual_attention_mask: (images, regions); 1 means keep. By default, every region.
            visual_pos: (images, regions, 4); box corners x1, y1, x2, y2, scaled to 0..1.
            image_index: (batch,); the image of each question. By default, question i has image i.
            text_feats: (batch, words, word_dim); a frozen text encoder's outputs, if they are already computed.
            output_attentions: Also return the weights on words and regions, and the attention maps.
        """
        if visual_feats is None:
            raise ValueError("`visual_feats` is missing. Give the processor `images` or `regions`.")
        if not torch.jit.is_tracing():
            self._check_shapes(input_ids, visual_feats, image_index)
        if attention_mask is None:
            attention_mask = input_ids != self.config.pad_token_id
        if visual_attention_mask is None:
            visual_attention_mask = visual_feats.new_ones(visual_feats.shape[:2])

        if self.config.blind:
            visual_feats, visual_attention_mask = visual_feats[:, :1], torch.zeros_like(visual_attention_mask[:, :1])
            visual_pos = None if visual_pos is None else visual_pos[:, :1]

        word_vectors, words = self._read_question(input_ids, attention_mask.bool(), text_feats)
        features, regions, boxes = self._read_image(visual_feats, visual_attention_mask.bool(), visual_pos)
        if image_index is not None and not self.shares_images:
            features, regions = regions.select(features, image_index)
            boxes, image_index = None if boxes is None else boxes[image_index], None

        output_attentions = self.config.output_attentions if output_attentions is None else output_attentions
        with nullcontext() if self.training else fast_linear_layers(features.device):
            output = self.fuse(Inputs(word_vectors, words, features, regions, boxes, image_index), output_attentions)
        return output if output_attentions else VQAModelOutput(pooler_output=output.pooler_output)

    def _check_shapes(self, input_ids: Tensor, visual_feats: Tensor, image_index: Tensor | None) -> None:
        if visual_feats.ndim != 3 or visual_feats.shape[-1] != self.config.visual_feat_dim:
            raise ValueError(
                f"This model takes `visual_feats` of shape (images, regions, {self.config.visual_feat_dim}), "
                f"not {tuple(visual_feats.shape)}."
            )
        if image_index is None and len(visual_feats) != len(input_ids):
            raise ValueError(f"Got {len(input_ids)} questions for {len(visual_feats)} images, and no `image_index`.")

    def _read_question(self, input_ids: Tensor, mask: Tensor, text_feats: Tensor | None) -> tuple[Tensor, Rows]:
        padding_id = self.config.pad_token_id
        input_ids = input_ids.long().masked_fill(~mask, padding_id)
        if self._reads_padding:
            input_ids = _resize(input_ids, OPENVQA_WORDS, padding_id)
            mask = torch.ones_like(input_ids, dtype=torch.bool)
        elif input_ids.shape[1] == 0:
            input_ids, mask = _resize(input_ids, 1, padding_id), _resize(mask, 1)
        mask = _never_empty(mask)
        if not isinstance(self.words, TextEncoder):
            return self.words(input_ids), Rows(mask)
        return self.words(input_ids, mask.long()) if text_feats is None else text_feats.to(self.dtype), Rows(mask)

    def _read_image(self, features: Tensor, real: Tensor, boxes: Tensor | None) -> tuple[Tensor, Rows, Tensor | None]:
        if self._reads_padding or features.shape[1] == 0:
            count = OPENVQA_REGIONS if self._reads_padding else 1
            features, real = _resize(features, count), _resize(real, count)
            boxes = None if boxes is None else _resize(boxes, count)
        regions = Rows(
            torch.ones_like(real) if self._reads_padding and self.reads_padded_regions else _never_empty(real)
        )
        features = self.standardizer(regions.pack(features).to(self.dtype))
        if self.training and self.config.feature_noise:
            # One draw for all of an image's regions, so that pooling cannot average it away.
            noise = features.new_empty(real.shape[0], features.shape[1]).normal_(std=self.config.feature_noise)
            features = features + regions.spread(noise)
        features = features.masked_fill(~regions.pack(real)[:, None], 0)
        return features, regions, None if boxes is None else boxes.to(self.dtype).masked_fill(~real[..., None], 0)

    @property
    def _reads_padding(self) -> bool:
        return getattr(self.config, "openvqa_padding", False)


def _never_empty(mask: Tensor) -> Tensor:
    """Let one padding item stand in where nothing is real, so that every softmax has something to weigh."""
    return torch.cat([mask[:, :1] | ~mask.any(1, keepdim=True), mask[:, 1:]], 1)


def _resize(items: Tensor, count: int, fill: int = 0) -> Tensor:
    """Cut or pad the second axis to `count`."""
    return torch.cat([items, items.new_full((items.shape[0], count, *items.shape[2:]), fill)], 1)[:, :count]


class VQAForAnswering(VQAPreTrainedModel):
    """A family's base model with a linear layer over the answers."""

    base_class: ClassVar[type[VQAModel]]
    classifier_class: ClassVar[type[nn.Module]] = nn.Linear
    accepts_loss_kwargs = True

    def __init__(self, config: VQAConfig) -> None:
        super().__init__(config)
        self.model = self.base_class(config)
        self.classifier = self.classifier_class(self.model.output_size, config.num_labels)
        reads_answers = config.answer_vectors or config.answer_mentions or (config.answer_prior and not config.blind)
        self.answer_text = AnswerText(config, self.model.output_size) if reads_answers else None
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        visual_feats: Tensor | None = None,
        visual_attention_mask: Tensor | None = None,
        visual_pos: Tensor | None = None,
        labels: Tensor | None = None,
        image_index: Tensor | None = None,
        text_feats: Tensor | None = None,
        output_attentions: bool | None = None,
        num_items_in_batch: Tensor | int | None = None,
    ) -> VQAOutput:
        """Takes the inputs of `VQAModel.forward`, and these.

        Args:
            labels: (batch, answers) soft targets. The loss is summed over answers and averaged over examples.
            num_items_in_batch: From `Trainer`: the label cells in the whole accumulated batch, on all processes.
        """
        visual = (visual_feats, visual_attention_mask, visual_pos, image_index)
        output = self.model(input_ids, attention_mask, *visual, text_feats, output_attentions, return_dict=True)
        logits = self.classifier(output.pooler_output)
        if self.answer_text is not None:
            mask = input_ids != self.config.pad_token_id if attention_mask is None else attention_mask
            logits = logits + self.answer_text(output.pooler_output, input_ids, mask, *visual)
        if (self.config.logit_scale, self.config.logit_shift) != (1, 0):
            logits = logits * self.config.logit_scale + self.config.logit_shift

        loss = None
        if labels is not None:
            examples = len(labels) if num_items_in_batch is None else num_items_in_batch / self.config.num_labels
            loss = self._summed_loss(logits.float(), labels.float()) / examples
        maps = {name: value for name, value in output.items() if name != "pooler_output"}
        return VQAOutput(loss=loss, logits=logits, **maps)

    def _summed_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        if labels.shape != logits.shape:
            raise ValueError(
                f"`labels` must be soft targets of shape {tuple(logits.shape)}, not {tuple(labels.shape)}."
            )
        if self.config.loss == "bce":
            return F.binary_cross_entropy_with_logits(logits, labels, reduction="sum")
        if self.config.loss == "kl":
            return F.kl_div(logits.log_softmax(-1), labels, reduction="sum")
        return F.cross_entropy(logits, labels, reduction="sum")

    def scores(self, logits: Tensor) -> Tensor:
        return logits.float().sigmoid() if self.config.loss == "bce" else logits.float().softmax(-1)

    def top_answers(self, logits: Tensor, top_k: int = 5) -> list[list[dict[str, Any]]]:
        """For each question, the best answers with their scores."""
        best = logits.topk(min(top_k, logits.shape[-1])).indices  # on logits, because saturated scores tie
        names = self.config.id2label
        return [
            [{"score": score, "answer": names[index]} for score, index in zip(scores, indices, strict=True)]
            for scores, indices in zip(self.scores(logits).gather(1, best).tolist(), best.tolist(), strict=True)
        ]
