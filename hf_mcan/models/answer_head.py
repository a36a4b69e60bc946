"""Everything about answers: their rows in the last layer, the loss, and the scores."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoProcessor, ProcessorMixin
from transformers.utils import PROCESSOR_NAME, can_return_tuple

from .abstention import Answer, Ellipsoids, Familiarity
from .answers import NOT_OFFERED, AnswerRows, TextRows, VectorsOf, best_answers, label_key, rows_for
from .configuration_vqa import NEED_TEXT_TOWER, VQAConfig
from .layers import ModelInputError, WeightNormLinear, add_outputs, part, with_rows
from .modeling_vqa import VQAModel, VQAModelOutput, VQAOutput, VQAPreTrainedModel

IGNORED_LABEL = -100
LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "bce": lambda logits, labels: F.binary_cross_entropy_with_logits(logits, labels, reduction="sum"),
    "kl": lambda logits, labels: F.kl_div(logits.log_softmax(-1), labels, reduction="sum"),
    "ce": lambda logits, labels: F.cross_entropy(logits, labels, reduction="sum"),
}


class VQAForAnswering(VQAPreTrainedModel):
    """A family's trunk with a linear layer, `classifier`, that has a row for each answer."""

    base_class: ClassVar[type[VQAModel]]
    classifier_class: ClassVar[type[nn.Module]] = nn.Linear
    accepts_loss_kwargs = True
    adapters_processor: ProcessorMixin | None = None  # `pipeline` would take the base model's

    def __init__(self, config: VQAConfig) -> None:
        super().__init__(config)
        self.model = self.base_class(config)
        self._no_split_modules = [self.base_class.__name__, "AnswerText"]  # their layers share `Rows` and ids
        self.classifier: Any = self.classifier_class(self.model.output_size, config.num_labels)
        self.text_rows = TextRows() if config.text_rows else None
        parts = config.parts
        self.answer_text = part("answer_text")(config, self.model.output_size) if "answer_text" in parts else None
        self.probe = part("probe")(config) if "probe" in parts else None
        self.mix = part("mix")(config.num_labels, "probe" in parts) if "mix" in parts else None
        self.familiarity: Familiarity | None = None
        if config.familiar_shapes:
            self.familiarity = Familiarity(*(Ellipsoids(*shape) for shape in config.familiar_shapes))
        self.post_init()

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
        extra_answers: AnswerRows | None = None,
        image_states: Tensor | None = None,
        output_familiarity: bool = False,
    ) -> VQAOutput:
        """Takes the inputs of `VQAModel.forward`, and these.

        Args:
            labels: (batch, answers) soft targets, or (batch,) indices of answers. The loss is summed over answers and
                averaged over examples.
            num_items_in_batch: From `Trainer`: the label cells in the whole accumulated batch, on all processes.
            whole_region: (images,); which region is the whole picture.
            token_type_ids: Ignored: a question is one segment.
            grounded_feats: For a stored ensemble; see `Mix`.
            choice_mask: (batch, answers); 1 for each answer that may be given.
            extra_answers: Answers to score in this call alone, from `rows_for`. Their logits follow the others.
            output_familiarity: Also return `mean_region`, `mean_word` and `unfamiliarity`.
        """
        input_ids, attention_mask = self.model.question_tokens(input_ids, attention_mask, inputs_embeds, text_feats)
        output = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            visual_feats=visual_feats,
            visual_attention_mask=visual_attention_mask,
            visual_pos=visual_pos,
            image_index=image_index,
            text_feats=text_feats,
            inputs_embeds=inputs_embeds,
            pixel_values=pixel_values,
            image_states=image_states,
            output_attentions=output_attentions,
            output_hidden_states=output_hidden_states,
            return_dict=True,
        )
        fused = output.pooler_output
        logits = self.classifier(fused)
        if extra_answers is not None:
            logits = torch.cat([logits, extra_answers.logits(fused).to(logits)], 1)

        whole_image = cells = None
        if self.config.reads_whole_image:
            whole_image, cells = part("whole_image")(
                self.model, output.region_features, visual_attention_mask, visual_pos, whole_region, image_index
            )
        if self.answer_text is not None:
            matches = self.answer_text(fused, input_ids, attention_mask, whole_image, cells, extra_answers)
            logits = logits + matches.to(logits.device)
        if self.mix is not None:
            logits = self.mix(self, logits, output.word_vectors, attention_mask, whole_image, grounded_feats)
        if choice_mask is not None:
            logits = logits.masked_fill(choice_mask.to(logits.device) == 0, NOT_OFFERED)
        if self.mix is not None and self.gives_log_odds:
            logits = self.mix.log_odds(logits)

        loss = None if labels is None else self._loss(logits.float(), labels.to(logits.device), num_items_in_batch)
        asked_for = {name: value for name, value in output.items() if name in VQAOutput.__dataclass_fields__}
        if output_familiarity:
            asked_for |= self._familiarity(output, attention_mask, visual_attention_mask, image_index)
        return VQAOutput(loss=loss, logits=logits, **asked_for)

    def _familiarity(
        self, output: VQAModelOutput, words: Tensor, regions: Tensor | None, image_index: Tensor | None
    ) -> dict[str, Tensor]:
        assert output.region_features is not None and output.word_vectors is not None
        mean_region = _mean(output.region_features, regions if self.model.image_blocks is None else None)
        if image_index is not None:
            mean_region = mean_region[image_index]
        means = {"mean_region": mean_region, "mean_word": _mean(output.word_vectors, words)}
        return means if self.familiarity is None else means | {"unfamiliarity": self.familiarity(**means)}

    def set_familiarity(self, familiarity: Familiarity | None) -> None:
        self.familiarity = familiarity and familiarity.to(self.device)
        self.config.familiar_shapes = familiarity and familiarity.shapes

    def _loss(self, logits: Tensor, labels: Tensor, cells: Tensor | int | None) -> Tensor:
        examples = None if cells is None else cells / logits.shape[1]
        if labels.ndim == 1 and not labels.is_floating_point():
            kept = labels != IGNORED_LABEL
            logits = logits[kept]
            labels = F.one_hot(labels[kept].long(), logits.shape[1])
            examples = cells
        if labels.shape != logits.shape:
            raise ModelInputError(
                f"`labels` must be indices, or soft targets of shape {tuple(logits.shape)}, not {tuple(labels.shape)}."
            )
        total = LOSSES[self.config.loss](logits, labels.float())
        return total / (max(len(labels), 1) if examples is None else examples)

    @property
    def gives_log_odds(self) -> bool:
        """So that the scores of a stored `bce` ensemble are the sigmoids of its logits."""
        return self.config.mix == "softmax" and self.config.loss == "bce"

    def scores(self, logits: Tensor) -> Tensor:
        return logits.float().sigmoid() if self.config.loss == "bce" else logits.float().softmax(-1)

    def top_answers(self, logits: Tensor, top_k: int = 5) -> list[list[Answer]]:
        """For each question, the best answers with their scores."""
        ranked = best_answers(logits, self.scores(logits), self.config.answers, top_k)
        return [[one.as_dict() for one in answers] for answers in ranked]

    @torch.no_grad()
    def rescale(self, scale: float, shift: float = 0) -> None:
        """Fold a calibration into the weights: every logit becomes `scale` times what it was, plus `shift`."""
        classifier = self.classifier
        (classifier.gain if isinstance(classifier, WeightNormLinear) else classifier.weight).mul_(scale)
        classifier.bias.mul_(scale)
        for term in (self.text_rows, self.answer_text):
            if term is not None:
                term.rescale(scale)
        if self.mix is None:
            classifier.bias.add_(shift)
        else:
            self.mix.rescale(scale, shift)

    def add_answers(self, names: Sequence[str], processor: ProcessorMixin, vectors_of: VectorsOf | None = None) -> None:
        """Make these answers learnable, in the model and in its processor. New ones follow the known ones."""
        wanted = {label_key(name): name for name in ([names] if isinstance(names, str) else names)}
        known = set(map(label_key, self.config.answers))
        new = [name for key, name in wanted.items() if key not in known]
        if new:
            self.append_rows(rows_for(self, processor, new, vectors_of, for_training=True), processor)
        if self.mix is not None:
            self.mix.make_learnable([row for row, name in enumerate(self.config.answers) if label_key(name) in wanted])

    def append_rows(self, rows: AnswerRows, processor: ProcessorMixin) -> None:
        """The known answers' logits stay as they are."""
        self.config.name_answers([*self.config.answers, *rows.names])
        processor.answers = self.config.answers
        add_outputs(self.classifier, rows.weight, rows.bias)
        if self.answer_text is not None:
            self.answer_text.add_answers(rows)
        if self.mix is not None:
            self.mix.add_answers(len(rows.names))

    def add_words(self, vocab_size: int, unknown_id: int) -> None:
        """Lengthen the word table. New words start as the unknown word that they were, so no logit moves."""
        table = self.get_input_embeddings()
        table.weight = nn.Parameter(with_rows(table.weight, table.weight[unknown_id], vocab_size - len(table.weight)))
        self.config.vocab_size = table.num_embeddings = vocab_size
        self.model.freeze_as_configured()
        if self.answer_text is not None and self.answer_text.mentions is not None:
            self.answer_text.mentions.vocab_size = vocab_size

    def grow_for(self, processor: ProcessorMixin) -> None:
        """Change as the model had changed when an adapter was trained on it with this processor."""
        if processor.is_unmixed and self.mix is not None:
            self.mix.undo(self, processor)
        if self.config.learns_words and len(processor.tokenizer) > self.config.vocab_size:
            self.add_words(len(processor.tokenizer), processor.tokenizer.unk_token_id)
        answers = processor.answers
        if answers:
            self.config.name_answers(answers[: self.config.num_labels])  # the labels may spell some in their own way
        self.add_answers(answers[self.config.num_labels :], processor)
        if self.mix is not None:  # a row of zeros gives a logit of 0, unless the adapter has learnt it
            self.mix.make_learnable((~self.classifier.weight.any(1)).nonzero()[:, 0].tolist())

    def load_adapter(self, peft_model_id: str | Path | None = None, *args: object, **kwargs: object) -> object:
        if peft_model_id and Path(peft_model_id, PROCESSOR_NAME).exists():
            self.adapters_processor = AutoProcessor.from_pretrained(peft_model_id, trust_remote_code=False)
            self.grow_for(self.adapters_processor)
        report = super().load_adapter(peft_model_id, *args, **kwargs)
        missing = [name for name in getattr(report, "missing_keys", ()) if "modules_to_save" in name]
        if missing:  # as in transformers 5.17, which would go on to answer with the base's last layer
            raise ModelInputError(f"The adapter's {min(missing)} was not loaded. If it has one, upgrade transformers.")
        return report

    def after_loading(self, resized: set[str]) -> None:
        super().after_loading(resized)
        config = self.config
        config.name_answers(config.answers)
        if not any(name.startswith("classifier.") for name in resized):
            return
        if self.text_rows or self.answer_text or config.has_grounder:
            warnings.warn(
                "The last layer is new, so the model has lost what it knew of answers and of their text. "
                "`model.add_answers(names, processor)` keeps that.",
                stacklevel=1,
            )
        self.text_rows = self.answer_text = self.mix = self.probe = config.mix = config.probe_shape = None
        config.update(dict.fromkeys((*NEED_TEXT_TOWER, "text_rows", "has_grounder"), False))

    @classmethod
    def starting_from(cls, old: "VQAForAnswering", config: VQAConfig) -> tuple[Self, list[str], list[str]]:
        """A model with those of `old`'s weights that fit it. Also the names of those started afresh, and left."""
        model = cls(config)
        weights = old.state_dict()
        shapes = {name: value.shape for name, value in model.state_dict().items()}
        if any(shapes.get(name, value.shape) != value.shape for name, value in weights.items()):
            raise ModelInputError("Settings cannot change the shape of the model that is started from.")
        fresh, left = model.load_state_dict(weights, strict=False)
        model.origin = old.origin  # an adapter that is trained on it names that model as its base
        return model, fresh, left


def _mean(items: Tensor, mask: Tensor | None) -> Tensor:
    """Of the real ones among (batch, items, width). The trunk may have cut the items or padded them."""
    if mask is None:
        return items.float().sum(1) / max(items.shape[1], 1)
    is_real = mask.to(items.device).bool()[:, : items.shape[1], None]
    total = items[:, : mask.shape[1]].float().masked_fill(~is_real, 0).sum(1)
    return total / is_real.sum(1).clamp(min=1)
