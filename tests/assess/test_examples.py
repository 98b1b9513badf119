import runpy
import sys
from pathlib import Path

import pytest
from matplotlib import pyplot


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("heights", "63% at 163.2"),
        ("kmeans", "k-means is 1.000"),
        ("merging", "2 clusters with the two moons: 1.000"),
        ("latent_classes", "Best by BIC: LCA with K = 3"),
        ("customers", "extras (with a pile at 0)"),
        ("latent_profiles", "over 200 bootstrap refits"),
    ],
)
def test_example(name, shown, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"), run_name="__main__")
    pyplot.close("all")
    assert shown in capsys.readouterr().out
