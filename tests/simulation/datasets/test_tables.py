import csv
import gzip
import io

import numpy as np
import pandas as pd
import pytest

from tff_lite.simulation.datasets import ClientData, TableError, read_table

ROWS = [
    ["site", "dose", "count", "région", "y"],
    ["007", "1.5", "1200", "NA", "0"],
    ["7", "?", "3", "Zoë", "1"],
    ["007", "-0.25", "", "", "1"],
]


def written(rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(rows)
    return text.getvalue()


CLEAN = written()
GERMAN = written(delimiter=";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(content, name="t.csv", client="site", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / name, client, **options)

    return read


def assert_is_the_table(frame):
    assert list(frame) == ROWS[0]
    assert frame["site"].tolist() == ["007", "7", "007"]
    assert frame["région"].fillna("-").tolist() == ["NA", "Zoë", "-"]
    np.testing.assert_equal(
        frame[["dose", "count", "y"]].to_numpy(), [[1.5, 1200, 0], [np.nan, 3, 1], [-0.25, np.nan, 1]]
    )


SAME = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": written(lineterminator="\r\n"),
    "cr": written(lineterminator="\r"),
    "quoted": written(quoting=csv.QUOTE_ALL),
    "tabs": written(delimiter="\t"),
    "bars": written(delimiter="|"),
    "decimal commas": GERMAN,
    "quoted decimal commas": written([[cell.replace(".", ",") for cell in row] for row in ROWS]),
    "thousands": GERMAN.replace("1200", "1.200,0"),
    "spaced thousands": GERMAN.replace("1200", "1\u202f200"),
    "blank rows": "\n,,\n" + CLEAN.replace("\n", "\n\n  \n,,,,\n"),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "padding": CLEAN.replace(",", " , "),
    "no last newline": CLEAN.rstrip(),
    "markers": CLEAN.replace("?", "N/A"),
    "exponents and minus signs": CLEAN.replace("1200", "1.2E+03").replace("-0", "\u22120"),
    "decomposed accents": CLEAN.replace("ë", "e\u0308").replace("é", "e\u0301"),
    "row numbers": written([[str(i) if i else "", *row] for i, row in enumerate(ROWS)]),
    "capital client": CLEAN.replace("site", "SITE"),
}


@pytest.mark.parametrize("name", SAME)
def test_files_as_people_save_them_read_like_the_clean_one(read, name):
    assert_is_the_table(read(SAME[name]))


def test_options_settle_what_is_refused(read):
    assert_is_the_table(read(CLEAN.encode("cp1252"), encoding="cp1252"))
    assert_is_the_table(read("Export of May\n" + CLEAN, skip_rows=1))
    assert_is_the_table(read(GERMAN.replace("1200", "1.200"), decimal=","))
    assert_is_the_table(read(gzip.compress(CLEAN.encode()), "t.csv.gz"))
    assert read(CLEAN.replace("1200", "3a"), text="count")["count"].iloc[0] == "3a"
    assert "count" not in read(CLEAN.replace("1200", "3a"), exclude=["count"])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("site", "sites"), "no column 'site'.*Did you mean 'sites'"),
        (CLEAN.replace("1200", "many"), "line 2: 'many' in column 'count' is not a number like '3'"),
        ("\n\n" + CLEAN.replace("-0.25", "inf"), "line 6: 'inf'"),
        (CLEAN.replace("1200", "1e999"), "too large"),
        (CLEAN.replace("1200", "12%").replace(",3,", ",3%,"), "not a plain number"),
        (GERMAN.replace("1200", "1.200"), "line 2: '1.200'.*`decimal`"),
        (CLEAN.replace("1200", '"1,200"'), "line 2: '1,200'.*`decimal`"),
        ("site;x\na;1.234\n", "`decimal`"),
        (CLEAN.replace("1.5", "1,5"), "line 2: there are 6 cells"),
        (CLEAN[:-5], "line 4: there are 2 cells"),
        (CLEAN.replace("NA", '"NA'), "line 2: a quote"),
        (CLEAN.replace("NA", '"NA').replace("Zoë", '"Zoë'), "line 2: a quote"),
        (CLEAN + CLEAN, "line 5: 'dose'"),
        (CLEAN.replace("NA", "zoë"), "line 3: 'Zoë'.*also spelled 'zoë'"),
        (CLEAN.replace("\n7,", "\n007.,"), "also spelled '007'"),
        (CLEAN.replace("\n7,", "\n,"), "line 3: 'site' is missing"),
        (CLEAN + "Total,1.25,1203,,2\n", "row of totals"),
        (CLEAN.replace("count", "dose"), "two columns named 'dose'"),
        ("Export of May\n" + CLEAN, "`skip_rows`"),
        ("Export of May,,,,\n" + CLEAN, "`skip_rows`"),
        (CLEAN.encode("cp1252"), "`encoding`"),
        (CLEAN.encode("utf-16"), "`encoding`"),
        (CLEAN.replace("12", "1\0"), "zero bytes"),
        (" \n", "is empty"),
        (written(ROWS[:1]), "no rows"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_doubtful_files_are_refused_with_the_cause(read, content, message):
    with pytest.raises(TableError, match=message):
        read(content)


def test_three_decimals_are_decimals_where_nothing_suggests_otherwise(read):
    assert read("site,x\na,1.234\n")["x"].tolist() == [1.234]
    assert read("site;x;z\na;1,234;0,5\n")["x"].tolist() == [1.234]


def test_dropped_rows_are_reported(read):
    with pytest.warns(UserWarning, match="Dropped 1 rows with no 'dose', from .*line 3"):
        assert read(CLEAN, drop_missing=["dose"]).index.tolist() == [2, 4]


def test_dataframes_and_parquet_read_like_csv(read):
    frame = pd.read_csv(io.StringIO(CLEAN), dtype={"site": str}, keep_default_na=False)

    assert_is_the_table(read_table(frame, "site"))
    assert_is_the_table(read_table(frame.set_index("site"), "site"))
    assert_is_the_table(read(frame.to_parquet(), "t.parquet"))
    with pytest.raises(TableError, match="not a readable Parquet"):
        read(frame.to_parquet()[:-9], "t.parquet")


def test_a_dataframes_types_are_respected():
    frame = pd.DataFrame(
        {
            "site": [2.0, 1.0, 2.0],
            "flag": [True, False, True],
            "n": pd.array([1, None, 3], "Int64"),
            "mixed": [1, "?", 2.5],
            "grade": pd.Categorical([1, 2, 1]),
        },
        index=[5, 5, 6],
    )

    data = ClientData.from_table(frame, "site")

    assert repr(data.client_ids) == "[1, 2]"
    assert {name: column.tolist() for name, column in data.arrays(2).items()} == {
        "flag": [1, 1],
        "n": [1, 3],
        "mixed": [1, 2.5],
        "grade": [b"1", b"1"],
    }
    assert np.isnan(data.arrays(1)["n"]).all()
    with pytest.raises(TableError, match="'day' holds Timestamp"):
        read_table(frame.assign(day=pd.Timestamp(0)), "site")
