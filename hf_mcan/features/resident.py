"""The training pictures' features, held on a GPU so that no batch has to carry them there."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..processing.regions import Regions
from .joining import Questions, thinned

SHARE_OF_MEMORY = 0.25  # of what is free; joining the parts takes twice as much for a moment
MOST_ROWS = 2**24  # fp32 holds every whole number up to this
SAMPLED_PICTURES = 100
PICTURES_IN_A_PART = 256


def free_memory(device: torch.device) -> int:
    """In bytes. Only a GPU has memory of its own."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0


@dataclass
class ResidentFeatures:
    """
    Args:
        table: Every region's features, after a row of zeros for padding.
        regions: The pictures' regions, each with its row's number as its only feature. They are collated as any are.
    """

    table: Tensor
    regions: Mapping[str, Regions]

    @classmethod
    def of(cls, questions: Questions, device: torch.device) -> Self | None:
        """None if they would not fit."""
        room = SHARE_OF_MEMORY * free_memory(device)
        if not room:
            return None
        keys = list(dict.fromkeys(questions.columns["image_id"]))
        sample = [questions.regions[key].features for key in thinned(keys, SAMPLED_PICTURES)]
        if len(keys) * np.mean([one.nbytes for one in sample]) > room:
            return None
        parts = [torch.tensor(np.zeros((1, sample[0].shape[1]), sample[0].dtype), device=device)]
        numbered = {}
        rows = 1
        for start in range(0, len(keys), PICTURES_IN_A_PART):
            found = {key: questions.regions[key] for key in keys[start : start + PICTURES_IN_A_PART]}
            if any(one.features.shape[1] != parts[0].shape[1] for one in found.values()):
                return None  # the collator will name the fault
            parts.append(torch.from_numpy(np.concatenate([one.features for one in found.values()])).to(device))
            for key, one in found.items():
                numbered[key] = replace(one, features=np.arange(rows, rows + len(one.features))[:, None])
                rows += len(one.features)
        return cls(torch.cat(parts), numbered) if rows <= MOST_ROWS else None

    def filled(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """A batch of `regions`, on the device, with the features in place of their numbers."""
        return batch | {"visual_feats": self.table[batch["visual_feats"][..., 0].long()]}
