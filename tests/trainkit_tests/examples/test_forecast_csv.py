import csv
import functools
import re
import sys

import numpy as np
import pytest

pd = pytest.importorskip("pandas")
pytest.importorskip("matplotlib.figure")  # An old one warns as it is imported.
imread = pytest.importorskip("matplotlib.image").imread

import forecast_csv  # noqa: E402

DAYS = pd.date_range("2024-01-01", periods=35)
CLEAN = "unique_id,ds,y\n" + "".join(
    f"{name},{day:%Y-%m-%d},{level + day.day_of_week / 2}\n"
    for name, level in [("007", 10), ("7", 20)]
    for day in DAYS
)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run the program with seasonal naive for a model, which shows just what was read."""

    def repeat_the_season(histories, horizon, season, device):
        run.devices.append(str(device))
        return np.stack([forecast_csv.seasonal_naive(histories, horizon, season)] * 3, 2)

    def run(text, *flags):
        (tmp_path / "in.csv").write_bytes(text.encode() if isinstance(text, str) else text)
        monkeypatch.setattr(sys, "argv", ["forecast_csv.py", "in.csv", "--horizon", "2", *flags])
        forecast_csv.main()
        return rows_of(tmp_path / "out/forecast.csv")

    run.devices = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(forecast_csv, "quantiles_of", repeat_the_season)
    monkeypatch.setattr(forecast_csv, "draw", lambda *_: None)
    return run


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file, quoting=csv.QUOTE_NONNUMERIC))[1:]


def test_a_file_becomes_a_dated_table_a_score_and_a_picture(tmp_path, monkeypatch, capsys):
    rng, days = np.random.default_rng(0), pd.date_range("2024-01-01", periods=140)
    weekly = 100 + 10 * days.day_of_week + rng.normal(0, 1, len(days))
    columns = {r"$\nope$": weekly, "=1+1": rng.poisson(0.2, len(days)), "empty": np.nan}
    table = pd.DataFrame({"ds": days, **columns}).melt("ds", var_name="unique_id", value_name="y")
    table.sample(frac=0.95, random_state=0).to_csv(tmp_path / "in.csv", index=False)
    brief = functools.partial(forecast_csv.quantiles_of, epochs=3, progress=None)
    monkeypatch.setattr(forecast_csv, "quantiles_of", brief)
    monkeypatch.setattr(sys, "argv", ["forecast_csv.py", "in.csv", "--horizon", "7"])
    monkeypatch.chdir(tmp_path)
    forecast_csv.main()

    printed = capsys.readouterr().out
    assert "2 series, with a season of 7 steps" in printed
    assert re.search(r"MASE \d\.\d+, seasonal naive \d\.\d+", printed)
    result = pd.read_csv(tmp_path / "out/forecast.csv", parse_dates=["ds"])
    assert list(result) == ["unique_id", "ds", "q10", "q50", "q90"]
    assert list(result.unique_id) == [r"$\nope$"] * 7 + ["'=1+1"] * 7
    assert list(result.ds[:7]) == list(pd.date_range("2024-05-20", periods=7))
    np.testing.assert_allclose(result.q50[:7], 100 + 10 * np.arange(7), atol=3)
    assert result.q10.min() == 0
    assert (tmp_path / "out/forecast.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def backtest(monkeypatch):
    """Backtest a model that says `quantiles` at every step, and note the lengths that it saw."""

    def backtest(series, horizon, quantiles):
        def constant(histories, horizon, season):
            lengths.append(list(map(len, histories)))
            return np.tile(quantiles, (len(histories), horizon, 1))

        lengths = []
        monkeypatch.setattr(forecast_csv, "quantiles_of", constant)
        return forecast_csv.backtest(list(map(np.array, series)), horizon, 1), lengths

    return backtest


def test_the_backtest_scores_what_follows_each_origin(backtest):
    series = [[0, 2, 0, 2, 0, 2, 4, 6, 8, 10, np.nan, 6], [5.0] * 12]
    text, lengths = backtest(series, 2, [5, 8, 10])
    assert lengths == [[10], [8], [6]]
    assert text == (  # The unit is 2. We miss by 2, 1 and 3, and naive by 4, 3 and 3.
        "Backtest on 1 series from 3 origins: MASE 1.000, seasonal naive 1.667. "
        "The 80% interval held 80% of 5 true values."
    )


@pytest.mark.parametrize(("median", "naive_wins"), [(8, False), (20, True)])
def test_the_backtest_says_when_seasonal_naive_wins(backtest, median, naive_wins):
    text, _ = backtest([np.arange(12.0)], 2, [0, median, 30])
    assert ("Seasonal naive wins" in text) == naive_wins


@pytest.mark.parametrize(
    ("length", "seen", "start"),
    [
        (48, [36, 30, 24], "Backtest on 1 series from 3 origins:"),
        (14, [2], "Backtest on 1 series from 1 origin:"),
        (12, [], "No backtest"),
    ],
)
def test_a_short_series_gets_closer_and_then_fewer_origins(backtest, length, seen, start):
    text, lengths = backtest([np.arange(float(length))], 12, [0, 1, 2])
    assert lengths == [[one] for one in seen]
    assert text.startswith(start)


def test_the_flags_reach_the_reader_and_its_calendar_dates_the_forecast(run, capsys):
    sold = DAYS[DAYS.day_of_week.isin([0, 3])].delete(-2)
    text = "Shop,When,Sales\n" + "".join(f"007,{day:%d.%m.%y},1.250\n" for day in sold)
    flags = "--id shop --time when --value sales --date-format %d.%m.%y --decimal comma"
    rows = run(text, *flags.split(), "--absent-as-zero")
    assert [row[:3] for row in rows] == [["007", "2024-02-05", 0], ["007", "2024-02-08", 1250]]
    assert capsys.readouterr().out.startswith("Read 1 series, with a season of 2 steps: 2024-01-01")


def test_a_few_absent_rows_are_gaps_and_many_need_a_flag(run, capsys):
    rows = CLEAN.splitlines(keepends=True)
    run(CLEAN)
    assert "--absent-as-zero" not in capsys.readouterr().out
    run("".join(rows[:5] + rows[6:]))
    assert "If they are 0, set --absent-as-zero" in capsys.readouterr().out
    sparse = "".join(rows[:5] + rows[25:])
    with pytest.raises(SystemExit, match="--absent-as-gap"):
        run(sparse)
    assert run(sparse, "--absent-as-gap")[0][:3] == ["007", "2024-02-05", 10]
    assert "gaps: 20" in capsys.readouterr().out


@pytest.mark.parametrize(("flags", "device"), [([], "cpu"), (["--device", "meta"], "meta")])
def test_the_backtests_and_the_forecast_train_on_the_device(run, flags, device):
    run(CLEAN.replace("007,2024-01-02,10.5", "007,2024-01-02,12"), *flags)
    assert run.devices == [device] * 4


def every(seconds):
    times = pd.date_range("2024-01-01", periods=9, freq=f"{seconds}s")
    return "ds,y\n" + "".join(f"{time},1\n" for time in times)


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        (CLEAN + "7,Total,5\n", [], "in.csv: Line 72: The date 'Total'"),
        (CLEAN, ["--horizon", "3001"], "--horizon must be from 1 to 3,000, got 3001"),
        (every(20), [], "A day may have 3,000 steps, not 4,320"),
        (CLEAN, ["--device", "gpu"], "--device: device must be None, 'auto' or a torch device"),
    ],
    ids=["a total", "horizon", "season", "device"],
)
def test_a_refusal_names_its_cause_and_nothing_is_written(
    run, tmp_path, capsys, text, flags, cause
):
    with pytest.raises(SystemExit) as caught:
        run(text, *flags)
    assert cause in f"{caught.value} {capsys.readouterr().err}"
    assert not (tmp_path / "out").exists()


def test_a_horizon_and_a_season_within_the_limit_are_forecast(run):
    assert len(run(every(30), "--horizon", "3000")) == 3000


@pytest.mark.parametrize("horizon", [1, 2])
def test_the_plot_shows_the_interval(horizon, tmp_path):
    def picture(low, high):
        ahead = pd.DataFrame({"q10": low, "q50": 17, "q90": high}, DAYS[-horizon:])
        history = pd.Series(range(35 - horizon), DAYS[:-horizon])
        forecast_csv.draw(tmp_path / "plot.png", {"a": history}, {"a": ahead})
        return imread(tmp_path / "plot.png")

    changed_rows = (picture(5, 30) != picture(17, 17)).any(axis=(1, 2))
    assert changed_rows.mean() > 0.4
