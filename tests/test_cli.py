import json
import os

import pytest
from helpers import feature_task, run_python


def test_help_does_not_import_torch():
    done = run_python("-X", "importtime", "-c", "from hf_mcan_cli.app import main; main()", "train", "--help")
    assert "--output" in done.stdout and " typer" in done.stderr and " torch" not in done.stderr


def test_from_images_to_an_answer(cli, shapes, encoder, picture, tmp_path):
    assert cli(f"extract {shapes}/images --output store --encoder {encoder} --grid 2")[:2] == (
        0,
        "store holds 48 images\n",
    )
    flags = "--text-encoder none --set hidden_size=32 --set final_fit=False --column question=Question --json"
    status, output, progress = cli(f"train {shapes}/train.csv --features store --output model {flags}")
    assert status == 0 and not json.loads(output)["refitted"] and "Recipe small-data" in progress

    scores = json.loads(cli(f"evaluate model {shapes}/test.csv --json")[1])
    assert (scores["accuracy"], scores["questions"]) == (100, 24)
    assert "100.00% of 12      closed" in cli(f"evaluate model {shapes}/test.csv --report report.html")[1]
    assert cli(f"predict model {shapes}/test.csv --output answers.json")[0] == 0
    assert json.loads((tmp_path / "answers.json").read_text())[0] == {"question_id": 0, "answer": "red"}
    [answer] = json.loads(cli(f"ask model {picture} 'Is it red?' --top-k 1 --json --plot why.png --layer 0")[1])
    assert answer["answer"] == "yes" and (tmp_path / "why.png").read_bytes().startswith(b"\x89PNG")
    assert cli("ask model test-blue-0 'What colour is it?' --features store")[1].split()[1] == "blue"
    comparison = f"compare {shapes}/train.csv --eval {shapes}/test.csv --features store --output out --model butd"
    assert "| butd |" in cli(f"{comparison} --seeds 1 --epochs 1 --text-encoder none")[1]


def test_convert(cli, real_data):
    reference = real_data / "reference"
    questions = " ".join(f"--questions {reference}/questions_{split}.json" for split in ("train", "val", "test", "vg"))
    case = f"{reference}/mcan_vqa/epoch13.pkl --config {reference}/mcan_vqa/config.yml"
    assert cli(f"convert {case} {questions} --answers {reference}/answer_dict.json --output model")[0] == 0
    data = (
        f"{reference}/questions_val.json --annotations {reference}/annotations_val.json --features {reference}/features"
    )
    assert "by VQA accuracy (mcan-vqa)" in cli(f"evaluate model {data} --variant mcan-vqa")[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train absent.csv --output m", "absent.csv does not exist"),
        ("train {shapes}/train.csv --output m --column question", "ROLE=NAME"),
        ("train {shapes}/train.csv --output m --set dropout", "NAME=VALUE"),
        ("train {shapes}/train.csv --output m --resume=False", "does not take a value"),
        ("train {shapes}/train.csv --output {model}", "not empty"),
        ("evaluate absent {shapes}/test.csv", "no model folder absent"),
        ("evaluate {shapes} {shapes}/test.csv", "not a saved model"),
        ("evaluate {model} {shapes}/test.csv --variant new", "official-2021"),
        ("predict {model} {shapes}/test.csv --output {shapes}/test.csv", "is the data"),
        ("ask {model} {shapes}/test.csv why", "not an image file"),
        ("ask {model} {shapes}/images/test-red-0.png why --plot a.png --layer 4", "layers 0 to 0"),
        ("extract absent --output s", "absent does not exist"),
    ],
)
def test_a_mistake_gets_one_message(cli, shapes, trained, line, message):
    status, output, error = cli(line.format(shapes=shapes, model=trained))
    assert status in (1, 2) and output == "" and message in " ".join(error.replace("│", " ").split())


def test_a_failed_run_ends_with_its_error_and_not_with_a_progress_bar(tmp_path):
    task = feature_task(tmp_path)
    at_once = "import hf_mcan.support.runtime as r; bar = r.tqdm; "
    at_once += "r.tqdm = lambda *a, **k: bar(*a, **k | {'delay': 0, 'disable': False}); "
    flags = f"--features {task['features']} --text-encoder none --learning-rate 1e30 --output {tmp_path / 'model'}"
    program = at_once + "from hf_mcan_cli.app import main; main()"
    done = run_python("-c", program, "train", task["data"], *flags.split(), check=False)
    assert "Training on" in done.stderr and done.stderr.splitlines()[-1].startswith("Error: The loss is not finite")


def test_a_fault_of_ours_is_not_passed_off_as_the_users(cli, trained, picture, monkeypatch):
    monkeypatch.setattr("hf_mcan.MCANModel.fuse", lambda *_: int("a bug"))
    with pytest.raises(ValueError, match="a bug"):
        cli(f"ask {trained} {picture} why")


def test_no_network_and_no_cached_encoder(shapes, tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    done = run_python(
        "-m", "hf_mcan", "train", shapes / "train.csv", "--output", tmp_path / "m", env=offline, check=False
    )
    assert (
        done.returncode == 1
        and "Cannot load the encoder Salesforce/blip-vqa-base" in done.stderr
        and "Traceback" not in done.stderr
    )


def test_the_help_shows_how_a_question_lists_its_choices(cli):
    assert "[a|b]" in cli("predict --help")[1]
