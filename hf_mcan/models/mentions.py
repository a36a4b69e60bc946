"""Which answers a question mentions: "Is it red or blue?" offers two, and "Is there a dog?" asks about one."""

from functools import reduce

import torch
from torch import Tensor, nn

from .layers import ZeroLinear, with_rows

MOST_TOKENS = 4  # a longer answer is never taken as mentioned
NO_TOKEN = -1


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
        words = input_ids.long().masked_fill(attention_mask == 0, self.vocab_size).T
        held = words.new_zeros(self.vocab_size + 2, words.shape[1], dtype=torch.bool)
        held = held.scatter(0, words, torch.ones_like(words, dtype=torch.bool))
        return reduce(torch.logical_and, (held[tokens] for tokens in table.unbind(1))).T.to(self.rarity.dtype)


def token_table(answers: list[list[int]]) -> Tensor:
    """(answers, MOST_TOKENS), in which a short answer's tokens repeat."""
    usable = (ids if 0 < len(ids) <= MOST_TOKENS else [NO_TOKEN] for ids in answers)
    return torch.tensor([(ids * MOST_TOKENS)[:MOST_TOKENS] for ids in usable])
