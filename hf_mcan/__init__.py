"""MCAN and the co-attention baselines for visual question answering, as Hugging Face models.

Importing this package registers its models, processor and pipeline with `transformers`.
"""

from .answering.collator import VQACollator
from .answering.explanation import Explanation, ask, explain
from .answering.predicting import predict, predict_to_file
from .checkpoints import pretrained
from .conversion.converting import convert
from .evaluation.evaluating import evaluate
from .evaluation.scores import METRIC_PATH, vqa_score
from .features.extracting import extract
from .features.inspecting import inspect
from .features.opening import load_regions
from .features.processor_cache import DiskCache
from .features.pruning import cache
from .features.store import FeatureStore
from .formats.processors import upgraded_processor
from .labelling.labeller import label
from .labelling.reviewer import review
from .models.answer_head import VQAForAnswering
from .models.configuration_ban import BANConfig
from .models.configuration_butd import BUTDConfig
from .models.configuration_dcn import DCNConfig
from .models.configuration_hiecoatt import HieCoAttConfig
from .models.configuration_mcan import MCANConfig
from .models.configuration_mfb import MFBConfig
from .models.configuration_vqa import VQAConfig
from .models.layers import register_part
from .models.modeling_ban import BANForVisualQuestionAnswering, BANModel
from .models.modeling_butd import BUTDForVisualQuestionAnswering, BUTDModel
from .models.modeling_dcn import DCNForVisualQuestionAnswering, DCNModel
from .models.modeling_hiecoatt import HieCoAttForVisualQuestionAnswering, HieCoAttModel
from .models.modeling_mcan import MCANForVisualQuestionAnswering, MCANLayer, MCANModel
from .models.modeling_mfb import MFBForVisualQuestionAnswering, MFBModel
from .models.modeling_vqa import Inputs, VQAModel, VQAModelOutput
from .models.pipeline import VQAPipeline, register_tasks
from .planning.families import FAMILIES, Family, register_family
from .planning.settings import Options, Recipe
from .plugins import load_plugins
from .processing.backbones import Backbone, register_backbone
from .processing.encoder import ImageEncoder
from .processing.processor import MCANProcessor, register_hook
from .processing.question_encoder import QuestionNetwork, register_question_encoder
from .processing.regions import Regions
from .processing.tokenizer import build_tokenizer
from .questions.answers import normalize_answer
from .questions.examples import load_examples
from .questions.readers.layouts import Layout, register_layout
from .sharing.downloading import download
from .sharing.exporting import export
from .sharing.publishing import publish
from .sharing.storage import PackageStorage
from .sharing.web import serve
from .support.errors import InputError
from .training.comparison import compare
from .training.demonstration import demo
from .training.distilling import distill
from .training.preparing import prepare
from .training.run import train

__version__ = "0.1.0"
__all__ = [
    "BANConfig",
    "BANForVisualQuestionAnswering",
    "BANModel",
    "BUTDConfig",
    "BUTDForVisualQuestionAnswering",
    "BUTDModel",
    "Backbone",
    "DCNConfig",
    "DCNForVisualQuestionAnswering",
    "DCNModel",
    "Explanation",
    "FAMILIES",
    "Family",
    "FeatureStore",
    "HieCoAttConfig",
    "HieCoAttForVisualQuestionAnswering",
    "HieCoAttModel",
    "ImageEncoder",
    "InputError",
    "Inputs",
    "Layout",
    "MCANConfig",
    "MCANForVisualQuestionAnswering",
    "MCANLayer",
    "MCANModel",
    "MCANProcessor",
    "METRIC_PATH",
    "MFBConfig",
    "MFBForVisualQuestionAnswering",
    "MFBModel",
    "Options",
    "QuestionNetwork",
    "Recipe",
    "Regions",
    "VQACollator",
    "VQAConfig",
    "VQAForAnswering",
    "VQAModel",
    "VQAModelOutput",
    "VQAPipeline",
    "ask",
    "build_tokenizer",
    "cache",
    "compare",
    "convert",
    "demo",
    "distill",
    "download",
    "evaluate",
    "explain",
    "export",
    "extract",
    "inspect",
    "label",
    "load_examples",
    "load_regions",
    "normalize_answer",
    "predict",
    "predict_to_file",
    "prepare",
    "pretrained",
    "publish",
    "register_backbone",
    "register_family",
    "register_layout",
    "register_question_encoder",
    "review",
    "serve",
    "train",
    "vqa_score",
]

register_part("storage", PackageStorage)
register_hook("cache", DiskCache)
register_hook("upgrade", upgraded_processor)
register_tasks(pretrained())
load_plugins()
