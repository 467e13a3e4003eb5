import csv
import re
import sys

import numpy as np
import pytest

pd = pytest.importorskip("pandas")
pytest.importorskip("matplotlib.figure")  # An old one warns as it is imported.

import forecast_csv  # noqa: E402

from .. import ROOT, run_python  # noqa: E402

DAYS = pd.date_range("2024-01-01", periods=35)
CLEAN = "unique_id,ds,y\n" + "".join(
    f"{name},{day:%Y-%m-%d},{level + day.day_of_week / 2}\n"
    for name, level in [("007", 10), ("7", 20)]
    for day in DAYS
)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run the program with seasonal naive for a model, which shows just what was read."""

    def repeat_the_season(histories, horizon, season):
        return np.stack([forecast_csv.seasonal_naive(histories, horizon, season)] * 3, 2)

    def run(text, *flags):
        (tmp_path / "in.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        monkeypatch.setattr(sys, "argv", ["forecast_csv.py", "in.csv", "--horizon", "2", *flags])
        forecast_csv.main()
        return rows_of(tmp_path / "out/forecast.csv")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(forecast_csv, "quantiles_of", repeat_the_season)
    monkeypatch.setattr(forecast_csv, "draw", lambda *_: None)
    return run


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file, quoting=csv.QUOTE_NONNUMERIC))[1:]


def respelled(spelling):
    return re.sub(r"(\d{4})-(\d\d)-(\d\d)", spelling, CLEAN)


def test_a_file_becomes_a_dated_table_a_score_and_a_picture(tmp_path):
    rng, days = np.random.default_rng(0), pd.date_range("2024-01-01", periods=140)
    weekly = 100 + 10 * days.day_of_week + rng.normal(0, 1, len(days))
    columns = {r"$\nope$": weekly, "=1+1": rng.poisson(0.2, len(days)), "empty": np.nan}
    table = pd.DataFrame({"ds": days, **columns}).melt("ds", var_name="unique_id", value_name="y")
    table.sample(frac=0.95, random_state=0).to_csv(tmp_path / "in.csv", index=False)
    printed = run_python(ROOT / "examples/forecast_csv.py", "in.csv", "--horizon", 7, cwd=tmp_path)

    assert "2 series, with a season of 7 steps" in printed
    assert re.search(r"MASE \d\.\d+, seasonal naive \d\.\d+", printed)
    result = pd.read_csv(tmp_path / "out/forecast.csv", parse_dates=["ds"])
    assert list(result) == ["unique_id", "ds", "q10", "q50", "q90"]
    assert list(result.unique_id) == [r"$\nope$"] * 7 + ["'=1+1"] * 7
    assert list(result.ds[:7]) == list(pd.date_range("2024-05-20", periods=7))
    np.testing.assert_allclose(result.q50[:7], 100 + 10 * np.arange(7), atol=3)
    assert result.q10.min() == 0
    assert (tmp_path / "out/forecast.png").read_bytes().startswith(b"\x89PNG")


SAME = {
    "clean": CLEAN,
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "capitals and spaces": CLEAN.upper().replace(",", ", "),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,\n\n"),
    "reversed": "\n".join(["unique_id,ds,y", *CLEAN.split()[:0:-1]]),
    "day first": respelled(r"\3/\2/\1"),
    "month first": respelled(r"\2/\3/\1"),
    "slashes": respelled(r"\1/\2/\3"),
}


@pytest.mark.parametrize("way", SAME)
def test_each_way_of_saving_gives_the_same_table(run, way):
    assert [row[:3] for row in run(SAME[way])] == [
        ["007", "2024-02-05", 10],
        ["007", "2024-02-06", 10.5],
        ["7", "2024-02-05", 20],
        ["7", "2024-02-06", 20.5],
    ]


@pytest.mark.parametrize(
    ("dates", "season", "following"),
    [
        (pd.date_range("2020-01-01", periods=30, freq="MS"), 12, "2022-07-01"),
        (pd.date_range("2020-01-31", periods=25, freq=pd.offsets.MonthEnd()), 12, "2022-02-28"),
        (pd.date_range("2020-01-01", periods=9, freq="QS"), 4, "2022-04-01"),
        (pd.date_range("2020-01-01", periods=9, freq="YS"), 1, "2029-01-01"),
        (pd.date_range("2024-01-07", periods=9, freq="W"), 52, "2024-03-10"),
        (pd.date_range("2024-01-01", periods=20, freq="B"), 5, "2024-01-29"),
        (pd.date_range("2024-01-01", periods=50, freq="60min"), 24, "2024-01-03 02:00:00"),
    ],
)
def test_the_dates_give_the_step_and_the_season(run, capsys, dates, season, following):
    text = "When,Sales\n" + "".join(f"{date},{date.day}\n" for date in dates.delete(3))
    assert run(text, "--time", "when", "--value", "Sales")[0][:2] == ["Sales", following]
    assert f"season of {season} steps" in capsys.readouterr().out


def test_an_absent_date_is_a_gap_and_an_empty_series_is_named(run, capsys):
    text = CLEAN.replace("007,2024-01-30,10.5\n", "") + "none,2024-01-01,\nnone,2024-01-02,NA\n"
    assert run(text) == run(CLEAN)
    assert "Skipped 'none'" in capsys.readouterr().err


def test_a_no_break_space_is_a_space_and_a_minus_sign_a_minus(run):
    text = "unique_id,ds,y\na b,2024-01-01,-1\na\xa0b,2024-01-02,\u22122\n"
    assert [(row[0], row[2]) for row in run(text)] == [("a b", -2)] * 2


def test_a_date_format_ends_the_ambiguity(run):
    text = "ds,y\n01/04/2024,1\n02/04/2024,2\n03/04/2024,3\n"
    assert run(text, "--date-format", "%d/%m/%Y")[1][1] == "2024-04-05"
    assert run(text, "--date-format", "%m/%d/%Y")[1][1] == "2024-05-04"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("ds,y\n03/04/2024,1\n04/04/2024,2\n", "'03/04/2024' is ambiguous: set --date-format"),
        (CLEAN + "7,2024-01-02,5\n", "'7' has the date 2024-01-02 .* twice"),
        (CLEAN + "Total,,5\n", "no date: remove rows of totals"),
        (CLEAN + "7,Total,5\n", "'Total' is unreadable"),
        (CLEAN + '7,2024-02-05,"1,234"\n', "'1,234' is no plain number"),
        (CLEAN + "7,2024-02-05,inf\n", "'inf' is no plain number"),
        (CLEAN + ",2024-02-05,1\n", "has no id"),
        (CLEAN + "7,2024-02-05 12:00,1\n", "out of step"),
        ("Sales in 2024\n" + CLEAN, "title above the header"),
        ("Sales,,\n" + CLEAN, "title above the header"),
        (CLEAN.replace("ds,y", "ds,sales"), "needs one column 'y': set --value"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        ("ds,y\n2024-01-01,1\n", "frequency is unknown"),
        ("ds,y\n2024-01-01,\n2024-01-02,\n", "'y' is empty"),
    ],
    ids=lambda value: value[-24:],
)
def test_an_unclear_file_gets_its_cause_and_nothing_is_written(run, tmp_path, text, cause):
    with pytest.raises(SystemExit, match=cause):
        run(text)
    assert not (tmp_path / "out").exists()
