"""The layouts that people bring, and the ways in which they go wrong."""

import base64
import csv
import datetime
import io
import json
import unicodedata

import datasets
import numpy as np
import openpyxl
import pytest
from helpers import write_table
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import hf_mcan
from hf_mcan import InputError, load_examples
from hf_mcan.models.answers import label_key
from hf_mcan.support import table_files

CAFE = ["What’s the colour of the café?", "What colour is it?"]
NAMES = ("image_id", "question", "answer")
texts = st.text("ab 07.,;|\t\"'é猫=-+\n", min_size=1, max_size=8).map(
    lambda text: f"x{text}".strip()
) | st.sampled_from(["007", "1.50", "None", "=1", "-", "'=a", '"'])
tables = st.lists(st.fixed_dictionaries(dict.fromkeys(NAMES, texts)), min_size=1, max_size=4)


def as_json(shape):
    return lambda file, rows: write_table(file.with_suffix(".json"), shape(rows))


def as_table(suffix):
    return lambda file, rows: table_files.write_table(named := file.with_suffix(suffix), rows) or named


def chat(row):
    turns = [{"from": "human", "value": f"<image>\n{row['question']}"}, {"from": "gpt", "value": row["answer"]}]
    return {"image_id": row["image_id"], "conversations": turns}


def as_folder(file, rows):
    table_files.write_table(file / "metadata.csv", [row | {"file_name": "a.png"} for row in rows])
    return file


WRITERS = {
    "csv": [as_table(".csv"), as_table(".tsv")],
    "excel": [as_table(".xlsx")],
    "json-lines": [as_table(".jsonl")],
    "parquet": [as_table(".parquet")],
    "imagefolder": [as_folder],
    "records": [
        as_table(".json"),
        as_json(
            lambda rows: [
                {"image_id": row["image_id"], "qa": [{"q": row["question"], "a": row["answer"]}]} for row in rows
            ]
        ),
        as_json(lambda rows: [row | {"question": [row["question"]], "answer": [row["answer"]]} for row in rows]),
    ],
    "conversations": [as_json(lambda rows: list(map(chat, rows)))],
    "keyed": [as_json(lambda rows: {f"q{n}": row for n, row in enumerate(rows)})],
    "columns": [
        as_json(lambda rows: {name: [row[name] for row in rows] for name in NAMES}),
        as_json(lambda rows: {name: {n: row[name] for n, row in enumerate(rows)} for name in NAMES}),
    ],
    "vqa": [as_json(lambda rows: {"questions": rows})],
    "data": [as_json(lambda rows: {"columns": NAMES, "data": [[row[name] for name in NAMES] for row in rows]})],
}


@pytest.mark.parametrize(("layout", "write"), [(name, one) for name, writers in WRITERS.items() for one in writers])
@settings(max_examples=15)
@given(rows=tables)
def test_random_examples_read_back_the_same(layout, write, tmp_path, rows):
    examples = load_examples(write(tmp_path / "data", rows))
    assert examples.info.builder_name == layout and examples.select_columns(list(NAMES)).to_list() == rows


def saved(tmp_path, text, name="a.csv"):
    (file := tmp_path / name).write_text(text, encoding="utf-8")
    return file


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("list-in-answer.csv", {}, {"answers": [["red", "red", "scarlet"], ["blue", "navy", "blue"]]}),
        ("choices-only.csv", {"columns": {"answer": "correct"}}, {"answer": ["red", "disc"]}),
        ("choice-letter.tsv", {}, {"answer": ["red", "yes"], "choices": [["green", "red", "blue"], ["yes", "no"]]}),
        ("choice-index.jsonl", {}, {"answer": ["red", "disc"]}),
        ("folder", {}, {"answer": ["007", "1.50"]}),
        ("conversations.json", {}, {"question": ["What colour is it?", "Is it round?"]}),
        ("keyed-by-id.json", {}, {"question_id": ["q1", "q2"]}),
        ("no-header.txt", {"columns": {"image": "1", "question": "2", "answer": "3"}}, {"answer": ["red", "blue"]}),
        ("answer-scores.json", {}, {"answer_scores": [[1, 0.3], [0.9]]}),
        ("base64.tsv", {}, {}),
        ("unpadded-ids.csv", {}, {"image_id": ["42", "73"]}),
        ("object-in-answer.csv", {}, {"answers": [["red"], ["blue", "navy"]]}),
        ("ids-and-weights.jsonl", {}, {"answer": ["red", "blue"], "answer_scores": [[0.3, 1]] * 2}),
        ("counts-with-a-gap.csv", {}, {"answer": ["2", "1", None]}),
        ("array-in-answer.csv", {}, {"answers": [["red", "dark"], ["blue", "dark"]]}),
        *((name, {}, {"answer": ["red", "blue"]}) for name in ("other-machine.csv", "picture-in-message.json")),
        *((name, {}, {"answer": ["red", "blue"]}) for name in ("messages-and-images.parquet", "labelling-tool.json")),
        ("packed.jsonl.gz", {}, {"answer": ["red", "blue"]}),
        ("excel-unicode.txt", {}, {"question": CAFE}),
        ("excel-windows.csv", {"encoding": "cp1252"}, {"question": CAFE}),
        ("excel-polish.csv", {"encoding": "cp1250"}, {"answer": ["żółty"]}),
    ],
)
def test_tables_as_people_saved_them(real_data, trained, name, options, expected):
    folder = real_data / "as-saved"
    examples = load_examples(folder / name, images=folder / "images", **options)
    assert {column: examples[column][:] for column in expected} == expected
    open_questions = examples.select_columns(["image", "question"])  # the tiny model cannot read these choices
    assert len(hf_mcan.predict(trained, open_questions)) == len(expected.get("answer", [1, 2]))


def test_spellings_are_merged_or_named(real_data):
    found = hf_mcan.inspect(real_data / "as-saved" / "spellings.csv")
    assert (
        found["commonest_answers"] == {"2": 2, "two": 2, "yes": 2}
        and "spellings of one: '2' and 'two'" in found["reading"]
    )
    rows = [
        {"image": "x", "question": "q", "answer": one} for one in ("007", "7", "B+", "B-", "1 2", "12", "1.5", "1.50")
    ]
    assert "spellings" not in hf_mcan.inspect(rows)["reading"] and hf_mcan.inspect(rows)["answers"] == 8


@pytest.mark.parametrize(
    ("cell", "read"),
    [
        ("['a b' \"it's\"\n 'c']", ["a b", "it's", "c"]),
        ("{'ids': array(['a', 'b'], dtype=object), 'weights': array([0.3, 1. ])}", ["a", "b"]),
        ("[{'answer': 'a'}\n {'answer': 'b'}]", ["a", "b"]),
        ('{"text": ["a"], "answer_start": [4]}', ["a"]),
        ("('a', 'b')", ["a", "b"]),
        ("[2]", ["2"]),
        ('["[1, 2]"]', ["[1, 2]"]),
        *((one, [one]) for one in ("3:1.0", "[unreadable]", "(left)", "{x}", "10:30", "note: none")),
        ("[1, 2]", "is an array"),
        ("red:0.9;blue:0.3", "scores packed"),
        ('{"colour": "red"}', "an object with none of the keys"),
        ('{"choices": [}', "cannot read"),
    ],
)
def test_an_answer_is_never_a_serialised_thing(cell, read):
    rows = [{"image": "x", "question": "q", "answer": cell}]
    if isinstance(read, list):
        assert load_examples(rows)[0]["answers"] == read
    else:
        with pytest.raises(InputError, match=f"row 1: .*{read}"):
            load_examples(rows)


def test_label_studios_annotators_and_its_numbered_questions(tmp_path):
    def annotation(cancelled=False, **values):
        return {
            "was_cancelled": cancelled,
            "result": [{"from_name": k, "value": {"text": [v]}} for k, v in values.items()],
        }

    notes = [annotation(said="a"), annotation(said="b"), annotation(True, said="c")]
    tasks = [
        {"id": n, "data": {"image": "x", "question": "q"}, "annotations": one} for n, one in enumerate([notes, []])
    ]
    assert load_examples(write_table(tmp_path / "a.json", tasks))["answers"][:] == [["a", "b"], []]
    task = {"data": {"image": "x", "q1": "p", "q2": "q"}, "annotations": [annotation(answer1="a", answer2="b")]}
    for file in (write_table(tmp_path / "b.json", [task]), saved(tmp_path, "answer1,answer2,image,q1,q2\na,b,x,p,q")):
        assert [(row["question"], row["answer"]) for row in load_examples(file)] == [("p", "a"), ("q", "b")]


@pytest.mark.parametrize(
    ("text", "options", "answers"),
    [
        ("image,question,A,B,C,answer\nx,q,u,v,w,(b)\nx,q,u,,w,C. w", {}, ["v", "w"]),
        ("image,question,option_1,option_2,answer\nx,q,u,v,1", {}, ["u"]),
        ("image,question,Choice A,Choice B,answer\nx,q,u,v,V\nx,q,,,open", {}, ["v", "open"]),
        ("image,question,choices,answer\nx,q,\"['u', 'v']\",2\nx,q,\"['u', 'v']\",1", {}, ["v", "u"]),
        ("image,question,options,answer\nx,q,\"['A. u', 'B. v']\",B", {}, ["v"]),
        ("image,question,choices,correct_choice_idx\nx,q,\"['1', '0']\",1", {}, ["0"]),
        ("image,question,A,B,answer\nx,q,2,1,1", {"choice_key": "text"}, ["1"]),
        ("image,question,p,r,answer\nx,q,u,v,b", {"columns": {"choices": "p,r"}}, ["v"]),
        ("image,question,A,B,answer\nx,q,u,v,z", {"columns": {"choices": ""}}, ["z"]),
        ("image,question,A,B,correct\nx,q,u,v,B", {}, [None]),
        ('image\tquestion\tanswer\nx\tq\t"\nx\tq\tmiddle\nx\t"Stop" is where?\t12"', {}, ['"', "middle", '12"']),
        ('image\tquestion\tanswer\nx\t"two\n\nlines"\ty', {}, ["y"]),
        ("image,question,answer,notes\nx,q,y," + "n" * 200_000, {}, ["y"]),
        ("A title\n1|what, if any?|2\n2|why?|3", {"columns": {"image": 1, "question": 2, "answer": 3}}, ["2", "3"]),
        ("Bild,Question,Antwort\nx,q,y", {"columns": {"image": "1", "question": "2", "answer": "3"}}, ["y"]),
        ("0,1,2\nx,q,y", {"columns": {"image": "0", "question": "1", "answer": "2"}}, ["y"]),
    ],
    ids=lambda value: value[:50] if isinstance(value, str) else "",
)
def test_the_right_answers_are_read(text, options, answers, tmp_path):
    assert load_examples(saved(tmp_path, text), **options)["answer"][:] == answers


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,question,A,B,answer\nx,q,2,1,1", "text or from-0 or from-1.*--choice-key"),
        ("image,question,A,B,answer\nx,q,B,A,A", "text or letter.*--choice-key"),
        ("image,question,A,B,answer\nx,q,u,v,A\nx,q,u,v,D", "row 3: the answer 'D' is none of the choices"),
        ("image,question,options,answer\nx,q,u|v,u", "not a list"),
        ("image,text,question_en,answer\nx,t,q,y", "several question columns: text, question_en.*--column"),
        ("image,question,A,correct\nx,q,u,v", "several answer columns"),
        ('image,question,answer\nx,q,"\nx,q,middle\nx,q,12"', "row 2: a quote runs on"),
        ("image,question,answer\nx,q,#N/A", "row 2: #N/A is a spreadsheet's error"),
        ("x|q|y", "--column image=1 --column question=2"),
    ],
    ids=lambda value: value[:40],
)
def test_two_readings_are_refused_with_the_flag(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_examples(saved(tmp_path, text))


def test_a_layout_can_be_named(tmp_path):
    file = saved(tmp_path, '{"7": {"image": "x", "question": "q", "answer": 2.0}}', "export.dat")
    assert load_examples(file, layout="keyed").select_columns(["question_id", "answer"])[0] == {
        "question_id": "7",
        "answer": "2",
    }
    with pytest.raises(InputError, match="--layout"):
        load_examples(file)


def test_answers_that_look_alike_are_one():
    alike = ["Café  noir", unicodedata.normalize("NFD", "café noir"), "CAFÉ\N{NO-BREAK SPACE}noir\N{ZERO WIDTH SPACE}"]
    assert len(set(map(label_key, alike))) == 1 and len(set(map(label_key, ["7", "007", "B+", "B-", "2", "²"]))) == 6


def test_names_match_whatever_their_zeros_and_unicode_form(tmp_path):
    files = [tmp_path / name for name in ("000042.jpg", "7.png", unicodedata.normalize("NFD", "é.png"))]
    for file in files:
        file.touch()
    table = saved(tmp_path, "image,question\n42,q\n007,q\né.png,q")
    assert load_examples(table, images=tmp_path)["image"][:] == list(map(str, files))
    with pytest.raises(InputError, match="7 and 007 would both be"):
        load_examples(saved(tmp_path, "image,question\n7,q\n007,q"), images=tmp_path)
    found = hf_mcan.inspect(saved(tmp_path, "image_id,question\n42,q\n5,q"), features={"0042": np.ones((1, 2))})
    assert found["missing_pictures"] == ["5"]


def test_a_workbooks_times_and_merged_cells(tmp_path):
    book = openpyxl.Workbook()
    for row in (NAMES, ["x", "when?", datetime.time(3, 15)], [None, "and then?", datetime.time(15, 5)]):
        book.active.append(row)
    book.active["C2"].number_format, book.active["C3"].number_format = "h:mm", "h:mm AM/PM"
    book.active.merge_cells("A2:A3")
    book.save(file := tmp_path / "a.xlsx")
    assert [(row["image_id"], row["answer"]) for row in load_examples(file)] == [("x", "3:15"), ("x", "3:05 PM")]


def test_pictures_as_base64_and_as_bytes(tmp_path):
    Image.new("RGB", (5, 3)).save(png := io.BytesIO(), "PNG")
    text = f"index\timage\tquestion\n1\t{base64.b64encode(png.getvalue()).decode()}\tq\n2\t1\tq"
    table = datasets.Dataset.from_dict({"image": [png.getvalue()], "question": ["q"], "answers": [[1, 0]]})
    table.cast_column("answers", datasets.List(datasets.ClassLabel(names=["no", "yes"]))).to_parquet(
        tmp_path / "a.parquet"
    )
    examples = load_examples([saved(tmp_path, text, "a.tsv"), tmp_path / "a.parquet"])
    assert [row["image"].size for row in examples] == [(5, 3)] * 3 and examples[2]["answers"] == ["yes", "no"]


def test_a_chat_with_embedded_pictures_keeps_each_with_its_turns():
    turns = [{"role": role, "content": role} for role in ("system", "user", "assistant", "user", "assistant")]
    table = datasets.Dataset.from_list([{"id": n, "image": Image.new("L", (n, n)), "messages": turns} for n in (1, 2)])
    assert [(row["question_id"], row["image"].width) for row in load_examples(table)] == [
        ("1-1", 1),
        ("1-2", 1),
        ("2-1", 2),
        ("2-2", 2),
    ]


def test_an_imagefolders_splits(tmp_path):
    for split in ("train", "val"):
        as_folder(tmp_path / split, [{"question": split}])
    [row] = load_examples(tmp_path, split="validation")
    assert (row["question"], row["image"]) == ("val", str(tmp_path / "val" / "a.png"))
    assert load_examples(tmp_path)["split"] == ["train", "validation"]


def test_a_data_sets_configuration_is_named_after_a_colon(tmp_path):
    for name in ("en", "de"):
        write_table(tmp_path / f"{name}.jsonl", [{"image": "x", "question": name}])
    saved(
        tmp_path,
        "---\nconfigs:\n" + "".join(f"- {{config_name: {n}, data_files: {n}.jsonl}}\n" for n in ("en", "de")) + "---\n",
        "README.md",
    )
    assert load_examples(f"{tmp_path}:de")["question"][:] == ["de"]
    with pytest.raises(InputError, match="configurations en, de.*:NAME"):
        load_examples(tmp_path)


def test_inspect_says_what_was_read_and_what_is_amiss(cli, picture, tmp_path):
    rows = [
        [picture, "a?", "x"],
        [picture, "A?", "X"],
        [picture, "b?", "x"],
        [picture, "b?", "y"],
        ["gone.png", "a?", ""],
    ]
    with (tmp_path / "a.csv").open("w") as stream:
        csv.writer(stream).writerows([["Photo", "query", "label"], *rows])
    status, out, _ = cli("inspect a.csv")
    for said in (
        "layout csv",
        "question: query",
        "image: Photo",
        "5 questions about 2 pictures, with 2 different",
        "1 have no",
    ):
        assert status == 0 and said in out
    found = json.loads(cli("inspect a.csv --json")[1])
    assert (found["repeated"], found["conflicting"], found["commonest_answers"]) == (
        [[1, 2]],
        [[3, 4]],
        {"x": 3, "y": 1},
    )
    assert found["missing_pictures"] == [str(tmp_path / "gone.png")]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".jsonl", ".parquet"])
def test_predictions_keep_the_inputs_columns_and_can_be_trained_on(trained, picture, suffix, tmp_path):
    row = {"id": "12", "image": Image.open(picture), "question": "What colour is it?", "answer": "=old", "ward": "007"}
    [record] = hf_mcan.predict(trained, datasets.Dataset.from_list([row]), file := tmp_path / f"out/p{suffix}")
    [read] = load_examples(file)
    assert {name: read[name] for name in record} == record == {"question_id": "12", "answer": "red"}
    assert (read["ward"], read["given_answer"], Image.open(read["image"]).size) == ("007", "=old", row["image"].size)
