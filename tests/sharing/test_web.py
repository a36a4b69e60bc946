import _thread
import base64
import json
import signal
import socket
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from urllib.error import HTTPError

import pytest
from fastapi import FastAPI
from helpers import QUICK, free_port, write_table
from PIL import Image
from playwright.sync_api import expect

import hf_mcan
from hf_mcan.answering.predictor import Predictor
from hf_mcan.processing.backbones import PixelsToRegions
from hf_mcan.sharing import service
from hf_mcan.support import servers

SCRIPT = "<script>document.title='ran'</script><b>a|b $x^$</b>"


@pytest.fixture(scope="module")
def url(shapes, encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("web")
    examples = hf_mcan.load_examples(shapes / "train.csv").remove_columns(["answers"])
    rows = [row | {"answer": SCRIPT} if row["answer"] == "no" else row for row in examples]
    hf_mcan.train(write_table(folder / "a.csv", rows), folder / "model", encoder=encoder, **QUICK | {"epochs": 30})
    offered = {"examples": shapes / "images/test-red-1.png", "questions": ["What colour is it?", "Is it red?"]}
    page = hf_mcan.serve(folder / "model", port=free_port(), max_upload_mb=1, block=False, **offered)
    yield page.local_url
    page.close()


def encoded(file):
    return base64.b64encode(Path(file).read_bytes()).decode()


def post(url, body):
    try:
        with urllib.request.urlopen(urllib.request.Request(f"{url}vqa", json.dumps(body).encode())) as response:
            return response.status, json.load(response)
    except HTTPError as error:
        return error.code, json.load(error)


GIVE = """([kind, data]) => {
    const transfer = new DataTransfer();
    const bytes = Uint8Array.from(atob(data), letter => letter.charCodeAt());
    transfer.items.add(new File([bytes], "a.png", {type: "image/png"}));
    const options = {bubbles: true, clipboardData: transfer, dataTransfer: transfer};
    document.querySelector("#drop").dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options));
}"""


def test_a_visitor_on_a_phone_sees_the_picture_and_never_a_stale_answer(url, browser, picture, shapes):
    with browser(url, 390) as page:
        best = page.locator("#answers span").first
        page.get_by_label("Picture", exact=True).set_input_files(picture)
        expect(page.locator("#picture")).to_have_attribute("src", f"data:image/png;base64,{encoded(picture)}")
        page.get_by_role("button", name="What colour is it?").click()
        expect(best).to_have_text("red", timeout=60_000)
        expect(page.locator("#words span")).to_have_text(["What", "colour", "is", "it"])
        assert page.get_by_text(SCRIPT).is_visible() and page.title() == "Ask about a picture"
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
        for kind, colour in (("drop", "green"), ("paste", "blue")):
            page.evaluate(GIVE, [kind, encoded(picture.replace("red", colour))])
            expect(best).to_have_text(colour)

        held = []
        page.route("**/vqa", held.append, times=1)
        page.get_by_alt_text("Example 1").click()
        expect(page.locator("#status")).to_have_text("Looking…")
        expect(best).to_be_hidden()
        page.get_by_role("button", name="Is it red?").click()
        expect(best).to_have_text("yes")
        with page.expect_response("**/vqa"):
            held[0].continue_()
        page.wait_for_timeout(200)
        expect(best).to_have_text("yes")

        page.get_by_label("Picture", exact=True).set_input_files(shapes / "train.csv")
        expect(page.get_by_role("alert")).to_contain_text("it is not an image file")
        expect(page.locator("#hint")).to_have_text("Choose another picture")


def test_choices_and_evidence_on_a_dark_phone_with_a_tall_picture(url, browser, picture, tmp_path):
    Image.open(picture).resize((300, 900)).save(tall := tmp_path / "tall.png")
    with browser(url, 390) as page:
        page.emulate_media(color_scheme="dark")
        page.set_viewport_size({"width": 390, "height": 660})
        page.get_by_label("Picture", exact=True).set_input_files(tall)
        page.get_by_label("Choices").fill("Blue, Red")
        page.get_by_label("Question").fill("What colour is it?")
        page.get_by_role("button", name="Ask").click()
        expect(page.locator("#scale")).to_contain_text("sum to 1")
        expect(page.locator("#answers span")).to_have_text(["Red", "Blue"])
        expect(page.locator("#legend")).to_be_visible()
        for shown in (page.locator("#answers li").first, page.locator("#picture")):
            expect(shown).to_be_in_viewport(ratio=0.9)
        drawn = page.locator("#picture").get_attribute("src")
        page.get_by_role("button", name="Original").click()
        expect(page.locator("#picture")).not_to_have_attribute("src", drawn)
        assert "dark" not in page.locator("#caption").text_content()

        page.get_by_label("Question").fill("ما لون السيارة")
        page.get_by_role("button", name="Ask").click()
        expect(page.locator("#words span")).to_have_count(3)
        first, second = (page.locator("#words span").nth(n).bounding_box()["x"] for n in (0, 1))
        assert first > second


PASTE_FROM_AN_OFFICE_PROGRAM = """field => {
    const clipboardData = new DataTransfer();
    clipboardData.setData("text/plain", "Is it red?");
    clipboardData.items.add(new File(["x"], "image.png", {type: "image/png"}));
    field.dispatchEvent(new ClipboardEvent("paste", {bubbles: true, clipboardData}));
}"""


def test_the_page_keeps_a_visitors_picture_and_explains_what_it_shows(url, browser, monkeypatch):
    monkeypatch.setattr("hf_mcan.answering.overlay.CLEAR_FALL", 1e9)
    with browser(url, 360) as page:
        page.set_viewport_size({"width": 360, "height": 480})
        page.get_by_alt_text("Example 1").click()
        shown = page.locator("#picture").get_attribute("src")
        page.get_by_label("Question").evaluate(PASTE_FROM_AN_OFFICE_PROGRAM)
        page.get_by_label("Question").fill("What colour is it?")
        expect(page.locator("#status")).to_contain_text("Press Ask")
        page.get_by_label("Choices").fill("red blue")
        page.get_by_role("button", name="Ask").click()
        expect(page.locator("#error")).to_contain_text("at least two choices")
        expect(page.locator("#picture")).to_have_attribute("src", shown)

        page.get_by_role("button", name="Is it red?").click()
        expect(page.get_by_label("Choices")).to_have_value("")
        expect(page.locator("#caption")).to_contain_text("No place is coloured")
        expect(page.locator("#answers li").first).to_be_in_viewport(ratio=0.9)


def test_the_page_says_why_there_is_no_answer(url, browser, tmp_path):
    with browser(url) as page:
        alert, ask = page.get_by_role("alert"), page.get_by_role("button", name="Ask")
        page.get_by_alt_text("Example 1").click()
        page.get_by_label("Question").fill("red " * 300)
        ask.click()
        expect(alert).to_contain_text("300 tokens, and this model reads 256")
        page.get_by_label("Question").fill("Is it red?")
        page.route("**/vqa", lambda route: route.fulfill(status=502, json={"detail": "a proxy's"}), times=1)
        ask.click()
        expect(alert).to_contain_text("status 502")
        page.evaluate(
            "() => { const real = AbortSignal.timeout; AbortSignal.timeout = () => real.call(AbortSignal, 50) }"
        )
        page.route("**/vqa", lambda route: None, times=1)
        ask.click()
        expect(alert).to_contain_text("No answer came in 90 s")
        (tiny := tmp_path / "a.txt").write_text("hello")
        page.reload()
        page.get_by_label("Question").fill("Is it red?")
        page.get_by_label("Picture", exact=True).set_input_files(tiny)
        expect(alert).to_contain_text("it is not an image file")


def test_stalled_uploads_hold_up_nobody_and_end_quietly(url, picture, capfd):
    def health():
        return json.load(urllib.request.urlopen(f"{url}health"))

    with ExitStack() as stack:
        address = ("127.0.0.1", int(url.strip("/").rpartition(":")[2]))
        stalled = [stack.enter_context(socket.create_connection(address, 30)) for _ in range(servers.MOST_UPLOADS)]
        for count, one in enumerate(stalled, 1):
            one.sendall(b"POST /vqa HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: 9999\r\n\r\n{")
            assert any(health()["uploading"] == count or time.sleep(0.01) for _ in range(500))
        assert post(url, {"inputs": {"image": encoded(picture), "question": "Is it red?"}})[1][0]["answer"] == "yes"
        assert stalled[0].recv(999).startswith(b"HTTP/1.1 408")
    assert any(not health()["uploading"] or time.sleep(0.01) for _ in range(500))
    assert "Traceback" not in capfd.readouterr().err


def test_a_connection_sends_its_reply_without_delay():
    with servers._listener("127.0.0.1", 0) as listener, socket.create_connection(listener.getsockname()):
        connection, _ = listener.accept()
        with connection:
            assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)


def test_running_out_of_memory_is_said(url, picture, monkeypatch):
    monkeypatch.setattr(hf_mcan.MCANModel, "fuse", lambda *_: bytearray(2**60))
    status, reply = post(url, {"inputs": {"image": encoded(picture), "question": "Why?"}})
    assert status == 503 and "Out of memory" in reply["error"]


@pytest.mark.parametrize(
    "interrupt",
    [lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT), _thread.interrupt_main],
    ids=["a signal", "as on Windows, where it wakes no wait"],
)
def test_ctrl_c_lets_a_request_finish_before_the_servers_files_are_let_go(interrupt):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    app, held, events = FastAPI(), ExitStack(), []
    held.callback(events.append, "let go")

    @app.get("/")
    def save():
        time.sleep(0.2)  # until the main thread waits
        interrupt()
        time.sleep(1)
        events.append("saved")

    server = servers.Running(app, 0, held)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(urllib.request.urlopen, server.local_url, timeout=30)
        server.wait()
    assert (events, reply.result().status) == (["saved", "let go"], 200)


def test_many_callers_each_get_their_own_answer_and_nothing_is_drawn(url, picture, monkeypatch):
    monkeypatch.setattr(hf_mcan.Explanation, "of", None)
    colours = ["red", "green", "blue", None] * 16

    def ask(number):
        image = encoded(picture.replace("red", colours[number])) if colours[number] else "A" * 64
        return post(
            url, {"inputs": {"image": image, "question": "What colour is it?"}, "parameters": {"top_k": number % 3 + 1}}
        )

    with ThreadPoolExecutor(32) as pool:
        for number, (status, reply) in enumerate(pool.map(ask, range(len(colours)))):
            assert (
                (reply[0]["answer"], len(reply)) == (colours[number], number % 3 + 1)
                if colours[number]
                else status == 400
            )
    assert json.load(urllib.request.urlopen(f"{url}health"))["status"] == "ok"


@pytest.mark.parametrize(
    ("inputs", "parameters", "status", "message"),
    [
        ({"image": "http://127.0.0.1/a.png"}, {}, 400, "URLs and paths are not read"),
        ({"image": "A" * 1_500_000}, {}, 413, "over the limit"),
        ({"question": "x" * 20_000}, {}, 400, "10,000 characters"),
        ({"question": "red " * 257}, {}, 400, "257 tokens"),
        ({"question": "Why \ud83d"}, {}, 400, "half an emoji"),
        ({}, {"candidate_labels": ["a", "\ud83d"]}, 400, "half an emoji"),
        ({}, {"candidate_labels": ["a", "b" * 100_000]}, 400, "1,000 characters"),
        ({"question": 7}, {}, 400, "a question"),
        ({}, {"top_k": "2"}, 400, "top_k"),
        ({}, {"candidate_labels": [1]}, 400, "texts"),
    ],
)
def test_a_bad_request_is_refused_in_words(url, picture, inputs, parameters, status, message):
    got, reply = post(
        url, {"inputs": {"image": encoded(picture), "question": "Why?"} | inputs, "parameters": parameters}
    )
    assert got == status and message in reply["error"]


def test_a_full_queue_refuses_at_once(trained, picture, monkeypatch):
    monkeypatch.setattr(service.Service, "_work", lambda self: None)
    stalled = service.Service(Predictor.load(trained))
    with pytest.raises(servers.Refusal, match="waiting already"):
        for _ in range(service.MOST_WAITING + 1):
            stalled.submit(service.Job(b"", "Why?"))


def test_the_api_listens_on_loopback_and_encodes_a_picture_once(url, shapes, monkeypatch):
    looks, forward = [], PixelsToRegions.forward
    monkeypatch.setattr(PixelsToRegions, "forward", lambda *inputs: looks.append(1) or forward(*inputs))
    colours = ["green", "blue", "green"]
    asked = [
        {"image": encoded(shapes / f"images/test-{one}-2.png"), "question": "What colour is it?"} for one in colours
    ]
    assert [post(url, {"inputs": one})[1][0]["answer"] for one in asked] == colours
    assert url.startswith("http://127.0.0.1:") and len(looks) == 2


@pytest.mark.parametrize("headers", [{"Origin": "http://other.test"}, {"Host": "other.test"}])
def test_another_site_cannot_read_the_page_on_loopback(url, headers):
    with pytest.raises(HTTPError, match="403"):
        urllib.request.urlopen(urllib.request.Request(f"{url}about", headers=headers))
