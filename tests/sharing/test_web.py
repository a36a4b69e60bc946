import json
import shutil
import urllib.request
from urllib.error import HTTPError

import pytest
from gradio import processing_utils
from gradio_client import Client, handle_file
from helpers import QUICK, free_port, write_table
from playwright.sync_api import expect, sync_playwright

import hf_mcan
from hf_mcan.processing.networks import PixelsToRegions

SCRIPT = "<script>document.title='ran'</script><b>a|b $x^$</b>"


@pytest.fixture(scope="module")
def url(shapes, encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("web")
    examples = hf_mcan.load_examples(shapes / "train.csv").remove_columns(["answers"])
    rows = [row | {"answer": SCRIPT} if row["answer"] == "no" else row for row in examples]
    hf_mcan.train(write_table(folder / "a.csv", rows), folder / "model", encoder=encoder, **QUICK | {"epochs": 30})
    page = hf_mcan.serve(folder / "model", port=free_port(), max_upload_mb=1, block=False)
    yield page.local_url
    page.close()


def test_a_visitor_uploads_asks_and_reads_the_answer(url, picture, shapes):
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.route(lambda address: not address.startswith((url, "blob:", "data:")), lambda route: route.abort())
        for file, shown in ((picture, SCRIPT), (shapes / "train.csv", "it is not an image file")):
            page.goto(url)
            page.locator("input[type=file]").first.set_input_files(file)
            expect(page.locator(".file-preview")).to_be_visible(timeout=60_000)
            page.get_by_label("Question").fill("What colour is it?")
            page.get_by_role("button", name="Ask").click()
            expect(page.get_by_text(shown).first).to_be_visible(timeout=60_000)
            if file == picture:
                expect(page.locator("#answers h2")).to_have_text("red")
                expect(page.locator("#attention img")).to_be_visible()
        assert page.title() == "Ask about a picture"


def test_the_api_listens_on_loopback_and_encodes_a_picture_once(url, shapes, monkeypatch):
    encoded, forward = [], PixelsToRegions.forward
    monkeypatch.setattr(PixelsToRegions, "forward", lambda *inputs: encoded.append(1) or forward(*inputs))
    client, colours = Client(url, verbose=False, analytics_enabled=False), ["green", "blue", "green"]
    files = [handle_file(shapes / "images" / f"test-{colour}-2.png") for colour in colours]
    assert [client.predict(file, "What colour is it?", api_name="/ask")[0]["label"] for file in files] == colours
    assert url.startswith("http://127.0.0.1:") and len(encoded) == 2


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
