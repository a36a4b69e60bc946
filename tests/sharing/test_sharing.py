"""The Hub, and loading where the package is not installed."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from helpers import random_batch, run_python, tiny_model, tiny_processor, without
from huggingface_hub import ModelCard
from mock_hub import TOKEN, running_hub
from transformers import AutoModelForVisualQuestionAnswering, AutoProcessor

import hf_mcan

ANOTHER_MODEL = Path(__file__).parents[1] / "fixtures" / "format-5" / "balanced"
PUBLISH = """
import sys, hf_mcan, transformers
for token in (None, "hf_may_only_read"):
    try:
        hf_mcan.publish(sys.argv[1], "team/published", token=token)
    except hf_mcan.InputError as error:
        print(error)
print(hf_mcan.publish(sys.argv[1], "team/published", token=sys.argv[2]))
model = transformers.AutoModelForVisualQuestionAnswering.from_pretrained(sys.argv[1])
model.push_to_hub("team/pushed", token=sys.argv[2])
model.classifier.bias.data += 1
model.push_to_hub("team/changed", token=sys.argv[2])
hf_mcan.publish(sys.argv[1], "team/open", token=sys.argv[2], private=False)
model.save_pretrained(sys.argv[1])
hf_mcan.publish(sys.argv[1], "team/saved-over", token=sys.argv[2])
for name in ("team/public", "team/secret", "team/429", "team/503"):
    try:
        hf_mcan.publish(sys.argv[1], name, token=sys.argv[2], private=True)
    except hf_mcan.InputError as error:
        print(error)
"""
REVISE = """
import contextlib, json, pickle, sys, hf_mcan, huggingface_hub, transformers
first, second, data, token, cache = sys.argv[3:]
hub, load = huggingface_hub.HfApi(token=token), transformers.AutoModelForVisualQuestionAnswering.from_pretrained
commit = hf_mcan.publish(first, "team/revised", token=token).rpartition("/")[2]
at_first = load("team/revised")
for name in ("team/unlisted", "team/nested-closed"):
    hub.create_repo(name)
hub.upload_folder(repo_id="team/unlisted", folder_path=first)
hub.upload_folder(repo_id="team/nested-closed", folder_path=first, path_in_repo="v1")
for name in ("team/revised", "team/unlisted"):
    for file in ("notes.txt", "image_encoder/notes.txt", "mine.py"):
        hub.upload_file(repo_id=name, path_or_fileobj=b"mine", path_in_repo=file)
    hf_mcan.publish(second, name, token=token)
models = {
    "at a revision": load("team/revised", revision=commit),
    "before a later commit": at_first,
    "with a subfolder, a token and a cache": load("team/nested-closed", subfolder="v1", token=token, cache_dir=cache),
}
found = {"token is pickled": any(token.encode() in pickle.dumps(model) for model in models.values())}
for name, model in models.items():
    try:
        found[name] = hf_mcan.evaluate(model, data)["accuracy"]
    except Exception as error:
        found[name] = str(error)
with contextlib.suppress(hf_mcan.InputError):  # so that a refusal fails its own test alone
    models["at a revision"].push_to_hub("team/restored", token=token)
with open(f"{cache}.json", "w") as file:
    json.dump(found, file)
"""
LOAD = """
import json, sys
from transformers import AutoModelForVisualQuestionAnswering, AutoProcessor, pipeline
picture, again, *names = sys.argv[1:]
for name in [*names, again]:
    vqa = pipeline("visual-question-answering", model=name, **trust)
    model = AutoModelForVisualQuestionAnswering.from_pretrained(name, **trust)
    inputs = AutoProcessor.from_pretrained(name, **trust)(images=[picture], text=["Is it red?"], return_tensors="pt")
    answers = [one(picture, "Is it red?")[0]["answer"] for one in (vqa, pipeline("mcan-vqa", model=name, **trust))]
    print(json.dumps([type(model).__module__.split(".")[0], model(**inputs).logits[0].tolist(), answers]))
    if name != again:
        vqa.save_pretrained(again)
"""


@pytest.fixture(scope="module")
def published(trained, shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hub")
    model = shutil.copytree(trained, folder / "model")
    (model / "training_args.bin").write_bytes(b"a pickle")
    with running_hub(folder / "home") as (hub, environment):
        hub.repositories |= {"team/public": {}, "team/pushed": {}}
        revised = (trained, ANOTHER_MODEL, shapes / "test.csv", TOKEN, folder / "cache")
        done = run_python("-c", PUBLISH + REVISE, model, TOKEN, *revised, env=environment)
        yield hub, environment, done.stdout.splitlines(), json.loads((folder / "cache.json").read_text())


@pytest.mark.parametrize("how", ["at a revision", "before a later commit", "with a subfolder, a token and a cache"])
def test_a_model_from_the_hub_gets_the_processor_that_was_saved_with_it(published, trained, shapes, how):
    assert published[3][how] == hf_mcan.evaluate(trained, shapes / "test.csv")["accuracy"]


def test_a_model_from_an_earlier_revision_is_pushed_with_its_own_processor(published):
    restored, original = (published[0].repositories[name] for name in ("team/restored", "team/published"))
    assert all(restored[file] == original[file] for file in ("processor_config.json", "tokenizer.json"))


def test_no_token_is_saved(published):
    hub, _, _, found = published
    assert not found["token is pickled"]
    assert not any(TOKEN.encode() in content for files in hub.repositories.values() for content in files.values())


@pytest.mark.parametrize("name", ["team/revised", "team/unlisted"])
def test_publishing_again_removes_the_earlier_models_files_and_no_others(published, name):
    files = published[0].repositories[name]
    assert "grounder/model.safetensors" in files and {"notes.txt", "mine.py"} <= files.keys()
    assert [file for file in files if file.startswith("image_encoder/")] == ["image_encoder/notes.txt"]


def test_a_missing_token_and_a_refusal_are_explained(published):
    hub, _, (no_token, refusal, url, *_), _ = published
    assert (
        "hf auth login" in no_token
        and "403 You may not write here" in refusal
        and url.startswith(f"{hub.url}/team/published")
    )


@pytest.mark.parametrize("name", ["team/published", "team/pushed"])
def test_only_the_model_goes_up_with_a_valid_card(published, trained, name):
    files = published[0].repositories[name]
    assert {file.rpartition(".")[2] for file in files} == {"json", "safetensors", "py", "md"}
    assert [file for file, content in files.items() if str(trained.parents[1]).encode() in content] == []
    card = ModelCard(files["README.md"].decode())
    assert card.data.pipeline_tag == "visual-question-answering" and f'model="{name}"' in card.text
    record = json.loads((trained / "training.json").read_text())
    assert f"| All | 16 | {record['scores']['accuracy']} |" in card.text


@pytest.mark.parametrize("name", ["team/changed", "team/saved-over"])
def test_changed_weights_do_not_get_the_old_scores(published, name):
    assert b"None has been measured" in published[0].repositories[name]["README.md"]


def test_a_private_model_never_goes_to_a_public_repository(published):
    hub, _, printed, _ = published
    assert hub.repositories["team/public"] == {} and "is public" in printed[3]
    assert "model.safetensors" in hub.repositories["team/secret"]


def test_a_new_repository_is_private_unless_told_otherwise_and_an_old_one_stays_as_it_is(published):
    hub = published[0]
    assert {"team/published", "team/changed"} <= hub.private
    assert all(hub.repositories[name] and name not in hub.private for name in ("team/open", "team/pushed"))


def test_a_busy_hub_is_not_blamed_on_the_token(published):
    assert all("try again later" in line and "token" not in line for line in published[2][-2:])


@pytest.mark.parametrize(
    ("start", "package"),
    [
        ("import hf_mcan; trust = {}", "hf_mcan"),
        (without("hf_mcan") + "trust = {'trust_remote_code': True}", "transformers_modules"),
    ],
    ids=["with the package", "without it"],
)
def test_a_fresh_process_gets_the_same_logits(published, trained, picture, start, package, tmp_path):
    inputs = AutoProcessor.from_pretrained(trained)(images=[picture], text=["Is it red?"])
    logits = AutoModelForVisualQuestionAnswering.from_pretrained(trained)(**inputs).logits[0].tolist()
    done = run_python("-c", start + LOAD, picture, tmp_path, "team/pushed", "team/published", env=published[1])
    assert (
        list(map(json.loads, done.stdout.splitlines())) == [[package, pytest.approx(logits, abs=1e-5), ["yes"] * 2]] * 3
    )


def test_every_family_loads_without_the_package_and_again_after_saving(tmp_path):
    torch.save(batch := random_batch(), tmp_path / "batch.pt")
    expected = {}
    for name in ("mcan-pretrained", "hiecoatt-parallel", "ban-counter", "dcn", "mfh", "butd"):
        (model := tiny_model(name)).save_pretrained(tmp_path / name)
        tiny_processor().save_pretrained(tmp_path / name)
        expected[name] = pytest.approx(model(**batch).logits[0].tolist(), abs=1e-5)
    code = """
import json, torch, transformers
logits = {}
for name in sys.argv[1:]:
    transformers.pipeline(model=name, trust_remote_code=True).save_pretrained(f"{name}-again")
    model = transformers.pipeline(model=f"{name}-again", trust_remote_code=True, device="cpu").model
    logits[name] = model(**torch.load("batch.pt")).logits[0].tolist()
print(json.dumps(logits))
"""
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    assert (
        json.loads(run_python("-c", without("hf_mcan") + code, *expected, cwd=tmp_path, env=environment).stdout)
        == expected
    )


ADAPT = """
import sys, hf_mcan, huggingface_hub, peft, torch, transformers
model, folder, token = sys.argv[1:]
hf_mcan.publish(model, "team/base", token=token)
lora = peft.LoraConfig(target_modules=["fc1"], init_lora_weights=False, lora_alpha=800)
base = transformers.AutoModelForVisualQuestionAnswering.from_pretrained("team/base")
peft.get_peft_model(base, lora).save_pretrained(folder)
hub = huggingface_hub.HfApi(token=token)
hub.create_repo("team/adapter")
hub.upload_folder(repo_id="team/adapter", folder_path=folder)
"""
ASK = """
import sys, transformers
for name in ("team/base", "team/adapter"):
    vqa = transformers.pipeline("mcan-vqa", model=name, trust_remote_code=True)
    print(vqa(sys.argv[1], "What colour is it?", candidate_labels=["red", "blue"])[1]["score"])
"""


def test_an_adapter_loads_by_its_hub_id_with_and_without_the_package(trained, picture, tmp_path):
    by_command = (
        'print(hf_mcan.ask("team/adapter", sys.argv[1], "What colour is it?", choices=["red", "blue"])[1]["score"])'
    )
    with running_hub(tmp_path / "home") as (_, environment):
        run_python("-c", ADAPT, trained, tmp_path / "adapter", TOKEN, env=environment)
        programs = [f"import hf_mcan\n{ASK}{by_command}", without("hf_mcan") + ASK]
        said = [run_python("-c", one, picture, env=environment, cwd=tmp_path).stdout for one in programs]
    (base, *adapted), (_, bare) = (list(map(float, one.split())) for one in said)
    assert [*adapted, bare] == pytest.approx([bare] * 3, rel=1e-3) and base != pytest.approx(bare, rel=1e-2)


def test_a_downloaded_model_answers_and_trains_with_no_network(blip, shapes, picture, tmp_path):
    online = """if True:
        import sys, hf_mcan, huggingface_hub
        blip, table, token = sys.argv[1:]
        hub = huggingface_hub.HfApi(token=token)
        hub.create_repo("team/blip")
        hub.upload_folder(repo_id="team/blip", folder_path=blip)
        settings = {"hidden_size": 16, "holdout": 0}
        hf_mcan.train(table, "model", encoder="team/blip", text_encoder="team/blip", epochs=1, settings=settings)
        hf_mcan.download("model", "whole")
        print(hf_mcan.predict("model", table, scores=True)[0]["score"])
    """
    offline = """if True:
        import sys, hf_mcan, pytest
        with pytest.raises((OSError, ValueError), match="hf-mcan download"):
            hf_mcan.predict("model", sys.argv[1])
        hf_mcan.train(sys.argv[1], "tuned", from_model="whole", epochs=1, settings={"holdout": 0})
        print(hf_mcan.predict("whole", sys.argv[1], scores=True)[0]["score"])
    """
    with running_hub(tmp_path / "home") as (_, environment):
        expected = run_python("-c", online, blip, shapes / "test.csv", TOKEN, env=environment, cwd=tmp_path).stdout
    shutil.rmtree(tmp_path / "home")
    said = run_python("-c", offline, shapes / "test.csv", env=environment | {"HF_HUB_OFFLINE": "1"}, cwd=tmp_path)
    assert float(said.stdout) == pytest.approx(float(expected), abs=1e-2)
