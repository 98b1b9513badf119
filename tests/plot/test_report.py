import re
from base64 import b64decode
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import torch

from torchgmm import fit_select, metrics
from torchgmm.plot import report

pytestmark = pytest.mark.filterwarnings("error")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.drawn = set(), [], []
        self.feed(html)
        self.text = " ".join(self.texts)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        assert "href" not in dict(attrs)
        if source := dict(attrs).get("src"):
            picture = ElementTree.fromstring(b64decode(source.removeprefix("data:image/svg+xml;base64,")))
            self.drawn.append([node.text for node in picture.findall(".//{*}text")])

    def handle_data(self, data):
        self.texts.append(data)


def test_it_gives_the_choice_and_the_figures_and_names_stay_text(fitted):
    _, x, groups = fitted(2, 3)
    x = x.set_axis(["$x^$ <script>", "身長\x00 & \\$"], axis=1).assign(**{"<iframe>\nconstant": 1.0})
    labels = pd.Series([f"<u>{group}" for group in groups], index=x.index[::-1]).mask(np.arange(len(x)) < 7)
    result = fit_select(x, range(1, 5), ["EII", "EEE", "VVV"])
    page = Page(report(result, x, labels))
    assert not page.tags & {"script", "iframe", "u", "link"}
    assert {"$x^$ <script>", "<u>2", f"{result.best.model} with K = {result.best.n_components}"} <= set(page.texts)
    assert {"$x^$ <script>", "身長  & \\$"} <= set(page.drawn[1])
    assert page.text.count("Left out <iframe>\nconstant") == 1
    assert all(f"{row['bic']:,.2f}" in page.texts for row in result.rows)
    assert f"Mismatch is {metrics.mismatch(result.labels[7:], labels[7:]):.2f}%" in page.text
    assert "without a label are left out: 7" in page.text


def test_it_prints_the_fit_table_and_each_parameter_with_its_standard_error(fitted):
    _, x, _ = fitted(2, 3)
    result = fit_select(x, [2, 3], "VVI")
    page, refits = Page(report(result, x, n_refits=20)), metrics.stability(result, x, 20).summary()
    assert all(f"{value:,.2f}" in page.texts for value in metrics.fit_table(result, x).sabic)
    cells = [re.fullmatch(r"(\S+) \((\S+)\)", text) for text in page.texts]
    printed = np.array([cell.groups() for cell in cells if cell and cell[2][0].isdigit()], float)
    want = refits.sort_values("column", key=lambda names: names.map(["", *x].index), kind="stable")
    want = pd.concat([want[want.parameter == name] for name in ("weight", "mean", "variance")])
    assert printed == pytest.approx(want[["estimate", "se"]].to_numpy(), abs=0.005)
    assert "standard errors" not in report(result, x, n_refits=0)


@pytest.mark.parametrize(("d", "k", "pictures"), [(1, 1, 3), (384, 3, 6)])
def test_one_column_one_cluster_and_wide_data(fitted, d, k, pictures):
    result, x, _ = fitted(d, k)
    assert len(Page(report(result, x)).drawn) == pictures


@pytest.mark.parametrize("case", ["missing", "reduce", "tensor", "stream", "weights"])
def test_other_kinds_of_input(fitted, case):
    _, x, groups = fitted(3, 2)
    x, weight = x.to_numpy(copy=True), np.arange(len(x)) % 3 if case == "weights" else None
    if case == "missing":
        x[np.random.default_rng(0).random(x.shape) < 0.25] = x[0] = np.nan
    x = {"tensor": torch.tensor(x).float(), "stream": np.array_split(x, 3)}.get(case, x)
    options = {"reduce": 2, "standardize": True} if case == "reduce" else {}
    result = fit_select(x, 2, "VVI", sample_weight=weight, **options)
    page = Page(report(result, x, torch.tensor(groups), sample_weight=weight))
    assert f"entropy is {metrics.fit_indices(result, x, sample_weight=weight).entropy:.3f}" in page.text
    assert f"index is {metrics.ari(result.labels, groups, sample_weight=weight):.3f}" in page.text
    assert ("PC2" if case == "reduce" else "column 2") in page.drawn[0]


def test_labels_must_match_the_rows(fitted):
    result, x, groups = fitted(1, 1)
    with pytest.raises(ValueError, match="one for each row"):
        report(result, x, groups[1:])


@pytest.mark.parametrize("d", [2, 7])
def test_torchs_default_device_is_not_used(fitted, d):
    result, x, groups = fitted(d, 3)
    want = report(result, x, groups)
    with torch.device("meta"):  # whatever lands there has no values
        assert report(result, x, groups) == want
