"""What people do to any `transformers` model."""

import base64
from pathlib import Path

import datasets
import peft
import pytest
import torch
from helpers import ANSWERS, VARIANTS, WIDTH, random_batch, tiny_model, tiny_processor
from torch.nn import functional as F
from torch.testing import assert_close
from transformers import (
    AttentionInterface,
    AutoModelForVisualQuestionAnswering,
    AutoProcessor,
    Trainer,
    TrainingArguments,
    pipeline,
)

import hf_mcan

CLOSE = {"atol": 2e-5, "rtol": 1e-4}
WIDE_BATCH = (5, 2, 7), (40, 90, 25)


@pytest.fixture(params=VARIANTS)
def model(request):
    return tiny_model(request.param)


def test_hidden_states_are_padded_and_on_the_path_to_the_logits(model):
    batch = random_batch()
    batch["visual_feats"].requires_grad_()
    output = model(**batch, output_hidden_states=True)
    assert_close(output.logits, model(**batch).logits, **CLOSE)
    for states, items in ((output.text_hidden_states, (7, 14)), (output.visual_hidden_states, (12, 100))):
        assert all(one.shape[0] == 3 and one.shape[1] in items for one in states)
        assert all(one.any() for one in torch.autograd.grad(output.logits.sum(), states, retain_graph=True))


def test_mcan_has_a_hidden_state_before_its_layers_and_after_each():
    output = tiny_model("mcan", num_hidden_layers=3)(**random_batch(), output_hidden_states=True)
    assert len(output.text_hidden_states) == len(output.visual_hidden_states) == 4


@pytest.mark.parametrize("name", ["mcan-deep-boxes", "dcn", "ban"])
@pytest.mark.parametrize("shared", [{}, {"image_index": torch.tensor([1, 1, 0])}], ids=["own images", "shared"])
def test_gradients_reach_the_attention_maps(name, shared):
    output = tiny_model(name)(**random_batch() | shared, output_attentions=True)
    maps = [one for kind, layers in output.items() if kind.endswith("attentions") for one in layers]
    assert maps and all(gradient.any() for gradient in torch.autograd.grad(output.logits[:, 0].sum(), maps))


@pytest.mark.parametrize("width", [16, 512])
def test_hooks_fire_on_every_module(width):
    model = tiny_model("mcan", hidden_size=width)
    batch, silent = random_batch(*WIDE_BATCH), set()
    expected = model(**batch).logits
    for name, module in model.named_modules():
        if not isinstance(module, torch.nn.ModuleList):
            silent.add(name)
            module.register_forward_hook(lambda *_, name=name: silent.discard(name))
    assert_close(model(**batch).logits, expected, **CLOSE)
    assert silent == set()


@pytest.mark.parametrize("width", [16, 256])
def test_the_attention_implementation_is_the_one_asked_for(width, tmp_path, monkeypatch):
    used, fused = [], F.scaled_dot_product_attention
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *inputs: used.append("sdpa") or fused(*inputs))

    def own(module, query, key, value, mask, **options):
        used.append("own")
        return fused(query, key, value, mask, scale=options["scaling"]).transpose(1, 2), None

    AttentionInterface.register("own", own)
    (saved := tiny_model("mcan", hidden_size=width)).save_pretrained(tmp_path)
    expected = saved(**random_batch(*WIDE_BATCH)).logits
    for name, kernels in (("eager", set()), ("sdpa", {"sdpa"}), ("own", {"own"})):
        saved.set_attn_implementation(name)
        for model in (saved, type(saved).from_pretrained(tmp_path, attn_implementation=name)):
            used.clear()
            assert_close(model(**random_batch(*WIDE_BATCH)).logits, expected, **CLOSE)
            assert set(used) == kernels


def test_gradient_checkpointing_keeps_less_and_changes_no_gradient(model):
    def step():
        kept = []
        torch.manual_seed(1)
        with torch.autograd.graph.saved_tensors_hooks(lambda one: kept.append(one.numel()) or one, lambda one: one):
            loss = model.train()(**random_batch(), labels=torch.tensor([0, 1, 2])).loss
        return sum(kept), torch.autograd.grad(loss, list(model.parameters()))

    before, expected = step()
    model.gradient_checkpointing_enable()
    after, gradients = step()
    assert after < before
    assert_close(gradients, expected)


@pytest.mark.parametrize(
    "head", [{"num_labels": 3}, {"id2label": dict(enumerate("abc"))}, {"id2label": {"0": "a", "1": "b", "2": "c"}}]
)
def test_a_new_head_inherits_nothing_of_the_old_answers(head, tmp_path):
    tiny_model("mcan-pretrained", mix="softmax", has_grounder=True, probe_shape=[5, 16, WIDTH]).save_pretrained(
        tmp_path
    )
    with pytest.warns(UserWarning, match="last layer is new"):
        model = AutoModelForVisualQuestionAnswering.from_pretrained(tmp_path, ignore_mismatched_sizes=True, **head)
    config = model.config
    assert (config.mix, config.has_grounder, model.probe) == (None, False, None)
    assert list(config.label2id) == list(config.id2label.values())
    model.train()(**random_batch(), labels=torch.tensor([0, 1, 2])).loss.backward()
    assert all(parameter.grad.any() for name, parameter in model.named_parameters() if not name.startswith("model."))
    model.save_pretrained(tmp_path / "new")
    assert not any(type(model).from_pretrained(tmp_path / "new", output_loading_info=True)[1].values())


def test_embeddings_integer_labels_and_token_types(model):
    batch, labels = random_batch(), torch.tensor([4, -100, 0])
    expected = model(**batch).logits
    embedded = model.get_input_embeddings()(batch.pop("input_ids"))
    output = model(**batch, inputs_embeds=embedded, labels=labels, token_type_ids=batch["attention_mask"] * 0)
    assert_close(output.logits, expected, **CLOSE)
    assert torch.autograd.grad(output.loss, embedded)[0].any()
    kept = {name: value[[0, 2]] for name, value in random_batch().items()}
    assert_close(output.loss, model(**kept, labels=torch.eye(ANSWERS)[[4, 0]]).loss, **CLOSE)


def test_the_processor_pads_and_cuts_as_a_tokenizer_does():
    processor, regions = tiny_processor(), torch.ones(2, WIDTH)
    assert processor(regions=regions, text="w1", padding="max_length").input_ids.shape == (1, 64)
    assert processor(regions=regions, text="w1", padding="max_length", max_length=5).attention_mask.tolist() == [
        [1, 0, 0, 0, 0]
    ]
    assert processor(regions=regions, text="w1 w2 w3", max_length=2).input_ids.shape == (1, 2)


@pytest.mark.parametrize("form", ["rows", "batches", "a call for each row"])
def test_a_mapped_data_set_trains(trained, shapes, form, tmp_path):
    model = AutoModelForVisualQuestionAnswering.from_pretrained(trained)
    processor, examples = AutoProcessor.from_pretrained(trained), hf_mcan.load_examples(shapes / "test.csv")
    collate = hf_mcan.VQACollator(processor, model.config)
    call = processor if form in ("rows", "batches") else lambda row: processor(row["image"], row["question"])
    mapped = examples.map(call, batched=form == "batches", batch_size=5)
    assert_close(
        collate(list(mapped)), collate(list(examples)), atol=1e-3, rtol=1e-3, check_dtype=False
    )  # the cache has fp16

    mapped = datasets.concatenate_datasets([mapped, datasets.Dataset.from_dict({"labels": [0] * 24})], axis=1)
    arguments = TrainingArguments(tmp_path, max_steps=2, save_strategy="no", use_cpu=True)
    assert Trainer(model, arguments, train_dataset=mapped, data_collator=collate).train().training_loss > 0


def test_the_pipeline_takes_base64_and_gives_every_answer(trained, picture):
    vqa, text = pipeline("vqa", model=str(trained)), base64.b64encode(Path(picture).read_bytes()).decode()
    for form in (text, f"data:image/png;base64,{text}", base64.encodebytes(Path(picture).read_bytes()).decode()):
        assert vqa(form, "Is it red?") == vqa(picture, "Is it red?")
    for broken in ("A" * 490_000, "?" * 490_000):
        with pytest.raises(ValueError, match="Cannot read the image") as refusal:
            vqa(broken, "Is it red?")
        assert len(str(refusal.value)) < 500
    every = pipeline("vqa", model=tiny_model("mcan"), processor=tiny_processor(), top_k=2)
    assert [len(every(torch.ones(2, WIDTH), "w1", **top)) for top in ({}, {"top_k": None})] == [2, ANSWERS]


def test_a_loaded_model_can_be_scored(trained, shapes):
    expected, data = hf_mcan.evaluate(trained, shapes / "train.csv"), shapes / "train.csv"
    model = AutoModelForVisualQuestionAnswering.from_pretrained(trained).train()
    for form in (model, (model, AutoProcessor.from_pretrained(trained)), pipeline("vqa", model=str(trained))):
        assert hf_mcan.evaluate(form, data) == expected and hf_mcan.predict(form, data)[0]["answer"] == "red"
    assert model.training
    with pytest.raises(hf_mcan.InputError, match=r"\(model, processor\)"):
        hf_mcan.predict(tiny_model("mcan"), data)


def test_a_lora_folder_is_a_model(trained, picture, tmp_path):
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "fc1"], init_lora_weights=False)
    adapted = peft.get_peft_model(AutoModelForVisualQuestionAnswering.from_pretrained(trained), lora).eval()
    adapted.save_pretrained(tmp_path)
    best = adapted(**AutoProcessor.from_pretrained(trained)(picture, "Is it red?")).logits.sigmoid().max().item()
    scores = [hf_mcan.ask(model, picture, "Is it red?")[0]["score"] for model in (tmp_path, adapted, trained)]
    assert scores[:2] == pytest.approx([best] * 2, abs=1e-5) and scores[2] != pytest.approx(best, abs=1e-4)
