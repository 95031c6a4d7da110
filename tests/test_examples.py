import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest

from examples import blowfly, g_and_k, influenza, ricker
from pymc_moments import summaries

# The outbreak model by brute-force rejection: (mean, sd, the last digit given).
REJECTION = {"beta": (1.83, 0.17, 0.01), "gamma": (0.489, 0.032, 0.001)}


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def assert_converged(idata):
    table = az.summary(idata, round_to="none")
    assert (table["r_hat"] < 1.01).all()
    assert (table["ess_bulk"] > 400).all()
    return table


def assert_matches_rejection(idata):
    table = assert_converged(idata)
    for name, (mean, sd, digit) in REJECTION.items():
        row = table.loc[name]
        assert row["mean"] == pytest.approx(mean, abs=4 * row["mcse_mean"] + digit / 2)
        assert row["sd"] == pytest.approx(sd, abs=4 * row["mcse_sd"] + digit / 2)


def assert_covers(idata, truth):
    for name, value in truth.items():
        lower, upper = np.quantile(idata.posterior[name], [0.005, 0.995])
        assert lower <= value <= upper, name


def assert_is_picture(path):
    assert plt.imread(path).std() > 0


def test_influenza_reproduces_rejection_and_saves_its_plots(tmp_path, capsys):
    idata = influenza.main(tmp_path)

    assert_matches_rejection(idata)
    posterior = idata.posterior
    np.testing.assert_allclose(posterior["R0"], posterior["beta"] / posterior["gamma"])
    assert "R0" in capsys.readouterr().out
    assert idata.posterior_predictive["day"].to_numpy().tolist() == list(range(1, 15))
    assert_is_picture(tmp_path / "influenza_posterior.png")
    assert_is_picture(tmp_path / "influenza_predictive.png")


def test_g_and_k_sharpens_from_rejection_to_adjusted_smc(tmp_path):
    fits = g_and_k.main(tmp_path)
    widths = [float(fit.posterior["location"].std()) for fit in fits.values()]
    assert min(widths[:2]) > widths[2] > widths[3]
    assert_covers(fits["SMC, adjusted"], g_and_k.TRUTH)
    assert_is_picture(tmp_path / "g_and_k.png")


def test_without_infection_the_first_case_recovers_at_rate_gamma():
    size = 4000
    in_bed = influenza.outbreak(np.random.default_rng(0), np.zeros(size), np.full(size, 0.3))
    expected = np.exp(-0.3 * influenza.DAYS)
    error = np.sqrt(expected * (1 - expected) / size)
    assert (np.abs(in_bed.mean(axis=0) - expected) < 4 * error).all()


def test_a_noiseless_ricker_population_settles_at_log_r():
    size = 200
    params = (np.full(size, value) for value in (1.5, 0.0, 10.0, 30))
    counts = ricker.ricker(np.random.default_rng(0), *params)
    assert counts.shape == (size, 30)
    assert counts.mean() == pytest.approx(15, abs=4 * np.sqrt(15 / counts.size))


def test_the_ricker_model_takes_counts_of_any_length():
    model = ricker.build_model(ricker.simulate_counts(generations=80))
    assert pm.draw(model["counts"], random_seed=0).shape == (80,)


def simulate_blowflies(days, **changes):
    params = blowfly.TRUTH | changes
    return blowfly.blowflies(np.random.default_rng(0), *params.values(), days)


def test_quiet_blowflies_settle_where_births_balance_deaths():
    adults = simulate_blowflies(np.arange(500), P=0.5, sigma_p=1e-6, sigma_d=1e-6)
    assert adults[-1] == pytest.approx(400 * np.log(0.5 / (1 - np.exp(-0.16))), rel=1e-4)


def test_blowflies_live_through_the_days_that_were_not_counted():
    counted = np.array([0, 2, 3, 9])
    every_day = simulate_blowflies(np.arange(10))
    np.testing.assert_array_equal(simulate_blowflies(40 + counted), every_day[counted])


COUNTS = pd.Series(np.arange(40) * 97 % 41 * 100.0, np.arange(1, 41))


def lines(row="{day},{count:.0f}", header="day,pop", end="\n"):
    rows = [row.format(day=day, count=count) for day, count in COUNTS.items()]
    return end.join([header, *rows]) + end


def read(tmp_path, text, **columns):
    path = tmp_path / "counts.csv"
    path.write_bytes(text.encode())
    return blowfly.read_counts(path, **columns)


READABLE = {
    "plain": lines(),
    "Excel": "\ufeff" + lines(end="\r\n"),
    "semicolons and decimal commas": lines("{day};{count:.0f},0", "Day;Adults"),
    "tabs": lines("{day}\t{count}", "t\tn"),
    "no header": lines(header="").lstrip(),
    "counts first": lines("{count},{day}", "pop,day"),
    "counts alone": lines("{count}", "pop"),
    "counts alone, with no header": lines("{count}", "").lstrip(),
    "title and empty rows": "Cage 3 in 1954, adults\n\n" + lines(end="\n,\n"),
    "row labels from R": lines('"{day}",{day},{count}', '"","day","pop"'),
}


@pytest.mark.parametrize("form", READABLE)
def test_counts_are_read_as_people_save_them(tmp_path, form):
    pd.testing.assert_series_equal(read(tmp_path, READABLE[form]), COUNTS)


def test_columns_can_be_named(tmp_path):
    text = lines("7,{count},{day}", "eggs,adults,age")
    pd.testing.assert_series_equal(read(tmp_path, text, day="age", count="adults"), COUNTS)


@pytest.mark.parametrize("gap", ["", "NA"])
def test_a_missing_count_drops_its_day(tmp_path, gap):
    text = lines().replace("\n2,1500\n", f"\n2,{gap}\n")
    pd.testing.assert_series_equal(read(tmp_path, text), COUNTS.drop(2))


UNREADABLE = {
    "'1,500' .* may hold thousands": lines('{day},"{count:,.0f}"'),
    "remove any thousands separators": lines("{day},{count:,.0f}"),
    "Line 42: '-999' in column 'pop'": lines() + "41,-999\n",
    "Line 42: 'Total' in column 'day'": lines() + "Total,80000\n",
    "Line 42: .* not after the day before": lines() + "40,5\n",
    "not a whole day": lines() + "40.5,5\n",
    "gap of over 30 days": lines() + "1000000000,5\n",
    "--day and --count": lines(header="week,pop"),
    r"columns \['day', 'pop', 'eggs'\]": lines("{day},,{count}", "day,pop,eggs"),
    "follows an empty line": lines("{count}", "pop") + "\n5\n",
    "Line 2 is neither": lines("{count}", "pop\nabout 300"),
    "need 30 counts, got 1": "day,pop\n1,5\n",
    "no numbers": "",
}


@pytest.mark.parametrize("cause", UNREADABLE)
def test_a_doubtful_file_is_refused_with_the_cause(tmp_path, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, UNREADABLE[cause])


def test_nicholsons_counts_keep_their_missing_day(shared_data):
    counts = blowfly.read_counts(shared_data / "blowfly" / "bf1.csv")
    days = blowfly.build_model(counts).coords["day"]
    assert set(range(40, 316)) - set(days) == {109}
    assert counts[[40, 110, 315]].tolist() == [3721, 4800, 536]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [2, 3, 4])
def test_influenza_converges_with_defaults(seed):
    assert_matches_rejection(pm.sample(model=influenza.build_model(), random_seed=seed, quiet=True))


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_ricker_converges_with_defaults_and_finds_the_truth(tmp_path, seed):
    idata = ricker.main(tmp_path, seed)
    assert_converged(idata)
    assert_covers(idata, ricker.TRUTH)
    assert_is_picture(tmp_path / "ricker.png")


@pytest.mark.slow
def test_blowfly_finds_the_truth(tmp_path):
    assert_covers(blowfly.main(output=tmp_path), blowfly.TRUTH)
    assert_is_picture(tmp_path / "blowfly_predictive.png")


@pytest.mark.slow
def test_blowfly_predicts_the_statistics_of_nicholsons_counts(tmp_path, shared_data):
    counts = blowfly.read_counts(shared_data / "blowfly" / "bf1.csv")
    idata = blowfly.main(counts, tmp_path)

    assert (az.summary(idata, round_to="none")["r_hat"] < 1.05).all()
    summary = summaries.blowfly(counts)
    predicted = summary(az.extract(idata, "posterior_predictive").to_numpy().T)
    gaps = (summary.of(counts) - predicted.mean(axis=0)) / predicted.std(axis=0)
    assert gaps.abs().max() < 3
