"""MCAN and the co-attention baselines for visual question answering, as Hugging Face models.

Importing this package registers its models, processor and pipeline with `transformers`.
"""

from .comparison import compare
from .conversion.converting import convert
from .data.answers import normalize_answer
from .data.collator import VQACollator
from .data.examples import load_examples
from .data.extracting import extract
from .data.features import load_regions
from .demonstration import demo
from .errors import InputError
from .evaluation.evaluating import evaluate
from .evaluation.predicting import predict
from .evaluation.scores import METRIC_PATH, vqa_score
from .explanation import Explanation, ask, explain
from .exporting import export
from .families import FAMILIES, Family, register_family
from .models.configuration_ban import BANConfig
from .models.configuration_butd import BUTDConfig
from .models.configuration_dcn import DCNConfig
from .models.configuration_hiecoatt import HieCoAttConfig
from .models.configuration_mcan import MCANConfig
from .models.configuration_mfb import MFBConfig
from .models.modeling_ban import BANForVisualQuestionAnswering, BANModel
from .models.modeling_butd import BUTDForVisualQuestionAnswering, BUTDModel
from .models.modeling_dcn import DCNForVisualQuestionAnswering, DCNModel
from .models.modeling_hiecoatt import HieCoAttForVisualQuestionAnswering, HieCoAttModel
from .models.modeling_mcan import MCANForVisualQuestionAnswering, MCANModel
from .models.modeling_mfb import MFBForVisualQuestionAnswering, MFBModel
from .models.pipeline import VQAPipeline, register_tasks
from .processing.encoder import ImageEncoder
from .processing.processor import MCANProcessor
from .processing.regions import Regions
from .processing.tokenizer import build_tokenizer
from .publishing import publish
from .training.run import train
from .web import serve

__version__ = "0.1.0"
__all__ = [
    "BANConfig",
    "BANForVisualQuestionAnswering",
    "BANModel",
    "BUTDConfig",
    "BUTDForVisualQuestionAnswering",
    "BUTDModel",
    "DCNConfig",
    "DCNForVisualQuestionAnswering",
    "DCNModel",
    "Explanation",
    "FAMILIES",
    "Family",
    "HieCoAttConfig",
    "HieCoAttForVisualQuestionAnswering",
    "HieCoAttModel",
    "ImageEncoder",
    "InputError",
    "MCANConfig",
    "MCANForVisualQuestionAnswering",
    "MCANModel",
    "MCANProcessor",
    "METRIC_PATH",
    "MFBConfig",
    "MFBForVisualQuestionAnswering",
    "MFBModel",
    "Regions",
    "VQACollator",
    "VQAPipeline",
    "ask",
    "build_tokenizer",
    "compare",
    "convert",
    "demo",
    "evaluate",
    "explain",
    "export",
    "extract",
    "load_examples",
    "load_regions",
    "normalize_answer",
    "predict",
    "publish",
    "register_family",
    "serve",
    "train",
    "vqa_score",
]

register_tasks()
