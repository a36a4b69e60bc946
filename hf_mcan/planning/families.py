"""The model families, by their `--model` names. One call here makes a family known everywhere."""

from dataclasses import dataclass, field

from transformers import AutoConfig, AutoModel, AutoModelForVisualQuestionAnswering, AutoProcessor

from ..models.answer_head import VQAForAnswering
from ..models.modeling_ban import BANForVisualQuestionAnswering
from ..models.modeling_butd import BUTDForVisualQuestionAnswering
from ..models.modeling_dcn import DCNForVisualQuestionAnswering
from ..models.modeling_hiecoatt import HieCoAttForVisualQuestionAnswering
from ..models.modeling_mcan import MCANForVisualQuestionAnswering
from ..models.modeling_mfb import MFBForVisualQuestionAnswering
from ..processing.processor import MCANProcessor
from ..support.errors import InputError
from .settings import Recipe


@dataclass(frozen=True)
class Family:
    """
    Args:
        sizes: The config fields that are widths, as multiples of one width that is chosen for the data.
        small_data: Other config fields for small data.
        variant: Config fields that make this name differ from the others of its class.
        paper: Its paper's recipe, or the name of one of ours.
        rate: Its learning rate on small data, as a multiple of the recipe's.
    """

    model_class: type[VQAForAnswering]
    sizes: dict[str, float]
    small_data: dict[str, object] = field(default_factory=dict)
    variant: dict[str, object] = field(default_factory=dict)
    paper: str | Recipe = "mcan-small"
    rate: float = 1

    def config_at(self, width: int) -> dict[str, object]:
        return {name: int(multiple * width) for name, multiple in self.sizes.items()} | self.small_data


FAMILIES: dict[str, Family] = {}


def register_family(name: str, family: Family) -> None:
    config_class = family.model_class.config_class
    for other, known in FAMILIES.items():
        is_alike = known.model_class.config_class.model_type == config_class.model_type
        if other != name and is_alike and known.model_class is not family.model_class:
            raise InputError(
                f"{name} needs a config with a model_type of its own, or its models would load as {other}."
            )
    FAMILIES[name] = family
    AutoConfig.register(config_class.model_type, config_class, exist_ok=True)
    AutoModel.register(config_class, family.model_class.base_class, exist_ok=True)
    AutoModelForVisualQuestionAnswering.register(config_class, family.model_class, exist_ok=True)
    AutoProcessor.register(config_class, MCANProcessor, exist_ok=True)


def family_of(model: VQAForAnswering) -> str:
    """The name that best fits a model."""
    names = [name for name, family in FAMILIES.items() if type(model) is family.model_class]
    return max(names, key=lambda name: FAMILIES[name].variant.items() <= model.config.to_dict().items())


register_family(
    "mcan",
    Family(
        MCANForVisualQuestionAnswering,
        sizes={"hidden_size": 1, "intermediate_size": 2, "pool_size": 1, "fused_size": 2},
        small_data={"num_hidden_layers": 1, "num_attention_heads": 4},
    ),
)
for _form, _scale in (("parallel", 16), ("alternating", 4)):
    register_family(
        f"hiecoatt-{_form}",
        Family(
            HieCoAttForVisualQuestionAnswering,
            sizes={"hidden_size": 1, "fused_size": 2},
            small_data={"dropout": 0.1, "output_scale": _scale},
            variant={"co_attention": _form},
            paper="hiecoatt",
        ),
    )
register_family(
    "ban",
    Family(
        BANForVisualQuestionAnswering,
        sizes={"hidden_size": 1, "fused_size": 2},
        small_data={"num_glimpses": 2, "rank_factor": 1, "dropout": 0.1, "classifier_dropout": 0.2},
        paper="ban",
    ),
)
register_family(
    "dcn",
    Family(
        DCNForVisualQuestionAnswering,
        sizes={"hidden_size": 1, "lstm_size": 0.5},
        small_data={"num_hidden_layers": 1, "dropout": 0.1, "region_scale": 11},
        paper="dcn",
    ),
)
for _name, _rate in (("mfb", 2), ("mfh", 1)):
    register_family(
        _name,
        Family(
            MFBForVisualQuestionAnswering,
            sizes={"hidden_size": 1, "pool_size": 1, "block_size": 1},
            small_data={"rank_factor": 3, "output_scale": 16},
            variant={"high_order": _name == "mfh"},
            paper=_name,
            rate=_rate,
        ),
    )
register_family(
    "butd",
    Family(
        BUTDForVisualQuestionAnswering,
        sizes={"hidden_size": 1, "fused_size": 2},
        small_data={"dropout": 0.1, "classifier_dropout": 0.2, "output_scale": 16},
        paper="butd",
    ),
)
