import numpy as np
import pandas as pd
import pytest

from rnnfast.forecast import DataError, read_series

MONTHS = pd.date_range("2020-01", periods=36, freq="MS")
VALUES = np.arange(36).reshape(3, 12) + 0.5


def table(headings, labels, corner="item"):
    return pd.DataFrame(VALUES, pd.Index(labels, name=corner), list(headings))


@pytest.mark.parametrize("labels", [["bolt", "nut", "screw"], [101, 102, 103], [2001, 2002, 2003]])
@pytest.mark.parametrize(
    ("headings", "times"),
    [
        (range(1990, 2002), range(1990, 2002)),
        ([f"{year} [YR{year}]" for year in range(1990, 2002)], range(1990, 2002)),
        (MONTHS[:12].strftime("%Y-%m"), MONTHS[:12]),
        (MONTHS[:12].strftime("%b %Y"), MONTHS[:12]),
        ([f"wk{week}" for week in range(1, 13)], range(1, 13)),
        (MONTHS[:12].strftime("%b"), range(1, 13)),
    ],
)
def test_a_row_per_series(read, labels, headings, times):
    frame = read("Source,made up\n\n" + table(headings, labels).assign(Total=9).to_csv())
    assert frame.to_dict("list") == {
        "unique_id": [str(label) for label in labels for _ in range(12)],
        "ds": 3 * list(times),
        "y": list(VALUES.ravel()),
    }


def test_dates_as_a_workbooks_headings(tmp_path):
    table(MONTHS[:12], ["bolt", "nut", "screw"]).to_excel(tmp_path / "a.xlsx")
    frame = read_series(tmp_path / "a.xlsx", ["nut"])
    assert (list(frame["ds"]), list(frame["y"])) == (list(MONTHS[:12]), list(VALUES[1]))


def test_several_columns_may_name_a_row(read):
    frame = read("Province,Country,Lat,1/22/20,1/23/20,1/24/20\n,A,1.5,1,2,3\nx,B,2.5,4,5,6\nz,B,3.5,7,8,9\n")
    assert frame.groupby("unique_id")["y"].sum().to_dict() == {"A": 6, "x B": 15, "z B": 24}
    assert "Skipped columns: 'Lat'" in frame.attrs["notes"]


@pytest.mark.parametrize("turned", [False, True])
def test_a_grid_of_years_and_months_is_one_series(read, turned):
    grid = table(MONTHS[:12].strftime("%b"), [2020, 2021, 2022], "Year")
    frame = read((grid.T.rename_axis("Month") if turned else grid.assign(Annual=1)).to_csv())
    assert frame.to_dict() == {"value": dict(zip(MONTHS, VALUES.ravel(), strict=True))}


def test_grids_of_quarters_and_of_hours(read):
    quarters = read("Year,Q1,Q2,Q3,Q4\n2020,1,2,3,4\n2021,5,6,,\n")["value"].dropna()
    assert quarters.to_dict() == dict(zip(MONTHS[:18:3], range(1, 7), strict=True))
    hours = read("date,00:00,08:00,16:00\n2020-01-01,1,2,3\n2020-01-02,4,5,6\n")["value"]
    assert hours.to_dict() == dict(zip(pd.date_range("2020", periods=6, freq="8h"), range(1, 7), strict=True))


def test_a_fiscal_year_is_not_guessed_and_the_flag_keeps_the_columns(read):
    text = table(MONTHS[3:15].strftime("%b"), [2020, 2021, 2022], "Year").to_csv()
    with pytest.raises(DataError, match=r"run from Apr to Mar.*--time 'Year'"):
        read(text)
    assert read(text, time="Year").shape == (3, 12)


@pytest.mark.parametrize(
    ("headings", "labels", "corner"),
    [
        ([f"s{n}" for n in range(12)], [0, 1, 2], None),
        (range(12), [0, 1, 2], None),
        ([f"day{n}" for n in range(12)], MONTHS[:3], "date"),
        (MONTHS[12:24].strftime("%Y-%m"), MONTHS[:3], "traded"),
        ([f"store{n}" for n in range(12)], [2020, 2021, 2022], "Year"),
    ],
)
def test_numbered_series_stay_series(read, headings, labels, corner):
    np.testing.assert_array_equal(read(table(headings, labels, corner).to_csv()), VALUES)


def test_unnamed_counters_are_time_beside_names_or_with_an_id(read):
    headings = [f"V{n}" for n in range(2, 14)]
    assert list(read(table(headings, ["H1", "H2", "H3"], "V1").to_csv())["ds"][:2]) == [2, 3]
    assert list(read(table(headings, [7, 8, 9]).to_csv(), id="item")["unique_id"].unique()) == ["7", "8", "9"]


def test_a_bad_value_is_placed_by_its_line(read):
    with pytest.raises(DataError, match="line 3: 'x'"):
        read("item,2020,2021,2022\na,1,2,3\nb,4,x,6\nc,7,8,9\n")
