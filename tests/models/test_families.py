"""One suite for every registered family."""

import numpy as np
import pytest
import torch
from helpers import ANSWERS, VARIANTS, WIDTH, WORDS, alone, random_batch, tiny_model, tiny_processor
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel, AutoModelForVisualQuestionAnswering, AutoProcessor, pipeline

import hf_mcan
from hf_mcan.models import onednn

CLOSE = {"atol": 2e-5, "rtol": 1e-4}


@pytest.fixture(params=VARIANTS)
def model(request):
    return tiny_model(request.param)


def test_auto_classes_load_what_was_saved(model, tmp_path):
    model.save_pretrained(tmp_path)
    tiny_processor().save_pretrained(tmp_path)
    batch = random_batch()
    loaded = AutoModelForVisualQuestionAnswering.from_pretrained(tmp_path)
    assert type(loaded) is type(model) and type(AutoConfig.from_pretrained(tmp_path)) is type(model.config)
    assert type(AutoProcessor.from_pretrained(tmp_path)) is hf_mcan.MCANProcessor
    assert_close(loaded(**batch).logits, model(**batch).logits)
    assert_close(AutoModel.from_pretrained(tmp_path)(**batch).pooler_output, model.model(**batch).pooler_output)


def test_a_new_head_keeps_the_other_weights(model, tmp_path):
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, num_labels=3, ignore_mismatched_sizes=True)
    assert_close(loaded.model.state_dict(), model.model.state_dict())
    assert loaded(**random_batch()).logits.abs().max() < 100


def test_the_pipeline_agrees_with_the_model(model):
    processor = tiny_processor()
    regions = hf_mcan.Regions(np.random.default_rng(0).normal(size=(3, WIDTH)), np.array([[0, 0, 0.5, 0.5]] * 3))
    logits = model(**processor(regions=[regions], text=["w1 w2"])).logits[0]
    scores = logits.sigmoid() if model.config.loss == "bce" else logits.softmax(0)
    answers = pipeline("visual-question-answering", model=model, processor=processor, device="cpu")(
        regions, "w1 w2", top_k=2
    )
    assert [one["answer"] for one in answers] == [model.config.id2label[i] for i in logits.topk(2).indices.tolist()]
    assert [one["score"] for one in answers] == pytest.approx(scores.topk(2).values.tolist(), abs=1e-5)


def test_neither_padding_nor_the_rest_of_the_batch_matters(model):
    batch = random_batch()
    expected = torch.cat([model(**alone(batch, row)).logits for row in range(3)])
    assert_close(model(**batch).logits, expected, **CLOSE)


def test_questions_can_share_an_image(model):
    batch, index = random_batch(), torch.tensor([1, 0, 1])
    repeated = {name: value[index] if "visual" in name else value for name, value in batch.items()}
    shared = {name: value[:2] if "visual" in name else value for name, value in batch.items()}
    expected = model(**repeated, output_attentions=True)
    assert_close(dict(model(**shared, image_index=index, output_attentions=True)), dict(expected), **CLOSE)


@given(order=st.permutations(range(5)))
def test_the_order_of_regions_does_not_matter(model, order):
    batch = random_batch(words=(3, 4), regions=(5, 3))
    shuffled = {name: value[:, order] if "visual" in name else value for name, value in batch.items()}
    with torch.no_grad():
        assert_close(model(**shuffled).logits, model(**batch).logits, **CLOSE)


def test_every_parameter_gets_a_finite_gradient_with_dropout_on(model):
    model.train()(**random_batch(), labels=torch.rand(3, ANSWERS)).loss.backward()
    assert [name for name, p in model.named_parameters() if p.grad is None or not p.grad.isfinite().all()] == []


@pytest.mark.parametrize("name", ["MCAN", "HieCoAtt", "BAN", "DCN", "MFB", "BUTD"])
def test_three_sizes_are_enough_and_no_boxes_are_needed(name):
    config = getattr(hf_mcan, f"{name}Config")(vocab_size=WORDS, visual_feat_dim=WIDTH, num_labels=ANSWERS)
    model = getattr(hf_mcan, f"{name}ForVisualQuestionAnswering")(config)
    model(**random_batch() | {"visual_pos": None}, labels=torch.rand(3, ANSWERS)).loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("sizes", [((0, 3, 2), (2, 0, 4)), ((0,), (0,))], ids=["some-empty", "all-empty"])
def test_outputs_are_finite_without_words_or_regions(model, dtype, sizes):
    batch = random_batch(*sizes)
    expected = model(**batch).logits
    output = model.to(dtype)(**batch, output_attentions=True)
    assert output.logits.dtype == dtype and output.visual_weights.isfinite().all()
    assert_close(output.logits.float(), expected, atol=0.25, rtol=0.1)


def test_an_empty_example_does_not_depend_on_its_batch(model):
    batch = random_batch((0, 3), (0, 4))
    assert_close(model(**batch).logits[:1], model(**alone(batch, 0)).logits, **CLOSE)


def test_it_trains_under_autocast(model):
    with torch.autocast("cpu", torch.bfloat16), torch.backends.mkldnn.flags(enabled=False):
        loss = model.train()(**random_batch(), labels=torch.rand(3, ANSWERS)).loss
        loss.backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_weights_come_on_request_and_lie_on_real_items(model):
    batch = random_batch()
    plain, output = model(**batch), model(**batch, output_attentions=True)
    assert list(plain) == ["logits"]
    assert_close(output.logits, plain.logits, **CLOSE)
    assert_close(model(**batch, return_dict=False)[0], plain.logits)
    for weights, mask in ((output.text_weights, "attention_mask"), (output.visual_weights, "visual_attention_mask")):
        real = weights if getattr(model.config, "openvqa_padding", False) else weights * batch[mask][:, None]
        assert_close(real.sum(-1), torch.ones(weights.shape[:2]))


def test_the_loss_is_summed_over_answers_and_averaged_over_examples(model):
    labels = torch.rand(3, ANSWERS)
    output = model(**random_batch(), labels=labels)
    p, log_q = output.logits.sigmoid(), output.logits.log_softmax(-1)
    cells = {
        "bce": -labels * p.log() - (1 - labels) * (1 - p).log(),
        "ce": -labels * log_q,
        "kl": labels * (labels.log() - log_q),
    }
    assert_close(output.loss, cells[model.config.loss].sum() / 3)


def test_features_of_another_width_are_refused(model):
    with pytest.raises(ValueError, match=rf"{WIDTH}\), not \(3, 12, 4\)"):
        model(**random_batch() | {"visual_feats": torch.zeros(3, 12, 4)})


@pytest.mark.parametrize("name", ["mcan-deep-boxes", "dcn"])
def test_compiling_stops_once_shapes_are_dynamic(name):
    graphs = []
    torch.compiler.reset()
    model = tiny_model(name)
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward, dynamic=True)
    for step in range(4):
        batch = random_batch((4 + step, 2, 3), (6, 13 + step, 2 + step), seed=step)
        with torch.no_grad():
            assert_close(compiled(**batch).logits, model(**batch).logits, **CLOSE)
        if step == 1:
            settled = len(graphs)
    assert 0 < settled == len(graphs)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednn_changes_no_logit_and_hides_no_gradient(model, monkeypatch):
    batch = random_batch()
    expected = model(**batch).logits
    monkeypatch.setattr(onednn, "MKL_IS_SLOW", True)
    monkeypatch.setattr(onednn, "LARGE", 1)
    with torch.no_grad(), torch.profiler.profile() as profile:
        assert_close(model(**batch).logits, expected, **CLOSE)
    assert "mkldnn::_linear_pointwise" in {event.name for event in profile.events()}

    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = (
        torch.autograd.grad(one.sum(), weights, allow_unused=True) for one in (expected, model(**batch).logits)
    )
    assert_close(*gradients)
    with torch.no_grad():
        assert_close(model.double()(**batch).logits.float(), expected, **CLOSE)
