import csv
import json
import shutil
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


def read(table):
    with table.open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def answer_rows(page, answers):
    """Returns the numbers of the rows that got them."""
    numbers = []
    for done, answer in enumerate(answers):
        numbers.append(shown(page, done))
        page.keyboard.type(f"{answer}\n")
    shown(page, len(answers))
    return numbers


def walk(page, key, number):
    page.keyboard.press(key)
    expect(page.locator("#question")).to_have_text(f"{SCRIPT} {number}")
    shown(page)


def step(server, item=None, **request):
    """What the page sends, about the row `item` if there is one."""
    if item:
        request |= {"id": item["id"], "seen": item["seen"]}
    try:
        return json.load(urllib.request.urlopen(f"{server.local_url}step", json.dumps(request).encode()))
    except HTTPError as refusal:
        return json.load(refusal)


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


def test_a_slow_save_is_shown_and_what_is_typed_meanwhile_reaches_no_other_row(table, browser):
    with serving(table) as server, browser(server.local_url) as page:
        first = shown(page)
        held = []
        page.route("**/step", lambda route: held.append(route), times=1)
        page.keyboard.type("red\n")
        expect(page.locator("#answer")).to_have_value("red")
        expect(page.locator("#status")).to_have_text("Saving “red”…")
        page.keyboard.type("red\nr")
        held[0].continue_()
        while page.locator("#progress").evaluate("bar => bar.value") == 0:
            page.keyboard.type("e", delay=50)
        page.keyboard.type("ed\n", delay=200)  # the word runs on, well after the next row has come
        assert shown(page, 1) != first
        expect(page.locator("#answer")).to_have_value("common")
        expect(page.locator("#hint")).to_contain_text("not kept")
        expect(page.locator("#status")).to_have_text(f"Saved “red” for “{SCRIPT} {first}”")
    assert peoples(table) == {first: "red"}


def test_typed_text_stays_with_its_row_until_it_is_saved(table, browser):
    with serving(table) as server, browser(server.local_url) as page:
        first = shown(page)
        page.keyboard.type("navy")
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        second = shown(page, 1)
        assert peoples(table) == {first: "navy"}
        page.keyboard.type("light gr")
        walk(page, "ArrowUp", first)
        expect(page.locator("#answer")).to_have_value("navy")
        walk(page, "ArrowDown", second)
        expect(page.locator("#answer")).to_have_value("light gr")
        page.reload()
        shown(page)
        page.keyboard.type("een\n")
        shown(page, 2)
    assert peoples(table) == {first: "navy", second: "light green"}


def test_back_passes_over_no_row_after_a_correction(table, browser):
    with serving(table) as server, browser(server.local_url) as page:
        first, second = answer_rows(page, ["red", "blue"])
        walk(page, "ArrowUp", second)
        walk(page, "ArrowUp", first)
        page.keyboard.type("pink\n")
        expect(page.locator("#question")).not_to_have_text(f"{SCRIPT} {first}")
        shown(page)
        walk(page, "ArrowUp", second)
        walk(page, "ArrowUp", first)


def test_a_change_made_elsewhere_is_reported_over_its_own_row(table, browser):
    with serving(table) as server, browser(server.local_url) as page:
        number = shown(page)
        rows = read(table)
        rows[number]["Answer"] = "navy"
        write_table(table, rows)
        page.keyboard.type("teal\n")
        expect(page.locator("#error")).to_contain_text("changed this row")
        expect(page.locator("#answer")).to_have_value("navy")
        page.keyboard.press("Enter")
        assert shown(page) == number
        del rows[number]
        write_table(table, rows)
        page.keyboard.type("teal\n")
        expect(page.locator("#error")).to_contain_text("removed this row")
        assert shown(page) == number
        page.keyboard.press("Enter")
        expect(page.locator("#question")).not_to_have_text(f"{SCRIPT} {number}")
        expect(page.locator("#answer")).to_have_value("common")
    assert not peoples(table)


def test_answers_that_an_older_copy_undid_can_be_put_back(table, browser):
    older = read(table)
    with serving(table) as server, browser(server.local_url) as page:
        first, second = answer_rows(page, ["red", "common"])
        older[second]["Answer"] = "navy"  # the spreadsheet's own edit, which must stay
        write_table(table, older)
        page.keyboard.press("ArrowDown")
        expect(page.locator("#undone")).to_contain_text("1 answer that was saved here is no longer in the table")
        page.locator("#restore").click()
        expect(page.locator("#undone")).to_be_hidden()
    assert peoples(table) == {first: "red", second: "navy"}
    assert read(table)[first]["review"] == "sample"


def test_an_undone_correction_is_found_after_a_restart_and_can_be_given_up(table):
    table.chmod(0o600)
    with serving(table) as server:
        item = step(server)
        step(server, item, answer="red")
        older = table.read_bytes()
        step(server, step(server, item), answer="pink")
    table.write_bytes(older)
    with serving(table) as server:
        assert step(server)["undone"] == 1
        assert step(server, forget=True)["undone"] == 0
    assert table.read_bytes() == older
    assert {file.stat().st_mode for file in table.parent.glob("*a.*")} == {table.stat().st_mode}


@pytest.mark.parametrize(
    "edit", [lambda rows: rows[::-1], lambda rows: [row for row in rows if row["review"]] + rows[5:9]]
)
def test_a_sorted_or_edited_table_has_the_same_sample(table, edit):
    with serving(table) as server:
        for _ in range(2):
            step(server, step(server), answer="red")
        write_table(table, edit(read(table)))
        assert not step(server)["sample"]


def test_a_phone_shows_the_file_the_whole_picture_and_save(table, browser):
    options = json.dumps([f"a rather long answer {number}" for number in range(9)])
    write_table(table, [row | {"teacher_answers": options, "Answer": ""} for row in read(table)])
    with serving(table) as server, browser(server.local_url) as page:
        page.set_viewport_size({"width": 360, "height": 640})
        for done in range(2):
            shown(page, done)
            for part in ("#accept", "#picture", "#question", "#answer", "#heading"):
                expect(page.locator(part)).to_be_in_viewport(ratio=0.99)
            page.locator("#options button").last.click()
        expect(page.get_by_role("heading", level=1)).to_have_text("Review the answers in a.csv")


def test_a_busy_port_and_a_moved_table_are_explained(table):
    other = shutil.copy(table, table.with_name("b.csv"))
    with serving(table) as server:
        with pytest.raises(InputError, match="is in use.*--port"):
            serving(other, urlsplit(server.local_url).port)
        item = step(server)
        moved = table.rename(table.with_name("c.csv"))
        assert "has been moved" in step(server, item, answer="red")["error"]
        moved.rename(table)
        assert step(server, item, answer="red")["done"] == 1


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
                walk(page, "ArrowUp", row)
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
