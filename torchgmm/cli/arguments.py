"""From the command line and a config file to settings."""

import argparse
import re
import sys
import tomllib
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NoReturn

from . import values
from .options import COMMANDS, INPUTS, LIBRARY_NAMES, Option, Settings, flag


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message[0].upper()}{message[1:]}. See '{self.prog} --help'.")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print("torchgmm", version("torchgmm"))
        parser.exit()


def parse(argv: Sequence[str] | None) -> tuple[str, Settings]:
    """The command's name and its settings. A flag overrides the config."""
    flags = vars(_parser().parse_args(_with_codes_attached(sys.argv[1:] if argv is None else argv)))
    command = flags.pop("command")
    for name, option in COMMANDS[command].options.items():
        if name in flags:
            flags[name] = _convert(option, _joined(flags[name]), flag(name))
    if "config" not in flags:
        return command, flags
    config = _read_config(Path(flags["config"]), command)
    return command, config | flags | {"from_config": config.keys() - flags.keys()}


def _with_codes_attached(argv: Sequence[str]) -> list[str]:
    """--missing -3.4e38 as --missing=-3.4e38, since argparse takes that value, or -99,-999, for a flag."""
    words: list[str] = []
    for word in argv:
        if words[-1:] == ["--missing"] and re.match(r"-[0-9.]", word):
            words[-1] += f"={word}"
        else:
            words.append(word)
    return words


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="torchgmm", description="Model-based clustering with Gaussian mixtures.")
    parser.add_argument("--version", action=_Version, nargs=0, default=argparse.SUPPRESS, help="show the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, command in COMMANDS.items():
        sub = commands.add_parser(
            name,
            usage=" ".join(["torchgmm", name, *map(str.upper, command.inputs), "[options]"]),
            prog=f"torchgmm {name}",
            help=command.help,
            description=f"{command.help[0].upper()}{command.help[1:]}.",
            argument_default=argparse.SUPPRESS,
        )
        for path in command.inputs:
            sub.add_argument(path, metavar=path.upper(), help=INPUTS[path])
        if command.configurable:
            sub.add_argument("--config", metavar="FILE.toml", help="options by the same names; flags override them")
        for title, options in command.groups.items():
            group = sub.add_argument_group(title)
            for key, option in options.items():
                group.add_argument(flag(key), help=option.help, **_form(option))
    return parser


def _form(option: Option) -> dict[str, Any]:
    if option.convert is values.switch:
        return {"action": argparse.BooleanOptionalAction}
    if option.convert is values.merge:
        return {"metavar": option.metavar, "nargs": "?", "const": True}
    repeatable = option.convert in (values.names, values.models, values.counts)
    return {"metavar": option.metavar, "action": "append" if repeatable else "store"}


def _joined(value: Any) -> Any:
    """--exclude a --exclude b is --exclude a,b."""
    return ",".join(value) if isinstance(value, list) else value


def _convert(option: Option, value: Any, where: str) -> Any:
    try:
        return option.convert(value)
    except ValueError as error:
        raise ValueError(f"{where} cannot be {value!r}. Give {error}.") from None


def _read_config(path: Path, command: str) -> Settings:
    try:
        written = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise ValueError(f"Cannot read the config {path} ({error.strerror}). Check its path.") from None
    except ValueError as error:
        raise ValueError(f'{path} is not TOML in UTF-8 ({error}). Write lines such as models = "EEE".') from None
    options = COMMANDS[command].options
    config = {}
    for key, value in written.items():
        name = LIBRARY_NAMES.get(key, key.replace("-", "_"))
        if name not in options:
            close = get_close_matches(name.lower(), options, n=1)
            hint = (
                f"Did you mean {close[0]!r}?" if close else f"The keys are {', '.join(options)}, outside any [table]."
            )
            raise ValueError(f"{path}: unknown key {key!r} for 'torchgmm {command}'. {hint}")
        if name in config:
            raise ValueError(f"{path}: {name!r} is set twice, once as {key!r}. Remove one.")
        config[name] = _convert(options[name], value, f"{path}: {key}")
    return config
