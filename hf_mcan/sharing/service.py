"""One model answering many callers: a picture is encoded once, and questions that wait are answered together."""

import queue
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from PIL import Image

from ..answering.explanation import Explanation
from ..answering.predictor import Predictor
from ..features.cache import digest_of
from ..models.abstention import Answers
from ..models.answers import checked
from ..models.pipeline import VQAPipeline
from ..processing.pictures import read_picture
from ..processing.processor import MAX_QUESTION_CHARACTERS, SURROGATE, Encoded
from ..support.errors import InputError
from ..support.servers import Refusal

REMEMBERED_PICTURES = 16
BATCH_SIZE = 16
MOST_WAITING = 64
MOST_CHOICES = 32
LONGEST_CHOICE = 1000
PREVIEW_SIZE = (1000, 1000)


@dataclass
class Job:
    content: bytes
    question: str
    top_k: int = 5
    choices: list[str] | None = None
    threshold: float | None = None
    precision: float | None = None
    explains: bool = False
    result: Future = field(default_factory=Future)

    def __post_init__(self) -> None:
        if not isinstance(self.question, str) or not 0 < len(self.question.strip()) <= MAX_QUESTION_CHARACTERS:
            raise InputError(f"Give a picture and a question of up to {MAX_QUESTION_CHARACTERS:,} characters.")
        if type(self.top_k) is not int or self.top_k < 1:
            raise InputError("top_k is a whole number from 1.")
        if not all(one is None or type(one) in (int, float) for one in (self.threshold, self.precision)):
            raise InputError("threshold and precision are numbers.")
        if not isinstance(self.choices, list | None) or len(self.choices or ()) > MOST_CHOICES:
            raise InputError(f"candidate_labels is a list of up to {MOST_CHOICES} texts.")
        if any(len(str(one)) > LONGEST_CHOICE for one in self.choices or ()):
            raise InputError(f"A candidate label is over the limit of {LONGEST_CHOICE:,} characters.")
        if any(map(SURROGATE.search, [self.question, *(checked(self.choices) or ())])):
            raise InputError("The text has half of a character, such as half an emoji.")


class Service:
    """One thread does all the work, so memory does not grow with the callers."""

    def __init__(self, predictor: Predictor) -> None:
        if predictor.processor.encoder is None:
            raise InputError(
                "This model was trained on ready-made regions and has no image encoder, so it cannot take pictures."
            )
        self.predictor = predictor
        self.least_side = predictor.processor.encoder.least_side
        self.vqa = VQAPipeline(model=predictor.model, processor=predictor.processor, device=predictor.model.device)
        self.seen: OrderedDict[str, tuple[Image.Image, Encoded]] = OrderedDict()
        self.waiting: queue.Queue[Job] = queue.Queue(MOST_WAITING)
        threading.Thread(target=self._work, daemon=True).start()

    def submit(self, job: Job) -> Future:
        """The result is a list of answers, or an `Explanation`."""
        try:
            self.waiting.put_nowait(job)
        except queue.Full:
            raise Refusal(f"{MOST_WAITING} requests are waiting already. Try again shortly.", 503) from None
        return job.result

    def _work(self) -> None:
        while True:
            jobs = [self.waiting.get()]
            while len(jobs) < BATCH_SIZE and not self.waiting.empty():
                jobs.append(self.waiting.get())
            jobs = [job for job in jobs if job.result.set_running_or_notify_cancel()]
            plain = [job for job in jobs if not job.explains]
            for limits in dict.fromkeys((job.threshold, job.precision) for job in plain):
                _settle([job for job in plain if (job.threshold, job.precision) == limits], self._answers)
            for job in (job for job in jobs if job.explains):
                _settle([job], self._explanation)

    def _look(self, jobs: list[Job]) -> list[tuple[Image.Image, Encoded]]:
        """Each job's preview and regions."""
        processor = self.predictor.processor
        processor.token_ids([job.question for job in jobs])  # it refuses a long one before its picture is encoded
        keys = [digest_of(job.content) for job in jobs]
        for key, job in zip(keys, jobs, strict=True):
            if key not in self.seen:
                picture = read_picture(job.content, least_side=self.least_side)
                [regions] = processor.to_regions([picture])
                picture.thumbnail(PREVIEW_SIZE)
                self.seen[key] = picture, regions
            self.seen.move_to_end(key)
        found = [self.seen[key] for key in keys]
        while len(self.seen) > REMEMBERED_PICTURES:
            self.seen.popitem(last=False)
        return found

    def _answers(self, jobs: list[Job]) -> list:
        pairs = zip(jobs, self._look(jobs), strict=True)
        asked = [{"image": regions, "question": job.question, "choices": job.choices} for job, (_, regions) in pairs]
        top_k = max(job.top_k for job in jobs)
        ranked = self.vqa(asked, top_k=top_k, threshold=jobs[0].threshold, precision=jobs[0].precision)
        return [Answers(own[: job.top_k], own.withheld) for job, own in zip(jobs, ranked, strict=True)]

    def _explanation(self, jobs: list[Job]) -> list:
        [job] = jobs
        [(picture, regions)] = self._look(jobs)
        return [Explanation.of(self.predictor, picture, job.question, regions, job.top_k, job.choices)]


def _settle(jobs: list[Job], work: Callable[[list[Job]], list]) -> None:
    """If a batch fails, each of its jobs is tried alone, so that one caller's mistake is no other's."""
    try:
        results = work(jobs) if jobs else []
    except Exception as error:
        if len(jobs) == 1:
            return jobs[0].result.set_exception(error)
        for job in jobs:
            _settle([job], work)
        return None
    for job, result in zip(jobs, results, strict=True):
        job.result.set_result(result)
    return None
