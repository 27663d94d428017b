"""Telling TensorFlow's text files by how they start."""

import re

from edgemeter.formats.format import HEAD_BYTES
from edgemeter.records.files import decode_unicode, plain_lines

_TEXT_PROTO = re.compile(
    r"(\s|#[^\n]*\n)*(node|versions|library|meta_info_def|graph_def|graph|meta_graphs|saved_model_schema_version)\s*[:{<]"
)


def is_text_proto(head: bytes) -> bool:
    """A head of nothing but comments is taken for a licence before one."""
    text = plain_lines(decode_unicode(head[:HEAD_BYTES]))
    only_comments = len(head) >= HEAD_BYTES and all(line.startswith("#") for line in text.split("\n") if line.strip())
    return only_comments or bool(_TEXT_PROTO.match(text))
