"""Run the manual's snippets, and write what they print and draw back into it.

    python docs/snippets.py [PAGE ...]

A page's `python` blocks run in order as one program, in an empty folder, and so do the `torchgmm` commands in its `sh`
blocks. A `text` block right after a snippet is its output. Each PNG file that a snippet saves goes to docs/pictures/.
"""

import re
import shlex
import sys
from contextlib import chdir, redirect_stdout
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import torch
from matplotlib import pyplot
from PIL import Image

from torchgmm import cli

DOCS = Path(__file__).resolve().parent
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]
SNIPPET = re.compile(r"^(```(python|sh)\n(.*?)^```\n)(\n```text\n.*?^```\n)?", re.S | re.M)


def run(page: Path, folder: Path) -> str:
    """The page's text, with what its snippets print today."""
    names: dict[str, object] = {"__name__": "__main__"}

    def fresh(match: re.Match[str]) -> str:
        block, language, code, shown = match.groups()
        with redirect_stdout(StringIO()) as printed:
            if language == "python":
                exec(compile("\n" * match.string.count("\n", 0, match.start(3)) + code, page, "exec"), names)
            else:
                for command in re.findall(r"^torchgmm (.*)", code, re.M):
                    if cli.main(shlex.split(command, comments=True)):
                        raise RuntimeError(f"{page.name}: `torchgmm {command}` failed.")
        lines = "".join(f"{line.rstrip()}\n" for line in printed.getvalue().splitlines())
        return f"{block}\n```text\n{lines}```\n" if shown else block

    wide = pd.option_context("display.width", 120, "display.max_columns", None)
    with chdir(folder), wide, torch.random.fork_rng(devices=[]):
        try:
            return SNIPPET.sub(fresh, page.read_text("utf-8"))
        finally:
            pyplot.close("all")


def refresh(page: Path) -> None:
    with TemporaryDirectory() as folder:
        page.write_text(run(page, Path(folder)), "utf-8")
        for picture in Path(folder).glob("*.png"):
            small = Image.open(picture).convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE)
            small.save(DOCS / "pictures" / picture.name, optimize=True)


if __name__ == "__main__":
    pyplot.switch_backend("agg")
    for page in [Path(name).resolve() for name in sys.argv[1:]] or PAGES:
        refresh(page)
