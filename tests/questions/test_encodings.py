"""A table in a code page is read as its owner says, and never by a guess."""

import json

import pytest

from hf_mcan import InputError, load_examples

ANSWERS = {"cp1250": "żółty", "cp1252": "pää", "cp1254": "kırmızı", "mac_roman": "café", "cp932": "赤"}


def table(folder, name, answer, encoding):
    rows = [{"image_id": "1", "question": "Why?", "answer": one} for one in ("red", answer)]
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    texts = {
        "a.csv": f"image_id;question;answer\r\n1;Why?;red\r\n1;Why?;{answer}\r\n",
        "a.jsonl": "\n" + "\n".join(lines),
        "a.json": "[\n" + ",\n".join(lines) + "]",
    }
    (folder / name).write_bytes(texts[name].encode(encoding))
    return folder / name


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.json"])
@pytest.mark.parametrize("encoding", ANSWERS)
def test_a_code_page_is_refused_by_its_line_until_it_is_named(name, encoding, tmp_path):
    file = table(tmp_path, name, ANSWERS[encoding], encoding)
    with pytest.raises(InputError, match=f"{name}, line 3: .* is not UTF-8.*--encoding"):
        load_examples(file)
    assert load_examples(file, encoding=encoding)["answer"][1] == ANSWERS[encoding]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.json"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_unicode_needs_no_name_and_is_not_garbled_by_one(name, encoding, tmp_path):
    file = table(tmp_path, name, "żółty", encoding)
    assert load_examples(file)["answer"][1] == load_examples(file, encoding="cp1252")["answer"][1] == "żółty"


def test_a_wrong_encoding_is_named(tmp_path):
    file = table(tmp_path, "a.csv", "żółty", "utf-8")
    with pytest.raises(InputError, match="is UTF-8, not cp1250"):
        load_examples(file, encoding="cp1250")
    with pytest.raises(InputError, match="no encoding 'polish'"):
        load_examples(file, encoding="polish")


def test_the_command_line_takes_an_encoding(cli, tmp_path):
    file = table(tmp_path, "a.csv", "żółty", "cp1250")
    assert "żółty" in json.loads(cli(f"inspect {file} --encoding cp1250 --json")[1])["commonest_answers"]
