"""Files of class names. The tables of data sets are tested with their layouts."""

import pytest

from captum_faithful import load_model
from captum_faithful.tables import parse_whole_number, read_class_names, read_table

TOY = "python:toys:TinyViT"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("names.txt", "\ufeffcat\r\n\r\n Hündin \r\n"),
        ("names.csv", "1,Hündin\n0,cat\n"),
        ("names.csv", 'My classes\nINDEX;Name\n;\n1;"cat";\n2; Hündin;\n'),
        ("names.tsv", "name\tid\ncat\t0\nHündin\t1"),
        ("names.txt", "0: cat\n1: Hündin"),
        ("names.txt", "0 cat\r1 Hündin"),
        ("names.json", '["cat", "Hündin"]'),
        ("names.JSON", '{"1": "Hündin", "0": "cat"}'),
        ("names.json", '{"Hündin": 1, "cat": 0}'),
    ],
)
def test_class_name_files(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read_class_names(tmp_path / name) == ("cat", "Hündin")
    with pytest.raises(ValueError, match="2 class names for 4 classes"):
        load_model(TOY, class_names=tmp_path / name, size=16, transform="imagenet")


@pytest.mark.parametrize(
    "names", [("1 euro", "2 euro"), ("tabby, tabby cat", "a, b"), ("0", "1"), (",", "#", '"')]
)
def test_names_that_only_look_like_a_table(tmp_path, names):
    (tmp_path / "names.txt").write_text("\n".join(names))
    assert read_class_names(tmp_path / "names.txt") == names


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"0,a\n2,b", "must run from"),
        (b"0,a\n0,b", "each once"),
        (b"id,name,count\n0,a,x\n1,b,y", "more columns"),
        (b"0.0,a\n1.0,b", "looks like a table"),
        ("a\nb".encode("utf-16-le"), "UTF-8"),
    ],
)
def test_class_name_files_that_are_refused(tmp_path, content, words):
    (tmp_path / "names.csv").write_bytes(content)
    with pytest.raises(ValueError, match=words):
        read_class_names(tmp_path / "names.csv")


@pytest.mark.parametrize("error", ["#N/A", "#REF!", "#DIV/0!"])
def test_a_spreadsheets_error_is_not_taken_for_a_comment(tmp_path, error):
    path = tmp_path / "labels.csv"
    parsers = [parse_whole_number, parse_whole_number]
    path.write_text("# image, 1 label\n1,5\n2,6\n")
    assert read_table(path, parsers, "two numbers") == {1: [5], 2: [6]}
    path.write_text(f"1,5\n{error},6\n")
    with pytest.raises(ValueError, match="line 2: expected two numbers"):
        read_table(path, parsers, "two numbers")
