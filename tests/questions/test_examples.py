"""Reading questions: every format, as people save it."""

import json

import datasets
import fsspec
import openpyxl
import pytest
from helpers import write_table
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import hf_mcan
from hf_mcan import InputError, load_examples

ROWS = [
    {"question_id": "001", "image_id": "007", "question": "Which group, if any?", "answer": "B+"},
    {"question_id": "002", "image_id": "7", "question": "Où; est-il?", "answer": "None"},
    {"question_id": "003", "image_id": "1e3", "question": "How much?", "answer": "1.50"},
]
CLEAN = """question_id,image_id,question,answer
001,007,"Which group, if any?",B+
002,7,Où; est-il?,None
003,1e3,How much?,1.50
"""


def read(source, **options):
    return [{name: row[name] for name in ROWS[0]} for row in load_examples(source, **options)]


def separated(mark):
    return "\n".join(mark.join(f'"{cell}"' for cell in row) for row in (ROWS[0], *(row.values() for row in ROWS)))


@pytest.mark.parametrize("suffix", [".csv", ".json", ".jsonl"])
def test_ids_and_answers_stay_text(suffix, tmp_path):
    assert read(write_table(tmp_path / f"data{suffix}", ROWS)) == ROWS


def test_parquet_saved_and_hub_layout_data_sets(tmp_path):
    table = datasets.Dataset.from_list(ROWS)
    table.to_parquet(tmp_path / "repository" / "test.parquet")
    table.to_json(tmp_path / "lines.json")
    datasets.DatasetDict(train=table.select([0]), test=table).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "repository" / "test.parquet") == read(table) == read(tmp_path / "lines.json") == ROWS
    assert read(tmp_path / "saved", split="test") == read(tmp_path / "repository", split="test") == ROWS
    with pytest.raises(InputError, match="train, test.*--split"):
        load_examples(tmp_path / "saved")


def test_a_split_of_one_table_is_never_ignored(tmp_path):
    rows = [row | {"split": split} for row, split in zip(ROWS, ["train", "Test", "train"], strict=True)]
    assert read(write_table(tmp_path / "a.csv", rows), split="test") == ROWS[1:2]
    with pytest.raises(InputError, match="no split column"):
        load_examples(write_table(tmp_path / "b.csv", ROWS), split="test")


def test_json_numbers_keep_their_spelling(tmp_path):
    (file := tmp_path / "a.json").write_text(
        json.dumps([{"image": "a", "question": "q", "answer": n} for n in (2, "2", True, 9)]).replace("9", "1.50")
    )
    assert load_examples(file)["answer"][:] == ["2", "2", "true", "1.50"]


@pytest.mark.parametrize(
    "text",
    [
        *map(separated, ";\t|"),
        "\ufeff" + CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n\n,,,\n"),
        CLEAN.replace("\n", ",,\n"),
        "Export of questions, 2024\n\n" + CLEAN,
        "sep=;\n" + separated(";"),
        CLEAN.replace("question_id,image_id,question,answer", "Question ID , IMAGE_ID,Question , Answer "),
        CLEAN.replace("002,", "question_id,image_id,question,answer\n002,"),
    ],
)
def test_untidy_tables_read_as_the_clean_one(text, tmp_path):
    (file := tmp_path / "DATA.CSV").write_bytes(text.encode())
    assert read(file) == ROWS


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize("compression", ["", ".gz", ".bz2", ".xz"])
def test_encodings_and_compressions(encoding, compression, tmp_path):
    with fsspec.open(file := tmp_path / f"a.csv{compression}", "wb", compression="infer") as stream:
        stream.write(CLEAN.encode(encoding))
    assert read(file, encoding="cp1252") == ROWS


def test_a_workbook_reads_as_it_is_shown(tmp_path):
    book = openpyxl.Workbook()
    for row in (["Questions"], [], list(ROWS[0]), *(list(row.values()) for row in ROWS)):
        book.active.append(row)
    for cell, value, style in (("B4", 7, "000"), ("B5", 7.0, "General"), ("D6", 1.5, "0.00")):
        book.active[cell], book.active[cell].number_format = value, style
    book.create_sheet("Notes", 0).append(["nothing here"])
    book.save(tmp_path / "data.xlsx")
    assert read(tmp_path / "data.xlsx") == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace('"', "").encode(), "row 2: 5 cells under a header of 4"),
        (CLEAN.replace(",None", "").encode(), "row 3: 3 cells"),
        (CLEAN.replace("Où", '"Où').encode(), "row 3.*quote"),
        (CLEAN.replace("How much?", "").encode(), "row 4: the question is empty"),
        (CLEAN.replace("How much?", "x" * 20000).encode(), "row 4.*limit of 10,000"),
        (CLEAN.replace("Où; est-il", "この車は何色ですか").encode("cp932"), "not UTF-8"),
        (CLEAN.replace("question,", "frage,").encode(), "--column question=NAME"),
        (CLEAN.replace("question_id", "answer").encode(), "several columns named answer"),
        (CLEAN.replace("question_id", "Answer").encode(), "several answer columns"),
        (b"image,question\n", "no questions"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ambiguous_tables_name_the_cause(content, message, tmp_path):
    (file := tmp_path / "data.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_examples(file)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '[\n{"image": "C:\\scans\\a.png"}]', r"line 2: not valid JSON near .*scans.*escape"),
        ("a.json", "", "it is empty"),
        ("a.jsonl", '{"image": "a", "question": "b"}\n// a note', "row 2: not valid JSON near '// a note'"),
    ],
)
def test_broken_json_is_shown_where_it_breaks(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        load_examples(tmp_path / name)


def test_any_column_can_be_named(tmp_path):
    file = write_table(tmp_path / "a.csv", [{"scan": "x", "frage": "Was?", "question": "What?", "gold": "y"}])
    [row] = load_examples(file, columns={"image_id": "scan", "question": "frage", "answer": "gold"})
    assert row == {"question": "Was?", "image_id": "x", "answer": "y", "answers": ["y"], "original_question": "What?"}
    with pytest.raises(InputError, match="Did you mean 'question'"):
        load_examples(file, columns={"qestion": "frage"})


@pytest.mark.parametrize("cell", ['["a", 2]', "['a', '2']"])
def test_a_list_of_answers_in_a_cell(cell, tmp_path):
    file = write_table(tmp_path / "a.csv", [{"image": "x", "question": "q", "answers": cell}])
    assert load_examples(file)[0]["answers"] == ["a", "2"]


def test_class_labels_and_embedded_images(tmp_path):
    table = datasets.Dataset.from_dict({"photo": [Image.new("RGB", (3, 2))], "question": ["q"], "label": [1]})
    table.cast_column("label", datasets.ClassLabel(names=["no", "yes"])).to_parquet(tmp_path / "a.parquet")
    [row] = load_examples(tmp_path / "a.parquet")
    assert (row["image"].size, row["answer"]) == ((3, 2), "yes")


@pytest.mark.parametrize(
    "cell",
    ["/kaggle/input/set/{}", "/data/local-files/?d=my%20set/{}", "https://example.org/{}?size=2", "s3://bucket/{}"],
)
def test_another_machines_paths_are_found_by_their_longest_ending(cell, tmp_path):
    def found(*names):
        return load_examples([{"image": cell.format(one), "question": "q"} for one in names], images=tmp_path)["image"][
            :
        ]

    for file in (files := [tmp_path / name for name in ("train/1.png", "val/1.png", "val/2.png")]):
        file.parent.mkdir(exist_ok=True)
        file.touch()
    assert found("train/1.png", "val/1.png", "7/8f3a9b2c-2.png") == list(map(str, files))
    for names, message in ((["test/1.png"], "could be any of"), (["val/2.png", "train/2.png"], "would both be")):
        with pytest.raises(InputError, match=message):
            found(*names)


def test_urls_are_named_and_not_fetched():
    with pytest.raises(InputError, match="are URLs, such as https://example.org/a.png.*wget.*--images"):
        load_examples([{"image_url": "https://example.org/a.png", "question": "q"}])


def test_images_are_found_by_path_name_or_id(tmp_path):
    (folder := tmp_path / "images" / "deep").mkdir(parents=True)
    (file := folder / "COCO_val2014_000000000042.jpg").touch()
    cells = [
        f"images/deep/{file.name}",
        f"deep\\{file.name}",
        f"C:\\old\\{file.name}",
        file.name.upper(),
        file.stem,
        "42",
    ]
    table = write_table(
        tmp_path / "a.csv", [{"image": cell, "question": "q"} for cell in [*cells, f"other/{file.name}"]]
    )
    *found, elsewhere = load_examples(table, images=tmp_path / "images")["image"]
    assert set(found) == {str(file)} and elsewhere != str(file)
    (tmp_path / "images" / "42.png").touch()
    with pytest.raises(InputError, match="'42' could be any of"):
        load_examples(table, images=tmp_path / "images")


TEN = [{"answer": "two" if n < 6 else "3", "answer_confidence": "yes"} for n in range(10)]
CLEVR = {
    "image_index": 5,
    "image_filename": "c.png",
    "question_index": 9,
    "question": "q",
    "answer": "2",
    "program": [{}],
}


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (
            [{"image": "v.jpg", "question": "q", "answers": TEN, "answerable": 1}],
            {"answer": "two", "answers": ["two"] * 6 + ["3"] * 4},
        ),
        (
            {"09": {"imageId": "n5", "question": "q", "answer": "2", "types": {"structural": "query"}}},
            {"question_id": "09", "image_id": "n5", "question_type": "query"},
        ),
        ({"info": {}, "questions": [CLEVR]}, {"question_id": "9", "image_id": "5", "answers": ["2"]}),
        (
            [{"id": 5, "qas": [{"qa_id": 9, "image_id": 5, "question": "q", "answer": "Two."}]}],
            {"question_id": "9", "answer": "2"},
        ),
    ],
    ids=["vizwiz", "gqa", "clevr", "visual-genome"],
)
def test_benchmark_layouts(content, expected, tmp_path):
    [row] = load_examples(write_table(tmp_path / "a.json", content))
    assert {name: row[name] for name in expected} == expected


def test_annotations_are_matched_by_id_across_files(tmp_path):
    questions = [
        write_table(tmp_path / f"q{n}.json", {"questions": [{"question_id": 1, "image_id": n, "question": "q"}]})
        for n in (1, 2)
    ]
    notes = [
        {"question_id": 1, "image_id": n, "answers": TEN, "multiple_choice_answer": f"m{n}", "answer_type": "number"}
        for n in (2, 1)
    ]
    annotations = [write_table(tmp_path / f"a{n}.json", {"annotations": [note]}) for n, note in enumerate(notes)]
    assert [(row["answer"], len(row["answers"])) for row in load_examples(questions, annotations=annotations)] == [
        ("m1", 10),
        ("m2", 10),
    ]
    with pytest.raises(InputError, match="--annotations"):
        load_examples(annotations[0])


@pytest.mark.parametrize("suffix", [".csv", ".json", ".jsonl"])
@given(start=st.integers(0, 300), length=st.integers(0, 30), noise=st.text('",;[]{}:\n\0\\1é', max_size=4))
def test_a_mutated_file_gives_examples_or_our_error(suffix, tmp_path, start, length, noise):
    text = (file := write_table(tmp_path / f"data{suffix}", ROWS)).read_text()
    file.write_text(text[:start] + noise + text[start + length :])
    try:
        assert all(load_examples(file)["question"])
    except InputError as error:
        assert file.name in str(error)


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_a_users_other_columns_are_kept(suffix, tmp_path):
    rows = [row | {"Ward no.": "007", "program": "nightly"} for row in ROWS]
    file = tmp_path / f"data{suffix}"
    datasets.Dataset.from_list(rows).to_parquet(file) if suffix == ".parquet" else write_table(file, rows)
    assert [{name: row[name] for name in rows[0]} for row in load_examples(file)] == rows


def test_answers_with_scores_are_taught_and_scored_by_them(trained, picture, tmp_path):
    rows = [
        {"image": picture, "question": "What colour is it?", "label": {"red": 0.3, "blue": 0.9}},
        {"image": picture, "question": "What colour is it?", "answers": ["red"], "answer_scores": [0.6]},
    ]
    examples = load_examples(file := write_table(tmp_path / "a.json", rows))
    assert examples["answer"][:] == ["blue", "red"] and hf_mcan.evaluate(trained, file)["accuracy"] == 45
    config = hf_mcan.MCANConfig(id2label={0: "red", 1: "blue"})
    labels = hf_mcan.VQACollator(hf_mcan.MCANProcessor.from_pretrained(trained), config)(list(examples))["labels"]
    assert labels.flatten().tolist() == pytest.approx([0.3, 0.9, 0.6, 0])
    with pytest.raises(InputError, match="row 1: 1 answers need as many scores from 0 to 1"):
        load_examples(write_table(file, [rows[0] | {"label": {"red": 3}}]))
