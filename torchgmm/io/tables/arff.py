"""Weka's ARFF files."""

import re

import arff
import pandas as pd

from .cells import Body
from .frames import from_frame

_START = re.compile(rb"(?:\s|%[^\r\n]*)*+@relation\s", re.IGNORECASE)
_QUOTED = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(\{{.*\}}|\w+).*", re.IGNORECASE)
_COMMENT = re.compile(rf"({_QUOTED})|(?<!\S)%.*")
_GAP = re.compile(rf"({_QUOTED})|\s*,\s*|\s+")
# liac-arff knows no dates and cuts the decimals off an `integer`, which to Weka is any number.
_TYPES = {"date": "string", "integer": "real"}


def is_arff(data: bytes) -> bool:
    return bool(_START.match(data))


def read_arff(data: bytes) -> Body:
    """Only numeric attributes are measurements, though nominal ones such as {1,2,3} may look like them."""
    lines = [_plain(line.decode().strip()) for line in data.splitlines()] or [""]
    try:
        content = arff.load(lines)
    except arff.ArffException as error:  # its own message cannot be printed if the line has a % in it
        raise ValueError(
            f"This does not read as ARFF: {type(error).__name__} in line {error.line} "
            f"({lines[error.line - 1][:60]!r}). Correct it, or save the table as CSV."
        ) from None
    kinds = dict(content["attributes"])
    numeric = {name: float for name, kind in kinds.items() if kind in ("NUMERIC", "REAL")}
    body = from_frame(pd.DataFrame(content["data"], columns=list(kinds)).astype(numeric))
    for column, (name, kind) in zip(body.columns, kinds.items(), strict=True):
        if name not in numeric:
            column.unmeasured = "text" if kind == "STRING" else "categories"
            column.levels = kind if isinstance(kind, list) else None
    return body


def _plain(line: str) -> str:
    """A line without what Weka allows and liac-arff does not."""
    if "%" in line:
        line = _COMMENT.sub(r"\1", line).rstrip()
    if declared := _ATTRIBUTE.fullmatch(line):  # a range or a date format may follow the type
        name, kind = declared.groups()
        return f"@attribute {name} {_TYPES.get(kind.lower(), kind)}"
    if line[:9].lower() == "@relation":
        return "@relation table"
    if not line.startswith(("@", "{")) and (" " in line or "\t" in line):  # these part values as commas do
        return _GAP.sub(lambda gap: gap[1] or ",", line)
    return line
