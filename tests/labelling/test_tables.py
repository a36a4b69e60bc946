"""A table stays its owner's, whatever our commands do to it."""

import csv
import json
import random
import shutil
import stat
import urllib.request
import zipfile
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.error import HTTPError

import openpyxl
import pyarrow.parquet
import pytest
from helpers import write_table
from openpyxl.chart import BarChart, Reference

import hf_mcan
from hf_mcan import InputError, load_examples
from hf_mcan.labelling import labeller
from hf_mcan.labelling.teacher import Teacher

COLOUR = "What colour is it?"


class Scripted(Teacher):
    reply = "grey"

    def meanwhile(self):
        pass

    def answer(self, picture, asked):
        self.meanwhile()
        return [{self.reply: 0.5} if self.reply else {} for _ in asked]


@pytest.fixture
def teacher(monkeypatch):
    monkeypatch.setattr(labeller, "_local_teacher", lambda *_: scripted)
    return (scripted := Scripted())


@pytest.fixture
def pictures(shapes, tmp_path):
    (folder := tmp_path / "pictures").mkdir()
    for number, file in enumerate(sorted(shapes.glob("images/test-*-0.png"))):
        shutil.copy(file, folder / f"{number}.png")
    return folder


@contextmanager
def reviewing(table, **options):
    """Yields what the page calls: with no arguments for the first row, and with a row to answer it."""

    def step(item=None, **request):
        body = json.dumps(request | ({"id": item["id"], "seen": item["seen"]} if item else {})).encode()
        try:
            return json.load(urllib.request.urlopen(f"{server.local_url}step", body))
        except HTTPError as refusal:
            return json.load(refusal)

    with closing(hf_mcan.review(table, port=0, block=False, **options)) as server:
        yield step


def read(table):
    with table.open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("predict {model} {data} --output", "a.csv"),
        ("predict {model} {data} --output", "a.json"),
        ("evaluate {model} {data} --results", "a.csv"),
        ("evaluate {model} {data} --report", "a.html"),
        ("ask {model} {picture} Why? --plot", "a.png"),
    ],
)
def test_only_our_own_untouched_output_is_replaced(cli, line, name, trained, shapes, picture):
    command, file = f"{line.format(model=trained, data=shapes / 'test.csv', picture=picture)} {name}", Path(name)
    assert cli(command)[0] == cli(command)[0] == 0
    for content in (file.read_bytes() + b"\n", b"a thesis"):
        file.write_bytes(content)
        status, _, error = cli(command)
        assert status == 1 and "Choose another name" in error and file.read_bytes() == content


def test_a_prediction_is_the_models_until_a_person_changes_or_accepts_it(trained, shapes, tmp_path):
    hf_mcan.predict(trained, shapes / "test.csv", table := tmp_path / "a.csv")
    scores = hf_mcan.evaluate(trained, table)
    assert (scores["accuracy"], scores["agreement"]) == (None, 100)
    rows = read(table)
    rows[0]["answer"] = "navy"
    with reviewing(write_table(table, rows)) as step:
        step(item := step(), answer=item["seen"]["answer"])
    scores = hf_mcan.evaluate(trained, table)
    assert (scores["accuracy"], scores["questions"], scores["teacher_questions"]) == (50, 2, 22)
    hf_mcan.predict(trained, table, again := tmp_path / "b.csv")
    assert {row["labelled_by"] for row in read(again)} == {"model:model"} and "review" not in read(again)[0]
    assert [row["given_given_answer"] for row in read(again)] == [row["given_answer"] for row in rows]


def test_edits_made_while_label_runs_are_kept(teacher, pictures, tmp_path):
    hf_mcan.label(pictures, table := tmp_path / "a.csv", questions=[COLOUR])
    first, second, _ = read(table)
    teacher.meanwhile = lambda: write_table(table, [second | {"note": "blurred"}, first | {"answer": "navy"}])
    hf_mcan.label(pictures, table, questions=[COLOUR, "Why?"])
    assert [(row["answer"], row["note"]) for row in read(table)] == [("grey", "blurred"), ("navy", "")] + [
        ("grey", "")
    ] * 3


def test_a_run_that_labels_nothing_fails(teacher, pictures, tmp_path):
    teacher.reply = None
    with pytest.raises(InputError, match="answered none of the 3"):
        hf_mcan.label(pictures, table := tmp_path / "a.csv", questions=[COLOUR])
    teacher.reply = '["red" "blue"]'
    assert hf_mcan.label(pictures, table, questions=[COLOUR]) == {"rows": 3, "unanswered": 0}
    assert set(load_examples(table)["answer"]) == {teacher.reply}


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_a_csv_keeps_its_dialect_mode_and_links(teacher, pictures, link, tmp_path):
    head = "\ufeffWard 7;;\r\n\r\nPhoto;Question;Answer;labelled_by;sum"
    rows = ['pictures/0.png;"Two;\nlines?";007;person;=A1+1', 'pictures/1.png;"Why?";;;1,50']
    (real := tmp_path / "real.csv").write_bytes("\r\n".join([head, *rows]).encode())
    real.chmod(0o600)
    link(table := tmp_path / "a.csv", real)
    hf_mcan.label(pictures / "1.png", table, questions=["Why?", "How?"], teacher="t")
    with reviewing(table) as step:
        step(step(), answer="=a;b")
    listed = '"[{""answer"": ""grey"", ""score"": 0.5}]"'
    assert real.read_bytes().decode().split("\r\n") == [
        *f"{head};teacher_answers;score;review".split("\r\n"),
        f"{rows[0]};;;",
        f'pictures/1.png;"Why?";"\'=a;b";person;1,50;{listed};0.5;checked',
        f"pictures/1.png;How?;grey;model:t;;{listed};0.5;",
        "",
    ]
    assert table.samefile(real)
    assert {stat.S_IMODE(file.stat().st_mode) for file in (real, tmp_path / "a.before-review.csv")} == {0o600}


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_a_table_stays_in_its_code_page(teacher, pictures, name, cli, tmp_path):
    (tmp_path / "asked.csv").write_bytes("image;question\npictures/0.png;Jaki to kształt?\n".encode("cp1250"))
    table = tmp_path / name
    teacher.reply = "koło"
    for _ in range(2):
        assert cli(f"label asked.csv -o {name} --encoding cp1250")[0] == 0
    with reviewing(table, encoding="cp1250") as step:
        assert "cannot hold '円' in cp1250" in str(step(step(), answer="円").values())
        step(step(), answer="żółty")
    assert "żółty".encode("cp1250") in table.read_bytes()
    [row] = load_examples(table, encoding="cp1250")
    assert (row["question"], row["answer"]) == ("Jaki to kształt?", "żółty")


@pytest.fixture
def workbook(pictures, tmp_path):
    (notes := (book := openpyxl.Workbook()).active).append([1, "=A1+1"])
    (chart := BarChart()).add_data(Reference(notes, 1, 1, 1, 1))
    notes.add_chart(chart)
    sheet = book.create_sheet("Questions")
    for row in (["Ward 7"], ["image", "question", "answer", "labelled_by", "dose", "twice"]):
        sheet.append(row)
    sheet.append(["pictures/0.png", "Why?", None, None, 1.23456, "=E3*2"])
    sheet["E3"].number_format = "0.0"
    book.save(file := tmp_path / "a.xlsx")
    return file


def test_a_workbook_keeps_its_sheets_formulas_and_numbers(teacher, pictures, workbook):
    def others():
        with zipfile.ZipFile(workbook) as archive:
            return {name: archive.read(name) for name in archive.namelist() if not name.endswith("sheet2.xml")}

    before = others()
    hf_mcan.label(pictures, workbook, questions=["Why?"])
    assert others() == before
    with reviewing(workbook) as step:
        step(step(), answer="=1<2")
    sheet = openpyxl.load_workbook(workbook)["Questions"]
    assert [sheet[cell].value for cell in ("A1", "E3", "F3")] == ["Ward 7", 1.23456, "=E3*2"]
    assert sheet["E3"].number_format == "0.0" and {cell.data_type for cell in sheet["C"][2:]} == {"s"}
    assert sorted(load_examples(workbook)["answer"]) == ["=1<2", "grey", "grey"] and others() == before


@pytest.mark.parametrize("cause", ["formula", "merged"])
def test_a_cell_that_cannot_take_an_answer_is_refused(workbook, cause):
    sheet = (book := openpyxl.load_workbook(workbook))["Questions"]
    sheet.append(["pictures/1.png", "Why?"])
    sheet["C3"] = '=""' if cause == "formula" else "red"
    if cause == "merged":
        sheet.merge_cells("C3:C4")
    book.save(workbook)
    before = workbook.read_bytes()
    with reviewing(workbook) as step:
        assert cause in step(step(), answer="blue")["error"] and workbook.read_bytes() == before


@pytest.mark.parametrize("suffix", [".json", ".jsonl", ".parquet"])
def test_records_keep_their_types(teacher, pictures, suffix, tmp_path):
    table, own = tmp_path / f"a{suffix}", {"dose": 1.5, "ward": 7, "box": [1, 2]}
    rows = [{"image": "pictures/0.png", "question": "How many?", "answer": 2} | own] * 2
    load = {
        ".json": lambda: json.loads(table.read_text()),
        ".jsonl": lambda: list(map(json.loads, table.read_text().splitlines())),
        ".parquet": lambda: pyarrow.parquet.read_table(table).to_pylist(),
    }
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), table) if suffix == ".parquet" else write_table(
        table, rows
    )
    with reviewing(table) as step:
        step(step(), answer="many")
    hf_mcan.label(pictures / "0.png", table, questions=["Why?"])
    assert [{name: row[name] for name in own} for row in load[suffix]()[:2]] == [own, own]
    assert load_examples(table)["answer"][:] == ["many", "2", "grey"]


@pytest.mark.parametrize(("keys", "saved"), [("AB", "C"), ("01", "2"), (["", ""], "1")])
def test_a_choice_is_saved_as_the_table_names_them(pictures, keys, saved, tmp_path):
    choices = json.dumps(["x", "y", "1"] if keys[0] else ["0.5", "2", "1"])
    rows = [{"image": "pictures/0.png", "question": "Which?", "choices": choices, "answer": key} for key in keys]
    with reviewing(table := write_table(tmp_path / "a.csv", rows)) as step:
        assert "must be one of" in step(step(), answer="z")["error"]
        step(step(), answer="1")
    assert read(table)[0]["answer"] == saved and load_examples(table)[0]["answer"] == "1"


def test_a_users_own_column_named_review_is_not_written_over(pictures, tmp_path):
    table = write_table(tmp_path / "a.csv", [{"image": "pictures/0.png", "question": "Why?", "review": "Lovely"}])
    with reviewing(table) as step:
        assert "Rename it" in step(step(), answer="red")["error"] and read(table)[0]["review"] == "Lovely"


def test_a_backup_is_whole_or_absent(pictures, tmp_path, monkeypatch):
    def fill_the_disk(source, target):
        Path(target).write_text("ima")
        raise OSError("No space left on device")

    table = write_table(tmp_path / "a.csv", [{"image": "pictures/0.png", "question": "Why?"}])
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(shutil, "copyfile", fill_the_disk)
        hf_mcan.review(table, port=0, block=False)
    with reviewing(table):
        assert (tmp_path / "a.before-review.csv").read_bytes() == table.read_bytes()


@pytest.mark.parametrize("seed", range(4))
def test_no_order_of_commands_and_edits_loses_a_persons_cell(seed, teacher, trained, pictures, tmp_path):
    chance, table, written = random.Random(seed), tmp_path / "a.csv", {}

    def place(row, column):
        return Path(row["image"]).name, row["question"], column

    def edit():
        if table.exists():
            chance.shuffle(rows := [{"note": ""} | row for row in read(table)])
            column = chance.choice(["answer", "note"])
            rows[0][column] = written[place(rows[0], column)] = f'mine, "{chance.random()}"'
            write_table(table, rows)

    def predict():
        with suppress(InputError):
            hf_mcan.predict(trained, pictures, table, questions=[COLOUR], threshold=chance.choice([None, 0.999]))

    def label():
        teacher.meanwhile = chance.choice([edit, lambda: None])
        hf_mcan.label(pictures, table, questions=[COLOUR, f"Why {chance.randrange(4)}?"])

    def review():
        with reviewing(table) as step:
            for _ in range(3):
                if (item := step())["id"]:
                    chance.choice([edit, predict, lambda: None])()
                    if "error" not in step(item, answer=(answer := f"reviewed {chance.random()}")):
                        [row] = [row for row in read(table) if row["answer"] == answer]
                        assert row["question"] == item["question"] and place(row, "answer") not in written
                        written[place(row, "answer")] = answer

    for action in [chance.choice([predict, label]), *chance.sample([edit, predict, label, review] * 3, 12)]:
        action()
        cells = {place(row, column): cell for row in read(table) for column, cell in row.items()}
        assert written.items() <= cells.items()
    people = {
        place(row, "answer")
        for row in load_examples(table)
        if row["answer"] and "model:" not in (row["labelled_by"] or "")
    }
    assert written and people == {one for one in written if one[2] == "answer"}
