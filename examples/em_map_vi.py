"""EM, MAP and VI side by side: on a small sample of iris, and on the UCI "User Knowledge Modeling" workbook if given.

    python examples/em_map_vi.py [WORKBOOK.xls]

Needs the pyro extra.
"""

import argparse
from pathlib import Path

from sklearn.datasets import load_iris

import torchgmm


def small_sample() -> None:
    x, species = load_iris(return_X_y=True, as_frame=True)
    seen = x.index % 5 == 0
    comparison = torchgmm.compare(x[seen], labels=species[seen], held_out=x[~seen], n_components=range(1, 5))
    print(f"30 irises, scored on the other 120:\n\n{comparison}\n")
    intervals = comparison.results["vi"].best.posterior.summary(level=0.9)
    print("What only VI gives, 90% credible intervals:\n")
    print(intervals.query("parameter != 'covariance'").drop(columns="other_column").round(2).to_string(index=False))


def paper(path: Path) -> None:
    train, test = (torchgmm.read_table(path, labels="UNS", sheet=sheet) for sheet in ("Training_Data", "Test_Data"))
    comparison = torchgmm.compare(train.features, labels=train.labels, held_out=test.features, models="all")
    print(f"\nThe paper's training sheet, scored on its test sheet:\n\n{comparison}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path, nargs="?")
    path = parser.parse_args().path
    small_sample()
    if path is not None:
        paper(path)


if __name__ == "__main__":
    main()
