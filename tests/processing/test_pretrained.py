"""The real encoders. Deselect with -m 'not hub'."""

import numpy as np
import pytest
from helpers import tiny_processor, write_table
from matplotlib import cbook
from transformers import AutoConfig, AutoProcessor, pipeline

import hf_mcan
from hf_mcan import ImageEncoder
from hf_mcan.training.demonstration import PHOTOGRAPH

pytestmark = pytest.mark.hub
PORTRAIT = str(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))


@pytest.fixture
def need():
    """Only a failed download skips. It is tried here, so that no fault of ours can pass for one."""
    from huggingface_hub import hf_hub_download

    def need(*names):
        for name in names:
            try:
                hf_hub_download(name, "config.json")
            except OSError:
                pytest.skip(f"{name} cannot be downloaded")

    return need


@pytest.mark.parametrize(("name", "width"), [("facebook/dinov2-small", 384), ("microsoft/resnet-50", 2048)])
def test_grid_encoders(need, name, width):
    need(name)
    [regions] = tiny_processor(ImageEncoder.from_name(name, grid=2)).to_regions([PORTRAIT])
    assert regions.features.shape == (5, width) and np.isfinite(regions.features).all()


def test_detr_finds_the_person_and_the_tie(need):
    need("facebook/detr-resnet-50")
    processor = tiny_processor("facebook/detr-resnet-50")
    [regions] = processor.to_regions([PORTRAIT])
    detr = processor.encoder.network.encoder.model
    classes = (regions.features @ detr.class_labels_classifier.weight.detach().numpy().T)[:, :-1].argmax(1)
    boxes = {detr.config.id2label[label]: box for label, box in zip(classes[1::-1], regions.boxes[1::-1], strict=True)}
    assert regions.features.shape == (36, 256) and regions.grid is None
    assert np.prod(boxes["person"][2:] - boxes["person"][:2]) > 0.6 and boxes["tie"][1] > 0.5


def test_the_pretrained_model_answers_with_no_training(need):
    need("Salesforce/blip-vqa-base")
    vqa = pipeline("visual-question-answering")
    ranked = vqa(PHOTOGRAPH, ["What is in the cup?", "Is there a fork?"], top_k=1)
    assert [best["answer"] for [best] in ranked] == ["coffee", "no"]

    for article in ("", "a ", "the "):
        choices = [article + name for name in ("pizza", "teaspoon", "truck")]
        assert vqa(PHOTOGRAPH, "What is next to the cup?", candidate_labels=choices)[0]["answer"] == choices[1]
    assert vqa(PHOTOGRAPH, "What animal is this?", candidate_labels=["okapi", "zebra"], threshold=0.3) == []


def test_the_default_encoders_from_a_table_to_the_pipeline(need, shapes, tmp_path):
    need("Salesforce/blip-vqa-base")
    rows = list(hf_mcan.load_examples(shapes / "test.csv").select_columns(["image", "question", "answer"]))
    hf_mcan.train(write_table(tmp_path / "a.csv", rows), tmp_path / "model", settings={"folds": 1})
    assert sum(file.stat().st_size for file in (tmp_path / "model").iterdir()) < 30e6
    encoder = AutoProcessor.from_pretrained(tmp_path / "model").encoder
    assert (encoder.model_type, encoder.image_size, len(encoder.revision)) == ("blip", 224, 40)
    vqa = pipeline("visual-question-answering", model=str(tmp_path / "model"))
    assert vqa(shapes / "images" / "train-blue-0.png", "What color is this?")[0]["answer"] == "blue"


@pytest.mark.parametrize("name", ["google/siglip2-base-patch16-224", "timm/resnet18.a1_in1k"])
def test_an_encoder_trains_saves_loads_and_answers(need, name, shapes, tmp_path):
    need(name)
    if name.startswith("timm/"):
        pytest.importorskip("timm", reason="timm needs torchvision: `make test-timm` runs this")
    hf_mcan.train(shapes / "test.csv", tmp_path, encoder=name, text_encoder="none", settings={"holdout": 0})
    assert AutoConfig.from_pretrained(tmp_path).answer_prior == ("siglip2" in name)
    vqa = pipeline("visual-question-answering", model=str(tmp_path))
    assert vqa(shapes / "images" / "train-blue-0.png", "What colour is it?")[0]["answer"] == "blue"
