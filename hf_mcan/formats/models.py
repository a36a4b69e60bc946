"""Stored models, upgraded as they are loaded."""

from pathlib import Path

from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.utils import cached_file

from ..models.answer_head import VQAForAnswering
from ..models.configuration_vqa import FORMAT_VERSION
from ..models.ensemble import NO_CAP, Mix, drop_probe
from ..processing.processor import MCANProcessor
from ..support.runtime import logger

# Format 1 had these fields in its config, and weights under this name.
OLD_FIELDS = {"logit_scale": 1.0, "logit_shift": 0.0, "logit_knee": None, "grounded_dim": None, "grounder_share": 0.0}
OLD_PRIOR = "grounded_prior."
UNUSED_WEIGHTS = [f"^{OLD_PRIOR}"]
HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder")


def upgrade_model(model: VQAForAnswering, source: str | Path | None, keywords: dict, has_new_head: bool) -> None:
    """In place, for a model that `from_pretrained` has just loaded with these keywords."""
    if model.config.format_version == 1:
        model.config.whole_by_box = True
        _make_mix(model, source, keywords, has_new_head)
    model.config.format_version = FORMAT_VERSION


def _make_mix(model: VQAForAnswering, source: str | Path | None, keywords: dict, has_new_head: bool) -> None:
    """Format 1 had its calibration in the config, and a grounder as a prior inside the network. Both become a `Mix`."""
    config: PreTrainedConfig = model.config
    scale, shift, cap, width, share = (config.__dict__.pop(name, usual) for name, usual in OLD_FIELDS.items())
    has_grounder = bool(width) and not config.blind
    if model is model.base_model or has_new_head or ((scale, shift, cap) == (1, 0, None) and not has_grounder):
        return
    prior = {}
    mix = Mix(config.num_labels)
    mix.network_weights *= scale * (1 - share)
    mix.bias += shift
    mix.softcap.fill_(NO_CAP if cap is None else cap)
    if has_grounder:
        hub = {name: keywords[name] for name in HUB_OPTIONS if name in keywords}
        with safe_open(cached_file(source, "model.safetensors", **hub), "pt") as file:
            prior = {name: file.get_tensor(name) for name in file.keys() if name.startswith(OLD_PRIOR)}  # noqa: SIM118
        weight = prior[OLD_PRIOR + "trust"].float()
        usual = prior[OLD_PRIOR + "usual"].float()
        mix.grounder_weight += scale * ((1 - share) * weight[0] + share)
        mix.bias -= scale * (1 - share) * weight * usual
    mix.new_weight = mix.network_weights.median()
    mix.new_bias = mix.bias.median()
    config.mix = "sigmoid"
    config.has_grounder = has_grounder
    model.mix = mix.to(model.device).eval()
    model.replaced_by_mix = prior


def weights_as_stored(model: VQAForAnswering) -> dict[str, Tensor]:
    """The state dict without its upgrade, so that an upgraded model keeps the digest that its records name."""
    weights = model.state_dict()
    replaced = getattr(model, "replaced_by_mix", None)
    if replaced is None:
        return weights
    return {name: value for name, value in weights.items() if not name.startswith("mix.")} | replaced


def leave_out_probe(model: VQAForAnswering, processor: MCANProcessor | None) -> None:
    """Remove the probe of an ensemble of format 5, in place, before the model is handed on."""
    if model.probe is None:
        return
    drop_probe(model, processor)
    logger.warning(
        "This model's probe would give away its training rows, so it is left out, and the answers and scores differ "
        "from the saved model's. Train the model again to get one that is handed on whole."
    )
