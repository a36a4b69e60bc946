import json
import os

import pytest
import torch
from helpers import ROOT, tiny_model
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForVisualQuestionAnswering, AutoProcessor

import hf_mcan
from hf_mcan import InputError
from hf_mcan.conversion.tables import SOURCES

CASES = [
    "mcan_vqa",
    "mcan_vqa_multi_gpu",
    *(f"openvqa_{one}" for one in ("mcan", "mcan_boxes", "ban", "butd", "mfb", "mfh")),
]


def converted(reference, case, folder):
    questions = [reference / f"questions_{split}.json" for split in ("train", "val", "test", "vg")]
    hf_mcan.convert(
        reference / case / "epoch13.pkl",
        reference / case / "config.yml",
        questions,
        reference / "answer_dict.json",
        folder,
    )
    return AutoModelForVisualQuestionAnswering.from_pretrained(folder), AutoProcessor.from_pretrained(folder)


def test_the_authors_logits_on_a_case_of_our_own(tmp_path):
    """The weights and regions are random. The logits are what MILVLG/mcan-vqa at 6b165e9 computes from them."""
    folder = ROOT / "tests" / "fixtures" / "parity"
    torch.save({"state_dict": load_file(folder / "weights.safetensors")}, tmp_path / "epoch1.pkl")
    questions = folder / "questions.json"
    model, processor = hf_mcan.convert(
        tmp_path / "epoch1.pkl", folder / "config.yml", [questions], folder / "answer_dict.json", tmp_path / "model"
    )
    case = load_file(folder / "case.safetensors")
    regions = [case[f"regions.{n}"] for n in range(3)]
    inputs = processor(regions=regions, text=hf_mcan.load_examples(questions)["question"])
    assert_close(model.eval()(**inputs).logits, case["logits"], atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:Questions longer")
@pytest.mark.parametrize("case", CASES)
def test_the_authors_ids_and_logits(real_data, case, tmp_path):
    reference = real_data / "reference"
    model, processor = converted(reference, case, tmp_path)
    examples, regions = (
        hf_mcan.load_examples(reference / "questions_val.json"),
        hf_mcan.load_regions(reference / "features"),
    )
    expected = json.loads((reference / case / "expected.json").read_text())
    inputs = processor(regions=[regions[one] for one in examples["image_id"]], text=examples["question"])
    assert inputs.input_ids.tolist() == [one["input_ids"] for one in expected]
    assert_close(model(**inputs).logits, torch.tensor([one["logits"] for one in expected]), atol=1e-4, rtol=0)
    short = processor(regions=[regions[examples[4]["image_id"]]], text=[examples[4]["question"]])
    assert_close(model(**short).logits[0], torch.tensor(expected[4]["logits"]), atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:Questions longer")
def test_the_authors_targets_and_six_adam_steps(real_data, tmp_path):
    reference = real_data / "reference"
    model, processor = converted(reference, "mcan_vqa", tmp_path)
    examples = hf_mcan.load_examples(reference / "questions_val.json", annotations=reference / "annotations_val.json")
    batch = hf_mcan.VQACollator(processor, model.config, hf_mcan.load_regions(reference / "features"))(list(examples))
    expected = json.loads((reference / "mcan_vqa" / "training.json").read_text())
    assert_close(batch["labels"], torch.tensor(expected["targets"]))
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, betas=(0.9, 0.98), eps=1e-9)
    for theirs in expected["loss_per_question"]:
        optimizer.zero_grad()
        (loss := model(**batch).loss).backward()
        optimizer.step()
        assert loss.item() == pytest.approx(theirs, rel=0.002)


class Authors:
    """A tiny checkpoint in OpenVQA's layout, with its files, for tests to spoil."""

    def __init__(self, folder, answers=("yes", "", "no")):
        self.folder, self.settings = folder, "MULTI_HEAD: 4"
        self.model = tiny_model("mcan", vocab_size=7, num_labels=len(answers))
        self.weights = {}
        for key, value in self.model.state_dict().items():
            names = SOURCES["mcan"].keys_for(key)
            self.weights |= zip(names, value.chunk(len(names)), strict=True)
        self.questions = {"train2014": ["Is it red?"], "val2014": ["Is it pad?"]}
        self.answers = [{name: i for i, name in enumerate(answers)}, {str(i): name for i, name in enumerate(answers)}]

    def convert(self, content=None, zipped=True, **options):
        torch.save(
            content or {"state_dict": self.weights}, self.folder / "e.pkl", _use_new_zipfile_serialization=zipped
        )
        (self.folder / "c.yml").write_text(self.settings)
        (self.folder / "a.json").write_text(json.dumps(self.answers))
        for split, texts in self.questions.items():
            (self.folder / split).write_text(
                json.dumps({"data_subtype": split, "questions": [{"question": q} for q in texts]})
            )
        questions = [self.folder / split for split in self.questions]
        return hf_mcan.convert(
            self.folder / "e.pkl", self.folder / "c.yml", questions, self.folder / "a.json", **options
        )


@pytest.fixture
def authors(tmp_path):
    return Authors(tmp_path)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("prefix", ["", "module."])
def test_either_file_format_from_any_number_of_gpus(authors, prefix, zipped):
    authors.weights = {prefix + key: value for key, value in authors.weights.items()}
    model, processor = authors.convert(zipped=zipped)
    assert_close(model.state_dict(), authors.model.state_dict())
    assert model.config.id2label == {0: "yes", 1: "", 2: "no"}
    assert processor.token_ids(["PAD is, new [PAD]"]) == [[6, 3, 1, 1]]


def test_gqas_dictionary_gives_the_words_and_the_question_length(authors):
    authors.answers += [{"PAD": 0, "UNK": 1, "CLS": 2, "a": 3, "b": 4, "c": 5, "d": 6}, 29]
    authors.questions, authors.settings = {}, "MULTI_HEAD: 4\nLOSS_FUNC: ce"
    model, processor = authors.convert()
    assert (processor.token_ids(["d a"]), processor.max_question_length, model.config.loss) == ([[6, 3]], 29, "ce")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda a: a.questions.pop("val2014"), "has 7 words, and the question files give 6.*VG_questions"),
        (lambda a: a.questions.update(train2014=a.questions.pop("train2014")), "out of order"),
        (lambda a: setattr(a, "answers", ["yes", "no"]), "has 3 answers, and the answer file has 2"),
        (lambda a: a.weights.pop("proj_norm.a_2"), "Missing: proj_norm.a_2"),
        (lambda a: a.weights.update(extra=torch.ones(1)), "Left over: extra"),
        (lambda a: a.weights.update({"proj_norm.a_2": torch.ones(5)}), r"\(5,\), and the model takes \(32,\)"),
        (lambda a: a.weights.update({"adapter.grid_linear.weight": torch.ones(1)}), "USE_AUX_FEAT"),
        (lambda a: setattr(a, "settings", "MODEL_USE: mmnasnet"), "mmnasnet is not supported"),
        (lambda a: setattr(a, "settings", "LAYER: 6"), "LAYER: 6, and the checkpoint has 1"),
        (lambda a: setattr(a, "settings", "MULTI_HEAD: 5"), "5 heads do not divide"),
    ],
)
def test_mismatches_are_refused_with_both_sides(authors, spoil, message):
    spoil(authors)
    with pytest.raises(InputError, match=message):
        authors.convert(output=authors.folder / "model")
    assert not (authors.folder / "model").exists()


def test_3129_answers_in_another_order_are_refused(tmp_path):
    authors = Authors(tmp_path, [f"answer {index}" for index in range(3129)])
    with pytest.raises(InputError, match="'answer 0'.*'net'"):
        authors.convert()
    assert authors.convert(trust_answer_order=True)[0].config.num_labels == 3129


def test_the_original_ban_is_refused_by_name(authors):
    with pytest.raises(InputError, match="ban-vqa"):
        authors.convert({"model_state": {}, "epoch": 1})


def test_a_pickle_runs_no_code(authors):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(authors.folder / "ran"),)

    with pytest.raises(InputError, match="never run"):
        authors.convert({"state_dict": authors.weights, "optimizer": MakesAFolder()})
    assert not (authors.folder / "ran").exists()
