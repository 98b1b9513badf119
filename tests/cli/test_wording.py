"""Messages name the command's flags."""

import re
from html import unescape
from pathlib import Path

import pytest

from torchgmm.cli.wording import with_flags


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--components 200", "--components goes up to 200"),
        ("--dims 2", "Add --models subspace, or drop --dims."),
        ("--tol 0", "--tol 0 runs exactly --max-iter iterations"),
        ("--reduce 9", "Pass --reduce 3 or less"),
        ("--sheet A", "--sheet A does not apply"),
        ("--columns kind", "leave the column out with --exclude kind"),
        ("--weight-type sampling", "Name their column with --weights"),
        ("--reg-covar -1", "Give auto, or a number from 0"),
        ("--reg-covar nan", "Give auto, or a number from 0"),
        ("--out=", "--out cannot be ''"),
    ],
)
def test_mistakes(command, blobs, options, message):
    assert command(f"fit blobs.csv {options}").refused(message)


def test_notes(command, blobs):
    line = "fit blobs.csv --models EII --components 1-2"
    assert "Raise --components." in command(line).out
    assert any("Raise --components." in note for note in command(line, "--json").json["notes"])


def test_notes_in_the_report(command, blobs):
    out = command("fit blobs.csv --models VVV --components 4-5 --max-iter 2 --out run").out
    page = Path("run/report.html").read_text("utf-8")
    notes = [unescape(note) for note in re.findall("<li>(.*?)</li>", page)]
    assert notes == re.findall("(?m)^- (.*)", out)
    assert "Raise --max-iter." in " ".join(notes)
    assert "n_components" not in page


def test_values_can_be_pasted_into_a_shell():
    assert with_flags("Use missing='<0.01', missing=-999 or missing='-x'.") == (
        "Use --missing '<0.01', --missing -999 or --missing=-x."
    )
    assert with_flags("Use missing=[-999, -99] or missing=().") == "Use --missing -999,-99 or --missing ''."


@pytest.mark.parametrize(
    "text", ["runs/seed=3/a.csv: empty", "seed=3.csv: empty", "Column 'max_iter' has 'tol=1'", "Left out max_iter: one"]
)
def test_the_users_own_text_stays(text):
    assert with_flags(text) == text
