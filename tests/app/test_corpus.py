"""The command's text files."""

import json
import os
import tracemalloc
from pathlib import Path

import pytest

from lightning_mp.app import corpus
from lightning_mp.app.corpus import Corpus


def whole(path):
    found = Corpus(str(path), b"|", (".jsonl", ".json"))
    return found.read(0, len(found))


@pytest.mark.parametrize("size", [1, 2, 3, 7, 1000])
def test_it_is_the_same_wherever_the_chunks_end(size, monkeypatch):
    monkeypatch.setattr(corpus, "_CHUNK_CHARACTERS", size)
    Path("texts/.git").mkdir(parents=True), Path("texts/.git/index").write_bytes(b"\xff"), Path("texts/0.txt").touch()
    Path("texts/a.txt").write_bytes(b"\xef\xbb\xbf" + "Zwölf\r\nBoxkämpfer\r\n".encode())
    Path("texts/b.JSONL").write_text('{"id": 1, "text": "jagen\\r\\n"}\r\n\n{"text": ""}\n{"text": "\\u20ac"}')
    Path("texts/c.md").write_text("quer")
    want, found = "Zwölf\nBoxkämpfer\n|jagen\n|€|quer".encode(), Corpus(str(Path("texts").absolute()), b"|")
    assert len(found) == len(want) and all(found.read(i, i + 5) == want[i : i + 5] for i in range(len(want)))


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.txt", b"fine\n" * 19000 + "déjà".encode("latin-1"), "a.txt, line 19001: the byte 0xe9 is not UTF-8"),
        ("a.txt", "é".encode()[:1], "a.txt, line 1: the byte 0xc3"),
        ("a.txt", "text".encode("utf-16"), "a.txt, line 1: the byte 0xff"),
        ("a.jsonl", b'{"text": "a"}\n' * 5000 + b"{'text': 'b'}", "a.jsonl, line 5001, column 2: this is not JSON"),
        ("a.jsonl", b'\n{"body": "a"}', "a.jsonl, line 2: there is no field \"text\", only 'body'"),
        ("a.jsonl", b'{"text": null}', 'a.jsonl, line 1: the field "text" is null'),
        ("a.json", json.dumps([{"text": "a"}], indent=2).encode(), "a.json, line 1, column 2: this is not JSON"),
    ],
)
def test_a_fault_is_named_with_its_place(name, content, said):
    Path(name).write_bytes(content)
    with pytest.raises(ValueError, match=said):
        whole(name)


def test_a_folder_gives_each_file_once_whatever_its_links_and_pipes():
    Path("texts/v1").mkdir(parents=True), Path("texts/v1/a").write_text("one"), Path("texts/z").write_text("two")
    Path("texts/latest").symlink_to("v1"), Path("texts/v1/up").symlink_to(".."), os.mkfifo("texts/pipe")
    assert whole(Path("texts").absolute()) == b"one|two"


@pytest.mark.parametrize(("name", "line"), [("a.txt", "Zwölf € \ufeff😀\n"), ("a.jsonl", '{"text": "Zwölf €"}\n')])
def test_a_byte_order_mark_and_windows_line_ends_make_no_difference(name, line):
    Path(f"clean_{name}").write_bytes((line * 20_000).encode())
    Path(name).write_bytes((line * 20_000).replace("\n", "\r\n").encode("utf-8-sig"))
    want = line if name == "a.txt" else "Zwölf €|"
    assert whole(Path(name).absolute()) == whole(Path(f"clean_{name}").absolute()) == want.encode() * 20_000


def test_a_large_file_is_never_in_memory():
    Path("large.txt").write_bytes(b"no line ends here " * 2_000_000)
    tracemalloc.start()
    try:
        assert Corpus("large.txt", b"").read(18_000_000, 18_000_007) == b"no line"
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()
