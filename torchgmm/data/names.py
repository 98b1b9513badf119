"""What names say: that a column of whole numbers is no measurement, or which item of a batch holds the rows."""

import re

_ID = re.compile(
    r"(.*[\W_])?(id|uid|uuid)|id[\W_].*|(user|customer|patient|subject|sample|row|item)id"
    r"|barcode|isbn|(zip|post(al)?)[\W_]?code|(tele)?phone([\W_]?number)?",
    re.IGNORECASE,
)
_CAMEL_ID = re.compile(r".*[a-z](Id|ID)")
_SERIAL = re.compile(
    r"index|idx|key|rownames?|row|obs|case|sample|subject|patient|participant|specimen|record|#|unnamed: \d+"
    r"|(.*[\W_])?(no|nr)\.?|(row|case|sample|subject|patient|serial|record|account)[\W_]?number",
    re.IGNORECASE,
)
_ANNOTATION = re.compile(
    r"(.*[\W_])?(y|labels?|targets?|class(es)?|category|cluster|group|truth|one_?hot|masks?|weights?|ids|indices)",
    re.IGNORECASE,
)
_CLASS = re.compile(r"labels?|class|target|cluster|group|category|species", re.IGNORECASE)
_ROWS = re.compile(r"x|rows|data|inputs?|feat(ure)?s?|emb(edding)?s?", re.IGNORECASE)


def is_id_name(name: str) -> bool:
    return bool(_ID.fullmatch(name) or _CAMEL_ID.fullmatch(name))


def is_class_name(name: str) -> bool:
    """Whether a discrete column of this name is likely to be the answer that clustering is after."""
    return bool(_CLASS.fullmatch(name))


def is_serial_name(name: str) -> bool:
    """Whether the name is one like "index" or "case", which marks an id only if no value repeats."""
    return bool(_SERIAL.fullmatch(name))


def is_annotation_name(name: str) -> bool:
    """Whether an item of a batch with this name is about the rows, as labels are, and so is not the rows."""
    return bool(_ANNOTATION.fullmatch(name)) or is_id_name(name) or name.lower() in ("index", "idx")


def is_rows_name(name: str) -> bool:
    return bool(_ROWS.fullmatch(name))
