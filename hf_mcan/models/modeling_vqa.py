"""What every family shares: loading and saving, and the trunk from a question and regions to one fused vector."""

import inspect
import shutil
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, ProcessorMixin
from transformers.dynamic_module_utils import get_relative_import_files
from transformers.utils import ModelOutput, can_return_tuple

from .attention import shape_free_kernels
from .configuration_vqa import WITH_PARTS, VQAConfig
from .layers import PARTS, ModelInputError, Rows, Standardizer, fast_kernels, part

# OpenVQA pads every example to these sizes.
OPENVQA_WORDS = 14
OPENVQA_REGIONS = 100
HEAD_INPUTS = {"whole_region", "token_type_ids", "grounded_feats", "choice_mask"}


@dataclass
class VQAModelOutput(ModelOutput):
    """
    Args:
        pooler_output: The fused vector, (batch, width).
        text_weights: The weight on each word, (batch, glimpses, words).
        visual_weights: The weight on each region, (batch, glimpses, regions).
        text_attentions: For each layer, the words' self-attention, (batch, heads, words, words).
        visual_attentions: For each layer, the regions' self-attention, (batch, heads, regions, regions).
        cross_attentions: For each layer, the attention of regions to words, (batch, heads, regions, words).
        text_hidden_states: The words' states before the first layer and after each, (batch, words, width).
        visual_hidden_states: The same for the regions, (batch, regions, width).
        last_hidden_state: The words' states after the last layer, (batch, words, width).
        hidden_states, attentions: `text_hidden_states` and `text_attentions`, under the usual names.
        word_vectors, region_features: What the trunk was given or made itself, for the answer head.
    """

    pooler_output: Tensor | None = None
    text_weights: Tensor | None = None
    visual_weights: Tensor | None = None
    text_attentions: tuple[Tensor, ...] | None = None
    visual_attentions: tuple[Tensor, ...] | None = None
    cross_attentions: tuple[Tensor, ...] | None = None
    text_hidden_states: tuple[Tensor, ...] | None = None
    visual_hidden_states: tuple[Tensor, ...] | None = None
    last_hidden_state: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None
    word_vectors: Tensor | None = None
    region_features: Tensor | None = None


@dataclass
class VQAOutput(ModelOutput):
    """The loss, the (batch, answers) logits, and the weights, maps and states of `VQAModelOutput`.

    Args:
        mean_region, mean_word: The means of the vectors that the trunk read, each (batch, width).
        unfamiliarity: What `Familiarity` makes of those, if the model has it.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None
    text_weights: Tensor | None = None
    visual_weights: Tensor | None = None
    text_attentions: tuple[Tensor, ...] | None = None
    visual_attentions: tuple[Tensor, ...] | None = None
    cross_attentions: tuple[Tensor, ...] | None = None
    text_hidden_states: tuple[Tensor, ...] | None = None
    visual_hidden_states: tuple[Tensor, ...] | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None
    mean_region: Tensor | None = None
    mean_word: Tensor | None = None
    unfamiliarity: Tensor | None = None


@dataclass
class Inputs:
    """Every question has at least one real word, and every image one real region."""

    input_ids: Tensor  # (batch, words), padded on the right
    attention_mask: Tensor
    word_vectors: Tensor  # (batch, words, word_dim)
    words: Rows
    features: Tensor  # (rows, visual_feat_dim)
    regions: Rows
    boxes: Tensor | None  # (images, regions, 4)
    image_index: Tensor | None  # None unless the family sets `shares_images`
    text_hidden_states: list[Tensor] | None = None  # None unless they were asked for
    visual_hidden_states: list[Tensor] | None = None
    last_text: Tensor | None = None  # the rows that were noted last

    def need_boxes(self) -> Tensor:
        if self.boxes is None:
            raise ModelInputError("This model reads boxes, and the regions have none. Pass `visual_pos`.")
        return self.boxes

    def note_text(self, states: Tensor) -> Tensor:
        """Add the words' rows to the hidden states. Go on with the result, so that gradients reach what was noted."""
        self.last_text = _noted(states, self.words, self.text_hidden_states)
        return self.last_text

    def note_visual(self, states: Tensor) -> Tensor:
        return _noted(states, self.regions, self.visual_hidden_states)


def _noted(states: Tensor, rows: Rows, noted: list[Tensor] | None) -> Tensor:
    if noted is None:
        return states
    noted.append(rows.pad(states))
    return rows.pack(noted[-1])


class Storage:
    """The steps round loading and uploading, as a checkpoint's own code takes them.

    `hf_mcan` registers a subclass that also upgrades stored models, finds adapters' bases and writes cards.
    """

    unused_weights: ClassVar[list[str]] = []  # patterns of those that a checkpoint may have beside the model's

    def before_loading(self, source: str | Path | None, keywords: dict) -> tuple[str | Path | None, dict]:
        return source, keywords

    def after_loading(
        self, model: PreTrainedModel, source: str | Path | None, keywords: dict, resized: set[str]
    ) -> None:
        pass

    def after_adding_adapter(self, model: PreTrainedModel) -> None:
        pass

    def upload(self, model: PreTrainedModel, repo_id: str, processor: ProcessorMixin | None, keywords: dict) -> str:
        if processor is not None:
            processor.push_to_hub(repo_id, **keywords)
        return PreTrainedModel.push_to_hub(model, repo_id, **keywords)


def _storage() -> Storage:
    return PARTS.get("storage", Storage)()


class VQAPreTrainedModel(PreTrainedModel):
    base_model_prefix = "model"
    input_modalities = ("image", "text")
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    origin: Any = None  # where it was loaded from, as the package's `Storage` records it

    def post_init(self) -> None:
        self._keys_to_ignore_on_load_unexpected = _storage().unused_weights
        super().post_init()

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        # `peft` gives no other sign that it has added an adapter, which it may do during the loading or after it.
        if name in ("peft_config", "origin") and self.origin and hasattr(self, "peft_config"):
            _storage().after_adding_adapter(self)

    @property
    def dtype(self) -> torch.dtype:
        """The inherited one reads `parameters()`, of which `DataParallel`'s replicas have none."""
        weights = (getattr(module, name, None) for module in self.modules() for name in ("weight", "direction"))
        return next(one.dtype for one in weights if isinstance(one, torch.Tensor) and one.is_floating_point())

    def _init_weights(self, module: nn.Module) -> None:
        # The papers' recipes rely on PyTorch's own initialisation.
        reset = getattr(module, "reset_parameters", None)
        if reset:
            reset()

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name_or_path: str | Path | None,
        *args: object,
        output_loading_info: bool = False,
        **kwargs: object,
    ) -> Any:
        source, kwargs = _storage().before_loading(pretrained_model_name_or_path, kwargs)
        kwargs.setdefault("use_kernels", False)  # no layer here has one, and they would be looked for on the Hub
        model, report = super().from_pretrained(source, *args, output_loading_info=True, **kwargs)
        resized = {key for key, *_ in report["mismatched_keys"]}
        _storage().after_loading(model, source, kwargs, resized)
        model.after_loading(resized)
        return (model, report) if output_loading_info else model

    def after_loading(self, resized: set[str]) -> None:
        """`resized` names the weights that were started afresh, because the saved ones had another shape."""
        self.base_model.freeze_as_configured()  # loading makes every weight trainable again

    def save_pretrained(self, save_directory: str | Path, is_main_process: bool = True, **kwargs: object) -> None:
        """Also copy the model's code, for `trust_remote_code=True` where its package is not installed."""
        folder = Path(save_directory)
        classes = {"AutoConfig": type(self.config), "AutoModel": type(self.base_model)}
        if self.base_model is not self:
            classes["AutoModelForVisualQuestionAnswering"] = type(self)
        sources = {name: _sources_of(one) for name, one in classes.items()}
        self.config.__dict__.pop("auto_map", None)
        if all(sources.values()):
            self.config.auto_map = {name: f"{sources[name][0].stem}.{one.__name__}" for name, one in classes.items()}
            if is_main_process:
                _copy_files({file for files in sources.values() for file in files}, folder)
                self._save_parts(folder)
        super().save_pretrained(save_directory, is_main_process=is_main_process, **kwargs)
        if is_main_process and (folder / "config.json").exists():
            for weights in folder.glob("model*.safetensors"):  # safetensors makes them private, whatever the umask
                shutil.copymode(folder / "config.json", weights)

    def _save_parts(self, folder: Path) -> None:
        """Copy the optional parts, and write the module that imports them before the family's classes.

        A family from another package imports all of `hf_mcan`, and so needs neither.
        """
        auto_map = self.config.to_dict()["auto_map"]
        if not auto_map["AutoModel"].startswith(f"{WITH_PARTS}."):
            return
        parts = [part(name) for name in self.config.parts]
        _copy_files({file for one in parts for file in _sources_of(one)}, folder)
        lines = [f"from .{Path(inspect.getfile(one)).stem} import {one.__name__}" for one in parts]
        modeling = auto_map.pop("AutoConfig").partition(".")[0].replace("configuration", "modeling")
        lines += [f"from .{modeling} import {name.partition('.')[2]}" for name in auto_map.values()]
        (folder / f"{WITH_PARTS}.py").write_text("\n".join(lines) + "\n", encoding="utf-8")

    def push_to_hub(self, repo_id: str, processor: ProcessorMixin | None = None, **kwargs: object) -> str:
        """Upload the model with a generated card, and with `processor` or the one saved beside it."""
        return _storage().upload(self, repo_id, processor, kwargs)

    @classmethod
    def register_for_auto_class(cls, auto_class: str = "AutoModel") -> None:
        """Nothing to do: the code is always saved."""


def _sources_of(one: Callable) -> list[Path]:
    """A class's file and the siblings that it imports. It is empty if another process could not import a copy."""
    module = sys.modules.get(one.__module__)
    source = Path(getattr(module, "__file__", None) or "__main__")
    if one.__module__ == "__main__" or source.name.startswith("__") or getattr(module, one.__name__, None) is not one:
        return []
    try:
        return [source, *map(Path, get_relative_import_files(source))]
    except OSError:  # it imports from another folder of its package
        return []


def _copy_files(files: set[Path], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        with suppress(shutil.SameFileError):
            shutil.copyfile(file, folder / file.name)


class VQAModel(VQAPreTrainedModel):
    """A question and an image's regions in, one fused vector of width `output_size` out."""

    output_size: int
    reads_padded_regions: ClassVar[bool] = True  # under `openvqa_padding`; every such family reads padded words
    glimpse_names: ClassVar[tuple[str, ...]] = ()  # for glimpses that mean different things, and are shown apart
    shares_images: ClassVar[bool] = False  # whether `fuse` applies `image_index` itself, after some work on the images

    def __init__(self, config: VQAConfig) -> None:
        super().__init__(config)
        self.words: Any = None
        if config.text_encoder_config is not None:
            self.words = part("text_encoder")(config.text_encoder_config, config.freeze_words)
        elif config.vocab_size is not None:
            self.words = nn.Embedding(config.vocab_size, config.word_dim)
        self.image_blocks = part("image_blocks")(config.image_blocks_config) if config.image_blocks_config else None
        self.standardizer = Standardizer(config.visual_feat_dim) if config.standardize_features else nn.Identity()
        self.word_standardizer = Standardizer(config.word_dim) if config.standardize_words else None
        self.freeze_as_configured()

    def freeze_as_configured(self) -> None:
        if self.words is not None:
            self.words.requires_grad_(not self.config.freeze_words)

    def get_input_embeddings(self) -> nn.Embedding:
        return self.words.model.get_input_embeddings() if self.config.text_encoder_config else self.words

    def set_input_embeddings(self, value: nn.Module) -> None:
        if not self.config.learns_words:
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
        image_states: Tensor | None = None,
        **head_inputs: Tensor,
    ) -> VQAModelOutput:
        """
        Args:
            input_ids: (batch, words), padded on the right.
            attention_mask: (batch, words); 1 means keep. By default, every id but the padding id.
            visual_feats: (images, regions, visual_feat_dim).
            visual_attention_mask: (images, regions); 1 means keep. By default, every region.
            visual_pos: (images, regions, 4); box corners x1, y1, x2, y2, scaled to 0..1.
            image_index: (batch,); the image of each question. By default, question i has image i.
            text_feats: (batch, words, word_dim); the words' states from a frozen question encoder. The processor
                gives them where that encoder is its own.
            output_attentions: Also return the weights on words and regions, and the attention maps.
            output_hidden_states: Also return the words' and the regions' states at each step.
            inputs_embeds: (batch, words, width); rows of `get_input_embeddings()`, in place of `input_ids`.
            pixel_values: (images, 3, height, width), for a model that owns its whole image encoder.
            image_states: (images, tokens, width), for a model that owns its last blocks: the states that enter them.
            head_inputs: Those of the processor's outputs that only the answer head reads.
        """
        unknown = head_inputs.keys() - HEAD_INPUTS
        if unknown:
            raise TypeError(f"forward() got an unexpected keyword argument {min(unknown)!r}")
        input_ids, attention_mask = self.question_tokens(input_ids, attention_mask, inputs_embeds, text_feats)
        if self.image_blocks is not None:
            visual_feats, visual_pos = self.image_blocks(pixel_values, image_states)
            visual_attention_mask = None
        if visual_feats is None:
            frozen = "" if pixel_values is None else " This model's image encoder is frozen, and in its processor."
            raise ModelInputError(f"`visual_feats` is missing.{frozen} Give the processor `images` or `regions`.")
        if not torch.jit.is_tracing():
            self._check_shapes(input_ids, visual_feats, image_index)
        real = visual_feats.new_ones(visual_feats.shape[:2]) if visual_attention_mask is None else visual_attention_mask
        if self.config.blind:
            visual_feats = visual_feats[:, :1]
            real = torch.zeros_like(real[:, :1])
            visual_pos = None if visual_pos is None else visual_pos[:, :1]

        maps = self.config.output_attentions if output_attentions is None else output_attentions
        states = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        word_vectors, words = self._read_question(input_ids, attention_mask.bool(), text_feats, inputs_embeds)
        features, regions, boxes = self._read_image(visual_feats, real.bool(), visual_pos)
        if image_index is not None and (maps or states or not self.shares_images):
            features, regions = regions.select(features, image_index)
            boxes = None if boxes is None else boxes[image_index]
            image_index = None

        inputs = Inputs(input_ids, attention_mask, word_vectors, words, features, regions, boxes, image_index)
        if states:
            inputs.text_hidden_states = []
            inputs.visual_hidden_states = []
        with nullcontext() if self.training else fast_kernels(features.device), shape_free_kernels(features):
            output = self.fuse(inputs, maps)
        fields: dict = dict(output, attentions=output.text_attentions) if maps else {}
        fields["pooler_output"] = output.pooler_output * self.config.output_scale
        fields["last_hidden_state"] = word_vectors if inputs.last_text is None else words.pad(inputs.last_text)
        if states:
            fields["hidden_states"] = fields["text_hidden_states"] = tuple(inputs.text_hidden_states or [word_vectors])
            fields["visual_hidden_states"] = tuple(inputs.visual_hidden_states or [regions.pad(features)])
        return VQAModelOutput(**fields, word_vectors=word_vectors, region_features=visual_feats)

    def question_tokens(
        self,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        inputs_embeds: Tensor | None,
        text_feats: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """The ids and their mask. Where only embeddings are given, each stands for its nearest token."""
        if self.words is None:
            states = inputs_embeds if text_feats is None else text_feats
            if states is None:
                raise ModelInputError("This model needs `text_feats`. Its processor gives them, from pictures.")
            if input_ids is None:
                input_ids = torch.full_like(states[..., 0], self.config.pad_token_id + 1, dtype=torch.long)
        elif input_ids is None:
            if inputs_embeds is None:
                raise ModelInputError("Give `input_ids` or `inputs_embeds`.")
            table = self.get_input_embeddings().weight.detach().float()
            input_ids = torch.cdist(inputs_embeds.detach().float(), table[None]).argmin(-1)
        return input_ids, input_ids != self.config.pad_token_id if attention_mask is None else attention_mask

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
        padding_id = self.config.pad_token_id
        given = mask
        input_ids = input_ids.long().masked_fill(~mask, padding_id)
        if self._reads_padding:
            input_ids = _resize(input_ids, OPENVQA_WORDS, padding_id)
            mask = torch.ones_like(input_ids, dtype=torch.bool)
        elif input_ids.shape[1] == 0:
            input_ids = _resize(input_ids, 1, padding_id)
            mask = _resize(mask, 1)
        mask = _never_empty(mask)
        if self.words is None:
            states: Any = inputs_embeds if text_feats is None else text_feats
            states = states.to(self.dtype)
            if self.word_standardizer is not None:
                states = self.word_standardizer(states)
            return _resize(states, OPENVQA_WORDS) if self._reads_padding else states, Rows(mask)
        if inputs_embeds is not None:
            given, inputs_embeds = (_resize(one, input_ids.shape[1]) for one in (given, inputs_embeds))
            inputs_embeds = torch.where(given[..., None], inputs_embeds, self.get_input_embeddings()(input_ids))
        if self.config.text_encoder_config is None:
            return self.words(input_ids) if inputs_embeds is None else inputs_embeds, Rows(mask)
        if text_feats is not None:
            return text_feats.to(self.dtype), Rows(mask)
        return self.words(input_ids, mask.long(), inputs_embeds), Rows(mask)

    def _read_image(self, features: Tensor, real: Tensor, boxes: Tensor | None) -> tuple[Tensor, Rows, Tensor | None]:
        if self._reads_padding or features.shape[1] == 0:
            count = OPENVQA_REGIONS if self._reads_padding else 1
            features = _resize(features, count)
            real = _resize(real, count)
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
