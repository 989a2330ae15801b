"""Presents text files as one sequence of UTF-8 bytes. They are read in chunks, so their size does not matter."""

import bisect
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from pydoc_data.topics import topics
from typing import TextIO

_CHUNK_CHARACTERS, _CACHED_CHUNKS = 1 << 15, 256
JSON_LINES = (".jsonl", ".ndjson")


@dataclass(frozen=True, slots=True)
class _Chunk:
    """A range of a file. In JSON Lines it ends with a line."""

    path: str
    position: int  # as `tell` gives it
    line: int  # the number of its first line
    record_end: bytes | None  # follows the text of each JSON record; None in a plain text file


class Corpus:
    """The text of a file, of a folder of files, or without `path` of Python's manual.

    `separator` stands between the documents. The constructor reads all files once, to check and index them.
    """

    def __init__(self, path: str | None, separator: bytes, json_suffixes: tuple[str, ...] = JSON_LINES) -> None:
        self.name = path or "the manual"
        chunks = _manual() if path is None else list(_index(Path(path), separator, json_suffixes))
        self._chunks = [chunk for chunk, _ in chunks]
        self._starts = list(accumulate((size for _, size in chunks), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, stop: int) -> bytes:
        found, index = [], bisect.bisect_right(self._starts, start) - 1
        while index < len(self._chunks) and (first := self._starts[index]) < stop:
            chunk = self._chunks[index]
            text = chunk if isinstance(chunk, bytes) else _load(chunk)
            if len(text) != self._starts[index + 1] - first:
                raise ValueError(f"data.path: {self.name} has changed during the run. Start again, on a copy.")
            found.append(text[max(start - first, 0) : stop - first])
            index += 1
        return b"".join(found)


def _manual() -> list[tuple[_Chunk | bytes, int]]:
    text = "\n".join(topics[name] for name in sorted(topics)).encode()
    return [(text, len(text))]


def _index(path: Path, separator: bytes, json_suffixes: tuple[str, ...]) -> Iterator[tuple[_Chunk | bytes, int]]:
    """Yields the chunks and the separators in order, each with its number of bytes in the corpus."""
    if not path.is_file() and not path.is_dir():
        raise FileNotFoundError(f"data.path: {path} is no file or folder. Leave it out for Python's manual.")
    follows_plain_text = False
    for file in _files(path, set()):
        is_json = file.suffix.lower() in json_suffixes
        if chunks := list(_scan(str(file), separator if is_json else None)):
            if follows_plain_text:
                yield separator, len(separator)
            yield from chunks
            follows_plain_text = not is_json


def _files(path: Path, seen: set[str]) -> Iterator[Path]:
    """Yields each file once, however many links lead to it. It skips hidden files, pipes and sockets."""
    if (real := os.path.realpath(path)) in seen:
        return
    seen.add(real)
    if path.is_dir():
        for each in sorted(path.iterdir()):
            if not each.name.startswith("."):
                yield from _files(each, seen)
    elif path.is_file() or not path.exists():  # A broken link raises when it is opened.
        yield path


def _open(path: str) -> TextIO:
    """Python drops a byte-order mark and unifies the line ends. Invalid bytes get as far as `_read`, which raises."""
    return open(path, encoding="utf-8-sig", errors="surrogateescape")


def _scan(path: str, record_end: bytes | None) -> Iterator[tuple[_Chunk, int]]:
    """Yields those chunks of a file that have text, each with its number of bytes in the corpus."""
    with _open(path) as file:
        line = 1
        while raw := _read(file, chunk := _Chunk(path, file.tell(), line, record_end)):
            if size := len(_text_of(chunk, raw)):
                yield chunk, size
            line += raw.count(b"\n")


@lru_cache(_CACHED_CHUNKS)
def _load(chunk: _Chunk) -> bytes:
    with _open(chunk.path) as file:
        file.seek(chunk.position)
        return _text_of(chunk, _read(file, chunk))


def _read(file: TextIO, chunk: _Chunk) -> bytes:
    text = file.read(_CHUNK_CHARACTERS) + ("" if chunk.record_end is None else file.readline())
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        line, byte = chunk.line + text.count("\n", 0, error.start), ord(text[error.start]) & 0xFF
        raise ValueError(
            f"data.path: {chunk.path}, line {line}: the byte 0x{byte:02x} is not UTF-8. Save the file as UTF-8."
        ) from None


def _text_of(chunk: _Chunk, raw: bytes) -> bytes:
    if chunk.record_end is None:
        return raw
    lines = ((number, line) for number, line in enumerate(raw.split(b"\n"), chunk.line) if line.strip())
    texts = (_text_field(line, f"data.path: {chunk.path}, line {number}") for number, line in lines)
    return b"".join(text + chunk.record_end for text in texts if text).replace(b"\r\n", b"\n")


def _text_field(line: bytes, where: str) -> bytes:
    form = 'Each line must be one object, such as {"text": "..."}.'
    try:
        record = json.loads(line.decode())
    except json.JSONDecodeError as error:
        raise ValueError(f"{where}, column {error.colno}: this is not JSON ({error.msg}). {form}") from None
    if not isinstance(record, dict) or "text" not in record:
        others = f", only {', '.join(map(repr, list(record)[:5]))}" if isinstance(record, dict) and record else ""
        raise ValueError(f'{where}: there is no field "text"{others}. {form}')
    if not isinstance(record["text"], str):
        raise ValueError(f'{where}: the field "text" is {json.dumps(record["text"])[:40]}, and not a string. {form}')
    return record["text"].encode(errors="replace")  # JSON can spell half of a surrogate pair.
