"""Time torchgmm beside its peers, check that their answers agree, and compare with the targets."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import counts, defaults, iterations, large, latent_classes, many, optima, sweeps, wide
from benchmarks.bench import Bench
from benchmarks.workers import ENVIRONMENTS, Failure

ROWS = {
    **dict.fromkeys(("S1", "S2", "S3", "S4"), sweeps.against_mclust),
    **dict.fromkeys(("S5", "S6"), iterations.whole_grid),
    **dict.fromkeys(defaults.LARGE, defaults.large_table),
    "L4": defaults.missing_cells,
    "counts": counts.compare,
    "S7": sweeps.million_rows,
    **dict.fromkeys(iterations.FITS, iterations.one_fit),
    **dict.fromkeys(many.FIXED, many.fixed_fits),
    "W1": many.intents,
    **dict.fromkeys(("W2", "W3"), many.memory),
    "D1": latent_classes.against_polca,
    "items": latent_classes.many_rows,
    "scaling": large.scaling,
    "memmap": large.memmap,
    "optima": optima.compare,
    "wide": wide.default_answers,
}
GPU_ROWS = ["S6", "S7", "G1", "G2", "G3", "G4"]
SETS = {"cpu": [row for row in ROWS if row not in GPU_ROWS], "gpu": GPU_ROWS}


def passes_are_right(bench: Bench) -> bool:
    """Hold every route and kernel to the plain reference before timing it."""
    command = [sys.executable, "-m", "pytest", "-q", "--no-header", "tests/e_step"]
    for name in bench.ours(gpu=True):
        print(f"\nChecking the passes of {name}", flush=True)
        if subprocess.run(command, cwd=Path(__file__).parents[1], env=os.environ | ENVIRONMENTS[name]).returncode:
            return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "rows",
        nargs="*",
        metavar="ROW",
        help=f"any of {', '.join(ROWS)}; cpu; or gpu, which runs tests/e_step first (default: all that can run here)",
    )
    parser.add_argument("--scale", type=float, default=1.0, help="shrink the workloads, to try the harness quickly")
    parser.add_argument("--device", default="cuda", help="where the GPU rows run (default: cuda)")
    args = parser.parse_args()
    if unknown := set(args.rows) - {*ROWS, *SETS}:
        parser.error(f"unknown rows {sorted(unknown)}; choose from {', '.join([*ROWS, *SETS])}")
    if not 0 < args.scale <= 1:
        parser.error("--scale is a share of the full size: give a number above 0 and at most 1")

    os.environ.pop("TORCHGMM_KERNELS", None)  # only the worker that is meant to use them may see it
    began = time.perf_counter()
    with TemporaryDirectory() as folder, Bench(Path(folder), args.scale, args.device) as bench:
        rows = list(dict.fromkeys(row for name in args.rows or ROWS for row in SETS.get(name, [name])))
        if not bench.describe_machine() and (skipped := [row for row in rows if row in GPU_ROWS]):
            print(f"No GPU, so not run: {', '.join(skipped)}")
            rows = [row for row in rows if row not in skipped]
        elif "gpu" in args.rows and not passes_are_right(bench):
            bench.verdicts.append(("tests/e_step", False))
        for row in rows:
            bench.row, started = row, time.perf_counter()
            try:
                ROWS[row](bench, row)
            except Failure as failure:
                bench.say(f"not measured: {failure}", met=False)
            print(f"  [{row} took {time.perf_counter() - started:.0f} s]", flush=True)
        missed = list(dict.fromkeys(row for row, met in bench.verdicts if not met))
    print(f"\n{sum(met for _, met in bench.verdicts)} of {len(bench.verdicts)} targets and checks met", end="")
    print(f" in {time.perf_counter() - began:.0f} s." + (f" Not all met in: {', '.join(missed)}." if missed else ""))
    return int(bool(missed) or not rows)


if __name__ == "__main__":
    sys.exit(main())
