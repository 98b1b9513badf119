"""Reproduce the table of Jafreen, Mallick and Khan from the UCI "User Knowledge Modeling" workbook.

    python examples/paper.py WORKBOOK.xls

The workbook's training sheet saved as CSV works too.
"""

import argparse
from pathlib import Path

import torchgmm

# K, BIC with mclust's sign, and mismatch in percent, as the paper prints them.
PAPER = {"EEE": (4, 151.57, 31.78), "EEV": (3, 86.87, 30.62), "VEV": (3, 78.24, 31.78), "VVV": (3, 46.47, 31.40)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path)
    path = parser.parse_args().path
    table = torchgmm.read_table(path, labels="UNS", sheet="Training_Data" if ".xls" in path.suffix.lower() else None)

    result = torchgmm.fit_select(table.features, range(1, 10), list(PAPER), init="hierarchical")
    bic = result.bic_table(sign="mclust")
    print("Ours, with the paper's figures in brackets. BIC has mclust's sign: higher is better.")
    print(f"{'model':5} {'K':>6} {'BIC':>16} {'mismatch %':>14}")
    for model, (paper_k, paper_bic, paper_mismatch) in PAPER.items():
        mixture = result[model]
        k = mixture.n_components
        mismatch = torchgmm.metrics.mismatch(mixture.predict(table.features), table.labels)
        print(
            f"{model:5} {k:2} ({paper_k}) {bic.loc[k, model]:7.2f} ({paper_bic:6.2f}) "
            f"{mismatch:6.2f} ({paper_mismatch:5.2f})"
        )

    print("\nAll 14 models with the default search:\n")
    print(torchgmm.fit_select(table.features))


if __name__ == "__main__":
    main()
