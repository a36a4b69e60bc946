"""VQA accuracy for the `evaluate` library: `evaluate.load(hf_mcan.METRIC_PATH)`."""

from typing import Any

import datasets
import evaluate

# `evaluate` runs a copy of this file from its own cache, where a relative import would not resolve.
from hf_mcan.evaluation.scores import DEFAULT_VARIANT, metric_name, question_score


class VQAAccuracy(evaluate.Metric):
    def _info(self) -> Any:
        text = datasets.Value("string")
        return evaluate.MetricInfo(
            description="VQA accuracy in percent where there are ten references, and exact match elsewhere.",
            citation="Antol et al., VQA: Visual Question Answering, ICCV 2015",
            features=[datasets.Features(predictions=text, references=kind) for kind in (datasets.List(text), text)],
        )

    def _compute(self, predictions: list[str], references: list, variant: str = DEFAULT_VARIANT) -> dict[str, Any]:
        if not predictions:
            raise ValueError("There are no predictions to score.")
        references = [[answers] if isinstance(answers, str) else answers for answers in references]
        scores = [question_score(*pair, variant) for pair in zip(predictions, references, strict=True)]
        return {"accuracy": 100 * sum(scores) / len(scores), "metric": metric_name(references, variant)}
