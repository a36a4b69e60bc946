import base64
import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.error import HTTPError

import pytest
from gradio import processing_utils
from gradio_client import Client, handle_file
from helpers import QUICK, free_port, write_table
from playwright.sync_api import expect

import hf_mcan
from hf_mcan.answering.answerer import Answerer
from hf_mcan.processing.networks import PixelsToRegions
from hf_mcan.sharing import service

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
        page.route("**/explain", held.append, times=1)
        page.get_by_alt_text("Example 1").click()
        expect(page.locator("#status")).to_have_text("Looking…")
        expect(best).to_be_hidden()
        page.get_by_role("button", name="Is it red?").click()
        expect(best).to_have_text("yes")
        with page.expect_response("**/explain"):
            held[0].continue_()
        page.wait_for_timeout(200)
        expect(best).to_have_text("yes")

        page.get_by_label("Picture", exact=True).set_input_files(shapes / "train.csv")
        expect(page.get_by_role("alert")).to_contain_text("it is not an image file")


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
    stalled = service.Service(Answerer.load(trained))
    with pytest.raises(service.Busy):
        for _ in range(service.MOST_WAITING + 1):
            stalled.submit(service.Job(b"", "Why?"))


def test_the_api_listens_on_loopback_and_encodes_a_picture_once(url, shapes, monkeypatch):
    looks, forward = [], PixelsToRegions.forward
    monkeypatch.setattr(PixelsToRegions, "forward", lambda *inputs: looks.append(1) or forward(*inputs))
    client, colours = Client(url, verbose=False, analytics_enabled=False), ["green", "blue", "green"]
    files = [handle_file(shapes / "images" / f"test-{colour}-2.png") for colour in colours]
    assert [client.predict(file, "What colour is it?", api_name="/ask")[0]["label"] for file in files] == colours
    assert url.startswith("http://127.0.0.1:") and len(looks) == 2


def test_a_large_upload_is_refused(url):
    body = (
        b'--x\r\nContent-Disposition: form-data; name="files"; filename="a.png"\r\n\r\n'
        + bytes(2**20 + 10)
        + b"\r\n--x--\r\n"
    )
    with pytest.raises(HTTPError, match="413"):
        urllib.request.urlopen(
            urllib.request.Request(f"{url}gradio_api/upload", body, {"Content-Type": "multipart/form-data; boundary=x"})
        )


def test_no_path_or_url_that_a_visitor_names_is_read(url, picture, monkeypatch):
    fetched = []
    monkeypatch.setattr(processing_utils, "async_ssrf_protected_download", lambda address, **_: fetched.append(address))

    def events(*data):
        request = urllib.request.Request(
            f"{url}gradio_api/call/ask", json.dumps({"data": data}).encode(), {"Content-Type": "application/json"}
        )
        return urllib.request.urlopen(
            f"{url}gradio_api/call/ask/{json.load(urllib.request.urlopen(request))['event_id']}"
        ).read()

    for place in (picture, f"{url}favicon.ico"):
        for extra in ({}, {"is_stream": True}):
            file = {"path": place, "meta": {"_type": "gradio.FileData"}} | extra
            assert b"event: error" in events(file, "What colour is it?") and b"event: error" in events(None, file)
        with pytest.raises(HTTPError, match="403") as refusal:
            urllib.request.urlopen(f"{url}gradio_api/file={place}")
    assert fetched == [] and refusal.value.read() == b"URLs are not fetched."


@pytest.mark.parametrize("headers", [{"Origin": "http://other.test"}, {"Host": "other.test"}])
def test_another_site_cannot_read_the_page_on_loopback(url, headers):
    with pytest.raises(HTTPError, match="403"):
        urllib.request.urlopen(urllib.request.Request(f"{url}about", headers=headers))
