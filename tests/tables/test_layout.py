"""One small table in many layouts: each gives the same numbers, or a message."""

import gzip

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from torchgmm import read_table

X = np.array([[1.5, 20, 0.25], [2.25, 31, -3.5], [0.5, 17, 4], [7, 45, 1.75], [3.5, 12, 9.5], [4.75, 28, 2.5]])
BODY = "".join(",".join(f"{value:g}" for value in row) + "\n" for row in X)
CSV = "a,b,c\n" + BODY
LINES = CSV.splitlines(keepends=True)

SAME = {
    "windows": CSV.replace("\n", "\r\n"),
    "old mac": CSV.replace("\n", "\r"),
    "no final newline": CSV.rstrip(),
    "byte-order mark": "\ufeff" + CSV,
    "semicolons": CSV.replace(",", ";"),
    "decimal commas": CSV.replace(",", ";").replace(".", ","),
    "tabs": CSV.replace(",", "\t"),
    "tabs and decimal commas": CSV.replace(",", "\t").replace(".", ","),
    "tabs that line up": CSV.replace(",", "\t").replace("7\t", "7\t\t"),
    "spaces": "  " + CSV.replace(",", "   "),
    "spaces and decimal commas": CSV.replace(",", " ").replace(".", ","),
    "numpy.savetxt": "# " + CSV.replace(",", " "),
    "bars": CSV.replace(",", "|"),
    "markdown": "".join(f"| {line.strip().replace(',', ' | ')} |\n" for line in [LINES[0], "---,---,---", *LINES[1:]]),
    "space after comma": CSV.replace(",", ", "),
    "quoted": "".join('"' + line.strip().replace(",", '", "') + '"\n' for line in LINES),
    "trailing separator": CSV.replace("\n", ",\n"),
    "trailing separator below the names": "a,b,c\n" + BODY.replace("\n", ",\n"),
    "row names": "a,b,c\n" + "".join(f"{row},{line}" for row, line in enumerate(LINES[1:])),
    "row names and a trailing separator": "a,b,c,\n" + "".join(f"{i},{x.strip()},\n" for i, x in enumerate(LINES[1:])),
    "title": "Survey of 2024, wave 2\n\n" + CSV,
    "padded metadata": "Exported,2024,\nRows,6,\n,,\n" + CSV,
    "separator line": "sep=;\n" + CSV.replace(",", ";"),
    "group names": "size,size,weight\n" + CSV,
    "units": "a,b,c\ncm,(years),mg/l\n" + BODY,
    "no units": "a,b,c\n-,-,-\n" + BODY,
    "blank rows": "".join([*LINES[:3], "\n", ",,\n", "  \n", *LINES[3:], "\n\n,,\n"]),
    "comments": "".join(["# made by hand\n", *LINES[:3], "# day 2, after 3 h, rain, wind\n", *LINES[3:]]),
    "footnote": CSV + "\nSource: the 2024 survey\n",
    "code fence": f"```csv\n{CSV}```\n",
    "negatives in brackets": CSV.replace("-3.5", "(3.50)"),
    "a trailing minus": CSV.replace("-3.5", "3.50-"),
    "totals": CSV + "19.5,153,14.5\n",
    "side notes": "a,b,c,,\n" + LINES[1].strip() + ",,mean\n" + LINES[2].strip() + ",,3.25\n" + "".join(LINES[3:]),
    "full-width digits and a minus sign": CSV.replace("20", "２０").replace("-", "−"),
}


@pytest.mark.parametrize("form", SAME)
def test_layouts_give_the_same_table(read, form):
    features = read(SAME[form]).features
    assert list(features) == ["a", "b", "c"]
    assert_array_equal(features, X)


def test_gzip(tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(CSV.encode()))
    assert_array_equal(read_table(tmp_path / "t.csv.gz").features, X)


def test_skipped_rows_are_reported_and_rows_keep_their_numbers(read):
    table = read("".join(["Survey\n", *LINES[:3], "\n", *LINES[3:], "Total,,\n"]))
    assert table.rows.tolist() == [3, 4, 6, 7, 8, 9]
    assert table.notes == [
        "Skipped row 1, above the data: 'Survey'",
        "Skipped row 10, below the data: 'Total'",
        "Skipped blank or comment rows inside the table: 1, from row 5.",
    ]


def test_a_named_total_is_no_observation_but_a_class_called_average_is(read):
    assert len(read("who,x\nann,1.5\nbob,2.5\ncy,4\nMean,2.67\n").features) == 3
    assert len(read("grade,x\nAverage,1.5\nGood,2.5\nPoor,4\nAverage,2.67\n").features) == 4


def test_a_file_without_names_keeps_its_first_row(read):
    assert_array_equal(read(BODY).features, X)
    assert_array_equal(read("sep=,\n" + BODY).features, X)
    assert_array_equal(read("NA,NA,NA\n" + BODY).features, [[np.nan] * 3, *X])


@pytest.mark.parametrize("names", ["0,1,2", "400,410,420", "1990,2000,2015"])
def test_numbers_as_names(read, names):
    features = read(f"{names}\n{BODY}").features
    assert list(features) == names.split(",")
    assert_array_equal(features, X)


def test_a_first_row_that_could_be_either_is_settled_by_header(read):
    text = "401.5,433.1,502.7\n" + BODY
    with pytest.raises(ValueError, match=r"could be column names or data.*header=1.*header=0"):
        read(text)
    assert (len(read(text, header=1).features), len(read(text, header=0).features)) == (6, 7)


def test_two_rows_of_names_are_settled_by_header(read):
    text = "x,y,z\n" + CSV
    with pytest.raises(ValueError, match="both look like column names"):
        read(text)
    assert [list(read(text, header=row).features) for row in (1, 2)] == [["x", "y", "z"], ["a", "b", "c"]]


def test_three_rows_of_names_are_all_offered(read):
    with pytest.raises(ValueError, match="header=1 or header=2 or header=3"):
        read("p,q,r\nx,y,z\n" + CSV)


QUALTRICS = [
    "StartDate,Progress,Duration (in seconds),Finished,ResponseId,LocationLatitude,Q1,Q2_1,Q2_2\n",
    'Start Date,Progress,Duration (in seconds),Finished,Response ID,Location Latitude,"Well,\nhow old?",Rate,Rate\n',
    ",".join(f'"{{""ImportId"":""QID{n}"",""timeZone"":""Z""}}"' for n in range(9)) + "\n",
]
ANSWERS = "".join(f"2024-03-01 10:00:00,100,{90 + 7 * n},1,R_{n},40.{n},{line}" for n, line in enumerate(LINES[1:]))


@pytest.mark.parametrize("kept", [(0, 1, 2), (0, 1), (0, 2), (0,)])
@pytest.mark.parametrize("header", [None, 1])
def test_a_survey_export_gives_its_answers(read, kept, header):
    table = read("".join(QUALTRICS[row] for row in kept) + ANSWERS, header=header)
    assert list(table.features) == ["Q1", "Q2_1", "Q2_2"]
    assert_array_equal(table.features, X)
    assert table.left_out["Duration (in seconds)"] == "survey metadata"


@pytest.mark.parametrize("header", [None, 1])
def test_a_survey_export_with_one_question(read, header):
    text = 'Q1\nHow old?\n"{""ImportId"":""QID1""}"\n31\n45\n27\n'
    assert read(text, header=header).features.to_dict("list") == {"Q1": [31, 45, 27]}


def test_blank_rows_among_a_surveys_header_rows(read):
    assert list(read(",,,,,,,,\n".join(QUALTRICS) + ANSWERS).features) == ["Q1", "Q2_1", "Q2_2"]


def test_sodium_is_a_name(read):
    assert list(read("Na,Mg,K\n" + BODY).features) == ["Na", "Mg", "K"]


def test_one_column_with_decimal_commas(read):
    assert read("ph\n6,5\n7,25\n8,1\n").features["ph"].tolist() == [6.5, 7.25, 8.1]
    assert read("x,y\n6,5\n7,25\n9,1\n").features.shape == (3, 2)


def test_r_row_names_with_spaces(read):
    table = read('"x" "y"\n"New York" 1.5 2\n"Ohio" 2.5 7\n"Utah" 0.5 4\n')
    assert table.features.to_dict("list") == {"x": [1.5, 2.5, 0.5], "y": [2, 7, 4]}
    assert table.ids.iloc[:, 0].tolist() == ["New York", "Ohio", "Utah"]


@pytest.mark.parametrize("text", ["Group 1\t1.5\t2\nGroup 2\t2.5\t7\n", "Jan 5 2020,1.5,2\nJan 9 2020,2.5,7\n"])
def test_numbers_inside_text_do_not_choose_the_separator(read, text):
    assert_array_equal(read(text).features, [[1.5, 2], [2.5, 7]])


def test_line_breaks_inside_quotes(read):
    table = read('x,note\n1.5,"two\nlines, here"\n2.5,one\n')
    assert table.ids["note"].tolist() == ["two\nlines, here", "one"]


def test_rows_with_nothing_observed_keep_their_place(read):
    assert_array_equal(read("x,y\n1.5,\n,\n2.5,3\n4,1\n").features, [[1.5, np.nan], [np.nan] * 2, [2.5, 3], [4, 1]])
    assert read("id,x,y\np,1.5,2\nq,2.5,3\nr,,\n").ids["id"].tolist() == ["p", "q", "r"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("a,b,c\n", "no column of numbers"),
        (CSV + "1.5,2", r"Row 8 \('1.5,2'\) has 2 fields"),
        (CSV.replace("2.25", "2,25"), r"Row 3 .* has 4 fields"),
        (CSV.replace(",", " ").replace(" 17", ""), r"Row 4 .* has 2 fields"),
        (CSV.replace(",", " ").replace("a ", "petal length "), "4 names"),
        ("x,y\n1,5,2,5\n3,25,4,5\n6,5,7,75\n", "2 names, and the rows below have 4 fields"),
        (CSV + CSV, r"'a' in row 8"),
        ('x,size\n1.5,"5 inch\n2.5,big\n3.5,small"\n4.5,big\n', "Row 2 opens a quote"),
        ('x,size\n1.5,big\n2.5,"5 inch\n3.5,big\n4.5,big\n', "Row 3 opens a quote"),
    ],
)
def test_broken_files_are_refused(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_faults_far_below_the_first_rows_are_found(read):
    with pytest.raises(ValueError, match="Row 6002 "):
        read("a,b,c\n" + BODY * 1000 + "1,2,3,4\n" + BODY)
    with pytest.raises(ValueError, match=r"'oops' in row 6002 \(data row 6001\)"):
        read("a,b,c\n" + BODY * 1000 + "1,oops,3\n" + BODY)


def test_an_unusual_separator(read):
    assert_array_equal(read(CSV.replace(",", ":"), separator=":").features, X)


NAMED = [f"{name},{line}" for name, line in zip(["who", "Ann", "Bo", "Cy", "Di", "Ed", "Max"], LINES, strict=True)]
SUMMED = {
    "none, and a person called Max": NAMED,
    "subtotals": [*NAMED[:4], "East Total,4.25,68,0.75\n", *NAMED[4:], "Subtotal,15.25,85,13.75\n", "Total,,,\n"],
    "a total on top": [NAMED[0], "Total,19.5,153,14.5\n", *NAMED[1:]],
    "a longer name": [*NAMED, "Overall mean (n = 6),3.25,25.5,2.42\n"],
    "unnamed means": [*NAMED, ",3.25,25.5,2.4167\n"],
    "a block": [*NAMED, "\n", "Mean,3.25,25.5,2.42\n", "Min,0.5,12,-3.5\n", "N,6,6,6\n"],
}


@pytest.mark.parametrize("form", SUMMED)
def test_summary_rows_are_no_observations(read, form):
    table = read("".join(SUMMED[form]))
    assert_array_equal(table.features, X)
    assert table.ids["who"].tolist() == ["Ann", "Bo", "Cy", "Di", "Ed", "Max"]
    assert bool(table.notes) == (SUMMED[form] is not NAMED)


@pytest.mark.parametrize("name", ["Cy", "Max"])
def test_a_row_that_is_only_called_total_stays(read, name):
    assert_array_equal(read("".join(NAMED).replace(name, "Total Energies")).features, X)


def test_a_quoted_empty_cell_keeps_its_row_in_one_column(read):
    assert_array_equal(read('x\n1.5\n""\n""\n2.5\n""\n').features["x"], [1.5, np.nan, np.nan, 2.5, np.nan])


@pytest.mark.parametrize(("separator", "mark", "end"), [(",", ".", "\n"), (";", ",", "\r\n"), ("  ", ".", " \n")])
def test_a_file_of_several_blocks(read, separator, mark, end):
    x = np.random.default_rng(0).normal(size=(997, 3))
    x[5::7, 1] = x[100, 0] = np.nan
    rows = [separator.join(map(repr, row)).replace(".", mark).replace("nan", "NA") + end for row in x.tolist()]
    table = read(separator.join("abc") + end + "".join(rows) * 90)
    assert_array_equal(table.features, np.tile(x, (90, 1)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("symbol", ["°C", "é", "α", "≥"])
def test_symbols_in_a_short_unicode_file(read, symbol, encoding):
    table = read(f"k,x\n{symbol},1.5\n{symbol * 2},2.5\n{symbol}1,7\n", encoding=encoding)
    assert table.ids["k"].tolist() == [symbol, symbol * 2, f"{symbol}1"]


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_long_file_between_a_title_and_a_footnote(read, end):
    table = read(f"Survey,of,2024,wave 2\n\na,b,c\n{BODY * 3000}\nSource: us\n".replace("\n", end))
    assert_array_equal(table.features, np.tile(X, (3000, 1)))
    assert_array_equal(table.rows, np.arange(18_000) + 4)
    assert table.notes[1] == "Skipped row 18005, below the data: 'Source: us'"


@pytest.mark.parametrize("shift", range(0, 12, 3))
def test_line_breaks_inside_quotes_throughout_a_long_file(read, shift):
    table = read("Survey" + "!" * shift + "\n\nx,note\n" + '1.5,"a\nb"\n2.5,c\n' * 10_000)
    assert table.features["note"].tolist() == ["a\nb", "c"] * 10_000


def test_a_line_longer_than_the_csv_modules_limit(read):
    x = np.random.default_rng(0).normal(size=(3, 8000))
    lines = [[f'"gene {column}"' for column in range(8000)], *(map(repr, row) for row in x.tolist())]
    assert_array_equal(read("\n".join(map(",".join, lines))).features, x)


@pytest.mark.parametrize(
    "below",
    [["Who,How old?,How tall?", "text,number,number"], ["Who,How old?,How tall?", ",Response,Response"]],
)
def test_rows_that_describe_the_columns_are_skipped(read, below):
    table = read("\n".join(["id,q1,q2", *below, "a,31,1.5", "b,45,1.75", "c,27,1.25"]))
    assert table.features.to_dict("list") == {"q1": [31, 45, 27], "q2": [1.5, 1.75, 1.25]}
    assert table.notes[0].startswith("Skipped row")


def test_survey_metadata_is_known_by_the_second_header_row_too(read):
    table = read("Progress,Duration (in seconds),Finished,Response ID,Age\n100,85,1,R_a,31\n40,12,0,R_b,45\n")
    assert table.features.to_dict("list") == {"Age": [31, 45]}


def test_a_row_of_answers_below_the_questions_is_skipped(read):
    table = read("id,Price,Taste,Age\n,Response,Response,Open-Ended Response\na,1,4,31\nb,5,2,45\n")
    assert_array_equal(table.features, [[1, 4, 31], [5, 2, 45]])


@pytest.mark.parametrize("rows", ["a,ND,ND,ND\nb,1,4,2", "a,ND,<LOD,ND\nb,1,ND,2"])
def test_a_first_row_of_words_for_missing_cells_is_data(read, rows):
    table = read(f"id,x,y,z\n{rows}\nc,5,2,3\nd,2,2,7\n", missing=["ND", "<LOD"])
    assert table.ids["id"].tolist() == ["a", "b", "c", "d"]
