"""The settings that every family has."""

from collections.abc import Sequence
from typing import Any, Literal, Self

from huggingface_hub.dataclasses import strict
from transformers import PreTrainedConfig

from .layers import ModelInputError
from .pipeline import TASK, VQAPipeline, register_tasks

FORMAT_VERSION = 6
NEED_TEXT_TOWER = ("answer_vectors", "answer_prior", "answer_mentions", "mention_attention")  # fields of the config
WITH_PARTS = "modeling_with_parts"  # the module that is written for a checkpoint that has optional parts


@strict
class VQAConfig(PreTrainedConfig):
    """Settings shared by all families.

    Args:
        vocab_size: Rows of the word table. With None there is no table: the processor's question encoder gives the
            words' states, as `text_feats`.
        word_dim: Width of a word vector. With a text encoder, it is that encoder's width.
        visual_feat_dim: Width of a region.
        text_encoder_config: The config of a pretrained text encoder that takes the word table's place.
        image_blocks_config: The part of the image encoder that the model owns and trains; see `ImageBlocks`.
        freeze_words: Do not train the word table or the text encoder.
        standardize_features: Shift and scale the regions by statistics that are saved with the model.
        standardize_words: Do the same to the states that the processor's question encoder gives.
        feature_noise: The standard deviation of noise that training adds to each image's regions.
        text_rows: An answer's text vector serves as the start of its row in the last layer.
        answer_vectors: Add to each logit the match of the fused vector with that answer's text.
        answer_prior: Add to each logit the similarity of the image to that answer's text, weighted by the question.
        answer_mentions: Notice the answers that the question names, and whether the image matches them.
        mention_attention: With `answer_mentions`, match the answers with the regions that are like those mentioned.
        output_scale: Multiplies the fused vector. The answer layer could learn any such factor, so it changes only
            how quickly the logits grow, which for a short vector takes many thousand steps.
        blind: Ignore the image. This gives the question-only floor that a model should beat.
        loss: `bce` scores each answer with a sigmoid. `ce` (cross-entropy) and `kl` (its Kullback-Leibler form, which
            `train` gives vote shares) score with a softmax.
        mix, has_grounder, probe_shape, probe_frequencies, probe_floor: Those of a stored ensemble; see ensemble.py.
        whole_by_box: Take the region with the largest box for the whole picture, even if `whole_region` is given.
        familiar_shapes: The sizes of the `Ellipsoids` that describe the training pictures, and the questions.
        promise: The thresholds that held-out questions support at each precision, and a checksum of the weights.
    """

    vocab_size: int | None = 20572
    word_dim: int = 300
    visual_feat_dim: int = 2048
    pad_token_id: int = 0
    text_encoder_config: dict | None = None
    image_blocks_config: dict | None = None
    freeze_words: bool = False
    standardize_features: bool = False
    standardize_words: bool = False
    feature_noise: float | int = 0.0
    text_rows: bool = False
    answer_vectors: bool = False
    answer_prior: bool = False
    answer_mentions: bool = False
    mention_attention: bool = False
    output_scale: float | int = 1.0
    blind: bool = False
    loss: Literal["bce", "ce", "kl"] = "bce"
    mix: Literal["softmax", "sigmoid"] | None = None
    has_grounder: bool = False
    probe_shape: list | None = None
    probe_frequencies: int = 1024
    probe_floor: float | None = None
    whole_by_box: bool = False
    familiar_shapes: list | None = None
    promise: dict | None = None
    format_version: int = FORMAT_VERSION

    keys_to_ignore_at_inference = [
        "text_weights",
        "visual_weights",
        "text_attentions",
        "visual_attentions",
        "cross_attentions",
        "text_hidden_states",
        "visual_hidden_states",
        "hidden_states",
        "attentions",
    ]

    def __post_init__(self, **kwargs: object) -> None:
        if self.format_version > FORMAT_VERSION:
            raise ModelInputError(
                f"This model has format version {self.format_version}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade hf_mcan."
            )
        if self.text_encoder_config is not None:
            self.word_dim = self.text_encoder_config.get("hidden_size") or self.text_encoder_config["dim"]
        self.mention_attention &= self.answer_mentions
        if self.id2label is None:
            kwargs.setdefault("num_labels", 3129)
        if __name__.startswith("hf_mcan."):
            # `pipeline` would demand trust for a task listed here, although the package has registered it.
            kwargs.pop("custom_pipelines", None)
        super().__post_init__(**kwargs)
        self.label2id = {answer: index for index, answer in self.id2label.items()}

    @classmethod
    def from_dict(cls, config_dict: dict, **kwargs: Any) -> Self:
        if kwargs.get("id2label"):  # as JSON has them, the indices are text
            kwargs["id2label"] = {int(index): name for index, name in kwargs["id2label"].items()}
        return super().from_dict(config_dict, **kwargs)

    @property
    def parts(self) -> list[str]:
        """The names of the optional parts that this model runs."""
        is_used = {
            "text_encoder": self.text_encoder_config,
            "image_blocks": self.image_blocks_config,
            "answer_text": self.answer_vectors or self.answer_mentions or (self.answer_prior and not self.blind),
            "whole_image": self.reads_whole_image,
            "probe": self.probe_shape and not self.blind,
            "mix": self.mix,
        }
        return [name for name, value in is_used.items() if value]

    @property
    def learns_words(self) -> bool:
        """Whether the model has a word table of its own."""
        return self.vocab_size is not None and self.text_encoder_config is None

    @property
    def reads_whole_image(self) -> bool:
        return bool(self.answer_prior or self.answer_mentions or self.probe_shape) and not self.blind

    @property
    def attends_by_mentions(self) -> bool:
        return self.mention_attention and not self.blind

    @property
    def grounded_width(self) -> int:
        """Of `grounded_feats`: the answers, and then any state that the probe reads."""
        return self.num_labels + sum((self.probe_shape or [])[3:])

    @property
    def answers(self) -> list[str]:
        return list(map(self.id2label.__getitem__, range(self.num_labels)))

    def name_answers(self, names: Sequence[str]) -> None:
        self.id2label = dict(enumerate(names))
        self.label2id = {name: index for index, name in enumerate(names)}

    def validate_sizes(self) -> None:
        for name, value in vars(self).items():
            is_size = name.endswith(("_size", "_dim", "_heads", "_layers", "glimpses", "_factor", "_rank", "_tokens"))
            if is_size and isinstance(value, int) and value < 1:
                raise ValueError(f"{name} must be at least 1, not {value}.")
            if name.endswith("dropout") and not 0 <= value < 1:
                raise ValueError(f"{name} must be at least 0 and below 1, not {value}.")
        sizes = vars(self)
        if sizes.get("hidden_size", 0) % sizes.get("num_attention_heads", 1):
            raise ValueError(f"{self.num_attention_heads} heads do not divide hidden_size {self.hidden_size}.")

    def to_dict(self) -> dict[str, Any]:
        """Also name the code that `save_pretrained` copies, so that the folder loads without this package."""
        settings = super().to_dict()
        package, _, module = type(self).__module__.rpartition(".")
        if package == __package__:
            modeling = WITH_PARTS if self.parts else module.replace("configuration", "modeling")
            family = type(self).__name__.removesuffix("Config")
            settings["auto_map"] = {
                "AutoConfig": f"{module}.{type(self).__name__}",
                "AutoModel": f"{modeling}.{family}Model",
                "AutoModelForVisualQuestionAnswering": f"{modeling}.{family}ForVisualQuestionAnswering",
            }
            settings["custom_pipelines"] = {
                TASK: {"impl": f"pipeline.{VQAPipeline.__name__}", "pt": ["AutoModelForVisualQuestionAnswering"]}
            }
        return settings

    @classmethod
    def register_for_auto_class(cls, auto_class: str = "AutoConfig") -> None:
        """`transformers` calls this when it loads a checkpoint's own code, which then needs the task names too."""
        register_tasks()
