"""Bytes become text in one place."""

import json
from pathlib import Path

import pytest
from helpers import refusal_allowed
from hypothesis import given
from hypothesis import strategies as st

from edgemeter.records.files import decode_text, text_lines

ANY_TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\x1a\ufeff"))


@given(text=ANY_TEXT, encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), end=st.sampled_from(["", "\x1a"]))
def test_unicode_reads_back_however_odd_it_looks(text, encoding, end):
    assert decode_text("text", f"#{text}\n{end}".encode(encoding)) == f"#{text}\n"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_western_text_needs_no_byte_order_mark(encoding):
    text = "\x1b[32mmodèle;Größe;µs\x1b[0m\r\n"
    assert decode_text("text", text.encode(encoding)) == text


@given(st.binary())
def test_any_bytes_give_text_with_no_stray_marks(data):
    with refusal_allowed():
        assert not set(decode_text("text", data)) & set("\0\x1a\ufeff")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("shift", range(3))
def test_a_long_file_is_not_misread_for_where_its_head_ends(encoding, shift):
    lines = [" " * shift + "\n", *[json.dumps({"id": "模型😀" * 100}, ensure_ascii=False) + "\n"] * 200]
    Path("long.jsonl").write_text("".join(lines), encoding)
    assert [line for _, line in text_lines("long.jsonl")] == lines
