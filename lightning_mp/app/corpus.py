"""The command's text: files as one run of bytes. They are read a piece at a time, so their size does not matter."""

import bisect
import codecs
import json
import os
from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from pydoc_data.topics import topics
from typing import BinaryIO, NamedTuple

from lightning_mp._compat.notices import rank_zero_warn

_PIECE_BYTES, _PIECES_KEPT = 1 << 16, 128
_JSON_LINES = (".jsonl", ".ndjson")


class _Piece(NamedTuple):
    """Some bytes of a file. Those of JSON Lines are whole lines."""

    path: str
    start: int
    size: int
    is_json: bool
    end: bytes  # what follows each of its documents


class _NotText(ValueError):
    pass


class Corpus:
    """A file, a folder of files, or without `path` Python's manual. `separator` stands between the documents.

    It reads all once, to check it. Without `needs_text`, bytes that are not UTF-8 get only a warning.
    """

    def __init__(self, path: str | None, separator: bytes, needs_text: bool) -> None:
        self.name = path or "the manual"
        self._pieces: list[_Piece | bytes] = []
        sizes = []
        for piece, size in _manual() if path is None else _documents(path, separator, needs_text):
            self._pieces.append(piece)
            sizes.append(size)
        self._starts = list(accumulate(sizes, initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, stop: int) -> bytes:
        parts, number = [], bisect.bisect_right(self._starts, start) - 1
        while number < len(self._pieces) and (first := self._starts[number]) < stop:
            piece = self._pieces[number]
            text = piece if isinstance(piece, bytes) else _load(piece)
            if len(text) != self._starts[number + 1] - first:
                raise ValueError(f"data.path: {self.name} has changed during the run. Start again, on a copy.")
            parts.append(text[max(start - first, 0) : stop - first])
            number += 1
        return b"".join(parts)


def _manual() -> Iterator[tuple[bytes, int]]:
    text = "\n".join(topics[name] for name in sorted(topics)).encode()
    yield text, len(text)


def _documents(path: str, separator: bytes, needs_text: bool) -> Iterator[tuple[_Piece | bytes, int]]:
    """Each piece, with the length of its text."""
    has_text, json_lines = False, (*_JSON_LINES, ".json") if needs_text else _JSON_LINES
    for file in _files(Path(path)):
        is_json, is_first = file.suffix.lower() in json_lines, True
        for piece, size in _checked(str(file), is_json, separator if is_json else b"", needs_text):
            if size and is_first and has_text:
                yield separator, len(separator)
            if size:
                has_text, is_first = not is_json, False  # a line of JSON brings its own separator
                yield piece, size


def _files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise FileNotFoundError(f"data.path: {path} is no file or folder. Leave it out for Python's manual.")
    return list(_files_in(path, {path.resolve()}))


def _files_in(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Each once, whatever its symbolic links. Pipes and sockets are left out; a broken link fails when it is read."""
    for path in sorted(each for each in folder.iterdir() if not each.name.startswith(".")):
        if (real := Path(os.path.realpath(path))) not in seen:
            seen.add(real)
            if path.is_dir():
                yield from _files_in(path, seen)
            elif path.is_file() or not path.exists():
                yield path


def _checked(path: str, is_json: bool, end: bytes, needs_text: bool) -> Iterator[tuple[_Piece, int]]:
    decoder, line, checks = codecs.getincrementaldecoder("utf-8")(), 1, True
    with open(path, "rb") as file:
        for start, raw in _split(file, is_json):
            try:
                if checks:
                    _check_encoding(decoder, raw, not file.peek(1), path, line)
            except _NotText as error:
                if needs_text or is_json:
                    raise
                rank_zero_warn(f"{error} This model takes its bytes as they are.")
                checks = False
            piece = _Piece(path, start, len(raw), is_json, end)
            yield piece, len(_text_of(piece, raw, line))
            line += raw.count(b"\n")


def _split(file: BinaryIO, by_lines: bool) -> Iterator[tuple[int, bytes]]:
    """Without a byte-order mark, and never within a Windows line end."""
    start = file.seek(len(codecs.BOM_UTF8) if file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8 else 0)
    while raw := file.read(_PIECE_BYTES):
        raw += file.readline() if by_lines else file.read(raw.endswith(b"\r"))
        yield start, raw
        start += len(raw)


def _check_encoding(decoder: codecs.IncrementalDecoder, raw: bytes, is_last: bool, path: str, line: int) -> None:
    try:
        decoder.decode(raw, is_last)
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raise _NotText(
            f"data.path: {path}, line {line}: the byte 0x{error.object[error.start]:02x} is not UTF-8. "
            "Save the file as UTF-8."
        ) from None


@lru_cache(_PIECES_KEPT)
def _load(piece: _Piece) -> bytes:
    with open(piece.path, "rb") as file:
        file.seek(piece.start)
        return _text_of(piece, file.read(piece.size), 1)


def _text_of(piece: _Piece, raw: bytes, first_line: int) -> bytes:
    if piece.is_json:
        lines = ((number, line) for number, line in enumerate(raw.split(b"\n"), first_line) if line.strip())
        texts = (_field(line, f"data.path: {piece.path}, line {number}") for number, line in lines)
        raw = b"".join(text + piece.end for text in texts if text)
    return raw.replace(b"\r\n", b"\n")


def _field(line: bytes, place: str) -> bytes:
    form = 'Each line must be one object, such as {"text": "..."}.'
    try:
        record = json.loads(line.decode())
    except json.JSONDecodeError as error:
        raise ValueError(f"{place}, column {error.colno}: this is not JSON ({error.msg}). {form}") from None
    if not isinstance(record, dict) or "text" not in record:
        others = f", only {', '.join(map(repr, list(record)[:5]))}" if isinstance(record, dict) and record else ""
        raise ValueError(f'{place}: there is no field "text"{others}. {form}')
    if not isinstance(record["text"], str):
        raise ValueError(f'{place}: the field "text" is {json.dumps(record["text"])[:40]}, and not a string. {form}')
    return record["text"].encode(errors="replace")  # JSON can spell half of a surrogate pair
