import pandas as pd


def test_labels_are_fitted_only_when_asked_for(command, blobs):
    blobs.assign(kind=blobs.kind.map({"big": "z", "small": "a"}).where(blobs.index < 20)).to_csv(
        "some.csv", index=False
    )
    line = "fit some.csv --labels kind --models EEE --components 2"
    assert command(f"{line} --out plain").status == command(f"{line} --use-labels --out run").status == 0
    assert "class" not in pd.read_csv("plain/assignments.csv")
    assert pd.read_csv("run/assignments.csv")["class"].tolist() == blobs.kind.map({"big": "z", "small": "a"}).tolist()
    assert command("fit some.csv --use-labels").refused("Name their column with --labels")
    assert command(f"{line} --use-labels --method vi").refused("--use-labels works with")
