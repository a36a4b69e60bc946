"""After training: blend the weights with the start's (WiSE-FT, Wortsman et al. 2022), and calibrate the scores.

Both are chosen on held-out questions from a small grid, and both are then folded into the weights.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from ..answering.predictor import Output, Predictor
from ..building.model_init import Fit, Weights
from ..evaluation.summary import Outcome, references_of
from ..features.joining import Questions
from ..models.answer_head import VQAForAnswering
from ..models.answers import NOT_OFFERED, Choices, Offer
from ..questions.answer_list import AnswerList

FEWEST_TO_CHOOSE = 50  # held-out questions
BISECTIONS = 3
SCALES = 2 ** torch.linspace(-2, 2, 41)  # of the logits: 1 / temperature
SHIFTS = torch.linspace(-4, 4, 33)  # which only a sigmoid notices
# A normal prior keeps a handful of questions from making the scores extreme.
PRIOR = (SCALES.log()[:, None] / 0.4).square() / 2 + (SHIFTS / 1.5).square() / 2


@dataclass(frozen=True)
class Blend:
    """
    Args:
        share: Of the tuned weights. The rest are the start's.
        scale, shift: Each logit becomes `scale` times what it was, plus `shift`.
    """

    share: float = 1.0
    scale: float = 1.0
    shift: float = 0.0

    @torch.no_grad()
    def fold_into(self, model: VQAForAnswering, start: Weights | None) -> None:
        for name, weight in (start or {}).items():
            tuned = model.get_parameter(name)
            tuned = tuned[: len(weight)] if tuned.ndim else tuned  # answers may have been added since
            tuned.lerp_(weight.to(tuned), 1 - self.share)
        model.rescale(self.scale, self.shift)

    def applied_to(self, fit: Fit) -> Predictor:
        """A copy."""
        model = fit.predictor.model
        frozen = {id(model.model.words): model.model.words} if model.config.freeze_words else {}
        bare = copy.copy(model)
        for wrapper in ("forward", "_original_forward"):  # Accelerate's are bound to the original
            bare.__dict__.pop(wrapper, None)
        blended = copy.deepcopy(bare, frozen)
        self.fold_into(blended, fit.start)
        return replace(fit.predictor, model=blended)


class Evidence(NamedTuple):
    """What some held-out questions say of each share. Each tensor is a sum over the questions."""

    questions: int
    label_loss: Tensor  # (shares, scales): the Brier score, which follows accuracy better than the likelihood does
    calibration_loss: Tensor  # (shares, scales, shifts): how badly the best score says whether it is right

    @classmethod
    def of(cls, fits: Sequence[Predictor], questions: Questions) -> Self:
        """`fits` has the model at each share."""
        label_loss, calibration_loss = zip(*(_losses(fit, questions) for fit in fits), strict=True)
        return cls(len(questions), torch.stack(label_loss), torch.stack(calibration_loss))


def _losses(predictor: Predictor, questions: Questions) -> tuple[Tensor, Tensor]:
    names: list[str] = []

    def allowed_logits(offer: Offer, output: Output, choices: Choices) -> list[Tensor]:
        names[:] = offer.names
        logits = output["logits"].float().cpu()
        return list(logits.masked_fill(~offer.masks(choices), NOT_OFFERED) if any(choices) else logits)

    logits = torch.stack(predictor.map(questions, allowed_logits))
    is_allowed = logits > NOT_OFFERED / 2
    listed = AnswerList(names or predictor.model.config.answers)
    earns = torch.from_numpy(listed.dense_targets(references_of(questions)))[:, : logits.shape[1]] * is_allowed
    best = logits.max(1, keepdim=True)
    has_choices = torch.tensor([bool(own) for own in questions.choices])
    is_softmax = has_choices | (predictor.model.config.loss != "bce")

    label_loss = []
    calibration_loss = []
    for scale in SCALES:
        probabilities = (scale * logits).softmax(1)
        label_loss.append((probabilities - earns).square().sum())
        by_softmax = probabilities.gather(1, best.indices)
        by_sigmoid = (scale * best.values + SHIFTS).sigmoid()  # (questions, shifts)
        confidence = torch.where(is_softmax[:, None], by_softmax, by_sigmoid).clamp(1e-5, 1 - 1e-5)
        earned = earns.gather(1, best.indices).expand_as(confidence)
        calibration_loss.append(F.binary_cross_entropy(confidence, earned, reduction="none").sum(0))
    return torch.stack(label_loss), torch.stack(calibration_loss)


def best_blend(shares: Sequence[float], parts: Sequence[Evidence], share: float | None = None) -> Blend:
    """The share that predicts the held-out labels best, unless one is given, and then its calibration."""
    if not parts:
        return Blend(shares[-1] if share is None else share)
    label_loss = torch.stack([part.label_loss for part in parts]).sum(0)
    if share is None:
        share = shares[int(label_loss.amin(1).argmin())]
    place = int((torch.tensor(shares) - share).abs().argmin())
    loss = PRIOR + torch.stack([part.calibration_loss[place] for part in parts]).sum(0)
    scale, shift = divmod(int(loss.argmin()), len(SHIFTS))
    return Blend(share, float(SCALES[scale]), float(SHIFTS[shift]))


def least_share_that_learns(fit: Fit, training: Questions) -> float:
    """For corrections, of which too few can be held out: move from the start only as far as it takes to give them."""
    if len(fit.shares) == 1:
        return fit.shares[0]

    def earned(share: float) -> float:
        return float(Outcome.of(Blend(share).applied_to(fit), training).scores.sum())

    by_share = {share: earned(share) for share in fit.shares}
    enough = max(by_share, key=by_share.__getitem__)  # the first of the best
    best = by_share[enough]
    too_little = max((share for share in fit.shares if share < enough), default=enough)
    for _ in range(BISECTIONS if enough else 0):
        middle = round((too_little + enough) / 2, 3)
        if earned(middle) >= best:
            enough = middle
        else:
            too_little = middle
    return enough
