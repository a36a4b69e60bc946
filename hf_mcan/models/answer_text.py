"""What the answers' own text says about them. It needs image and text vectors from one space, as SigLIP's are."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor, nn

from .answers import AnswerRows
from .configuration_vqa import NEED_TEXT_TOWER, VQAConfig
from .layers import ModelInputError, ZeroLinear, masked_softmax, register_part, unit_length, with_rows
from .modeling_vqa import VQAModel

MOST_TOKENS = 4  # a longer answer is never taken as mentioned
NO_TOKEN = -1

MOST_WORDS = 2**16  # of a question encoder whose vocabulary the model does not hold; any more share those places
MIN_SPREAD = 0.01
GATE_RATE = 0.3  # keeps the gate, which has a value for each feature, from learning faster than the rest
SHARPNESS = 2  # of the attention, as a multiple of the standardised match


class Mentions(nn.Module):
    """A question mentions an answer if it holds all of that answer's tokens.

    `gate` says, from the fused vector, how much a mention adds to an answer's logit. `rarity` weighs the mentions
    against each other, so that "dog" counts for more than "a".
    """

    tokens: Tensor
    rarity: Tensor

    def __init__(self, fused_size: int, answers: int, vocab_size: int) -> None:
        super().__init__()
        self.vocab_size = vocab_size
        self.gate = ZeroLinear(fused_size, 1, bias=False)
        self.register_buffer("tokens", torch.empty(answers, MOST_TOKENS, dtype=torch.long))
        self.register_buffer("rarity", torch.empty(answers))

    def reset_parameters(self) -> None:
        nn.init.constant_(self.tokens, NO_TOKEN)
        nn.init.ones_(self.rarity)

    def set_answers(self, answers: list[list[int]], input_ids: Tensor, attention_mask: Tensor) -> None:
        """Take the answers' token ids, and count their mentions in a sample of questions."""
        self.tokens.copy_(token_table(answers))
        counts = self.find(input_ids, attention_mask).sum(0)
        self.rarity.copy_(((len(input_ids) + 1) / (counts + 1)).log())

    def add_answers(self, tokens: Tensor) -> None:
        self.tokens = torch.cat([self.tokens, tokens])
        # A new answer has no say in what a question is about, which would move the old answers' logits.
        self.rarity = with_rows(self.rarity, self.rarity.new_zeros(()), len(tokens))

    def find(self, input_ids: Tensor, attention_mask: Tensor, extra: Tensor | None = None) -> Tensor:
        """(batch, answers), with 1 for a mention. `extra` has the tokens of further answers."""
        table = self.tokens if extra is None else torch.cat([self.tokens, extra])
        # Padding is written to one spare row, and NO_TOKEN reads the last, which stays empty.
        table = torch.where(table == NO_TOKEN, table, table % self.vocab_size)
        words = (input_ids.long() % self.vocab_size).masked_fill(attention_mask == 0, self.vocab_size).T
        held = words.new_zeros(self.vocab_size + 2, words.shape[1], dtype=torch.bool)
        held = held.scatter(0, words, torch.ones_like(words, dtype=torch.bool))
        return reduce(torch.logical_and, (held[tokens] for tokens in table.unbind(1))).T.to(self.rarity.dtype)


def token_table(answers: list[list[int]]) -> Tensor:
    """(answers, MOST_TOKENS), in which a short answer's tokens repeat."""
    usable = (ids if 0 < len(ids) <= MOST_TOKENS else [NO_TOKEN] for ids in answers)
    return torch.tensor([(ids * MOST_TOKENS)[:MOST_TOKENS] for ids in usable])


class MentionAttention(nn.Module):
    """Attends to the regions that match what a question mentions, and gives how they differ from the others.

    A few thousand questions cannot teach a network which region "dog" means. The encoder's text space knows already.
    """

    to_text: Tensor

    def __init__(self, width: int, fused_size: int) -> None:
        super().__init__()
        self.gate = ZeroLinear(fused_size, 1, bias=False)
        self.feature_gate = ZeroLinear(fused_size, width, bias=False)
        self.register_buffer("to_text", torch.empty(width, width))

    def reset_parameters(self) -> None:
        nn.init.eye_(self.to_text)

    def set_projection(self, to_text: Tensor, answers: Tensor, images: Sequence[Tensor]) -> None:
        """Scale it to standardise the matches of the answers' vectors with some images' (regions, width)."""
        matches = torch.cat([one - one.mean(0) for one in images]) @ (to_text @ answers.T)
        self.to_text.copy_(to_text / matches.std(correction=0).clamp(min=MIN_SPREAD))

    def forward(self, fused: Tensor, subject: Tensor, regions: Tensor) -> Tensor:
        regions, is_real = regions.to(self.to_text.dtype), (regions != 0).any(2)
        matches = (regions * (subject @ self.to_text.T)[:, None]).sum(2)  # (batch, regions)
        weights = masked_softmax(SHARPNESS * matches, is_real) - masked_softmax(torch.zeros_like(matches), is_real)
        attended = (weights[..., None] * regions).sum(1) @ self.to_text
        return (1 + self.gate(fused) + GATE_RATE * self.feature_gate(fused)) * attended


class AnswerText(nn.Module):
    """Adds to each logit the match of that answer's text vector with a query, which has up to four parts.

    Through a projection of the fused vector, like answers learn from each other. The prior is the whole image's vector,
    gated by the fused one: it can favour an answer that training hardly saw. The third is a learnt direction, in
    practice from "no" to "yes", times how well the image matches the answers that the question mentions. The fourth
    is `MentionAttention`'s.
    """

    vectors: Tensor
    text_centre: Tensor
    image_centre: Tensor
    spread: Tensor

    def __init__(self, config: VQAConfig, fused_size: int) -> None:
        super().__init__()
        width = config.visual_feat_dim
        answers = config.num_labels
        prior = config.answer_prior and not config.blind
        verdict = config.answer_mentions and not config.blind
        self.projection = ZeroLinear(fused_size, width, bias=False) if config.answer_vectors else None
        self.gate = ZeroLinear(fused_size, 1, bias=False) if prior else None
        if prior:
            self.feature_gate = ZeroLinear(fused_size, width, bias=False)
        self.mentions = (
            Mentions(fused_size, answers, config.vocab_size or MOST_WORDS) if config.answer_mentions else None
        )
        self.verdict = ZeroLinear(1, width, bias=False) if verdict else None
        self.attention = MentionAttention(width, fused_size) if config.attends_by_mentions else None
        self.register_buffer("vectors", torch.empty(answers, width))
        self.register_buffer("text_centre", torch.empty(width))
        self.register_buffer("image_centre", torch.empty(width))
        self.register_buffer("spread", torch.empty(()))
        self.has_vectors = False  # looked up once, since a GPU would wait for the answer

    def reset_parameters(self) -> None:
        for buffer in (self.vectors, self.text_centre, self.image_centre):
            nn.init.zeros_(buffer)
        nn.init.ones_(self.spread)

    def set_vectors(self, answers: Tensor, images: Tensor) -> None:
        """Take the answers' text vectors, and standardise their matches over a sample of whole-image vectors."""
        images = unit_length(images.float())
        self.text_centre.copy_(answers.mean(0))
        self.vectors.copy_(self.centred(answers))
        self.image_centre.copy_(images.mean(0))
        self.spread.copy_(((images - self.image_centre) @ self.vectors.T).std(correction=0).clamp(min=MIN_SPREAD))

    def centred(self, answers: Tensor) -> Tensor:
        return unit_length(answers - self.text_centre)

    def placed(self, vectors: Tensor | None, count: int) -> Tensor:
        """New answers' vectors, centred and scaled as the known ones are. Without any, they match nothing."""
        if vectors is None:
            return self.vectors.new_zeros(count, self.vectors.shape[1])
        return self.centred(vectors.to(self.vectors)) * self.vectors.norm(dim=1).max()

    def tokens_of(self, answers: list[list[int]]) -> Tensor:
        """New answers' token ids, as `Mentions` holds them."""
        return token_table(answers).to(self.vectors.device)

    def add_answers(self, rows: AnswerRows) -> None:
        assert rows.vectors is not None and rows.tokens is not None
        self.vectors = torch.cat([self.vectors, rows.vectors])
        if self.mentions is not None:
            self.mentions.add_answers(rows.tokens)

    def rescale(self, scale: float) -> None:
        self.vectors *= scale
        if self.mentions is not None:
            self.mentions.gate.weight.mul_(scale)

    def forward(
        self,
        fused: Tensor,
        input_ids: Tensor,
        attention_mask: Tensor,
        whole_image: Tensor | None,
        cells: Tensor | None,
        extra: AnswerRows | None = None,
    ) -> Tensor:
        if self.training and not (self.has_vectors or torch.compiler.is_compiling()):
            if not self.text_centre.any():
                raise ModelInputError(
                    f"{', '.join(NEED_TEXT_TOWER)} need the answers' text vectors, and this model has none. Build it "
                    "with `hf_mcan.prepare`, or turn them off."
                )
            self.has_vectors = True
        vectors = self.vectors if extra is None or extra.vectors is None else torch.cat([self.vectors, extra.vectors])
        query = fused.new_zeros(1, self.vectors.shape[1]) if self.projection is None else self.projection(fused)
        if whole_image is not None:
            image = (unit_length(whole_image.to(self.spread.dtype)) - self.image_centre) / self.spread
            image = image * (whole_image != 0).any(1, keepdim=True)
        if self.gate is not None:
            query = query + (1 + self.gate(fused) + GATE_RATE * self.feature_gate(fused)) * image
        if self.mentions is None:
            return query @ vectors.T
        mentioned = self.mentions.find(input_ids, attention_mask, extra.tokens if extra else None)  # (batch, answers)
        if self.verdict is not None:
            subject = unit_length(mentioned[:, : self.vectors.shape[0]] * self.mentions.rarity @ self.vectors)
            query = query + self.verdict((subject * image).sum(-1, keepdim=True))
        if self.attention is not None:
            query = query + self.attention(fused, subject, cells)
        return query @ vectors.T + self.mentions.gate(fused) * mentioned


def whole_image_of(features: Tensor, real: Tensor, boxes: Tensor | None, row: Tensor | None) -> Tensor:
    """(images, width): the region at `row`, or else the one with the largest box. It is zero with no regions."""
    if features.shape[1] == 0:
        return features.new_zeros(features.shape[0], features.shape[2])
    if row is None:
        if boxes is None:
            raise ModelInputError("This model reads the whole picture's region. Pass `whole_region` or `visual_pos`.")
        area = (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])
        row = area.to(real.device).masked_fill(~real, -1).argmax(1)
    return features[torch.arange(features.shape[0], device=features.device), row.long()] * real.any(1, keepdim=True)


def cells_of(features: Tensor, real: Tensor, whole_image: Tensor) -> Tensor:
    """The regions, with zeros for padding and for the whole picture."""
    return torch.where((real & (features != whole_image[:, None]).any(2))[..., None], features, 0)


def image_parts(
    trunk: VQAModel,
    features: Tensor,
    mask: Tensor | None,
    boxes: Tensor | None,
    whole_region: Tensor | None,
    image_index: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """Each question's whole picture and, if the model attends to them by mentions, its other regions."""
    config = trunk.config
    if trunk.image_blocks is not None:  # they give a grid, and then the whole picture
        mask = None
        boxes = trunk.image_blocks.boxes.expand(features.shape[0], -1, -1)
        whole_region = torch.full(features.shape[:1], features.shape[1] - 1, device=features.device)
    real = torch.ones_like(features[..., 0], dtype=torch.bool) if mask is None else mask.to(features.device).bool()
    whole = whole_image_of(features, real, boxes, None if config.whole_by_box else whole_region)
    cells = cells_of(features, real, whole) if config.attends_by_mentions else None
    if image_index is None:
        return whole, cells
    return whole[image_index], None if cells is None else cells[image_index]


register_part("answer_text", AnswerText)
register_part("whole_image", image_parts)
