import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

from torchgmm.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out, parse_constant=lambda token: pytest.fail(f"{token} is not JSON"))

    def refused(self, cause):
        return self.status == 2 and not self.out and len(self.err.splitlines()) == 1 and cause in self.err


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Run the command in an empty folder. The first argument is split at spaces."""
    monkeypatch.chdir(tmp_path)

    def run(line, *more):
        status = main([*line.split(), *map(str, more)])
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def blobs(tmp_path):
    """blobs.csv: two clear groups, with ids and a class."""
    rng = np.random.default_rng(0)
    group = rng.permutation(np.repeat([0, 1], [50, 30]))
    frame = pd.DataFrame((rng.normal(size=(80, 3)) + 9 * group[:, None]).round(4), columns=["a", "b", "c"])
    frame.insert(0, "id", [f"{7 * row:05}" for row in range(80)])
    frame["kind"] = np.array(["big", "small"])[group]
    frame.to_csv(tmp_path / "blobs.csv", index=False)
    return frame


@pytest.fixture(scope="session")
def root():
    return Path(__file__).parents[2]
