"""Names come back letter for letter, however short the file."""

import pytest

from torchgmm import read_table

WESTERN = ["Févr;Août;Déce", "Größe;Länge;Höhe", "año;niño;tamaño", "µg/l;°C;m²", "cost £;prix €;± err", "Målt;Højde;Æ"]
ROWS = "\n1.5;20;0.25\n2.25;31;-3.5\n0.5;17;4\n"


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("names", WESTERN)
def test_unicode_and_windows_1252_need_no_option(tmp_path, names, encoding):
    (tmp_path / "t.csv").write_bytes((names + ROWS).encode(encoding))
    table = read_table(tmp_path / "t.csv")
    assert table.features.to_dict("records")[1] == dict(zip(names.split(";"), [2.25, 31, -3.5], strict=True))
    assert any("encoding=" in note for note in table.notes) == (encoding == "cp1252")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_the_only_accent_may_come_last(read, encoding):
    table = read("x,who\n" + "1.5,Ann\n2.5,Bo\n" * 20_000 + "4,Zoé", encoding=encoding)
    assert table.features["who"].iloc[-1] == "Zoé"


@pytest.mark.parametrize(
    ("names", "encoding"), [("Рост;Вес;Возраст", "cp1251"), ("身長;体重;年齢", "shift_jis"), (WESTERN[1], "mac_roman")]
)
def test_any_other_encoding_is_named(tmp_path, names, encoding):
    (tmp_path / "t.csv").write_bytes((names + ROWS).encode(encoding))
    table = read_table(tmp_path / "t.csv", encoding=encoding)
    assert (list(table.features), table.notes) == (names.split(";"), [])


@pytest.mark.parametrize(("encoding", "cause"), [("utf-8", "byte 0xe9"), ("western", "unknown encoding")])
def test_a_wrong_encoding_is_refused(tmp_path, encoding, cause):
    (tmp_path / "t.csv").write_bytes((WESTERN[0] + ROWS).encode("cp1252"))
    with pytest.raises(ValueError, match=f"{cause}.*encoding="):
        read_table(tmp_path / "t.csv", encoding=encoding)
