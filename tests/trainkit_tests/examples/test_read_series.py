import re
from types import SimpleNamespace

import numpy as np
import pytest

pd = pytest.importorskip("pandas")

import read_series  # noqa: E402

DAYS = pd.date_range("2024-01-01", periods=35)
VALUES = {"007": 1000 + DAYS.day_of_week / 2, "7": 20 + DAYS.day_of_week / 2}
CLEAN = "unique_id,ds,y\n" + "".join(
    f"{name},{day:%Y-%m-%d},{value}\n" for name in VALUES for day, value in zip(DAYS, VALUES[name])
)
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def read(tmp_path):
    def read(text, date_format=None, decimal=None, absent=None):
        file = tmp_path / "in.csv"
        file.write_bytes(text.encode() if isinstance(text, str) else text)
        flags = {"date_format": date_format, "decimal": decimal}
        args = SimpleNamespace(file=file, id=None, time="ds", value="y", **flags)
        table = read_series.read_table(args)
        calendar = read_series.Calendar(table)
        series = dict(read_series.regular_series(table, calendar, absent))
        following = [date for one in series.values() for date in calendar.after(one.index[-1], 2)]
        return SimpleNamespace(
            series=series,
            season=calendar.season,
            following=[str(date).removesuffix(" 00:00:00") for date in following],
            summary=read_series.summary(series, calendar),
        )

    return read


def respelled(spelling):
    return re.sub(r"20(\d\d)-(\d\d)-(\d\d)", spelling, CLEAN)


def dated(dates):
    return "ds,y\n" + "".join(f"{date},{number}\n" for number, date in enumerate(dates))


def valued(values, separator=","):
    rows = [f'{day:%Y-%m-%d}{separator}"{value}"' for day, value in zip(DAYS, values.split("|"))]
    return "\n".join([f"ds{separator}y", *rows])


SAME = {
    "clean": CLEAN,
    "semicolons and decimal commas": SEMICOLONS,
    "tabs": CLEAN.replace(",", "\t"),
    "carets": CLEAN.replace(",", "^"),
    "bars, and a name with a space and a comma": CLEAN.replace(",", "|").replace("y", "y|a, b"),
    "tildes below a title": "Sales, by day\n" + CLEAN.replace(",", "~"),
    "quotes after spaces": re.sub(r",([^,\n]*)\n", r', "\1"\n', CLEAN),
    "spaces": CLEAN.replace(",", " "),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "capitals and spaces": CLEAN.upper().replace(",", ", "),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,\n\n"),
    "reversed": "\n".join(["unique_id,ds,y", *CLEAN.split()[:0:-1]]),
    "a title that has the columns' names": 'The 5" pans, or y by ds in all shops\n\n' + CLEAN,
    "details above the header": "Report,Sales,,\nColumn,y,,\n" + CLEAN,
    "Excel's separator line": "sep=;\n" + SEMICOLONS,
    "commas in thousands": re.sub(r",1(0.*)", r',"1,\1"', CLEAN),
    "points in thousands": SEMICOLONS.replace(";10", ";1.0"),
    "narrow spaces in thousands": SEMICOLONS.replace(";10", ";1\u202f0"),
    "day first": respelled(r"\3/\2/20\1"),
    "month first": respelled(r"\2/\3/20\1"),
    "short years and a clock": respelled(r"\2/\3/\1 12:00 AM"),
    "slashes": respelled(r"20\1/\2/\3"),
    "local midnights": respelled(r"\g<0>T00:00:00+09:00"),
}


@pytest.mark.parametrize("way", SAME)
def test_each_way_of_saving_gives_the_same_series(read, way):
    series = read(SAME[way]).series
    assert {name: one.to_dict() for name, one in series.items()} == {
        name: dict(zip(DAYS, values)) for name, values in VALUES.items()
    }


def every(step, start, count, zone=None):
    return pd.date_range(start, periods=count, freq=step, tz=zone)


def moved(dates, holidays):
    return [holidays.get(f"{date:%Y-%m-%d}", f"{date:%Y-%m-%d}") for date in dates]


HOURS = every("60min", "2024-01-01", 19 * 24)
CALENDARS = {  # The dates, their step and season, and the two that follow.
    "months": (every("MS", "2020-01-01", 30), "1 month", 12, "2022-07-01|2022-08-01"),
    "months by name": (
        every("MS", "2020-05-01", 9).strftime("%b %Y"),
        *("1 month", 12, "2021-02-01|2021-03-01"),
    ),
    "months' ends": (
        every(pd.offsets.MonthEnd(), "2020-01-31", 25),
        *("1 month", 12, "2022-02-28|2022-03-31"),
    ),
    "the 30th": (
        every(pd.DateOffset(months=1, day=30), "2021-02-28", 13),
        *("1 month", 12, "2022-03-30|2022-04-30"),
    ),
    "last working days": (
        moved(every(pd.offsets.BMonthEnd(), "2023-03-31", 13), {"2024-03-29": "2024-03-28"}),
        *("1 month", 12, "2024-04-30|2024-05-31"),
    ),
    "first working days": (
        moved(every("BMS", "2024-01-01", 16), {"2024-01-01": "2024-01-02"}),
        *("1 month", 12, "2025-05-01|2025-06-02"),
    ),
    "quarters": (every("QS", "2020-01-01", 9), "3 months", 4, "2022-04-01|2022-07-01"),
    "2020-Q1": (
        [f"{2020 + n // 4}-Q{n % 4 + 1}" for n in range(10)],
        *("3 months", 4, "2022-07-01|2022-10-01"),
    ),
    "Q1 2020": (
        [f"Q{n % 4 + 1} {2020 + n // 4}" for n in range(10)],
        *("3 months", 4, "2022-07-01|2022-10-01"),
    ),
    "years": (range(2010, 2020), "12 months", 1, "2020-01-01|2021-01-01"),
    "30 days": (every("30D", "2024-01-10", 9), "30 days", 1, "2024-10-06|2024-11-05"),
    "weeks": (every("W", "2024-01-07", 9), "7 days", 52, "2024-03-10|2024-03-17"),
    "3 days": (every("3D", "2024-01-01", 7), "3 days", 1, "2024-01-22|2024-01-25"),
    "a few days": (DAYS[:6], "1 day", 7, "2024-01-07|2024-01-08"),
    "working days": (
        every("B", "2024-01-01", 20),
        *("1 day on Mon Tue Wed Thu Fri", 5, "2024-01-29|2024-01-30"),
    ),
    "three days a week": (
        DAYS[DAYS.day_of_week.isin([0, 2, 5])],
        *("1 day on Mon Wed Sat", 3, "2024-02-05|2024-02-07"),
    ),
    "hours": (HOURS[:50], "1:00:00", 24, "2024-01-03 02:00:00|2024-01-03 03:00:00"),
    "opening hours": (
        HOURS[(HOURS.day_of_week < 5) & HOURS.hour.isin(range(9, 17))],
        "1:00:00 on Mon Tue Wed Thu Fri from 09:00:00 to 16:00:00",
        *(8, "2024-01-22 09:00:00|2024-01-22 10:00:00"),
    ),
    "midnights as the clocks go forward": (
        every("D", "2024-03-25", 14, "Europe/Berlin"),
        *("1 day", 7, "2024-04-08|2024-04-09"),
    ),
    "months in a zone behind UTC": (
        every("MS", "2024-01-01", 12, "America/St_Johns"),
        *("1 month", 12, "2025-01-01|2025-02-01"),
    ),
    "hours as the clocks go back": (
        every("60min", "2024-10-26", 48, "Europe/Berlin"),
        *("1:00:00", 24, "2024-10-27 22:00:00+00:00|2024-10-27 23:00:00+00:00"),
    ),
}


@pytest.mark.parametrize("name", CALENDARS)
def test_the_dates_give_the_calendar_and_the_season(read, name):
    dates, step, season, following = CALENDARS[name]
    rows = dated(dates).splitlines(keepends=True)
    del rows[4]
    result = read("".join(rows))
    np.testing.assert_equal(result.series["y"].tolist(), [0, 1, 2, np.nan, *range(4, len(dates))])
    assert (result.season, result.following) == (season, following.split("|"))
    assert f"a step of {step}, values" in result.summary


def test_each_monthly_series_keeps_its_own_day(read):
    rows = [f"{day},2024-0{month}-{day},1\n" for day in ("05", "20") for month in (1, 2, 3)]
    following = read("unique_id,ds,y\n" + "".join(rows)).following
    assert following == ["2024-04-05", "2024-05-05", "2024-04-20", "2024-05-20"]


def test_the_summary_says_what_was_read(read):
    assert read(CLEAN.replace("2024-01-30,20.5", "2024-01-30,")).summary == (
        "Read 2 series, with a season of 7 steps: 2024-01-01 to 2024-02-04, a step of 1 day, "
        "values from 20 to 1003, gaps: 1"
    )


def test_many_absent_rows_are_refused_until_a_flag_calls_them_gaps_or_zeros(read):
    text = "unique_id,ds,y\na,2024-01-01,3\na,2024-01-02,\na,2024-01-04,2\nb,2024-01-05,1\n"
    with pytest.raises(ValueError, match=r"'a' .* 3 of its 4 dates: .*-as-zero .*-as-gap"):
        read(text)
    gaps, zeros = read(text, absent="gap"), read(text, absent="zero")
    np.testing.assert_equal(gaps.series["a"].tolist(), [3, np.nan, np.nan, 2])
    np.testing.assert_equal(zeros.series["a"].tolist(), [3, np.nan, 0, 2, 0])
    assert zeros.series["b"].tolist() == [1]


def test_up_to_a_fifth_of_the_dates_are_gaps_with_no_flag(read):
    np.testing.assert_equal(
        read(dated(DAYS[[0, 1, 2, 4]])).series["y"].tolist(), [0, 1, 2, np.nan, 3]
    )


@pytest.mark.parametrize("absent", [None, "gap", "zero"])
def test_the_forecast_starts_after_the_last_value(read, absent):
    months = every("MS", "2024-01-01", 9)
    to_come = "".join(f"{month},\n" for month in months[[6, 8]])
    result = read(dated(months[:6]) + to_come, absent=absent)
    assert result.series["y"].tolist() == list(range(6))
    assert result.following == ["2024-07-01", "2024-08-01"]
    assert re.search("2024-01-01 to 2024-06-01, .* gaps: 0", result.summary)


def test_each_series_ends_at_its_own_last_value(read):
    following = read(CLEAN.replace("7,2024-02-04,23.0", "7,2024-02-04,")).following
    assert following == ["2024-02-05", "2024-02-06", "2024-02-04", "2024-02-05"]


@pytest.mark.parametrize("date_format", ["month-first", "%m/%d/%y"])
def test_a_year_of_two_digits_is_read_only_if_it_is_not_in_the_future(read, date_format):
    def months(first):
        return dated(f"{1 + n % 12}/1/{(first + n // 12) % 100:02}" for n in range(24))

    with pytest.raises(ValueError, match="Line 2: The year of '1/1/59' has two digits"):
        read(months(59), date_format)
    assert read(months(99), date_format).following[0] == "2001-01-01"
    assert read(months(99) + "1/1/59,\n", date_format).following[0] == "2001-01-01"


def test_a_year_of_four_digits_may_be_in_the_future(read):
    assert read(dated(["1/30/2159", "1/31/2159"])).following[0] == "2159-02-01"


@pytest.mark.parametrize("absent", [None, "gap", "zero"])
@pytest.mark.parametrize("year", [2204, 1924])
def test_a_mistyped_year_is_refused_with_its_line(read, year, absent):
    with pytest.raises(ValueError, match=f"Line 10: The date {year}-01-09 .* over 10 years"):
        read(CLEAN.replace("2024-01-09", f"{year}-01-09", 1), absent=absent)


def test_a_break_of_nine_years_and_a_step_of_twenty_are_read(read):
    assert len(read(dated([2000, 2001, 2002, 2011]), absent="gap").series["y"]) == 12
    assert read(dated(range(1900, 2001, 20))).following[0] == "2020-01-01"


@pytest.mark.parametrize(
    "text",
    [
        "ds,y,note\n2020,999,\n2021,1,000\n2022,5,\n",
        "ds,y,note\n2020,999\n2021,1,000\n2022,5\n",
        "ds,y,note,\n2020,999,,\n2021,1,000,\n2022,5,,\n",
        "ds,y,price,note\n2020,999,2.5,\n2021,1,000,2.5\n2022,5,2.5,\n",
        "\nds,y,\n2020,1,000\n2021,2,500.5\n",
    ],
)
def test_a_number_that_spills_into_an_empty_column_is_refused(read, text):
    with pytest.raises(ValueError, match="Line 3: '1,000' may be one number: put it in quotes"):
        read(text)


@pytest.mark.parametrize("others", [["", "", ""], ["", "1", ""], ["100", "250", "100"]])
def test_another_column_of_numbers_is_no_spill(read, others):
    rows = [f"{2020 + n},{n + 1},{other}\n" for n, other in enumerate(others)]
    assert read("ds,y,other\n" + "".join(rows)).series["y"].tolist() == [1, 2, 3]


def test_rare_sales_are_daily_though_longer_gaps_are_commoner(read):
    dates = DAYS[[0, 8, 9, 17, 18, 26, 34]]
    assert list(read(dated(dates), absent="zero").series["y"].index) == list(DAYS)


def test_a_series_with_no_values_is_named(read, capsys):
    assert list(read(CLEAN + "none,2024-01-01,\nnone,2024-01-02,NA\n").series) == ["007", "7"]
    assert "Skipped 'none'" in capsys.readouterr().err


def test_a_no_break_space_is_a_space(read):
    assert list(read("unique_id,ds,y\na b,2024-01-01,1\na\xa0b,2024-01-02,2\n").series) == ["a b"]


@pytest.mark.parametrize(
    ("texts", "numbers"),
    [
        ("1,250.5|997", [1250.5, 997]),
        ("1.250.000|1.001", [1250000, 1001]),
        ("12,50,000|1'001", [1250000, 1001]),
        ("0,125|1,001", [0.125, 1.001]),
        ("1.085|.|1.09", [1.085, np.nan, 1.09]),
        ("\u22122|1e3|(1,250.5)|9-", [-2, 1000, -1250.5, -9]),
    ],
)
def test_numbers_with_one_reading_need_no_flag(read, texts, numbers):
    np.testing.assert_equal(read(valued(texts)).series["y"].tolist(), numbers)


@pytest.mark.parametrize(
    ("text", "point", "comma"),
    [
        (valued("997|999|1.001"), 1.001, 1001),
        (valued("997|999|1,001"), 1001, 1.001),
        *[(valued("3.272|3.272", separator), 3.272, 3272) for separator in ";,\t"],
    ],
    ids=["point", "comma", "semicolons", "commas", "tabs"],
)
def test_an_ambiguous_number_is_shown_both_ways_and_each_flag_gives_its_own(
    read, text, point, comma
):
    both = f"set --decimal point to read {point}, or --decimal comma to read {comma}$"
    with pytest.raises(ValueError, match=both):
        read(text)
    for decimal, last in ("point", point), ("comma", comma):
        assert read(text, decimal=decimal).series["y"].iloc[-1] == last


def test_an_ambiguous_date_is_shown_both_ways_and_each_flag_gives_its_own(read):
    text = dated(["01/01/2018", "02/01/2018", "03/01/2018"])
    both = (
        "Line 3: '02/01/2018' is ambiguous: set --date-format day-first to read 2 January 2018, "
        "or --date-format month-first to read 1 February 2018"
    )
    with pytest.raises(ValueError, match=both):
        read(text)
    for date_format in "day-first", "%d/%m/%Y":
        assert read(text, date_format).following[0] == "2018-01-04"
    for date_format in "month-first", "%m/%d/%Y":
        assert read(text, date_format).following[0] == "2018-04-01"
    assert read(dated(DAYS[:3]), "day-first").following[0] == "2024-01-04"  # The year is first.


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN + "7,2024-01-02,5\n", "Line 72: '7' has the date 2024-01-02 .* twice"),
        (CLEAN + "Total,,5\n", "Line 72: .* no date: remove rows of totals"),
        (CLEAN + "7,Total,5\n", "Line 72: The date 'Total' is unreadable"),
        (dated(["13/01/2024", "01/14/2024"]), "'01/14/2024' is unreadable, or unlike the others"),
        (dated(["Jan-24", "Feb-24"]), "'Jan-24' is unreadable.*--date-format"),
        (valued("1.5|2.5|2,5"), "'2,5' is no plain number, or unlike the others"),
        (CLEAN + "7,2024-02-05,inf\n", "Line 72: The value 'inf' is no plain number"),
        ("Title\n" + CLEAN + "7,2024-02-05,1,250.5\n", "Line 73: .* more cells .* quotes"),
        ('Title\nds,y,note\n2020,1,"two\nlines"\n\n2021,x,\n', "Line 6: The value 'x'"),
        ('Title\nds,y,note\n2020,1,\n2021,2,"open\n2022,3,\n', "Line 4: .* quotes in pairs"),
        (dated([*every("s", "2024-01-01", 5), "2025-01-01"]), "Line 7: .* 10 million steps"),
        ("ds,y\n2020,\n2021,\n", "'y' is empty: set --value"),
        (CLEAN + ",2024-02-05,1\n", "Line 72: .* no id"),
        (CLEAN + "7,2024-02-05 12:00,1\n", "Line 72: .* out of step"),
        (dated([*every("MS", "2024-01-01", 12), "2024-05-03"]), "2024-05-03 .* out of step"),
        (dated([*every("MS", "2024-01-01", 12), "2025-01-12"]), "2025-01-12 .* out of step"),
        ('Our own title\nday,sales\n2024,"1,250"\n', "'sales'.*column 'ds': set --time"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        ("", "needs a header"),
        ("ds,y\n", "no rows"),
        ("ds,y\n2024-01-01,1\n", "frequency is unknown"),
    ],
    ids=lambda value: value[-24:],
)
def test_an_unclear_file_gets_its_cause(read, text, cause):
    with pytest.raises(ValueError, match=cause):
        read(text)
