"""Every snippet in the manual runs, and prints what its page shows. `make docs` checks the links."""

import re

import pytest

from docs import snippets

NUMBER = r"([-+]?\d[\d,]*(?:\.\d+)?)"


def words_and_numbers(text):
    """Without the runners-up, which stop early, so that their order depends on the machine's rounding."""
    parts = re.split(NUMBER, re.sub(r"^Runners-up:.*", "", text, flags=re.M))
    return " ".join(parts[::2]).split(), [float(number.replace(",", "")) for number in parts[1::2]]


@pytest.mark.parametrize("page", snippets.PAGES, ids=lambda page: page.name)
def test_snippets_print_what_the_page_shows(page, tmp_path):
    text = page.read_text("utf-8")
    (words, numbers), (shown_words, shown_numbers) = map(words_and_numbers, (snippets.run(page, tmp_path), text))
    remedy = "If the new output is right, run `make snippets`."
    assert words == shown_words, remedy
    assert numbers == pytest.approx(shown_numbers, rel=0.02, abs=0.03), remedy
    drawn = {picture.name for picture in tmp_path.glob("*.png")}
    assert drawn == set(re.findall(r"pictures/(\S+\.png)\)", text))
