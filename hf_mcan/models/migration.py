"""A model of format 1 becomes one of today's as it is loaded. The rest of the code knows one format."""

from typing import Any

from safetensors import safe_open
from transformers.utils import cached_file

from .ensemble import NO_CAP, Mix

OLD_FIELDS = {"logit_scale": 1.0, "logit_shift": 0.0, "logit_knee": None, "grounded_dim": None, "grounder_share": 0.0}
OLD_PRIOR = "grounded_prior."
HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "subfolder")


def migrate(model: Any, source: Any, options: dict[str, Any], has_new_head: bool) -> None:
    """Format 1 had its calibration in the config, and a grounder as a prior inside the network. Both become a `Mix`."""
    config = model.config
    scale, shift, cap, width, share = (vars(config).pop(name, usual) for name, usual in OLD_FIELDS.items())
    has_grounder = bool(width) and not config.blind
    if model is model.base_model or has_new_head or ((scale, shift, cap) == (1, 0, None) and not has_grounder):
        return
    prior, mix = {}, Mix(config.num_labels)
    mix.network_weights *= scale * (1 - share)
    mix.bias += shift
    mix.softcap.fill_(NO_CAP if cap is None else cap)
    if has_grounder:
        hub = {name: options[name] for name in HUB_OPTIONS if name in options}
        with safe_open(cached_file(source, "model.safetensors", **hub), "pt") as file:
            prior = {name: file.get_tensor(name) for name in file.keys() if name.startswith(OLD_PRIOR)}  # noqa: SIM118
        weight, usual = (prior[OLD_PRIOR + name].float() for name in ("trust", "usual"))
        mix.grounder_weight += scale * ((1 - share) * weight[0] + share)
        mix.bias -= scale * (1 - share) * weight * usual
    mix.new_weight, mix.new_bias = mix.network_weights.median(), mix.bias.median()
    config.mix, config.has_grounder = "sigmoid", has_grounder
    model.mix, model.replaced_by_mix = mix.to(model.device).eval(), prior
