"""What a teacher is asked when a model is distilled: varied pictures, each with questions that suit it."""

import math
import random
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence

import numpy as np
from PIL import Image, ImageOps

from ..models.answers import label_key

QUESTIONS_PER_PICTURE = 24
AT_RANDOM = 4  # of those; the others are the picture's own, and then those of pictures like it
WITHOUT_QUESTION_MARK = 0.25
LONGEST_ANSWER = 4  # words
CROPPED = 0.3  # these two are shares of the pictures
GREY = 0.08


class QuestionPool:
    """Questions with answers, grouped by the picture that they were written for. Those pictures are not needed."""

    def __init__(self, pictures: Sequence[str], questions: Sequence[str], answers: Sequence[str]) -> None:
        self.answers = answers
        self.all_questions = questions
        self.answered: dict[str, list[tuple[str, str]]] = defaultdict(list)
        self.words: dict[str, set[str]] = defaultdict(set)
        for picture, question, answer in zip(pictures, questions, answers, strict=True):
            self.answered[picture].append((question, answer))
            self.words[picture].update(re.findall(r"\w+", f"{question} {answer}".lower()))
        self.pictures = list(self.answered)

        places = defaultdict(list)
        for place, picture in enumerate(self.pictures):
            for word in self.words[picture]:
                places[word].append(place)
        self.places = {word: np.array(found) for word, found in places.items()}
        self.weights = {word: math.log(len(self.pictures) / len(found)) ** 2 for word, found in places.items()}
        self.lengths = np.sqrt(self._overlap(self.weights)) + 1

    def _overlap(self, words: Iterable[str]) -> np.ndarray:
        """For each picture, the summed weights of those of the words that it has. Rare words weigh most."""
        totals = np.zeros(len(self.pictures))
        for word in sorted(words):
            totals[self.places[word]] += self.weights[word]
        return totals

    def _likeness(self, picture: str) -> np.ndarray:
        return self._overlap(self.words[picture]) / self.lengths

    def lent_to(self, pictures: Container[str], count: int) -> Iterator[tuple[str, str, str]]:
        """Each question and its answer, with each of the `count` other pictures among those that are most like its own.

        Many are wrong there, but they show what people ask of such a picture, and what the answer tends to be.
        """
        places = np.array([place for place, one in enumerate(self.pictures) if one in pictures], int)
        for picture, answered in self.answered.items() if count else ():
            nearest = places[np.argsort(-self._likeness(picture)[places], kind="stable")[: count + 1]]
            others = [self.pictures[place] for place in nearest if self.pictures[place] != picture]
            yield from ((other, question, answer) for other in others[:count] for question, answer in answered)

    def questions_for(self, picture: str, count: int = QUESTIONS_PER_PICTURE) -> list[str]:
        """The same at every call. A picture that the pool does not know gets random ones."""
        draw = random.Random(picture)
        suited = []
        if picture in self.answered:
            for place in np.argsort(-self._likeness(picture), kind="stable")[:count]:
                suited += [question for question, _ in self.answered[self.pictures[place]]]
        chosen = list(dict.fromkeys(suited))[: max(count - AT_RANDOM, 0)]
        chosen += draw.choices(self.all_questions, k=count - len(chosen))
        varied = [text.rstrip("? ") if draw.random() < WITHOUT_QUESTION_MARK else text for text in chosen]
        return list(dict.fromkeys(varied))

    def answers_beside(self, listed: Sequence[str], most: int) -> list[str]:
        """The pool's commonest short answers that are not listed."""
        known = set(map(label_key, listed))
        counts = Counter(map(label_key, self.answers))
        short = [one for one, _ in counts.most_common() if 0 < len(one.split()) <= LONGEST_ANSWER]
        return [one for one in short if one not in known][:most]


def varied(picture: Image.Image, seed: str) -> Image.Image:
    """Some pictures are cropped or made grey, since users' pictures are not all framed as the pool's are."""
    draw = random.Random(f"view of {seed}")
    if draw.random() < CROPPED:
        width, height = (round(side * draw.uniform(0.5, 0.9)) for side in picture.size)
        left = draw.randint(0, picture.width - width)
        top = draw.randint(0, picture.height - height)
        picture = picture.crop((left, top, left + width, top + height))
    return ImageOps.grayscale(picture).convert("RGB") if draw.random() < GREY else picture
