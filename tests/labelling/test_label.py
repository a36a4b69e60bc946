"""Teachers, and training on what they say."""

import json
import math
import shutil
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
import transformers as hf
from helpers import BLIP_WORDS, QUICK, write_table
from PIL import Image

import hf_mcan
from hf_mcan import InputError, load_examples
from hf_mcan.labelling import server_teacher
from hf_mcan.labelling.local_teachers import BlipTeacher
from hf_mcan.labelling.teacher import Asked, best_of
from hf_mcan.processing.pictures import read_picture

COLOUR, IS_RED = "What colour is it?", "Is it red?"


@pytest.fixture
def pictures(shapes, tmp_path):
    (folder := tmp_path / "pictures").mkdir()
    for file in shapes.glob("images/test-*-[01].png"):
        shutil.copy(file, folder)
    return folder


def test_two_commands_make_a_model_from_a_folder(trained, shapes, encoder, picture, cli):
    assert (
        cli(f"label {shapes}/images -q '{COLOUR}' -q '{IS_RED} [yes|no]' -q 'Which?' --teacher {trained} -o a.csv")[0]
        == 0
    )
    flags = "--text-encoder none --epochs 12 --set hidden_size=32 --set final_fit=false --set question_only=false"
    status, out, _ = cli(f"train a.csv -o student --encoder {encoder} {flags}")
    assert status == 0 and "Agreement with the teacher" in out and "Accuracy" not in out
    assert hf.pipeline("vqa", model="student")(picture, COLOUR)[0]["answer"] == "red"
    card = Path("student/README.md").read_text()
    assert "by an unnamed model" in card and "Agreement with the teacher (%)" in card and "Accuracy (%)" not in card
    [row, *_] = load_examples("a.csv")
    assert (
        row["labelled_by"] == "model:model"
        and len(row["answers"]) == 3
        and row["answer_scores"][0] == float(row["score"])
    )


def test_peoples_answers_win_and_alone_count_as_accuracy(trained, pictures, encoder, tmp_path):
    hf_mcan.label(pictures, table := tmp_path / "a.jsonl", questions=[COLOUR], teacher=trained)
    rows = [json.loads(line) for line in table.read_text().splitlines()]
    rows[0]["answer"] = "navy"  # as in a spreadsheet, where the mark stays
    people = write_table(
        tmp_path / "b.csv", [{"image": rows[1]["image"], "question": COLOUR.upper(), "answer": "navy"}]
    )
    scores = hf_mcan.evaluate(trained, write_table(table, rows))
    assert (scores["accuracy"], scores["questions"], scores["agreement"], scores["teacher_questions"]) == (0, 1, 100, 5)
    record = hf_mcan.train(
        [table, people], tmp_path / "student", encoder=encoder, **QUICK | {"settings": {"holdout": 0}}
    )
    assert (record["questions"], record["teachers"]) == (6, {"an unnamed model": 4})
    assert hf_mcan.label(pictures, table, questions=[COLOUR, IS_RED], teacher=trained) == {"rows": 12, "unanswered": 0}
    assert load_examples(table)[0]["answer"] == "navy"
    with pytest.raises(InputError, match="did not write it"):
        hf_mcan.label(pictures, people, questions=[COLOUR], teacher=trained)


def test_a_table_with_nothing_to_ask_is_still_written(trained, shapes, tmp_path):
    assert hf_mcan.label(shapes / "test.csv", tmp_path / "a.csv", teacher=trained) == {"rows": 24, "unanswered": 0}
    assert load_examples(tmp_path / "a.csv")["answer"][:] == load_examples(shapes / "test.csv")["answer"][:]
    (tmp_path / "a.csv").write_text(titled := "Checked in May\n" + (tmp_path / "a.csv").read_text())
    assert hf_mcan.label(shapes / "test.csv", tmp_path / "a.csv", teacher=trained)["rows"] == 24
    assert (tmp_path / "a.csv").read_text() == titled


def test_blip_teaches_what_it_would_generate(blip, picture, monkeypatch):
    monkeypatch.setattr(hf_mcan.processing.encoder, "has_quick_bf16", lambda device: False)
    teacher, model = BlipTeacher(str(blip), torch.device("cpu")), hf.BlipForQuestionAnswering.from_pretrained(blip)
    free, chosen = teacher.answer(read_picture(picture), [Asked(COLOUR, None), Asked("is it?", ("red", "no pink"))])
    input_ids = teacher.blip.tokenizer(COLOUR, return_tensors="pt").input_ids
    input_ids[0, 0] = len(BLIP_WORDS) + 1
    pixels = teacher.grounder.normalizer(torch.tensor(teacher.grounder.resize(read_picture(picture))[None]))
    [ids] = model.generate(input_ids, pixels, interpolate_pos_encoding=True, max_new_tokens=12)
    assert teacher.blip.tokenizer.decode(ids[1:], skip_special_tokens=True) in free
    assert chosen.keys() == {"red", "no pink"} and sum(chosen.values()) == pytest.approx(1, abs=1e-3)


def test_blip_adds_up_the_spellings_of_an_answer(blip, picture, tmp_path):
    words = [{"red": "one", "green": "two", "blue": "2"}.get(word, word) for word in BLIP_WORDS]
    model = hf.BlipForQuestionAnswering.from_pretrained(blip).requires_grad_(False)
    decoder = model.text_decoder
    for name, parameter in decoder.named_parameters():
        parameter.fill_("LayerNorm.weight" in name)
    # The bias alone chooses the first word, and the second place ends the answer.
    head = decoder.cls.predictions
    head.bias.fill_(-20)
    for word, chance in {"one": 0.4, "two": 0.35, "2": 0.25}.items():
        head.bias[words.index(word)] = math.log(chance)
    decoder.bert.embeddings.position_embeddings.weight[1, 0] = 1
    head.transform.dense.weight[0, 0] = 1
    head.decoder.weight[words.index("[SEP]"), 0] = 20
    model.save_pretrained(tmp_path / "blip")
    hf.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(tmp_path / "blip")

    hf_mcan.label(picture, tmp_path / "a.csv", questions=["How many?"], teacher=tmp_path / "blip")
    [row] = load_examples(tmp_path / "a.csv")
    assert row["answers"] == ["two", "one"]
    assert row["answer_scores"] == pytest.approx([0.6, 0.4], abs=0.01)


@pytest.mark.parametrize(
    "pair", [("2 dogs", "two dogs"), ("Dog", "a dog."), ("t - shirt", "tshirt"), ("man's", "man ' s")]
)
def test_spellings_are_one_answer_unless_they_are_choices(pair):
    scores = {"other": 0.4, pair[0]: 0.3, pair[1]: 0.2}
    assert list(best_of(scores).items()) == [(pair[0], 0.5), ("other", 0.4)]
    assert best_of(scores, choices=list(scores)) == scores


@pytest.mark.parametrize("pair", [("B+", "B-"), ("vitamin A", "vitamin"), ("1-2", "12"), ("-1", "1"), ("a", "the")])
def test_different_answers_stay_apart(pair):
    assert tuple(best_of(dict.fromkeys(pair, 0.5))) == pair


class ChatServer(BaseHTTPRequestHandler):
    """POST /v1/chat/completions. `trouble` says, from a request's number and body, which status to give instead."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with self.server.lock:
            self.server.requests.append(body)
            status = self.server.trouble(len(self.server.requests), body) or 200
        reply = {"error": {"message": "logprobs, or some other trouble", "type": "error", "param": None, "code": None}}
        if status == 200:
            assert self.path == "/v1/chat/completions" and body["model"] == "llava"
            pixel = (
                read_picture(body["messages"][0]["content"][0]["image_url"]["url"])
                .resize((1, 1), Image.Resampling.BOX)
                .getpixel((0, 0))
            )
            colour = ["Red", "Green", "Blue"][pixel.index(max(pixel))]
            self.server.answered += 1
            tokens = {"content": [{"token": colour, "logprob": math.log(0.5), "bytes": None, "top_logprobs": []}]}
            message = {"role": "assistant", "content": f"{colour}."}
            choice = {
                "index": 0,
                "message": message,
                "finish_reason": "stop",
                "logprobs": tokens if body.get("logprobs") else None,
            }
            reply = {
                "id": "chatcmpl-1",
                "object": "chat.completion",
                "created": 0,
                "model": "llava",
                "choices": [choice],
            }
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After", "0.01")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), ChatServer) as running:
        running.requests, running.answered, running.lock = [], 0, threading.Lock()
        running.options = {
            "questions": [COLOUR],
            "teacher": "llava",
            "server": f"http://127.0.0.1:{running.server_port}/v1",
        }
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


def all_are_right(table):
    return all(row["answer"] and row["answer"] in row["image"].rpartition("/")[2] for row in load_examples(table))


@pytest.mark.parametrize(
    ("trouble", "score"),
    [
        (lambda number, _: {1: 429, 3: 500, 4: 503}.get(number), "0.5"),
        (lambda _, body: 400 * ("logprobs" in body), None),
    ],
)
def test_a_servers_limits_and_errors_are_survived(server, pictures, trouble, score, tmp_path):
    server.trouble = trouble
    assert hf_mcan.label(pictures, table := tmp_path / "a.csv", **server.options) == {"rows": 6, "unanswered": 0}
    assert all_are_right(table) and set(load_examples(table)["score"]) == {score}


def test_a_server_that_stays_down_loses_nothing(server, pictures, tmp_path, monkeypatch):
    monkeypatch.setattr(server_teacher, "RETRIES", 1)
    server.trouble = lambda number, _: 500 * (number > 2)
    with pytest.raises(InputError, match="same command goes on"):
        hf_mcan.label(pictures, table := tmp_path / "a.csv", **server.options)
    assert sum(map(bool, load_examples(table)["answer"])) == 2
    server.trouble = lambda *_: None
    hf_mcan.label(pictures, table, **server.options)
    assert all_are_right(table) and server.answered == 6


def test_a_killed_run_goes_on(server, pictures, tmp_path):
    code = "import hf_mcan, json, sys; hf_mcan.labelling.server_teacher.ServerTeacher.at_once = 1\n"
    code += "hf_mcan.label(*sys.argv[1:3], **json.loads(sys.argv[3]))"
    process = subprocess.Popen(
        [sys.executable, "-c", code, pictures, table := tmp_path / "a.csv", json.dumps(server.options)]
    )
    server.trouble = lambda number, _: number == 4 and (process.kill() or process.wait() and 500)
    assert process.wait(300) == -signal.SIGKILL and not table.exists()
    hf_mcan.label(pictures, table, **server.options)
    assert all_are_right(table) and server.answered == 6
