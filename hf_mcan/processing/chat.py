"""An image-text-to-text chat model as a question encoder, through its own processor and chat template."""

import copy
import inspect

import torch
import transformers
from PIL import Image
from tokenizers.processors import TemplateProcessing
from torch import Tensor
from torch.nn import functional as F
from transformers import (
    BatchFeature,
    Cache,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
    ProcessorMixin,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from .pretrained import load_whole, loading
from .question_encoder import QUESTION_NETWORKS, QuestionNetwork

PLACEHOLDER = "THE QUESTION"
# It makes the last state predict an answer, and not a sentence. It comes first, so a picture's questions share it.
INSTRUCTION = "Answer with a single word or a short phrase.\n"
# By `model_type`: one that treats a picture as the model's own does, and needs no libraries for videos.
PROCESSORS = {"smolvlm": "Idefics3Processor"}


def load_processor(name: str, **hub: object) -> ProcessorMixin:
    with loading(name):
        model_type = PreTrainedConfig.get_config_dict(name, **hub)[0].get("model_type")
        loader = getattr(transformers, PROCESSORS.get(model_type, "AutoProcessor"))
        processor = loader.from_pretrained(name, trust_remote_code=False, **hub)
        templated(processor, "")  # it fails here if there is no template
    if hasattr(processor.image_processor, "do_image_splitting"):
        processor.image_processor.do_image_splitting = False  # seventeen tiles would each be encoded
    return processor


def templated(processor: ProcessorMixin, text: str) -> str:
    """A picture and a text from the user, and then the start of the reply."""
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
    return processor.apply_chat_template(chat, add_generation_prompt=True)


class ChatNetwork(QuestionNetwork):
    """A question's words are followed by the template's, whose last state is the one that would start the answer."""

    model_class = "AutoModelForImageTextToText"
    is_language_model = True
    can_be_exported = False
    # Its own processor takes the picture's bytes from here.
    preprocessing = {"size": 512, "image_mean": [0.0] * 3, "image_std": [1 / 255] * 3}

    def __init__(self, name: str, dtype: torch.dtype, **hub: object) -> None:
        super().__init__(name, dtype, **hub)
        self.processor = load_processor(name, **hub)
        self.opening = templated(self.processor, PLACEHOLDER).partition(PLACEHOLDER)[0]
        # `transformers` is renaming it, and a model ignores a keyword that it does not know.
        is_renamed = "cache" in inspect.signature(self.model.base_model.forward).parameters
        self.cache_name = "cache" if is_renamed else "past_key_values"

    @staticmethod
    def load_tokenizer(name: str, **hub: object) -> PreTrainedTokenizerBase:
        processor = load_processor(name, **hub)
        own = processor.tokenizer
        closing = own(templated(processor, PLACEHOLDER).partition(PLACEHOLDER)[2], add_special_tokens=False).input_ids
        marks = [(f"closing{place}", token) for place, token in enumerate(closing)]
        backend = copy.deepcopy(own.backend_tokenizer)
        backend.post_processor = TemplateProcessing(single=["$A", *dict(marks)], special_tokens=marks)
        pad_token = own.pad_token or own.eos_token
        return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token=pad_token, unk_token=own.unk_token)

    @classmethod
    def load_token_vectors(cls, name: str, **hub: object) -> Tensor:
        return load_whole(cls.model_class, name, torch.float32, **hub).get_output_embeddings().weight

    def inputs(self, picture: Image.Image, prompt: str) -> BatchFeature:
        start = self.processor.tokenizer.bos_token
        has_start = start is not None and prompt.startswith(start)  # some templates leave it to the tokenizer
        inputs = self.processor([[picture]], [prompt], add_special_tokens=not has_start, return_tensors="pt")
        return inputs.to(self.model.device, self.model.dtype)

    def after(self, seen: Cache) -> dict:
        """The keywords that go on from `seen`."""
        return {self.cache_name: seen, "use_cache": True}

    def encode_questions(self, images: Tensor, input_ids: Tensor, mask: Tensor) -> Tensor:
        """No word sees a later one, so the padding needs no mask."""
        pictures = images.float().round().byte().permute(0, 2, 3, 1).cpu().numpy()
        states = []
        for picture, asked in zip(pictures, input_ids.chunk(len(images)), strict=True):
            opening = self.inputs(Image.fromarray(picture), self.opening + INSTRUCTION)
            seen = self.model.base_model(**opening, use_cache=True)[self.cache_name]
            seen.batch_repeat_interleave(len(asked))
            states.append(self.model.base_model(input_ids=asked, **self.after(seen))[0])
        return F.layer_norm(torch.cat(states).float(), states[0].shape[-1:])  # each model has a scale of its own


for model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
    QUESTION_NETWORKS.setdefault(model_type, ChatNetwork)
