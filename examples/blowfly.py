"""Why do Nicholson's blowflies cycle? A delay model, fitted by synthetic likelihood.

Adults lay fewer eggs when crowded, and the eggs take `tau` days to become adults (Wood, 2010,
Nature 466). The model has no demographic noise, as in the R package synlik.

Run ``python examples/blowfly.py counts.csv``, or give no file to fit a simulated series. The file
has a column of days and one of counts, or one column of daily counts. Days may be missing.
"""

import argparse
import io
import re
import sys
from pathlib import Path

import arviz as az
import matplotlib.pyplot as plt
import numba
import numpy as np
import pandas as pd
import pymc as pm

import pymc_moments as pmm

TRUTH = {"delta": 0.16, "P": 6.5, "N0": 400.0, "sigma_p": 0.3, "tau": 14, "sigma_d": 0.3}
BURN_IN = 100
DAY_NAMES = ("day", "days", "t", "time")
FEWEST_COUNTS, LONGEST_GAP = 30, 30


@numba.njit  # a loop over days is slow in Python, so compile it
def blowflies(rng, delta, P, N0, sigma_p, tau, sigma_d, days):
    """Simulate the number of adults day by day, and return it on the days that were counted."""
    adults = np.full(tau + BURN_IN + days[-1] - days[0] + 1, 180.0)
    for t in range(tau, len(adults)):
        parents = adults[t - tau]
        recruits = P * parents * np.exp(-parents / N0) * rng.gamma(sigma_p**-2, sigma_p**2)
        survival = np.exp(-delta * rng.gamma(sigma_d**-2, sigma_d**2))
        adults[t] = recruits + survival * adults[t - 1]
    return adults[tau + BURN_IN + days - days[0]]


def simulate_counts(random_seed=0):
    days = np.arange(1, 201)
    return pd.Series(blowflies(np.random.default_rng(random_seed), *TRUTH.values(), days), days)


def build_model(counts=None):
    """Build the model of a pandas Series of counts indexed by day, by default a simulated one."""
    counts = simulate_counts() if counts is None else pd.Series(counts)
    days = counts.index.to_numpy()
    with pm.Model(coords={"day": days}) as model:
        delta = pm.LogNormal("delta", np.log(0.2), 0.5)  # deaths per adult and day
        P = pm.LogNormal("P", np.log(6), 0.7)  # eggs per uncrowded adult and day
        N0 = pm.LogNormal("N0", np.log(500), 1)  # the size that lays most
        sigma_p = pm.LogNormal("sigma_p", np.log(0.5), 0.7)  # noise in births
        tau = pm.DiscreteUniform("tau", 8, 22)  # days from egg to adult
        sigma_d = pm.LogNormal("sigma_d", np.log(0.5), 0.7)  # noise in deaths
        params = delta, P, N0, sigma_p, tau, sigma_d
        pmm.SyntheticLikelihood(
            "adults",
            blowflies,
            *params,
            days,
            summary=pmm.summaries.blowfly(counts),  # Wood's 23 statistics
            observed=counts,
            dims="day",
        )
    return model


def plot_fit(idata):
    """Draw the data above three predicted series. The cycles should match, but not their phase."""
    figure, axes = plt.subplots(4, sharex=True, sharey=True, figsize=(9, 6), layout="constrained")
    observed = idata.observed_data["adults"]
    predicted = az.extract(idata, "posterior_predictive", num_samples=3, random_seed=0)
    axes[0].plot(observed["day"], observed, color="black")
    axes[0].set(ylabel="observed")
    for ax, series in zip(axes[1:], predicted.T, strict=True):
        ax.plot(observed["day"], series)
        ax.set(ylabel="predicted")
    axes[0].set(title="Adult blowflies")
    axes[-1].set(xlabel="day")
    return figure


def main(counts=None, output=Path("output"), random_seed=1, draws=400, tune=100):
    if counts is not None:
        print(f"Fitting {len(counts)} counts from days {counts.index[0]} to {counts.index[-1]}.")
    with build_model(counts):
        idata = pm.sample(draws, tune=tune, random_seed=random_seed)  # each draw is costly here
        pm.sample_posterior_predictive(idata, extend_inferencedata=True, random_seed=random_seed)

    table = az.summary(idata, round_to=3)
    print((table.assign(truth=pd.Series(TRUTH)) if counts is None else table).to_string())
    # tau takes one or two values, of which ArviZ cannot draw a density.
    for tau, share in idata.posterior["tau"].to_series().value_counts(normalize=True).items():
        print(f"The delay is {tau} days with probability {share:.3f}.")
    output.mkdir(parents=True, exist_ok=True)
    traces = az.plot_trace_dist(idata, var_names="~tau", figure_kwargs={"layout": "constrained"})
    traces.savefig(output / "blowfly_posterior.png")
    plot_fit(idata).savefig(output / "blowfly_predictive.png")
    print(f"The plots are in {output}/.")
    return idata


def read_counts(path, day=None, count=None):
    """Read a CSV file into a Series of counts by day. `day` and `count` pick columns by name."""
    table = read_table(path)
    day = day or next((name for name in table if name.lower() in DAY_NAMES), None)
    others = [name for name in table if name != day]
    count = count or (others[0] if len(others) == 1 else None)
    if count not in table or (day not in table and (day or table.shape[1] > 1)):
        raise ValueError(
            f"Cannot tell the days and the counts among the columns {list(table)}. "
            "Name them with --day and --count."
        )
    lines = table.index.to_series()
    if day is None:
        refuse(table[count], lines.diff() > 1, "follows an empty line. Add a column of days")
    counts = as_numbers(table[count].dropna())
    days = as_numbers(table[day].loc[counts.index].fillna("")) if day else lines - lines.iloc[0] + 1
    refuse(days, days % 1 != 0, "is not a whole day. Give at most one count a day")
    refuse(days, days.diff() <= 0, "is not after the day before it. Sort, and drop repeats")
    refuse(days, days.diff() > LONGEST_GAP, f"ends a gap of over {LONGEST_GAP} days. Split there")
    if len(counts) < FEWEST_COUNTS:
        raise ValueError(f"The statistics need {FEWEST_COUNTS} counts, got {len(counts)}.")
    return pd.Series(counts.to_numpy(), days.loc[counts.index].to_numpy(int))


def read_table(path):
    """Return the cells below the header as text, indexed by line number."""
    text = Path(path).read_text(encoding="utf-8-sig")
    lines = text.splitlines() or [""]
    # A comma comes last, because it may be a decimal mark.
    separator = next((mark for mark in ";\t|" if text.count(mark) > len(lines) / 2), ",")
    width = max(line.count(separator) for line in lines) + 1
    layout = {"sep": separator, "names": range(width), "skip_blank_lines": False}
    cells = pd.read_csv(io.StringIO(text), dtype=str, skipinitialspace=True, **layout)
    cells = cells.apply(lambda column: column.str.strip()).replace("", np.nan)
    cells.index += 1
    number = r"(?i)[-+.]?(\d|inf$)"
    has_number = cells.apply(lambda column: column.str.match(number, na=False)).any(axis=1)
    if not has_number.any():
        raise ValueError("The file holds no numbers. Save the counts as CSV.")
    first = has_number.idxmax()
    above = cells.loc[: first - 1].dropna(how="all").tail(1)  # any higher lines are titles
    table = pd.concat([above, cells.loc[first:]]).dropna(how="all").dropna(how="all", axis=1)
    if above.empty and table.shape[1] <= 2:
        return table.set_axis(["day", "count"][-table.shape[1] :], axis=1)
    if above.empty or (table.shape[1] == 1 and re.search(r"\d", str(table.iloc[0, 0]))):
        line = table.index[0]
        raise ValueError(f"Line {line} is neither counts nor a header such as 'day,count'.")
    header, table = table.iloc[0], table.iloc[1:]
    if table.columns[0] == 0 and table.shape[1] > 1 and pd.isna(header[0]):
        table, header = table.iloc[:, 1:], header.iloc[1:]  # row labels, from R or pandas
    if header.isna().any() or header.duplicated().any():
        raise ValueError(
            f"The header on line {header.name} does not give each column a name of its own: "
            f"{header.fillna('').tolist()}. Name them, and remove any thousands separators."
        )
    return table.set_axis(header, axis=1)


def as_numbers(cells):
    """Convert a column of text. A decimal comma is fine, unless it may separate thousands."""
    marked = cells.str.contains("[.,]", na=False)
    if cells[marked].str.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}").all():
        refuse(cells, marked, "may hold thousands or decimals. Remove the separators")
    numbers = pd.to_numeric(cells.str.replace(",", "."), errors="coerce").astype(float)
    refuse(cells, ~numbers.between(0, np.inf, "left"), "is not a number of at least 0. Correct it")
    return numbers


def refuse(column, bad, problem):
    if bad.any():
        line = bad.idxmax()
        raise ValueError(f"Line {line}: '{column[line]}' in column {column.name!r} {problem}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="a CSV file of counts")
    parser.add_argument("--day", help="the name of the column of days")
    parser.add_argument("--count", help="the name of the column of counts")
    arguments = parser.parse_args()
    try:
        counts = read_counts(**vars(arguments)) if arguments.path else None
    except UnicodeError:
        sys.exit(f"{arguments.path} is not UTF-8 text. Save it as 'CSV UTF-8'.")
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot read {arguments.path}. {error}")
    main(counts)
