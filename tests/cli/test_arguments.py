"""Flags, configs and the user's mistakes."""

import subprocess
import sys
from pathlib import Path

import pytest

from torchgmm.cli.arguments import parse


@pytest.mark.parametrize("line", ["--help", "fit --help", "predict --help", "compare -h", "demo -h", "--version"])
def test_help_loads_no_heavy_library(line):
    call = [sys.executable, "-X", "importtime", "-m", "torchgmm", *line.split()]
    done = subprocess.run(call, capture_output=True, text=True, check=True)
    loaded = {row.split("|")[-1].strip() for row in done.stderr.splitlines()}
    assert "torchgmm" in done.stdout
    assert "argparse" in loaded
    assert not loaded & {"torch", "numpy", "pandas", "pyarrow"}


@pytest.mark.parametrize(
    ("flags", "toml", "name", "want"),
    [
        ("--components 1-3,7", 'components = ["1-3", 7]', "components", [1, 2, 3, 7]),
        ("--components 4", "n_components = 4", "components", [4]),
        ("--models EEE,vvv", 'models = ["EEE", "vvv"]', "models", ["EEE", "vvv"]),
        ("--models auto", 'models = ["auto"]', "models", "auto"),
        ('--exclude a --exclude "b,c"', 'exclude = ["a", "b,c"]', "exclude", ["a", "b,c"]),
        ("--reduce 1", "reduce = 1", "reduce", 1),
        ("--reduce 0.9", "reduce = 0.9", "reduce", 0.9),
        ("--dims 2,3", "dims = [2, 3]", "dims", [2, 3]),
        ("--dims scree", 'dims = "scree"', "dims", "scree"),
        ("--equal-weights", "equal-weights = true", "equal_weights", True),
        ("--missing -999", "missing = -999", "missing", ["-999"]),
        ("--missing -3.4e38", 'missing = "-3.4e38"', "missing", ["-3.4e38"]),
        ("--missing -99,-999", "missing = [-99, -999]", "missing", ["-99", "-999"]),
        ("--missing=", "missing = []", "missing", []),
        ("--reg-covar 1e-6", "reg_covar = 1e-6", "reg_covar", 1e-6),
        ("--reg-covar auto", 'reg-covar = "auto"', "reg_covar", "auto"),
        ("--merge", "merge = true", "merge", True),
        ("--merge 1", "merge = 1", "merge", 1),
    ],
)
def test_a_flag_and_its_key_mean_the_same(tmp_path, flags, toml, name, want):
    (tmp_path / "c.toml").write_text(toml)
    for rest in (flags.split(), ["--config", str(tmp_path / "c.toml")]):
        value = parse(["fit", "data.csv", *rest])[1][name]
        assert (value, type(value)) == (want, type(want))


def test_flags_override_the_config(tmp_path):
    (tmp_path / "c.toml").write_text('standardize = true\nseed = 3\nmodels = ["EEE"]', "utf-8-sig")
    settings = parse(["fit", "x", "--no-standardize", "--models", "VII", "--config", str(tmp_path / "c.toml")])[1]
    assert (settings["standardize"], settings["seed"], settings["models"]) == (False, 3, "VII")


@pytest.mark.parametrize(
    ("toml", "cause"),
    [
        ("modles = 'EEE'", "unknown key 'modles' for 'torchgmm fit'. Did you mean 'models'?"),
        ("[fit]\nseed = 1", "unknown key 'fit'"),
        ("standardize = 'no'", "true or false"),
        ("seed = 1.5", "a whole number"),
        ("reduce = true", "a number"),
        ("labels = ['a', 'b']", "one name"),
        ("components = 2\nn_components = 3", "set twice"),
        ("models = EEE", "not TOML"),
    ],
)
def test_mistakes_in_a_config(command, toml, cause):
    Path("c.toml").write_text(toml)
    assert command("fit blobs.csv --config c.toml").refused(cause)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "COMMAND"),
        ("cluster blobs.csv", "invalid choice"),
        ("fit", "DATA"),
        ("fit absent.csv", "absent.csv: There is no such file"),
        ("fit blobs.csv --colour red", "--colour"),
        ("fit blobs.csv --config absent.toml", "absent.toml"),
        ("fit blobs.csv --components 9-1", "such as 3, 1-9"),
        ("fit blobs.csv --components 0", "counts from 1"),
        ("fit blobs.csv --components 500", "500"),
        ("fit blobs.csv --models EEX", "EEX"),
        ("fit blobs.csv --method gibbs", "one of em, cem, map, vi"),
        ("fit blobs.csv --init ward", "--init cannot be 'ward'"),
        ("fit blobs.csv --init labels", "--labels"),
        ("fit blobs.csv --labels species", "no column 'species'"),
        ("fit blobs.csv --matching majority", "--labels"),
        ("fit blobs.csv --sheet Data", "does not apply"),
        ("fit blobs.csv --device abacus", "abacus"),
        ("fit blobs.csv --merge 0", "--merge"),
        ("fit blobs.csv --models EII --components 2 --merge 3", "--merge 3"),
        ("fit blobs.csv --out blobs.csv", "no folder"),
        ("predict absent blobs.csv", "no file absent"),
        ("predict blobs.csv blobs.csv", "blobs.csv"),
        ("compare blobs.csv --methods em,gibbs", "gibbs"),
    ],
)
def test_mistakes_get_one_message_and_status_2(command, blobs, line, cause):
    outcome = command(line)
    assert outcome.refused(cause), outcome
