"""What is written stays whole, and users' text stays text."""

import csv
import errno
import os
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from torchgmm import GaussianMixture

FIRST = "fit blobs.csv --models EII --components 2 --out run"
SECOND = "fit blobs.csv --models VII --components 3 --out run"


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@pytest.mark.parametrize(
    ("failure", "status", "message"),
    [(KeyboardInterrupt(), 130, "Interrupted"), (OSError(errno.ENOSPC, "No space left on device"), 2, "No space left")],
)
def test_a_failure_in_the_last_file_leaves_the_earlier_run(command, blobs, monkeypatch, failure, status, message):
    assert command(FIRST).status == 0
    before = contents("run")

    def write_half(path, text, *_):
        path.write_bytes(text[:100].encode())
        raise failure

    monkeypatch.setattr(Path, "write_text", write_half)
    outcome = command(SECOND)
    assert (outcome.status, outcome.out) == (status, "")
    assert message in outcome.err
    assert contents("run") == before


def test_ctrl_c_while_the_files_take_their_places_mixes_no_runs(command, blobs, monkeypatch):
    command(FIRST)
    before, replace = contents("run"), Path.replace

    def interrupted(draft, target):
        replace(draft, target)
        if target.parent.name == "run":
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Path, "replace", interrupted)
    assert command(SECOND).status == 0
    after = contents("run")
    assert after.keys() == before.keys()
    assert all(after[name] != before[name] for name in before)


def test_the_data_is_never_replaced(command, blobs):
    os.rename("blobs.csv", "table.csv")
    assert command("fit table.csv --out .").refused("would replace an input")


def test_formulas_and_markup_stay_text(command, blobs):
    blobs["kind"] = blobs["kind"].map({"big": "=1+1", "small": "@SUM(A1)"})
    blobs["id"] = ["-2+3", "+cmd", "-7", "-", *blobs["id"][4:]]
    blobs.rename(columns={"a": "<script>", "kind": "=kind"}).to_csv("blobs.csv", index=False)
    assert command(FIRST, "--labels", "=kind").status == 0
    for text in (Path("run/assignments.csv").read_text(), command("predict run blobs.csv").out):
        rows = list(csv.DictReader(text.splitlines()))
        assert {row["'=kind"] for row in rows} == {"'=1+1", "'@SUM(A1)"}
        assert [row["id"] for row in rows[:4]] == ["'-2+3", "'+cmd", "-7", "-"]
    report = Path("run/report.html").read_text("utf-8")
    assert "<script>" not in report


def test_control_characters_do_not_reach_the_terminal(command, blobs):
    blobs.rename(columns={"a": "\x1b[2Ja"}).to_parquet("blobs.parquet")
    out = command("fit blobs.parquet --models EII --components 2").out
    assert "\\x1b[2Ja" in out
    assert "\x1b" not in out


def test_a_long_csv_keeps_its_order_and_every_digit(command):
    x = np.random.default_rng(0).normal(size=(100_000, 2))
    np.save("long.npy", x)
    mixture = GaussianMixture(2, 2).double()
    mixture.save("model")
    assert command("predict model long.npy --out long.csv").status == 0
    written = pd.read_csv("long.csv", float_precision="round_trip")
    assert np.array_equal(written["log_density"], mixture.log_prob(x))
    assert np.array_equal(written["file_row"], np.arange(1, 100_001))
