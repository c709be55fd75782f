import io

import numpy as np
import pandas as pd
import pytest

from rnnfast.forecast import DataError, read_series
from rnnfast.forecast.files.output import write_table

CLEAN = "date,a,b\n2024-01-12,1.5,10\n2024-01-13,2.5,\n2024-01-14,-3,30\n"
DAYS = list(pd.date_range("2024-01-12", periods=3))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "\n" + CLEAN.replace("\n", ",\n\n") + ",,,\n",
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", "|"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Prices, in euros\nExported 5 Jan 2025\n\n" + CLEAN.replace(",", ";"),
        "Source:,NOAA,\nLatitude:,52.5,\n" + CLEAN + "Total,1,40\n\nFigures are provisional\n",
        "latitude,longitude,height,zone\n52.5,13.4,38,GMT\n\n" + CLEAN,
        CLEAN.replace("a,b\n", "a,b\n,kg,\n"),
        "date,a,b\n2024-01-12,$1.50,10 %\n2024-01-13,$2.50,\n2024-01-14,($3.00),30 %\n",
        "date;a;b\n2024-01-12;1,5 €;10\n2024-01-13;2,5 €;\n2024-01-14;\u22123 €;30\n",
        ",date,a,b\n0,2024-01-12,1.5,10\n1,2024-01-13,2.5,\n2,2024-01-14,-3,30\n",
        "year,month,day,a,b\n2024,1,12,1.5,10\n2024,1,13,2.5,\n2024,1,14,-3,30\n",
        CLEAN.replace(",\n", ",N/A\n"),
        CLEAN.replace(",\n", ",.\n"),
        "date,a,b\n2024-01-14,-3,30\n2024-01-13,2.5,\n2024-01-12,1.5,10\n",
        "# ----\n# 20240112-20240114\n\n" + CLEAN.replace("2024-01-", "202401"),
        CLEAN.encode("utf-16"),
        b"\xfe\xff" + CLEAN.replace(",", "\t").encode("utf-16-be"),
        '"date","a","b"\n"1","2024-01-12",1.5,10\n"2","2024-01-13",2.5,NA\n"3","2024-01-14",-3,30\n',
        CLEAN + "\ndate,c,d,e\n2024-01-12,1,2,3\n2024-01-13,1,2,3\n",
        CLEAN.replace("2024-01-14", "date,a,b\n2024-01-14"),
        CLEAN.replace(",\n", ",:\n"),
        CLEAN.replace(",\n", ",***\n"),
        "YEAR,DOY,a,b\n2024,12,1.5,10\n2024,13,2.5,\n2024,14,-3,30\n",
        "unix,date,a,b\n1705017600,2024-01-12,1.5,10\n1705104000,2024-01-13,2.5,\n1705190400,2024-01-14,-3,30\n",
        "a,open_time,b\n1.5,1705017600000,10\n2.5,1705104000000,\n-3,1705190400000,30\n",
        "a,date,b\n1.5,2024-01-12,10\n2.5,2024-01-13,\n-3,2024-01-14,30\n",
    ],
)
def test_ways_of_saving_a_file_agree(read, text):
    frame = read(text)
    assert list(frame.index) == DAYS
    assert list(frame.columns) == ["a", "b"]
    np.testing.assert_array_equal(frame, [[1.5, 10], [2.5, np.nan], [-3, 30]])


@pytest.mark.parametrize(
    "layout",
    [
        "%d/%m/%Y",
        "%m/%d/%Y",
        "%d.%m.%y",
        "%Y/%m/%d",
        "%Y%m%d",
        "%Y%m%d%H",
        "%Y%m%d%H%M",
        "%Y%m%d%H%M%S",
        "%d %b %Y",
        '"%B %d, %Y"',
        "%d-%b-%y",
        '"%A, %B %d, %Y"',
        "%a %d/%m/%Y",
        "%d%b%Y",
        "%Y-%m-%dT%H:%M:%S",
        "%m/%d/%Y %I:%M %p",
    ],
)
def test_date_spellings_agree(read, layout):
    assert list(read("when,a\n" + "".join(f"{day:{layout}},1\n" for day in DAYS)).index) == DAYS


@pytest.mark.parametrize(
    "times", [("2023-10", "2024-01"), ("Oct 2023", "Jan 2024"), ("202310", "202401"), ("2023Q4", "2024Q1")]
)
def test_months_and_quarters_are_dates(read, times):
    assert list(read("when,a\n{},1\n{},2\n".format(*times)).index) == list(pd.to_datetime(["2023-10-01", "2024-01-01"]))


@pytest.mark.parametrize(
    "text", ["week,a\n2020-W53,1\n2021-W01,2", "week,a\n202053,1\n202101,2", "year,week,a\n2020,53,1\n2021,1,2"]
)
def test_iso_weeks_are_their_mondays(read, text):
    assert list(read(text).index) == list(pd.to_datetime(["2020-12-28", "2021-01-04"]))


@pytest.mark.parametrize("suffix", ["", ".0", "000", "000000", "000000000"])
def test_epochs_are_dates(read, suffix):
    assert list(read("t,a\n" + "".join(f"{day.timestamp():.0f}{suffix},1\n" for day in DAYS), time="t").index) == DAYS


def test_large_row_numbers_are_not_epochs(read):
    assert list(read("n,a\n1000000001,5\n1000000002,6\n").index) == [1000000001, 1000000002]


def test_quarters_that_look_like_months(read):
    rows, quarters = "\n3-2010,1\n4-2010,2\n1-2011,3\n", list(pd.date_range("2010-07", periods=3, freq="QS"))
    assert list(read("quarter,a" + rows).index) == quarters
    with pytest.raises(DataError, match="quarters or months; give --date-format %q-%Y"):
        read("when,a" + rows)
    assert list(read("when,a" + rows, date_format="%q-%Y").index) == quarters


@pytest.mark.parametrize(("encoding", "given"), [("utf-8", None), ("windows-1252", None), ("cp1250", "cp1250")])
def test_the_encoding_is_named_and_can_be_given(read, encoding, given):
    frame = read(CLEAN.replace(",a", ",Größe in € °").encode(encoding), encoding=given)
    assert frame.columns[0] == "Größe in € °"
    assert f"Encoding: {encoding.upper()}" in frame.attrs["notes"]


@pytest.mark.parametrize("encoding", ["utf-8", "abacus"])
def test_a_wrong_encoding_is_refused(read, encoding):
    with pytest.raises(DataError, match=f"not text in {encoding}"):
        read(CLEAN.replace(",a", ",°").encode("cp1252"), encoding=encoding)


def test_day_and_month_are_not_guessed(read):
    text = "date,a\n01/02/2024,1\n01/03/2024,2\n"
    with pytest.raises(DataError, match="'01/02/2024' could be day first or month first"):
        read(text)
    assert list(read(text, date_format="%d/%m/%Y").index.month) == [2, 3]
    assert list(read(text, date_format="%m/%d/%Y").index.day) == [2, 3]


@pytest.mark.parametrize("layout", ["%d/%m/%Y", "%m/%d/%y", "%b-%y"])
def test_years_of_months_can_only_be_read_one_way(read, layout):
    months = pd.date_range("1960-01-01", periods=150, freq="MS")
    assert list(read("date,a\n" + "".join(f"{month:{layout}},1\n" for month in months)).index) == list(months)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("Date;Time;a\n13/01/2024;11.00.00;1\n13/01/2024;12.00.00;2\n", {}),
        ("day,at,a\n2024-01-13,11:00 AM,1\n2024-01-13,12:00 PM,2\n", {}),
        ("n,day,hr,a\n1,2024-01-13,11,1\n2,2024-01-13,12,2\n", {}),
        ("Y,M,D,H,a\n2024,Jan,13,11,1\n2024,Jan,13,12,2\n", {"time": ["Y", "M", "D", "H"]}),
    ],
)
def test_time_in_several_columns(read, text, options):
    assert read(text, **options).to_dict() == {"a": {pd.Timestamp(f"2024-01-13 {10 + n}:00"): n for n in (1, 2)}}


@pytest.mark.parametrize(
    ("rows", "options", "values"),
    [
        ('1,"1,200"\n2,980', {}, [1200, 980]),
        ('1,"$1,200"\n2,"$1,300"', {}, [1200, 1300]),
        ('1,"1,200"\n2,"1,300"', {"decimal": ","}, [1.2, 1.3]),
        ('1,"1,200"\n2,"1,3"', {}, [1.2, 1.3]),
        ('1,"12,34,567.5"\n2,1 300', {}, [1234567.5, 1300]),
        ('1,"1.234,5"\n2,1.300', {}, [1234.5, 1300]),
        ("1,981\n2,987\n3,996\n4,1.004", {}, [981, 987, 996, 1004]),
        ("1,987\n2,1.004", {"decimal": ","}, [987, 1004]),
        ("1,101.234\n2,102\n3,99.871", {}, [101.234, 102, 99.871]),
        ("1,1.234\n2,-999\n3,2.871", {"missing": -999}, [1.234, np.nan, 2.871]),
        ("1,950\n2,1.5K\n3,$2M\n4,-0.5B", {}, [950, 1500, 2e6, -5e8]),
        ("1,<1\n2,3\n3,< 0.1", {}, [0.5, 3, 0.05]),
        ("1,0.1234567890123456\n2,1e-3", {}, [0.1234567890123456, 0.001]),
        ("1,-200.0\n2,x\n3,5", {"missing": [-200, "X"]}, [np.nan, np.nan, 5]),
    ],
)
def test_spellings_of_numbers(read, rows, options, values):
    np.testing.assert_array_equal(read(f"step,a\n{rows}\n", **options)["a"], values)


def test_one_column_with_decimal_commas(read):
    assert read("a\n1,5\n2\n3,25\n").to_dict("list") == {"a": [1.5, 2, 3.25]}


def test_a_likely_mark_for_missing_values_is_pointed_out(read):
    text = "a\n" + "5\n-999\n7\n" * 3
    assert "--missing -999" in read(text).attrs["notes"][0]
    assert not any("--missing" in note for note in read(text.replace("-999", "0")).attrs["notes"])


def test_levels_of_names_are_joined(read):
    frame = read("Price,Close,Close\nTicker,A,B\nDate,,\n2024-01-12,1,2\n2024-01-13,3,4\n")
    assert frame.to_dict("list") == {"Close A": [1, 3], "Close B": [2, 4]}


def test_a_column_of_names_makes_a_file_long(read):
    text = "day,shop,sold,offer\n2024-01-12,x,1,no\n2024-01-12,z,2,no\n2024-01-13,x,3,yes\n2024-01-13,z,4,no\n"
    frame = read(text, covariates="offer")
    assert frame.drop(columns="ds").to_numpy().tolist() == [
        ["x", 1, "no"],
        ["x", 3, "yes"],
        ["z", 2, "no"],
        ["z", 4, "no"],
    ]
    assert list(read(text.replace("x", "7").replace("z", "8"), id="shop")["unique_id"]) == ["7", "7", "8", "8"]


def test_excel_and_parquet_agree_with_csv(read, tmp_path):
    clean = read(CLEAN)
    clean.to_parquet(tmp_path / "data.parquet")
    with pd.ExcelWriter(tmp_path / "data.xlsx") as book:
        pd.DataFrame(["About"]).to_excel(book, sheet_name="Cover")
        clean.to_excel(book, sheet_name="Prices", startrow=2, startcol=1)
        book.sheets["Prices"]["A1"] = "Our prices"
    for name in "data.parquet", "data.xlsx":
        pd.testing.assert_frame_equal(read_series(tmp_path / name), clean, check_index_type=False)
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-30])
        with pytest.raises(DataError, match="is not a readable"):
            read_series(tmp_path / name)


def test_offsets_that_follow_daylight_saving(read):
    daily = read("date,a\n2024-03-08 00:00:00-05:00,1\n2024-03-11 00:00:00-04:00,2\n")
    assert list(daily.index) == list(pd.to_datetime(["2024-03-08", "2024-03-11"]))
    hourly = read("date,a\n2024-03-10T01:00-05:00,1\n2024-03-10T03:00-04:00,2\n")
    assert hourly.index[1] - hourly.index[0] == pd.Timedelta(hours=1)


@pytest.mark.parametrize(("frequency", "days"), [("6h", 7), ("h", 5)])
def test_steps_on_the_local_clock_stay_on_it(read, frequency, days):
    times = pd.date_range("2024-03-25", "2024-04-06", freq=frequency)
    times = times[times.day_of_week < days]
    assert list(read(pd.Series(1, times.tz_localize("Europe/Berlin"), name="a").to_csv()).index) == list(times)


def test_one_new_or_empty_item_does_not_stop_the_others(read):
    rows = "".join(f"2024-01-{day},bolt,{day}\n" for day in range(10, 30))
    frame = read(f"date,item,units\n{rows}2024-01-29,nut,3\n2024-01-29,screw,\n")
    assert frame["unique_id"].value_counts().to_dict() == {"bolt": 20, "nut": 1}
    assert "Skipped series that have no values: 'screw'" in frame.attrs["notes"]


def test_names_that_look_alike_are_merged_or_pointed_out(read):
    frame = read("unique_id,ds,y\ncaf\u00e9,1,1\ncafe\u0301,2,1\nBolt,1,1\nbolt,2,1\n")
    assert frame["unique_id"].nunique() == 3
    assert any("'Bolt', 'bolt' are spelt almost alike" in note for note in frame.attrs["notes"])


def test_terms_are_names_and_not_millions(read):
    rows = "".join(f"2024-01-{day},{term},1.5\n" for day in range(13, 16) for term in ("1M", "3M"))
    assert set(read("date,term,rate\n" + rows)["unique_id"]) == {"1M", "3M"}


def test_long_names_stay_text(read):
    frame = read("unique_id,ds,y,price\nNA,2,5,0\n007,1,6,0\nNA,1,4,0\n")
    assert frame.to_numpy().tolist() == [["NA", 1, 4], ["NA", 2, 5], ["007", 1, 6]]
    assert frame.attrs["skipped"] == ["price"]
    assert list(read("unique_id,ds,y\np,1,5\nq,1,6\n", ["q"])["y"]) == [6]


def test_text_columns_are_skipped_and_listed(read):
    frame = read("date,city,a\n2024-01-12,Oslo,1\n2024-01-13,Oslo,2\n")
    assert (list(frame.columns), frame.attrs["skipped"]) == (["a"], ["city"])


def test_columns_chooses_series(read):
    assert list(read(CLEAN.replace("1.5", "oops"), ["b"]).columns) == ["b"]
    with pytest.raises(DataError, match="no series named 'c'; the file has 'a', 'b'"):
        read(CLEAN, ["c"])


@pytest.mark.parametrize(
    ("text", "index", "first"),
    [
        ("a\n5\n\n7\n", [0, 1, 2], [5, np.nan, 7]),
        ("5\n6\n7\n", [0, 1, 2], [5, 6, 7]),
        ("a,b\n5,1\n9,1\n7,1\n", [0, 1, 2], [5, 9, 7]),
        ("Year,a\n2002,7\n2001,6\n2000,5\n", [2000, 2001, 2002], [5, 6, 7]),
        (",a\n0,5\n1,9\n2,7\n", [0, 1, 2], [5, 9, 7]),
        (CLEAN.partition("\n")[2], DAYS, [1.5, 2.5, -3]),
    ],
)
def test_files_without_dates_or_without_names(read, text, index, first):
    frame = read(text)
    assert list(frame.index) == index
    np.testing.assert_array_equal(frame.iloc[:, 0], first)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no rows"),
        ("date,a\n", "no rows"),
        (CLEAN.encode("utf-16-le"), "not text in utf-8 .* --encoding"),
        (CLEAN.replace("2024-01-12", "oops"), "line 2: cannot read 'oops' as a time"),
        (CLEAN.replace("2024-01-13", "Total"), "line 3: cannot read 'Total' as a time"),
        (CLEAN.replace("1.5", "1,500.5"), "line 2 has more values than there are column names"),
        (CLEAN + "2024-01-15,1,2\n" * 300 + "2024-01-16,1,500,2\n", "Expected 3 fields in line 305"),
        (CLEAN.replace("1.5", "$1.5").replace("2.5", "€2.5"), "line 3: '€2.5' in column 'a' is in another unit"),
        (CLEAN.replace("2.5", '"2,5,1"'), "line 3: '2,5,1' in column 'a'"),
        ("year,month,a\n2024,12,1\n2024,13,2\n", "line 3: cannot read '2024', '13' as a time"),
        (CLEAN + ",1,40\n", "line 5: cannot read '' as a time"),
        (CLEAN.replace("2.5", "inf"), "line 3: 'inf' in column 'a'"),
        (CLEAN.replace("2.5", "2.5kg"), "line 3: '2.5kg' in column 'a'"),
        ('date,a,b\n2024-01-12,"1,200",1\n2024-01-13,"1,300",2\n', "line 2: '1,200' in column 'a'"),
        ("date;a\n2024-01-12;1.280\n2024-01-13;1.300\n", "line 2: '1.280' in column 'a' could have decimals or"),
        ("date,a\n13/01/2024,1\n14/01/2024,1\n01/15/2024,1\n", "line 4: cannot read '01/15/2024'"),
        ("step,a\n1,987\n2,1.004\n", "line 3: '1.004' in column 'a' could have decimals or thousands"),
        ("step,a,b\n1,981,.5\n2,987,.5\n3,996,.5\n4,1.004,.5\n", "line 5: '1.004' in column 'a' could have"),
        ("Date,a\n45303,1\n45306,2\n", "day numbers, such as 45303"),
        ("week,a\nW2,1\nW1,2\n", "line 2: cannot read 'W2'"),
        ("year,a\n2020.5,1\n2020.6,2\n", "line 2: cannot read '2020.5'"),
        (CLEAN.replace("a,b", "a,a"), "two columns are named 'a'"),
        ("date,city\n2024-01-12,Oslo\n", "no column of numbers among 'city'"),
        ("unique_id,ds,y\np,1,5\n,2,6\n", "line 3: unique_id is empty"),
    ],
)
def test_refusals_name_the_cause(read, text, message):
    with pytest.raises(DataError, match=message):
        read(text)


def test_written_names_cannot_run_as_formulas():
    out = io.StringIO()
    write_table(pd.DataFrame({"unique_id": ["=1+1", "@x", "a-b", 'c,"d"'], "forecast": -1.5}), out)
    table = pd.read_csv(io.StringIO(out.getvalue()))
    assert list(table["unique_id"]) == ["'=1+1", "'@x", "a-b", 'c,"d"']
    assert (table["forecast"] == -1.5).all()
