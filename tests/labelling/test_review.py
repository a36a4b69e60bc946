import json
import urllib.request
from contextlib import closing
from urllib.error import HTTPError

import pytest
from helpers import QUICK, write_table
from playwright.sync_api import expect

import hf_mcan
from hf_mcan import InputError, load_examples

SCRIPT = "<img src=x onerror=\"document.title='ran'\">"


@pytest.fixture
def table(shapes, tmp_path):
    """Twenty pictures. The teacher is least sure of the later ones, and says "rare" of one."""
    rows = []
    for number, file in enumerate(sorted(shapes.glob("images/*"))[:20]):
        answer = "rare" if number == 1 else "common"
        listed = json.dumps(
            [{"answer": answer, "score": (score := 0.9 - number / 100)}, {"answer": SCRIPT, "score": 0.1}]
        )
        marks = {"score": score, "labelled_by": "model:blip", "teacher_answers": listed}
        rows.append({"Photo": file, "Question": f"{SCRIPT} {number}", "Answer": answer, "ward": "007"} | marks)
    return write_table(tmp_path / "a.csv", rows)


def test_a_person_reviews_with_one_key_and_the_sample_is_scored_on(table, browser, encoder, tmp_path):
    original, seen = table.read_bytes(), []
    with closing(hf_mcan.review(table, port=0, block=False)) as server, browser(server.local_url, 390) as page:
        for place, keys in enumerate([["Enter"], ["2"], ["p", "i", "n", "k", "3", "Enter"], ["ArrowDown"]], 1):
            expect(page.locator("#count")).to_contain_text(
                f"{place} of 20: {'a random' if place < 3 else 'the doubtful'}"
            )
            seen.append(int(page.locator("#question").inner_text().split()[-1]))
            assert page.locator("#picture").evaluate("image => image.naturalWidth") == 40
            for key in keys:
                page.keyboard.press(key)
        expect(page.locator("#count")).to_contain_text("5 of 20")
        assert page.title() == "Review the answers" and page.evaluate("document.documentElement.scrollWidth") <= 390
        rows = load_examples(table)  # while the server still runs
        assert [(rows[n]["answer"], rows[n]["review"]) for n in seen] == [
            ("common", "sample"),
            (SCRIPT, "sample"),
            ("pink3", "checked"),
            ("rare", None),
        ]
        assert seen[2] == max(set(range(20)) - set(seen[:2])) and set(rows["ward"]) == {"007"}
    assert (
        table.read_text().startswith("Photo,Question,Answer")
        and (tmp_path / "a.before-review.csv").read_bytes() == original
    )
    scores = hf_mcan.train(table, tmp_path / "model", encoder=encoder, **QUICK)["scores"]
    assert scores["questions"] == 2 and scores["accuracy"] is not None


def test_no_other_site_run_or_edit_is_overridden(table):
    def post(headers):
        with pytest.raises(HTTPError) as refusal:
            urllib.request.urlopen(
                urllib.request.Request(f"{server.local_url}answer", b'{"row": 0, "answer": "x"}', headers)
            )
        return refusal.value.read().decode()

    with closing(hf_mcan.review(table, port=0, block=False)) as server:
        assert "only itself" in post({"Origin": "http://other.test"}) and "only itself" in post({"Host": "other.test"})
        with pytest.raises(InputError, match="Another run"):
            hf_mcan.review(table, port=0, block=False)
        table.write_text(edited := table.read_text().replace("007", "8"))
        assert "Another program has changed" in post({}) and table.read_text() == edited


def test_a_table_with_no_header_is_refused_and_left_as_it_is(picture, tmp_path):
    (table := tmp_path / "a.csv").write_text(text := f"{picture},What is it?,red\n")
    with pytest.raises(InputError, match="Give it a header"):
        hf_mcan.review(table, columns={"image": 1, "question": 2, "answer": 3}, port=0, block=False)
    assert table.read_text() == text


def test_a_group_named_sample_is_not_taken_for_the_reviews(shapes, encoder, tmp_path):
    def held_out(name):
        rows = [row | {"site": name if n < 20 else n} for n, row in enumerate(load_examples(shapes / "test.csv"))]
        table = write_table(tmp_path / f"{name}.jsonl", rows)
        return hf_mcan.train(table, tmp_path / name, encoder=encoder, group_by="site", **QUICK)["scores"]["questions"]

    assert held_out("sample") == held_out("other") < 20
