"""The configs and the example that ship with the project."""

import re
import runpy
import sys

import numpy as np
import pytest

PAPER = {"EEE": (4, 151.57, 31.78), "EEV": (3, 86.87, 30.62), "VEV": (3, 78.24, 31.78), "VVV": (3, 46.47, 31.40)}


def assert_papers_table(found):
    assert list(found) == list(PAPER)
    for model, (k, bic, mismatch) in PAPER.items():
        assert found[model] == (k, pytest.approx(bic, abs=0.03), pytest.approx(mismatch, abs=0.005)), model


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("ukm_original.xls", []),
        ("ukm_train.csv", []),
        ("as_saved/ukm_semicolon_side_notes.csv", []),
        ("as_saved/ukm_tab_no_header.csv", ["--labels", "6"]),
    ],
)
def test_the_papers_config_prints_the_papers_table(command, shared, root, name, flags):
    out = command("fit", shared.path(name), "--config", root / "configs/paper.toml", *flags).out
    rows = re.findall(r"^ *(\w{3}) +(\d) +\S+ +(\S+) +(\S+)$", out.split("mclust's sign")[-1], re.MULTILINE)
    assert_papers_table({model: (int(k), float(bic), float(mismatch)) for model, k, bic, mismatch in rows})


def test_the_workbook_with_class_codes_gives_the_papers_fits(command, shared, root):
    """Its codes do not follow the original classes row by row, so they cannot give the paper's mismatch."""
    path, config = shared.path("as_saved/ukm_numeric_label.xlsx"), root / "configs/paper.toml"
    rows = command("fit --sheet Sheet1 --labels CLASS --json", path, "--config", config).json["by_model"]
    want = [(k, pytest.approx(bic, abs=0.03)) for k, bic, _ in PAPER.values()]
    assert [(row["n_components"], -row["bic"]) for row in rows] == want


def test_the_papers_example(shared, root, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["paper.py", str(shared.path("ukm_original.xls"))])
    runpy.run_path(str(root / "examples/paper.py"), run_name="__main__")
    rows = re.findall(r"^(\w{3}) +(\d) \(\d\) +(\S+) \(.*?\) +(\S+) \(", capsys.readouterr().out, re.MULTILINE)
    assert_papers_table({model: (int(k), float(bic), float(mismatch)) for model, k, bic, mismatch in rows})


def test_clusters(command, blobs, root):
    found = command("fit blobs.csv --labels kind --json --config", root / "configs/clusters.toml").json
    assert (found["merge"]["n_clusters"], found["merge"]["mismatch"]) == (2, 0)


def test_embeddings(command, root):
    rng = np.random.default_rng(0)
    groups = [rng.normal(size=(100, 5)) @ rng.normal(size=(5, 32)) + 5 * rng.normal(size=32) for _ in range(3)]
    np.save("x.npy", (np.concatenate(groups) + 0.3 * rng.normal(size=(300, 32))).astype("float32"))
    best = command("fit x.npy --json --config", root / "configs/embeddings.toml").json["best"]
    assert (best["model"], best["n_components"]) == ("AkjBkQkD", 3)


def test_small_sample(command, blobs, root):
    pytest.importorskip("pyro")
    blobs[:20].to_csv("few.csv", index=False)
    found = command("fit few.csv --json --config", root / "configs/small_sample.toml").json
    assert found["best"]["n_components"] == 2
    assert all(row["bic"] is not None for row in found["table"])
