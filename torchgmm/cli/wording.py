"""The library's messages, with the command's flags in place of Python's arguments."""

import re
import shlex

from .options import COMMANDS, LIBRARY_NAMES, flag

_OPTIONS = {name: name for command in COMMANDS.values() for name in command.options} | LIBRARY_NAMES
_QUOTED = r"""'[^'\n]*'|"[^"\n]*\""""
_VALUE = rf"{_QUOTED}|[-+]?[0-9](?:[0-9.e+-]*[0-9])?|nan|inf|True|False|\[[^]]*]|\([^)]*\)|torchgmm\.Prior\([^)]*\)"
# Other arguments are also plain words, so they count only with a value or in these phrases.
_BARE = (
    r"n_components|sample_weight|max_iter|reg_covar|equal_weights|(?<=drop )(?:dims|prior)|dims(?= is for)"
    r"|(?<=positive )tol|(?<=without )reduce|init(?= has | takes )"
)
_PHRASES = {
    "torchgmm.Prior.flat()": "--prior flat",
    ", in fit_select,": "",
    "; a single variable has shape (n,) or (n, 1)": "",
    "a file written by save()": "a model that 'torchgmm fit --out DIR' wrote",
}
_PART = re.compile(
    rf"(?<![\w/.-])(?:(?P<name>{'|'.join(_OPTIONS)})=(?P<value>{_VALUE})?(?![\w/]|\.\w)"
    rf"|(?<!Left out )(?P<bare>{_BARE})(?![\w/]|\.\w)"
    r"|(?P<rows>(?:^|(?<=\. ))x(?= has| is | lacks)|(?:(?<=column of )|(?<=cell of )|(?<=divide )|(?<=which ))x\b)"
    rf"|(?:{_QUOTED})(?!\w))"  # the user's own text, which stays
)


def with_flags(message: str) -> str:
    for python, command in _PHRASES.items():
        message = message.replace(python, command)
    return _PART.sub(_reworded, message)


def _reworded(part: re.Match[str]) -> str:
    if part["rows"]:
        return "The data" if part.string[: part.start()][-2:] in ("", ". ") else "the data"
    if not (name := part["name"] or part["bare"]):
        return part[0]
    spelled, value = flag(_OPTIONS[name]), part["value"]
    if value in (None, "True"):
        return spelled
    if value == "False":
        return flag(f"no_{name}")
    if value.startswith("torchgmm.Prior"):
        return f"a config's [prior] table with ({value.partition('(')[2]}".removesuffix(" with ()")
    if value[0] in "[(":
        return spelled + " " + shlex.quote(re.sub("[ '\"]", "", value[1:-1]))
    text = value[1:-1] if value[0] in "'\"" else value
    return f"{spelled}{'=' if re.match('-[^0-9]', text) else ' '}{shlex.quote(text)}"
