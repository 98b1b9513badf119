import numpy as np
import pandas as pd
import pytest

import torchgmm


def test_by_fits_each_group_and_writes_its_model(command, blobs):
    blobs["site"] = [10, 9] * 39 + [10, 200]
    blobs.to_csv("sites.csv", index=False)
    found = command("fit sites.csv --by Site --models EEE --components 1-2 --out out --json").json["table"]
    assert [row["group"] for row in found] == [9, 10, 200] and "only one row" in found[2]["status"]
    table, rows = pd.read_csv("out/table.csv"), pd.read_csv("out/assignments.csv")
    for row in table[:2].itertuples():
        own = blobs.loc[blobs.site == row.site, ["a", "b", "c"]]
        alone = torchgmm.fit_select(own, [1, 2], "EEE")
        assert row.bic == pytest.approx(alone.table.bic[0], abs=0.01)
        assert rows.cluster[own.index].tolist() == alone.labels.tolist()
        assert torchgmm.load(f"out/{row.file}").best.predict(own).tolist() == alone.labels.tolist()
    assert rows.cluster.isna().tolist() == (blobs.site == 200).tolist()
    assert "200 has no fit. The data has only one row" in command("fit sites.csv --by site --components 1").out
    assert command("fit sites.csv --by site --merge").refused("--merge is about one fit")
    assert command("fit sites.csv --by region").refused("no column 'region'")


@pytest.mark.parametrize(("matching", "split"), [("majority", 0), ("one-to-one", 50)])
def test_by_scores_each_group_against_the_labels(command, matching, split):
    labels = ["p", "q"] * 20 + ["p"] * 40 + [None] * 40 + ["p"]
    x = np.random.default_rng(0).normal(size=121) + 20 * (np.arange(121) % 2)
    pd.DataFrame({"x": x, "site": np.arange(121) // 40, "kind": labels}).to_csv("sites.csv", index=False)
    rows = command(f"fit sites.csv --by site --labels kind --matching {matching} --components 2 --json").json["table"]
    assert [row["mismatch"] for row in rows] == [0, split, None, None]


def test_lrt_adds_p_values_to_the_fit_table(command, blobs):
    rows = command("fit blobs.csv --models EEE --components 1-2 --lrt 19 --json").json["fit_table"]
    assert [row["lrt_p"] for row in rows] == [None, 0.05]
