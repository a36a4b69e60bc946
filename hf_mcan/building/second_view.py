"""A pretrained model under another image encoder, whose regions are a second view beside the question encoder's."""

import copy

from ..features.joining import Questions
from ..models.answer_head import VQAForAnswering
from .from_random_weights import sample_regions, standardize

TOKEN_ROWS = 2048
READ_REGIONS = ("model.standardizer.", "model.visual_proj.weight", "model.bilinear.")


def with_second_view(start: VQAForAnswering, training: Questions) -> VQAForAnswering:
    """At first it answers from its words alone, as the start would if every region were the mean one."""
    sample = sample_regions(training)
    config = copy.deepcopy(start.config)
    config.visual_feat_dim = sample[0].features.shape[1]
    config.bilinear_tokens = TOKEN_ROWS
    config.name_or_path = ""  # the start could not be the base of its adapters

    model = type(start)(config)
    kept = {name: weight for name, weight in start.state_dict().items() if not name.startswith(READ_REGIONS)}
    model.load_state_dict(kept, strict=False)
    model.model.visual_proj.weight.data.zero_()
    standardize(model, sample)
    return model
