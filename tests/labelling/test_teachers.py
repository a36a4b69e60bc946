"""Only an answer becomes a label: never a thought, a refusal or an error."""

import json
import math
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from PIL import Image

import hf_mcan
from hf_mcan import InputError
from hf_mcan.labelling import local_teachers
from hf_mcan.labelling.server_teacher import ServerTeacher
from hf_mcan.labelling.teacher import Asked, chat_prompt

COLOUR, YES_NO, COLOURS = "What colour is it?", ("yes", "no"), ("red", "blue")
PICTURE = Image.new("RGB", (40, 24), "red")


class ChatServer(BaseHTTPRequestHandler):
    """`reply` gives a status and a body for each request."""

    def do_POST(self):
        self.server.requests.append(request := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        status, body = self.server.reply(request)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), ChatServer) as running:
        running.requests, running.url = [], f"http://127.0.0.1:{running.server_port}/v1"
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield running
        running.shutdown()


def said(content, finish_reason="stop", tokens=(), **message):
    logprobs = {"content": [{"token": token, "logprob": math.log(0.5)} for token in tokens]}
    message |= {"role": "assistant", "content": content}
    return 200, {"choices": [{"message": message, "finish_reason": finish_reason, "logprobs": logprobs}]}


def refused(message, status=400):
    return status, {"error": {"message": message}}


def label_all(server, shapes, table):
    return hf_mcan.label(shapes / "images", table, questions=["Which?"], teacher="llava", server=server.url)


@pytest.mark.parametrize(
    ("reply", "choices", "expected"),
    [
        (said("<think>\nIt could be", "length"), None, None),
        (said("The user asks", "length"), None, None),
        (said("<think>\nIt could be"), None, None),
        (said("Blocked", "content_filter"), None, None),
        (said("No", refusal="No"), YES_NO, None),
        (said("I'm sorry, I can’t help with that."), None, None),
        (said("That cannot be determined."), None, None),
        (said("I have no way to tell."), YES_NO, None),
        (said("No clear view of it."), YES_NO, None),
        (said("It is not red."), COLOURS, None),
        ((200, {"error": {"message": "busy"}}), None, None),
        (said("<think>\nBlue? No.\n</think>\n\nRed."), COLOURS, "red"),
        (said("Blue? No.</think><answer>Red</answer>"), None, "red"),
        (said("It looks warm.\n**Final answer:** Red"), None, "red"),
        (said([{"type": "thinking", "thinking": []}, {"type": "text", "text": "Red"}]), None, "red"),
        (said("No, it is blue."), YES_NO, "no"),
        (said("The square is red."), COLOURS, "red"),
        (said("Cannot tell."), ("yes", "cannot tell"), "cannot tell"),
        (said("Stage I"), None, "Stage I"),
    ],
)
def test_only_a_servers_final_answer_is_taken(server, reply, choices, expected):
    server.reply = lambda _: reply
    [answers] = ServerTeacher("llava", server.url).answer(PICTURE, [Asked(COLOUR, choices)])
    assert next(iter(answers), None) == expected


def test_a_thinking_model_has_room_and_its_score_is_its_answers(server):
    tokens = ["<think>", *["Red", "?"] * 500, "</think>", "Red"]
    server.reply = lambda request: said("Red", tokens=tokens) if request["max_tokens"] > 2000 else said("", "length")
    assert list(ServerTeacher("llava", server.url).answer(PICTURE, [Asked(COLOUR, None)])) == [{"red": 0.5}]


def test_each_parameter_is_refused_only_once(server, shapes, tmp_path):
    refusals = {
        "max_tokens": refused("Use 'max_completion_tokens' in place of 'max_tokens'."),
        "temperature": refused("Only the default 'temperature' is supported."),
        "logprobs": refused("This model gives no logprobs.", 403),
    }
    server.reply = lambda request: next((refusals[name] for name in refusals if name in request), said("Red"))
    assert label_all(server, shapes, tmp_path / "a.csv") == {"rows": 48, "unanswered": 0}
    assert len(server.requests) == 48 + 3 and "max_completion_tokens" in server.requests[-1]


@pytest.mark.parametrize("reply", [refused("It takes no pictures."), said("I cannot see: it takes no pictures.")])
def test_a_server_that_refuses_everything_stops_the_run(server, reply, shapes, tmp_path):
    server.reply = lambda _: reply
    with pytest.raises(InputError, match="answers nothing.*takes no pictures"):
        label_all(server, shapes, tmp_path / "a.csv")
    assert len(server.requests) < 24


def test_rows_that_are_always_refused_do_not_keep_a_run_from_the_rest(server):
    server.reply = lambda request: refused("Not that.") if "Who" in str(request) else said("Red")
    asked = [Asked("Who?", None)] * 20 + [Asked(COLOUR, None)]
    assert list(ServerTeacher("llava", server.url).answer(PICTURE, asked)) == [{}] * 20 + [{"red": None}]


@pytest.fixture
def teacher(llava, monkeypatch):
    monkeypatch.setattr(local_teachers, "has_quick_bf16", lambda device: False)
    return local_teachers.ChatTeacher(llava, torch.device("cpu"))


def test_a_chat_model_encodes_the_picture_once_and_says_what_it_would_generate(teacher):
    inputs, looks = teacher._inputs(PICTURE, chat_prompt(asked := Asked(COLOUR, None))), []
    ids = teacher.model.generate(inputs.input_ids, pixel_values=inputs.pixel_values, max_new_tokens=8)
    ids = ids[0, inputs.input_ids.shape[1] :].tolist()
    teacher.ends = {last := list(dict.fromkeys(ids))[-1]}
    teacher.model.model.vision_tower.register_forward_hook(lambda *_: looks.append(1))
    free, chosen = teacher.answer(PICTURE, [asked, Asked("is it <image>?", ("red", "no pink"))])
    assert len(looks) == 1 and chosen.keys() == {"red", "no pink"}
    assert list(free) == [teacher.tokenizer.decode(ids[: ids.index(last)], skip_special_tokens=True)]


@pytest.mark.parametrize(
    ("opening", "script", "choices", "expected"),
    [
        ("", "<think> " + "blue ? " * 40 + "</think> red", None, ["red"]),
        ("", "<think> blue ? </think> red", COLOURS, ["red"]),
        (" <think>", "blue ? </think> red", COLOURS, ["red"]),
        ("", "<think> blue", None, []),
        ("", "it is " * 40, None, []),
        ("", "sorry no", None, []),
    ],
    ids=["a long thought", "choices", "the template's thought", "an open thought", "no end", "a refusal"],
)
def test_only_a_chat_models_final_answer_is_taken(teacher, opening, script, choices, expected):
    teacher.network.processor.chat_template += opening
    tokens = iter(teacher.tokenizer(script).input_ids)  # its [CLS] is spent on the picture's part of the prompt

    def follow_script(module, inputs, logits):
        logits[..., next(tokens, 0)] += 100

    teacher.model.lm_head.register_forward_hook(follow_script)
    assert list(teacher.answer(PICTURE, [Asked(COLOUR, choices)])[0]) == expected


def test_a_chat_model_in_half_precision_keeps_its_rotary_frequencies(llava, monkeypatch):
    monkeypatch.setattr(local_teachers, "has_quick_bf16", lambda device: True)
    model = local_teachers.ChatTeacher(llava, torch.device("cpu")).model
    assert (model.dtype, model.model.language_model.rotary_emb.inv_freq.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize(
    "message",
    [
        "This model's maximum context length is 8192 tokens. However, you requested 8800 tokens.",
        "Requested token count exceeds the model's maximum context length of 8192 tokens.",
    ],
)
def test_a_server_with_a_short_context_is_asked_for_no_length(server, message, shapes, tmp_path):
    server.reply = lambda request: refused(message) if any("tokens" in name for name in request) else said("Red")
    assert label_all(server, shapes, tmp_path / "a.csv") == {"rows": 48, "unanswered": 0}
    assert len(server.requests) == 48 + 2
