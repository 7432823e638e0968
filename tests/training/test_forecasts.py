"""Many series, horizons, targets and baselines."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from arrayattn.training import InputError, load
from arrayattn.training._tasks.forecast.season import usual_season
from tests.training.samples import SMALL_FLAGS, read_observations, same_weights, table, train, waves

LEARN = {"steps": 100, "learning_rate": 0.01, "layers": 1, "batch": 16, "length": 16}


def sine(rows):
    return np.arange(rows), 10 * np.sin(np.arange(rows) * np.pi / 6)


def shops(sizes=(60, 45, 5), scales=(1, 1000, 0.01)):
    """Random walks of unlike sizes, with their rows interleaved."""
    rng = np.random.default_rng(0)
    parts = [
        pd.DataFrame({"shop": name, "date": pd.date_range("2024-01-01", periods=size)}).assign(
            sales=scale * (100 + rng.normal(size=size).cumsum()), price=rng.random(size)
        )
        for name, size, scale in zip("abc", sizes, scales, strict=True)
    ]
    return pd.concat(parts).sort_values("date", kind="stable", ignore_index=True)


@pytest.fixture(scope="module")
def many():
    return train("forecast", shops(), id_column="shop", horizon=3, targets="sales")


@pytest.mark.parametrize("trained_horizon", [1, 5, 12])
def test_a_sine_is_forecast_twelve_steps_ahead(trained_horizon):
    model = train("forecast", sine(400), horizon=trained_horizon, **LEARN)
    metrics = model.evaluate(sine(100), horizon=12)
    assert metrics["test_mse"] < 0.05 * metrics["persistence_mse"]
    assert (metrics["season"], model.metrics["seasonal_mse"]) == (12, pytest.approx(0))
    times, values = sine(412)
    ahead = model.predict(sine(400), horizon=12)
    assert_array_equal(ahead.times, times[400:])
    assert np.mean((ahead.values[:, 0] - values[400:]) ** 2) < 0.05 * metrics["persistence_mse"]
    values[400:] = np.nan
    assert_allclose(model.predict((times, values)).values[-12:], ahead.values)


def test_looking_ahead_is_reading_ones_own_forecasts(finished):
    _, model = finished("forecast")
    times, values = waves(30)
    values[3:] = np.nan  # fewer rows than a window at first, and more at the end
    ahead = model.predict((times[:14], values[:14])).values[2:]
    for row in range(3, 14):
        values[row] = model.predict((times[: row + 1], values[: row + 1])).values[-1]
    assert_allclose(ahead, values[3:14], atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*no pattern")  # of a series' first row alone
@pytest.mark.parametrize("whole", [False, True], ids=["held out", "within one window"])
def test_errors_are_those_of_forecasts_made_without_the_future(many, whole):
    data, rows = shops((9, 7, 3)) if whole else shops(), []
    for _, shop in data.groupby("shop"):
        sales, start = shop.sales.to_numpy(), 1 if whole else round(0.8 * len(shop))
        scale = np.abs(np.diff(sales if whole else sales[:start])).mean()
        for known in range(start, len(shop)):
            ahead = many.predict(shop[:known]).values[:, 0]
            for step, truth in enumerate(sales[known : known + 3]):
                seasonal = sales[known + step - 7] if known + step >= 7 else sales[known - 1]
                rows.append([step, scale, *[ahead[step], sales[known - 1], seasonal] - truth])
    steps, scales, *found = np.array(rows).T
    metrics = many.evaluate(data) if whole else many.metrics
    assert (metrics["scored_values"], metrics["season"]) == (len(rows), 7)
    # In a longer series, scoring may read half a window where `predict` reads a whole one.
    for name, errors in [*zip(["test", "persistence", "seasonal"], found, strict=True)][
        not whole :
    ]:
        assert metrics[f"{name}_mse"] == pytest.approx(np.mean(errors**2), rel=1e-5)
        assert metrics[f"{name}_mase"] == pytest.approx(np.mean(abs(errors) / scales), rel=1e-5)
        third = metrics["by_step"]["3"][f"{name}_mae"]
        assert third == pytest.approx(abs(errors[steps == 2]).mean(), rel=1e-5)


def test_a_series_is_forecast_from_its_own_past_on_its_own_scale(many):
    data = shops()
    together = many.predict(data)
    assert (together.ids, together.targets) == (list("aaabbbccc"), ["sales"])
    assert together.times[-1] == np.datetime64("2024-01-08")
    alone = data[data.shop == "c"].assign(shop="new", sales=lambda x: 1e6 * x.sales + 7)
    assert_allclose(many.predict(alone).values, 1e6 * together.values[6:] + 7, rtol=1e-6)


def test_no_held_out_row_of_any_series_reaches_training(many):
    data = shops()
    late = (
        data.groupby("shop").cumcount()
        >= (0.8 * data.groupby("shop").sales.transform("size")).round()
    )
    data.loc[late, ["sales", "price"]] *= 50
    other = train("forecast", data, id_column="shop", horizon=3, targets="sales")
    assert same_weights(other, many)
    assert other.preparation == many.preparation


def test_a_target_is_learned_from_another_channel():
    cause = np.random.default_rng(0).normal(size=500)
    data = pd.DataFrame({"time": range(500), "effect": np.roll(cause, 1), "cause": cause})
    model = train("forecast", data, targets=["Effect"], **LEARN)
    assert list(model.metrics["channels"]) == ["effect"]
    assert model.metrics["test_mse"] < 0.1 * model.metrics["persistence_mse"]
    with pytest.warns(UserWarning, match="last known values of cause stand in"):
        model.predict(data, horizon=2)
    planned = data[:60].assign(effect=data.effect[:60].mask(data.time >= 55))
    assert np.mean((model.predict(planned).values[-5:, 0] - data.effect[55:60]) ** 2) < 0.2


@pytest.mark.parametrize(
    ("frequency", "season"),
    [("h", 24), ("min", 1440), ("bh", 8), ("B", 5), ("W", 52), ("MS", 12), ("QE", 4), ("YS", 1)],
)
def test_the_dates_give_the_season(frequency, season):
    data = pd.Series(np.arange(30.0), pd.date_range("2001-01-01", periods=30, freq=frequency))
    assert usual_season(read_observations(data), None) == season


def test_a_horizon_past_the_data_is_refused():
    with pytest.raises(InputError, match="20 rows to score in a series, fewer than the horizon"):
        train("forecast", sine(100), horizon=21)
    with pytest.raises(InputError, match=r"needs 91; .* --horizon"):
        train("forecast", sine(100), horizon=90)


def test_from_the_command_line(command):
    shops().rename(columns={"sales": "$x^$"}).to_csv("a.csv", index=False)
    line = f"train forecast --train a.csv --length 8 --horizon 2 --out r {SMALL_FLAGS}"
    assert "--id-column" in command(line, status=1)
    out = command(f"{line} --id-column shop --targets $x^$")
    for expected in (
        "time: date; id: shop; channels: $x^$, price; targets: $x^$",
        "3 (a, b, c), of 5 to 60 rows",
        "2024-01-01 to 2024-02-29, usually 1 day apart",
    ):
        assert expected in out
    Image.open("r/forecast.png").verify()
    rows = table(command("predict r --id-column shop a.csv --horizon 1"))
    assert [(row["shop"], row["time"]) for row in rows] == [
        ("a", "2024-03-01"),
        ("b", "2024-02-15"),
        ("c", "2024-01-06"),
    ]
    assert [float(x["$x^$"]) for x in rows] == list(load("r").predict(Path("a.csv")).values[::2, 0])
