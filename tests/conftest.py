import json
import os
from pathlib import Path

import pandas as pd
import pytest


class Shared:
    """The folder of public tables and reference values that TORCHGMM_SHARED names."""

    def __init__(self, root):
        self.root = root

    def path(self, name):
        return self.root / "data" / name

    def reference(self, name):
        return json.loads((self.root / "reference" / f"{name}.json").read_text())

    def table(self, name):
        """(features, labels or None)."""
        frame = pd.read_csv(self.path(f"{'ukm_train' if name == 'ukm' else name}.csv"))
        label = next((column for column in ("label", "UNS") if column in frame), None)
        return (frame, None) if label is None else (frame.drop(columns=label), frame[label].to_numpy())


@pytest.fixture(scope="session")
def shared():
    root = os.environ.get("TORCHGMM_SHARED")
    if not root or not Path(root).is_dir():
        pytest.skip("set TORCHGMM_SHARED to the folder of reference tables")
    return Shared(Path(root))
