"""What every family shares: the inputs, the answer head and the loss. A family supplies only `fuse`."""

import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoProcessor
from transformers.utils import PROCESSOR_NAME, can_return_tuple

from .answer_text import NEED_TEXT_TOWER, AnswerText
from .attention import shape_free_kernels
from .choices import NOT_OFFERED, Choices, add_answers, as_offered
from .configuration_vqa import VQAConfig
from .image_blocks import ImageBlocks
from .inputs import Inputs
from .layers import Standardizer, add_outputs, with_rows
from .mix import Mix, log_odds
from .onednn import fast_linear_layers
from .outputs import VQAModelOutput, VQAOutput
from .pretrained_vqa import VQAPreTrainedModel
from .probe import Probe
from .refusals import ModelInputError
from .rows import Rows
from .words import TextEncoder

# OpenVQA pads every example to these sizes.
OPENVQA_WORDS, OPENVQA_REGIONS = 14, 100
IGNORED_LABEL = -100


class VQAModel(VQAPreTrainedModel):
    """A question and an image's regions in, one fused vector of width `output_size` out."""

    output_size: int
    reads_padded_regions: ClassVar[bool] = True  # under `openvqa_padding`; every such family reads padded words
    glimpse_names: ClassVar[tuple[str, ...]] = ()  # for glimpses that mean different things, and are shown apart
    shares_images: ClassVar[bool] = False  # whether `fuse` applies `image_index` itself, after some work on the images

    def __init__(self, config: VQAConfig) -> None:
        super().__init__(config)
        self.words: Any
        if config.text_encoder_config is None:
            self.words = nn.Embedding(config.vocab_size, config.word_dim)
        else:
            self.words = TextEncoder(config.text_encoder_config, config.freeze_words)
        self.image_blocks = ImageBlocks(config.image_blocks_config) if config.image_blocks_config else None
        self.standardizer = Standardizer(config.visual_feat_dim) if config.standardize_features else nn.Identity()
        self.freeze_as_configured()

    def freeze_as_configured(self) -> None:
        self.words.requires_grad_(not self.config.freeze_words)

    def get_input_embeddings(self) -> nn.Embedding:
        return self.words.model.get_input_embeddings() if isinstance(self.words, TextEncoder) else self.words

    def set_input_embeddings(self, value: nn.Module) -> None:
        if isinstance(self.words, TextEncoder):
            raise ModelInputError("A pretrained text encoder keeps its own vocabulary.")
        self.words = value

    def fuse(self, inputs: Inputs, output_attentions: bool) -> VQAModelOutput:
        raise NotImplementedError

    def residual_outputs(self) -> list[nn.Module]:
        """The last layer of each residual branch and any norm after it, for `Recipe.residual_rate`."""
        return []

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        visual_feats: Tensor | None = None,
        visual_attention_mask: Tensor | None = None,
        visual_pos: Tensor | None = None,
        image_index: Tensor | None = None,
        text_feats: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        inputs_embeds: Tensor | None = None,
        pixel_values: Tensor | None = None,
        whole_region: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        grounded_feats: Tensor | None = None,
        choice_mask: Tensor | None = None,
    ) -> VQAModelOutput:
        """
        Args:
            input_ids: (batch, words), padded on the right.
            attention_mask: (batch, words); 1 means keep. By default, every id but the padding id.
            visual_feats: (images, regions, visual_feat_dim). For a model that owns its image encoder's last blocks,
                the states that enter the first of them.
            visual_attention_mask: (images, regions); 1 means keep. By default, every region.
            visual_pos: (images, regions, 4); box corners x1, y1, x2, y2, scaled to 0..1.
            image_index: (batch,); the image of each question. By default, question i has image i.
            text_feats: (batch, words, word_dim); a frozen text encoder's outputs, if they are already computed.
            output_attentions: Also return the weights on words and regions, and the attention maps.
            output_hidden_states: Also return the words' and the regions' states at each step.
            inputs_embeds: (batch, words, width); rows of `get_input_embeddings()`, in place of `input_ids`.
            pixel_values: (images, 3, height, width), for a model that owns its whole image encoder.
            whole_region: (images,); which region is the whole picture.
            token_type_ids: Ignored: a question is one segment.
            grounded_feats: (batch, answers + width); the grounder's log-probabilities, and then its mean state if a
                probe reads that. Only the mix uses them.
            choice_mask: (batch, answers), for the answer head; 1 for each answer that the question offers.
        """
        input_ids, attention_mask = self.question_tokens(input_ids, attention_mask, inputs_embeds)
        if self.image_blocks is not None:
            (visual_feats, visual_pos), visual_attention_mask = self._own_regions(visual_feats, pixel_values), None
            whole_region = input_ids.new_full(visual_feats.shape[:1], visual_feats.shape[1] - 1)
        if visual_feats is None:
            frozen = "" if pixel_values is None else " This model's image encoder is frozen, and in its processor."
            raise ModelInputError(f"`visual_feats` is missing.{frozen} Give the processor `images` or `regions`.")
        if not torch.jit.is_tracing():
            self._check_shapes(input_ids, visual_feats, image_index)
        real = visual_feats.new_ones(visual_feats.shape[:2]) if visual_attention_mask is None else visual_attention_mask
        whole_image = self._whole_image(visual_feats, real.bool(), visual_pos, whole_region, image_index)
        cells = _cells(visual_feats, real.bool(), whole_image, image_index) if self.config.attends_by_mentions else None
        if self.config.blind:
            visual_feats, real = visual_feats[:, :1], torch.zeros_like(real[:, :1])
            visual_pos = None if visual_pos is None else visual_pos[:, :1]

        maps = self.config.output_attentions if output_attentions is None else output_attentions
        states = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        word_vectors, words = self._read_question(input_ids, attention_mask.bool(), text_feats, inputs_embeds)
        features, regions, boxes = self._read_image(visual_feats, real.bool(), visual_pos)
        if image_index is not None and (maps or states or not self.shares_images):
            features, regions = regions.select(features, image_index)
            boxes, image_index = None if boxes is None else boxes[image_index], None

        inputs = Inputs(word_vectors, words, features, regions, boxes, image_index, *([[], []] if states else []))
        with nullcontext() if self.training else fast_linear_layers(features.device), shape_free_kernels(features):
            output = self.fuse(inputs, maps)
        fields: dict[str, Any] = dict(output) if maps else {}
        fields["pooler_output"] = output.pooler_output * self.config.output_scale
        if states:
            fields["text_hidden_states"] = tuple(inputs.text_hidden_states or [word_vectors])
            fields["visual_hidden_states"] = tuple(inputs.visual_hidden_states or [regions.pad(features)])
        if whole_image is not None:
            kept = words.mask[..., None]
            fields |= {"whole_image": whole_image, "whole_question": (word_vectors * kept).sum(1) / kept.sum(1)}
        return VQAModelOutput(**fields, cells=cells)

    def question_tokens(
        self, input_ids: Tensor | None, attention_mask: Tensor | None, inputs_embeds: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The ids and their mask. Where only embeddings are given, each stands for its nearest token."""
        if input_ids is None:
            if inputs_embeds is None:
                raise ModelInputError("Give `input_ids` or `inputs_embeds`.")
            table = self.get_input_embeddings().weight.detach().float()
            input_ids = torch.cdist(inputs_embeds.detach().float(), table[None]).argmin(-1)
        return input_ids, input_ids != self.config.pad_token_id if attention_mask is None else attention_mask

    def _own_regions(self, states: Tensor | None, pixel_values: Tensor | None) -> tuple[Tensor, Tensor]:
        assert self.image_blocks is not None
        name, given = ("pixel_values", pixel_values) if self.image_blocks.takes_pixels else ("visual_feats", states)
        if given is None:
            raise ModelInputError(f"This model owns part of its image encoder, and takes its processor's `{name}`.")
        return self.image_blocks(given)

    def _whole_image(
        self, features: Tensor, real: Tensor, boxes: Tensor | None, row: Tensor | None, image_index: Tensor | None
    ) -> Tensor | None:
        """Each question's whole-picture vector, if it is marked or the head needs it. Zero with no regions."""
        is_marked = row is not None and not self.config.whole_by_box
        if self.config.blind or not (is_marked or self.config.reads_whole_image):
            return None
        if features.shape[1] == 0:
            whole = features.new_zeros(features.shape[0], features.shape[2])
        else:
            row = row.long() if row is not None and is_marked else _largest_box(boxes, real)
            whole = features[torch.arange(features.shape[0], device=features.device), row] * real.any(1, keepdim=True)
        return whole if image_index is None else whole[image_index]

    def _check_shapes(self, input_ids: Tensor, visual_feats: Tensor, image_index: Tensor | None) -> None:
        if visual_feats.ndim != 3 or visual_feats.shape[-1] != self.config.visual_feat_dim:
            raise ModelInputError(
                f"This model takes `visual_feats` of shape (images, regions, {self.config.visual_feat_dim}), "
                f"not {tuple(visual_feats.shape)}."
            )
        if image_index is None and visual_feats.shape[0] != input_ids.shape[0]:
            raise ModelInputError(
                f"Got {len(input_ids)} questions for {len(visual_feats)} images, and no `image_index`."
            )

    def _read_question(
        self, input_ids: Tensor, mask: Tensor, text_feats: Tensor | None, inputs_embeds: Tensor | None
    ) -> tuple[Tensor, Rows]:
        padding_id, given = self.config.pad_token_id, mask
        input_ids = input_ids.long().masked_fill(~mask, padding_id)
        if self._reads_padding:
            input_ids = _resize(input_ids, OPENVQA_WORDS, padding_id)
            mask = torch.ones_like(input_ids, dtype=torch.bool)
        elif input_ids.shape[1] == 0:
            input_ids, mask = _resize(input_ids, 1, padding_id), _resize(mask, 1)
        mask = _never_empty(mask)
        if inputs_embeds is not None:
            given, inputs_embeds = (_resize(one, input_ids.shape[1]) for one in (given, inputs_embeds))
            inputs_embeds = torch.where(given[..., None], inputs_embeds, self.get_input_embeddings()(input_ids))
        if not isinstance(self.words, TextEncoder):
            return self.words(input_ids) if inputs_embeds is None else inputs_embeds, Rows(mask)
        if text_feats is not None:
            return text_feats.to(self.dtype), Rows(mask)
        return self.words(input_ids, mask.long(), inputs_embeds), Rows(mask)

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


def _cells(features: Tensor, real: Tensor, whole_image: Any, image_index: Tensor | None) -> Tensor:
    """Each question's regions, with zeros for padding and for the whole picture."""
    features, real = (one if image_index is None else one[image_index] for one in (features, real))
    return torch.where((real & (features != whole_image[:, None]).any(2))[..., None], features, 0)


def _largest_box(boxes: Tensor | None, real: Tensor) -> Tensor:
    """What stands for the whole picture when the caller does not say."""
    if boxes is None:
        raise ModelInputError("This model reads the whole picture's region. Pass `whole_region` or `visual_pos`.")
    area = (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])
    return area.masked_fill(~real, -1).argmax(1)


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
    adapters_processor: Any = None  # `pipeline` would take the base model's

    def __init__(self, config: VQAConfig) -> None:
        super().__init__(config)
        self.model = self.base_class(config)
        self._no_split_modules = [self.base_class.__name__, AnswerText.__name__]  # their layers share `Rows` and ids
        self.classifier: Any = self.classifier_class(self.model.output_size, config.num_labels)
        reads_answers = config.answer_vectors or config.answer_mentions or (config.answer_prior and not config.blind)
        self.answer_text = AnswerText(config, self.model.output_size) if reads_answers else None
        self.probe: Any = Probe(config) if config.probe_shape and config.reads_whole_image else None
        self.mix: Any = Mix(config.num_labels, self.probe is not None) if config.mix else None
        self.post_init()

    def after_loading(self, resized: set[str]) -> None:
        super().after_loading(resized)
        config = self.config
        config.name_answers(config.answers)
        if any(name.startswith("classifier.") for name in resized):  # a new head, which nothing old describes
            if self.answer_text is not None or config.has_grounder:
                warnings.warn(
                    f"The new answers have no text vectors, so {', '.join(NEED_TEXT_TOWER)} and the mix are now off. "
                    "`model.add_answers(names, processor)` keeps them on.",
                    stacklevel=1,
                )
            self.answer_text = self.mix = self.probe = config.mix = config.probe_shape = None
            config.update(dict.fromkeys((*NEED_TEXT_TOWER, "has_grounder"), False))

    def add_answers(self, names: Sequence[str], processor: Any) -> None:
        """Make these answers learnable, in the model and in its processor. New ones follow the known ones."""
        add_answers(self, processor, [names] if isinstance(names, str) else names, processor.answer_vectors)

    def grow_for(self, processor: Any) -> None:
        """Add the words and answers that `processor` was given before an adapter was trained with it."""
        if self.config.text_encoder_config is None and len(processor.tokenizer) > self.config.vocab_size:
            self.add_words(len(processor.tokenizer), processor.tokenizer.unk_token_id)
        # The network's logit is 0 for an answer that was left to the grounder, unless the adapter has learnt it.
        left = (~self.classifier.weight.any(1)).nonzero()[:, 0].tolist() if self.config.has_grounder else []
        self.add_answers(
            [*map(self.config.id2label.get, left), *processor.answers[self.config.num_labels :]], processor
        )

    def load_adapter(self, peft_model_id: Any = None, *args: Any, **kwargs: Any) -> Any:
        if peft_model_id and Path(peft_model_id, PROCESSOR_NAME).exists():
            self.adapters_processor = AutoProcessor.from_pretrained(peft_model_id, trust_remote_code=False)
            self.grow_for(self.adapters_processor)
        return super().load_adapter(peft_model_id, *args, **kwargs)

    def grow_head(
        self, names: Sequence[str], vectors: Tensor | None, tokens: list[list[int]], blend: Tensor | None = None
    ) -> None:
        """Add answers after the known ones, whose logits stay. `vectors` and `tokens` are for `answer_text`."""
        self.config.name_answers([*self.config.answers, *names])
        add_outputs(self.classifier, len(names), blend)
        if self.answer_text is not None:
            self.answer_text.add_answers(vectors, tokens)
        if self.mix is not None:
            self.mix.add_answers(len(names))

    def add_words(self, vocab_size: int, unknown_id: int) -> None:
        """Lengthen the word table. New words start as the unknown word that they were, so no logit moves."""
        table = self.get_input_embeddings()
        table.weight = nn.Parameter(with_rows(table.weight, table.weight[unknown_id], vocab_size - len(table.weight)))
        self.config.vocab_size = table.num_embeddings = vocab_size
        self.model.freeze_as_configured()
        if self.answer_text is not None and self.answer_text.mentions is not None:
            self.answer_text.mentions.vocab_size = vocab_size

    @classmethod
    def starting_from(cls, old: "VQAForAnswering", config: VQAConfig) -> tuple[Self, list[str], list[str]]:
        """A model with those of `old`'s weights that fit it. Also the names of those started afresh, and left."""
        model, weights = cls(config), old.state_dict()
        shapes = {name: value.shape for name, value in model.state_dict().items()}
        if any(shapes.get(name, value.shape) != value.shape for name, value in weights.items()):
            raise ModelInputError("Settings cannot change the shape of the model that is started from.")
        fresh, left = model.load_state_dict(weights, strict=False)
        model.origin = old.origin  # an adapter that is trained on it names that model as its base
        return model, fresh, left

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        visual_feats: Tensor | None = None,
        visual_attention_mask: Tensor | None = None,
        visual_pos: Tensor | None = None,
        labels: Tensor | None = None,
        image_index: Tensor | None = None,
        text_feats: Tensor | None = None,
        output_attentions: bool | None = None,
        num_items_in_batch: Tensor | int | None = None,
        output_hidden_states: bool | None = None,
        inputs_embeds: Tensor | None = None,
        pixel_values: Tensor | None = None,
        whole_region: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        grounded_feats: Tensor | None = None,
        choice_mask: Tensor | None = None,
    ) -> VQAOutput:
        """Takes the inputs of `VQAModel.forward`, and these.

        Args:
            labels: (batch, answers) soft targets, or (batch,) indices of answers. The loss is summed over answers and
                averaged over examples.
            num_items_in_batch: From `Trainer`: the label cells in the whole accumulated batch, on all processes.
        """
        question = self.model.question_tokens(input_ids, attention_mask, inputs_embeds)
        visual = (visual_feats, visual_attention_mask, visual_pos, image_index)
        wanted = (output_attentions, output_hidden_states)
        output = self.model(
            *question, *visual, text_feats, *wanted, inputs_embeds, pixel_values, whole_region, return_dict=True
        )
        logits = self.classifier(output.pooler_output)
        if self.answer_text is not None:
            matches = self.answer_text(output.pooler_output, *question, output.whole_image, output.cells)
            logits = logits + matches.to(logits.device)
        if self.mix is not None:
            logits = self._mixed(logits, output, grounded_feats)
        if choice_mask is not None:
            logits = logits.masked_fill(choice_mask.to(logits.device) == 0, NOT_OFFERED)
        if self.gives_log_odds:
            logits = log_odds(logits)
        loss = None if labels is None else self._loss(logits.float(), labels.to(logits.device), num_items_in_batch)
        extras = {name: value for name, value in output.items() if name in VQAOutput.__dataclass_fields__}
        return VQAOutput(loss=loss, logits=logits, **extras)

    def _mixed(self, logits: Tensor, output: VQAModelOutput, grounded: Tensor | None) -> Tensor:
        config, vectors, scores = self.config, [output.whole_question, output.whole_image], None
        if config.has_grounder:
            if grounded is None or grounded.shape[1] != config.grounded_width:
                raise ModelInputError(
                    f"This model needs its grounder's scores of its {config.num_labels:,} answers as `grounded_feats`. "
                    "Its processor gives them, from pictures."
                )
            scores, vectors = grounded[:, : config.num_labels], [*vectors, grounded[:, config.num_labels :]]
        return self.mix(logits, scores, None if self.probe is None else self.probe(vectors))

    @property
    def gives_log_odds(self) -> bool:
        """So that the scores of a `bce` model are the sigmoids of its logits, whatever its mix."""
        return self.config.mix == "softmax" and self.config.loss == "bce"

    def _loss(self, logits: Tensor, labels: Tensor, cells: Tensor | int | None) -> Tensor:
        examples = None if cells is None else cells / self.config.num_labels
        if labels.ndim == 1 and not labels.is_floating_point():
            kept = labels != IGNORED_LABEL
            logits, labels, examples = logits[kept], F.one_hot(labels[kept].long(), self.config.num_labels), cells
        if labels.shape != logits.shape:
            raise ModelInputError(
                f"`labels` must be indices, or soft targets of shape {tuple(logits.shape)}, not {tuple(labels.shape)}."
            )
        return LOSSES[self.config.loss](logits, labels.float()) / (
            max(len(labels), 1) if examples is None else examples
        )

    def scores(self, logits: Tensor) -> Tensor:
        return logits.float().sigmoid() if self.config.loss == "bce" else logits.float().softmax(-1)

    def top_answers(self, logits: Tensor, top_k: int = 5, choices: Choices | None = None) -> list[list[dict[str, Any]]]:
        """For each question, the best answers with their scores. Its own choices keep their spelling and share 1."""
        best = logits.topk(min(top_k, logits.shape[-1])).indices  # on logits, because saturated scores tie
        names, choices = self.config.id2label, choices or [None] * len(logits)
        is_choice = torch.tensor([bool(own) for own in choices], device=logits.device)[:, None]
        among_choices = (F.logsigmoid(logits.float()) if self.gives_log_odds else logits.float()).softmax(-1)
        scores = torch.where(is_choice, among_choices, self.scores(logits))
        columns = (scores.gather(1, best), best, logits.gather(1, best) > NOT_OFFERED / 2)
        return [
            as_offered([{"score": score, "answer": names[i]} for score, i, kept in zip(*row, strict=True) if kept], own)
            for own, *row in zip(choices, *(column.tolist() for column in columns), strict=True)
        ]


LOSSES = {
    "bce": lambda logits, labels: F.binary_cross_entropy_with_logits(logits, labels, reduction="sum"),
    "kl": lambda logits, labels: F.kl_div(logits.log_softmax(-1), labels, reduction="sum"),
    "ce": lambda logits, labels: F.cross_entropy(logits, labels, reduction="sum"),
}
