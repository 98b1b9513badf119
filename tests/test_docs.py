"""The first pages that a user reads have snippets that run, and every link leads somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("docs/latent-classes.md", "Nominal: plan, autopay"),
        ("docs/labels.md", "'new 1'] [48, 52, 50]"),
        ("docs/sklearn.md", "VEV 0.98"),
        ("README.md", "VEV with K = 2"),
        ("docs/models.md", "[0 0 0]"),
        ("docs/choosing.md", "Best by BIC: VVE"),
        ("docs/shapes.md", "Best by BIC: EII+noise with K = 3"),
    ],
)
def test_snippets_run(page, printed, capsys):
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)), {})
    assert printed in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
