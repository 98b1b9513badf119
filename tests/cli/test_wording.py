"""Messages name the command's flags."""

import re
import shlex
from html import unescape
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--components 200", "--components goes up to 200"),
        ("--dims 2", "Add --models subspace, or drop --dims."),
        ("--tol 0", "--tol 0 runs exactly --max-iter iterations"),
        ("--reduce 9", "Pass --reduce 3 or less"),
        ("--sheet A", "--sheet A does not apply"),
        ("--columns kind --column-types continuous", "leave the column out with --exclude kind"),
        ("--weight-type sampling", "Name their column with --weights"),
        ("--reg-covar -1", "Give auto, or a number from 0"),
        ("--reg-covar nan", "Give auto, or a number from 0"),
        ("--covariates a --method cem", "--covariates cannot go with --method cem"),
        ("--labels kind --use-labels --method map", "GaussianMixture.from_labels with a Prior."),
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


@pytest.mark.parametrize(
    ("cells", "advice"),
    [
        (["<0.01"], "--missing='<0.01'"),
        (["-x"], "--missing='-x'"),
        (["not done"], "--missing='not done'"),
        (["-999"], "--missing -999"),
        (["-999", "-9999"], "--missing -9999,-999"),
    ],
)
def test_advice_can_be_pasted_into_a_shell(command, blobs, cells, advice):
    for column, cell in zip("ab", cells, strict=False):
        blobs[column] = [cell, *blobs[column][1:]]
    blobs.to_csv("blobs.csv", index=False)
    line = "fit blobs.csv --models EII --components 1"
    assert command(line).refused(advice)
    assert "Missing cells: 1 in 'a'" in command(line, *shlex.split(advice)).out


@pytest.mark.parametrize("path", ["runs/seed=3/a.csv", "seed=3.csv"])
def test_a_files_name_stays(command, path):
    assert command("fit", path).refused(f"torchgmm: {path}: There is no such file")


def test_names_and_cells_stay(command, blobs):
    blobs.assign(max_iter=["tol=1", *blobs["a"][1:]]).to_csv("word.csv", index=False)
    assert command("fit word.csv").refused("Column 'max_iter' should hold numbers, but has 'tol=1' in")
    blobs.assign(max_iter=1.5).to_csv("constant.csv", index=False)
    assert "Left out max_iter: " in command("fit constant.csv --models EEE --components 1").out
