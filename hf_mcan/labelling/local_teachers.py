"""Teachers that run on this machine. Each encodes a picture once for all its questions."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import BatchFeature, Cache

from ..answering.predictor import Predictor
from ..models.pipeline import VQAPipeline
from ..processing.chat import ChatNetwork, templated
from ..processing.encoder import has_quick_bf16
from ..processing.grounder import Grounder
from ..processing.question_encoder import BATCH_SIZE
from .teacher import (
    MOST_TOKENS,
    THOUGHT,
    THOUGHT_END,
    Answers,
    Asked,
    Teacher,
    best_of,
    chat_prompt,
    read_reply,
)

LONGEST_ANSWER = 12  # tokens
LONGEST_REPLY = 64  # tokens of a chat model's, after any thoughts
CANDIDATES = 6  # more than are kept, since several may be spellings of one answer
UNLIKELY = 0.05


class OwnTeacher(Teacher):
    def __init__(self, name: str, device: torch.device) -> None:
        predictor = Predictor.load(name, device)
        self.vqa = VQAPipeline(model=predictor.model, processor=predictor.processor, device=device)

    def answer(self, picture: Image.Image, asked: Sequence[Asked]) -> list[Answers]:
        ranked = self.vqa([{"image": picture} | one._asdict() for one in asked], top_k=CANDIDATES)
        scores = ({one["answer"]: one["score"] for one in answers} for answers in ranked)
        return [best_of(own, one.choices) for own, one in zip(scores, asked, strict=True)]


class BlipTeacher(Teacher):
    """An answer's score is the probability of all its tokens."""

    def __init__(self, name: str, device: torch.device) -> None:
        self.grounder = Grounder.from_name(name).in_half(True).to(device)
        self.blip = self.grounder.network

    @torch.inference_mode()
    def answer(self, picture: Image.Image, asked: Sequence[Asked]) -> list[Answers]:
        image = self.grounder.encode_images([self.grounder.resize(picture)])
        states = self.grounder.encode_questions(image, [one.question for one in asked])
        found: dict[int, dict[str, float]] = {row: {} for row in range(len(asked))}
        free = [row for row, one in enumerate(asked) if not one.choices]
        for start in range(0, len(free), BATCH_SIZE):
            found |= self._written(states, free[start : start + BATCH_SIZE])
        for row, one in enumerate(asked):
            if one.choices:
                scores = torch.from_numpy(self.grounder.score([states[row]], one.choices)[0]).softmax(0)
                found[row] = dict(zip(one.choices, scores.tolist(), strict=True))
        return [best_of(found[row], one.choices) for row, one in enumerate(asked)]

    def _written(self, states: list[np.ndarray], rows: list[int]) -> dict[int, dict[str, float]]:
        """Follow each question's likely first tokens greedily."""
        found: dict[int, dict[str, float]] = {row: {} for row in rows}
        paths: list[tuple[int, list[int], float]] = [(row, [], 1.0) for row in rows]
        while paths:
            context = self.grounder.padded([states[path[0]] for path in paths])
            tokens = context[1].new_tensor([[self.blip.start, *path[1]] for path in paths])
            length = tokens.shape[1]
            causal = tokens.new_ones(1, length, length).tril()
            following = self.blip.decoder(*context)(tokens, causal[:, -1].cumsum(1) - 1, causal)[:, -1]
            best = following.exp().topk(CANDIDATES if length == 1 else 1)
            longer = []
            for (row, ids, score), chances, nexts in zip(
                paths, best.values.tolist(), best.indices.tolist(), strict=True
            ):
                for chance, token in zip(chances, nexts, strict=True):
                    if token == self.blip.end or len(ids) == LONGEST_ANSWER:
                        text = self.blip.tokenizer.decode(ids, skip_special_tokens=True)
                        found[row][text] = found[row].get(text, 0) + score * chance
                    elif chance > UNLIKELY or token == nexts[0]:
                        longer.append((row, [*ids, token], score * chance))
            paths = longer
        return {row: {text: score for text, score in own.items() if text} for row, own in found.items()}


class ChatTeacher(Teacher):
    """An image-text-to-text model. The picture's part of the prompt is computed once, and its cache reused."""

    def __init__(self, name: str, device: torch.device) -> None:
        dtype = torch.bfloat16 if has_quick_bf16(device) else torch.float32
        self.network = ChatNetwork(name, dtype).to(device).eval()
        self.model = self.network.model
        self.tokenizer = self.network.processor.tokenizer
        ends = self.model.generation_config.eos_token_id
        self.ends = {self.tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}

    def _inputs(self, picture: Image.Image, text: str) -> BatchFeature:
        for token in self.tokenizer.get_added_vocab():  # in a question, a control token is only text
            text = text.replace(token, token.strip("<>|")) if token.startswith("<") else text
        return self.network.inputs(picture, templated(self.network.processor, text))

    @torch.inference_mode()
    def answer(self, picture: Image.Image, asked: Sequence[Asked]) -> list[Answers]:
        first = self._inputs(picture, "0")
        prompts = [self._inputs(picture, chat_prompt(one)).input_ids[0].tolist() for one in asked]
        places = zip(first.input_ids[0].tolist(), *(ids[:-1] for ids in prompts), strict=False)
        shared = next(place for place, ids in enumerate([*places, (0, 1)]) if len(set(ids)) > 1)
        start = {
            name: value[:, :shared] if value.shape == first.input_ids.shape else value for name, value in first.items()
        }
        seen = self.model(**start, use_cache=True)[self.network.cache_name]
        answers = []
        for one, ids in zip(asked, prompts, strict=True):
            cache = copy.deepcopy(seen)
            scores = self._step(ids[shared:], cache)[-1]
            # The template may open a thought, or the model may, with a mark of one or more tokens.
            tail = self.tokenizer.decode(ids[-6:])
            is_thinking = bool(THOUGHT.search(tail)) and not THOUGHT_END.search(tail)
            may_think = is_thinking or self.tokenizer.decode(scores.argmax()).lstrip().startswith(("<", "◁", "[THINK"))
            if one.choices and not may_think:
                answers.append(best_of(self._ranked(scores, cache, one.choices), one.choices))
            else:
                answers.append(self._written(scores, cache, one.choices, is_thinking))
        return answers

    def _step(self, ids: list[int], cache: Cache) -> Tensor:
        """The log-probabilities after each token."""
        input_ids = torch.tensor([ids], device=self.model.device)
        return self.model(input_ids=input_ids, **self.network.after(cache)).logits[0].float().log_softmax(-1)

    def _written(self, scores: Tensor, cache: Cache, choices: Sequence[str] | None, is_thinking: bool) -> Answers:
        """Decode greedily. A reply that does not end is no answer."""
        ids: list[int] = []
        total = 0.0
        while (token := int(scores.argmax())) not in self.ends:
            ids = [*ids, token]
            total = total + float(scores[token])
            tail = self.tokenizer.decode(ids[-6:])
            is_thinking |= bool(THOUGHT.search(tail))
            if is_thinking and THOUGHT_END.search(tail):
                ids = []
                total = 0.0
                is_thinking = False
            if len(ids) > (MOST_TOKENS if is_thinking else LONGEST_REPLY):
                return {}
            scores = self._step([token], cache)[-1]
        return {} if is_thinking else read_reply(self.tokenizer.decode(ids, skip_special_tokens=True), choices, total)

    def _ranked(self, scores: Tensor, cache: Cache, choices: Sequence[str]) -> dict[str, float]:
        def likelihood(text: str) -> Tensor:
            first, *rest = ids = self.tokenizer(text, add_special_tokens=False).input_ids
            later = self._step(ids[:-1], copy.deepcopy(cache))[range(len(rest)), rest].sum() if rest else 0
            return scores[first] + later

        # A reply may begin with a space and a capital.
        spellings = [
            {f"{space}{text}" for space in ("", " ") for text in (one, one[0].upper() + one[1:])} for one in choices
        ]
        totals = torch.stack(
            [torch.stack([likelihood(text) for text in sorted(own)]).logsumexp(0) for own in spellings]
        )
        return dict(zip(choices, totals.softmax(0).tolist(), strict=True))
