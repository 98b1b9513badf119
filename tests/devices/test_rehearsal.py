"""`python -m benchmarks gpu`, cut down to one check and one row, on the simulated device."""

import time

from benchmarks import gpu
from benchmarks.__main__ import main
from benchmarks.bench import Bench
from benchmarks.iterations import FITS


def test_the_gpu_command_checks_first_and_then_times(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "CHECKS", dict([next(iter(gpu.CHECKS.items()))]))
    monkeypatch.setattr(gpu, "LAYOUTS", gpu.LAYOUTS[:1])
    monkeypatch.setattr(gpu, "ROWS", ["G1"])
    monkeypatch.setitem(FITS, "G1", FITS["G1"]._replace(peers=()))
    main(["gpu", "--device=simulated", "--scale=0.002", "--minutes=60", f"--out={tmp_path / 'report'}"])
    checks, timing = (tmp_path / "report").read_text(encoding="utf-8").split("\nG1 ")
    assert "a simulated GPU" in checks and "passed" in checks and "[met]" in checks
    assert "of the floor's speed" in timing and "MISSED" not in checks + timing


def test_what_has_no_time_left_is_reported_as_missed(tmp_path):
    with Bench(tmp_path, 1.0, "simulated", tmp_path / "report") as bench:
        gpu.run_checks(bench, dict([next(iter(gpu.CHECKS.items()))]), limit=0)
        assert not list(gpu.schedule(bench, ["G1"], end=time.monotonic()))
    assert bench.verdicts == [("checks", False), ("G1", False), ("G1", False)]
    assert "stopped after" in (tmp_path / "report").read_text(encoding="utf-8")
