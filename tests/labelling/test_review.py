import json
import urllib.request
from contextlib import closing
from urllib.error import HTTPError
from urllib.parse import urlsplit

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


def shown(page, done=None):
    """The number of the row on the page, once it can be answered."""
    if done is not None:
        expect(page.locator("#progress")).to_have_js_property("value", done)
    expect(page.locator("#question")).to_be_visible()
    expect(page.locator("#accept")).to_be_enabled()
    return int(page.locator("#question").inner_text().split()[-1])


def peoples(table):
    return {number: row["answer"] for number, row in enumerate(load_examples(table)) if row["labelled_by"] == "person"}


def serving(table, port=0):
    return closing(hf_mcan.review(table, port=port, block=False))


def test_a_person_reviews_by_keyboard_and_the_sample_is_scored_on(table, browser, encoder, tmp_path):
    original, seen = table.read_bytes(), []
    with serving(table) as server, browser(server.local_url, 390) as page:
        for done, keys in enumerate([["Enter"], ["Tab", "Enter"], ["p", "i", "n", "k", "3", "Enter"], ["ArrowDown"]]):
            seen.append(shown(page, done))
            assert ("random sample" in page.locator("#count").inner_text()) == (done < 2)
            assert page.locator("#picture").evaluate("image => image.naturalWidth") == 40
            for key in keys:
                page.keyboard.press(key)
        assert shown(page) not in seen
        assert page.title() == "Review the answers" and page.evaluate("document.documentElement.scrollWidth") <= 390
        rows = load_examples(table)  # while the server still runs
        assert [(rows[n]["answer"], rows[n]["review"]) for n in seen] == [
            ("common", "sample"),
            (SCRIPT, "sample"),
            ("pink3", "checked"),
            ("rare", "skipped"),
        ]
        assert seen[2] == max(set(range(20)) - set(seen[:2])) and set(rows["ward"]) == {"007"}
    assert (
        table.read_text().startswith("Photo,Question,Answer")
        and (tmp_path / "a.before-review.csv").read_bytes() == original
    )
    scores = hf_mcan.train(table, tmp_path / "model", encoder=encoder, **QUICK)["scores"]
    assert scores["questions"] == 2 and scores["accuracy"] is not None


@pytest.mark.parametrize("answers", [["2 dogs", "1"], ['["red" "blue"]', "=1+1"]])
def test_what_is_typed_is_what_is_saved(table, browser, answers):
    meant = {}
    with serving(table) as server, browser(server.local_url) as page:
        for done, answer in enumerate(answers):
            meant[shown(page, done)] = answer
            page.keyboard.type(f"{answer}\n", delay=20)
        shown(page, 2)
    assert peoples(table) == meant


def test_typing_during_a_save_is_kept_but_answers_no_unseen_row(table, browser):
    with serving(table) as server, browser(server.local_url) as page:
        first, held = shown(page), []
        page.route("**/*", lambda route: held.append(route), times=1)
        page.keyboard.type("red\nblind\nli")
        while not held:
            page.wait_for_timeout(10)
        held[0].continue_()
        second = shown(page, 1)
        page.keyboard.type("ght green\n")
        shown(page, 2)
    assert peoples(table) == {first: "red", second: "light green"}


def test_a_button_does_what_it_says_and_a_double_click_does_it_once(table, browser):
    with serving(table) as server, browser(server.local_url) as page:
        skipped = shown(page)
        page.locator("#skip").press("Enter")
        expect(page.locator("#question")).not_to_have_text(f"{SCRIPT} {skipped}")
        accepted = shown(page)
        assert not peoples(table)
        page.locator("#accept").click()
        shown(page, 1)
        page.mouse.down(click_count=2)  # as slow as a double click can be
        page.mouse.up(click_count=2)
        shown(page)
        page.locator("#back").press("Enter")
        expect(page.locator("#question")).to_have_text(f"{SCRIPT} {accepted}")
    assert peoples(table) == {accepted: "common"}


def test_a_stale_tab_is_told_so(table, browser):
    with serving(table) as server, browser(server.local_url, 390) as page:
        (other := page.context.browser.new_page()).goto(server.local_url)
        assert (row := shown(page)) == shown(other)
        other.keyboard.type("navy\n")
        shown(other, 1)
        page.keyboard.press("Enter")
        expect(page.locator("#error")).to_contain_text("Another tab")
        expect(page.locator("#answer")).to_have_value("navy")
    assert peoples(table) == {row: "navy"}


def test_progress_skips_and_the_way_back_survive_a_restart_and_a_reload(table, browser):
    table.write_text("".join(table.read_text().splitlines(keepends=True)[:5]))
    with serving(table) as server, browser(server.local_url, 390) as page:
        first = shown(page)
        page.keyboard.type("navy\n")
        skipped = shown(page, 1)
        page.keyboard.press("ArrowDown")
        expect(page.locator("#question")).not_to_have_text(f"{SCRIPT} {skipped}")
        third = shown(page)
        server.close()
        page.keyboard.type("teal\n")
        expect(page.locator("#error")).to_contain_text("Not saved")
        expect(page.locator("#error")).to_be_in_viewport(ratio=1)
        with serving(table, urlsplit(server.local_url).port):
            page.keyboard.press("Enter")
            expect(page.locator("#problem")).to_be_hidden()
            assert shown(page) == third
            page.keyboard.press("Enter")
            last = shown(page, 2)
            page.reload()
            assert shown(page, 2) == last
            page.keyboard.type("pink\n")
            expect(page.locator("#done")).to_contain_text("1 skipped row is left")
            expect(page.locator("#command")).to_have_text(f"hf-mcan train {table} --output my-model")
            for row in (last, third, skipped, first):
                page.keyboard.press("ArrowUp")
                expect(page.locator("#question")).to_have_text(f"{SCRIPT} {row}")
                shown(page)
            page.keyboard.type("blue\n")
            page.locator("#again").click()
            assert shown(page) == skipped
            page.keyboard.type("red\n")
            expect(page.locator("#done")).to_contain_text("Nothing is left")
    assert peoples(table) == {first: "blue", skipped: "red", third: "teal", last: "pink"}


def test_a_row_whose_picture_cannot_be_seen_is_not_accepted(browser, tmp_path):
    row = {"image": "gone.png", "question": "Why 0", "answer": "red", "labelled_by": "model:blip"}
    with serving(table := write_table(tmp_path / "a.csv", [row])) as server, browser(server.local_url) as page:
        shown(page)
        page.keyboard.press("Enter")
        expect(page.locator("#hint")).to_contain_text("no answer is saved")
    assert not peoples(table)


def test_no_other_site_or_run_is_let_in(table):
    with serving(table) as server:
        for headers in ({"Origin": "http://other.test"}, {"Host": "other.test"}):
            with pytest.raises(HTTPError, match="403"):
                urllib.request.urlopen(urllib.request.Request(f"{server.local_url}step", b"{}", headers))
        with pytest.raises(InputError, match="Another run"):
            hf_mcan.review(table, port=0, block=False)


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
