"""Column names which say that whole numbers are no measurements."""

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


def is_id_name(name: str) -> bool:
    return bool(_ID.fullmatch(name) or _CAMEL_ID.fullmatch(name))


def is_serial_name(name: str) -> bool:
    """Such a name means an id only if no value repeats."""
    return bool(_SERIAL.fullmatch(name))
