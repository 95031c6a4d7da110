"""The plot of each check, drawn from its data alone. The worst cases get the room."""

from typing import Any

import numpy as np
import xarray as xr
from scipy import special

from pymc_moments.drawing import (
    FLAGGED,
    MOST_PANELS,
    MOST_ROWS,
    MUTED,
    USUAL,
    height_for,
    label_rows,
    largest,
    legend,
    panels,
    plain,
)

MOST_HISTOGRAMS = 8
SCORE_RANGE = 7.0


def misfit(data: xr.Dataset) -> Any:
    """Draw the predictive distributions of a few statistics, or the scores of many."""
    if data.sizes["statistic"] <= MOST_HISTOGRAMS:
        return _histograms(data)
    size = np.maximum(abs(data["z"].values), abs(data["z_given_rest"].values)).max(axis=0)
    data = data.isel(statistic=largest(size, MOST_ROWS))
    shown = [(source, "") for source in data["source"].values] + [("posterior", "_given_rest")]
    collection, axes = panels(len(shown), 3.2, height_for(data.sizes["statistic"]), sharey=True)
    for axis, (source, kind) in zip(axes, shown, strict=True):
        part = data.sel(source=source)
        z, limit = part[f"z{kind}"].values, float(part[f"limit{kind}"])
        _scores(axis, z, limit, part["flagged"].values & (np.abs(z) > limit), part["statistic"])
        title = "given the others" if kind else f"{source}, p = {float(part['p_value']):.2g}"
        axis.set(title=title, xlabel="observed, as a z score")
    return collection


def _histograms(data: xr.Dataset) -> Any:
    collection, axes = panels(data.sizes["statistic"], max(3, 6 / data.sizes["statistic"]), 2.8)
    flagged = data["flagged"].sel(source="posterior")
    flagged = flagged if flagged.any() else data["flagged"].any("source")
    for index, axis in enumerate(axes):
        part = data.isel(statistic=index)
        observed, fitted = float(part["observed"]), part["simulated"].sel(source="posterior")
        low, high = np.nanquantile(fitted, [0.01, 0.99])
        low, high = min(low, observed), max(high, observed)
        margin = (high - low) / 3 or abs(low) / 10 or 1.0
        edges = np.linspace(low - margin, high + margin, 41)
        if (fitted.fillna(0) % 1 == 0).all():  # bins of counts must each hold as many values
            edges = np.arange(np.floor(edges[0]) - 0.5, edges[-1] + 1, np.ceil(edges[1] - edges[0]))
        for source, values in zip(part["source"].values, part["simulated"].values, strict=True):
            style = {"color": USUAL, "alpha": 0.7} if source == "posterior" else {"color": MUTED}
            counts, _ = np.histogram(values[np.isfinite(values)], edges)
            axis.stairs(counts, edges, fill=True, label=f"{source} predictive", **style)
        axis.axvline(observed, color="black", label="observed")
        axis.set_title(plain(part["statistic"].item()), color=_title_colour(flagged[index]))
        axis.set_yticks([])
        axis.locator_params(axis="x", nbins=4)
    legend(axes[0])
    return collection


def _title_colour(flagged: Any) -> str:
    return FLAGGED if flagged else "black"


def _scores(axis: Any, z: np.ndarray, limit: float, flagged: np.ndarray, labels: Any) -> None:
    """Draw z scores in the band that should hold them all. Arrows point to those far outside."""
    axis.axvspan(-limit, limit, color=MUTED, alpha=0.25, linewidth=0)
    axis.axvline(0, color=MUTED, linewidth=1)
    reach = max(SCORE_RANGE, limit + 1)
    for marker, rows in {"o": np.abs(z) <= reach, "<": z < -reach, ">": z > reach}.items():
        colours = np.where(flagged[rows], FLAGGED, USUAL).tolist()
        places = np.clip(z[rows], -reach, reach), np.flatnonzero(rows)
        axis.scatter(*places, c=colours or None, marker=marker, zorder=3)
    axis.set_xlim(-1.08 * reach, 1.08 * reach)
    label_rows(axis, labels.values)


def epsilon(data: xr.Dataset) -> Any:
    """Draw each parameter's mean and sd against the largest distance that is kept."""
    data = data.isel(parameter=largest(data["widening"] + data["flagged"], MOST_PANELS))
    count = data.sizes["parameter"]
    collection, axes = panels(count, max(3.2, 6.5 / count), 3.2)
    for index, axis in enumerate(axes):
        part = data.isel(parameter=index)
        x, mean, sd = (part[name].values for name in ("distance", "mean", "sd"))
        axis.plot(x, mean, "o-", color=USUAL, label="mean")
        axis.fill_between(x, mean - sd, mean + sd, color=USUAL, alpha=0.25, label="± 1 sd")
        centre = float(part["mean_at_zero"].fillna(mean[0]))
        if np.isfinite(error := float(part["sd_at_zero"])):
            axis.errorbar(0, centre, error, fmt="s", color="black", label="regression to 0")
        axis.set_title(plain(part["parameter"].item()), color=_title_colour(part["flagged"]))
        axis.set_xlabel("largest distance kept")
    legend(axes[0])
    return collection


def annealing(data: xr.Dataset) -> Any:
    """Draw epsilon against simulations, a line for each chain."""
    if not data.attrs["has_path"]:
        raise ValueError(
            "The fit has no annealing path. Use pm.sample(discard_tuned_samples=False)."
        )
    collection, axes = panels(data.sizes["likelihood"], 6, 3.4, wrap=2)
    spent, n_tuning = data["total_simulations"].values, data.attrs["n_tuning"]
    for axis, name, paths in zip(
        axes, data["likelihood"].values, data["epsilon"].values, strict=True
    ):
        for chain, (x, path) in enumerate(zip(spent, paths, strict=True)):
            axis.plot(x, path, "-" if n_tuning else "o-", color=f"C{chain}")
            if n_tuning:
                label = None if chain else "end of tuning"
                axis.plot(x[n_tuning], path[n_tuning], "o", color="black", label=label, zorder=3)
        if 0 < 10 * paths.min() < paths[np.isfinite(paths)].max(initial=0):
            _log_heights(axis)
        axis.locator_params(axis="x", nbins=5)
        axis.set(title=plain(name), xlabel="simulations", ylabel="epsilon")
    if n_tuning:
        legend(axes[0])
    return collection


def _log_heights(axis: Any) -> None:
    axis.set_yscale("log")
    axis.yaxis.set_major_formatter("{x:g}")
    axis.yaxis.set_minor_formatter(lambda y, _: f"{y:g}" if f"{y:e}"[0] in "25" else "")
    axis.tick_params(which="both", labelsize="medium")


def noise(data: xr.Dataset) -> Any:
    """Draw the log-likelihood's standard deviation against `n_sim`."""
    collection, axes = panels(data.sizes["likelihood"], 6, 3.6, wrap=2)
    for index, axis in enumerate(axes):
        part = data.isel(likelihood=index)
        used = part.sel(multiple=1)
        colour = FLAGGED if used["sd"] > data.attrs["limit"] else "black"
        axis.loglog(part["n_sim"], part["sd"], "o-", color=USUAL)
        axis.plot(used["n_sim"], used["sd"], "o", color=colour, markersize=10, label="this fit")
        axis.axhline(data.attrs["target"], color=MUTED, label="target")
        axis.axhline(data.attrs["limit"], color=MUTED, linestyle="--", label="limit")
        axis.set_xticks(part["n_sim"].values, part["n_sim"].values.astype(str))
        axis.set_xticks([], minor=True)
        _log_heights(axis)
        axis.set(title=plain(part["likelihood"].item()), xlabel="n_sim", ylabel="log-likelihood sd")
    legend(axes[0])
    return collection


def normality(data: xr.Dataset) -> Any:
    """Draw normal quantile plots of each statistic, and of all together."""
    collection, (single, joint) = panels(2, 4.4, 4)
    normal, distances = special.ndtri(data["level"].values), data["distance"].values
    named = largest(distances, 4)
    named = named if len(distances) <= 4 else named[data["flagged"].values[named]]
    single.plot(normal, data["quantiles"].values, color=MUTED, linewidth=1)
    for index in named:
        label = f"{plain(data['statistic'].values[index])} ({distances[index]:.2f})"
        single.plot(normal, data["quantiles"].values[:, index], label=label)
    if len(named):
        single.legend(fontsize="medium", title="distance from normal")
    single.set(title="each statistic", xlabel="normal quantile", ylabel="standardised quantile")
    joint.plot(data["normal_radius"], data["radius"], "o", color=USUAL)
    joint.set(title="all together", xlabel="if normal", ylabel="squared Mahalanobis distance")
    for axis, x in ((single, normal), (joint, data["normal_radius"].values)):
        axis.plot(x[[0, -1]], x[[0, -1]], color="black", linestyle="--", linewidth=1)
    return collection


def moments(data: xr.Dataset) -> Any:
    """Draw each moment's gap, beside each estimate's sensitivity to it."""
    sensitivity = abs(data["sensitivity"]).fillna(0)
    data = data.isel(
        moment=largest(abs(data["z"]).fillna(0) + 3 * sensitivity.max("parameter"), MOST_ROWS),
        parameter=largest(sensitivity.max("moment"), 2 * MOST_PANELS),
    )
    height = height_for(data.sizes["moment"]) + 0.6
    collection, (gaps, effects) = panels(2, 4.4, height, sharey=True)
    matrix = data["sensitivity"].values.T
    reach = np.nanmax(np.abs(matrix), initial=0) or 1.0
    image = effects.imshow(matrix, cmap="RdBu_r", vmin=-reach, vmax=reach, aspect="auto")
    effects.figure.colorbar(image, ax=effects).set_label("se of estimate per se of moment", size=10)
    names = [plain(name) for name in data["parameter"].values]
    effects.set_xticks(range(len(names)), names, rotation=90 if len(names) > 3 else 0)
    effects.set_title("sensitivity")
    _scores(
        gaps,
        data["z"].fillna(0).values,
        data.attrs["limit"],
        data["flagged"].values,
        data["moment"],
    )
    gaps.set(title="fit", xlabel="observed less fitted, as a z score")
    return collection


def _variables(values: xr.DataArray, chosen: np.ndarray) -> dict[str, np.ndarray]:
    """Split the chosen parameters into (chain, draw) arrays for ArviZ."""
    values = values.isel(parameter=chosen).transpose("parameter", ...)
    return {plain(part["parameter"].item()): np.atleast_2d(part.values) for part in values}


def _arviz(plot: str, groups: dict[str, dict[str, np.ndarray]], **options: Any) -> Any:
    import arviz_plots
    from arviz_base import from_dict

    count = len(next(iter(groups.values())))
    size = (max(3.2 * min(count, 4), 6), 3.0 * -(-count // 4))
    if plot == "plot_pair":
        size = (2.4 * count + 1, 2.0 * count + 1)
    else:
        options["col_wrap"] = 4
    figure = {"figsize": size, "figsize_units": "inches", "layout": "constrained"}
    draw = getattr(arviz_plots, plot)
    return draw(from_dict(groups), backend="matplotlib", figure_kwargs=figure, **options)


def identification(data: xr.Dataset) -> Any:
    """Draw a ridge by ``az.plot_pair``, or else the widths by ``az.plot_prior_posterior``."""
    if len(ridge := np.flatnonzero(data["on_ridge"])):
        return _arviz("plot_pair", {"posterior": _variables(data["posterior"], ridge[:4])})
    chosen = largest(data["sd_ratio"] + data["flagged"], MOST_PANELS)
    groups = {name: _variables(data[name], chosen) for name in ("prior", "posterior")}
    return _arviz("plot_prior_posterior", groups, kind="ecdf")


def sampling(data: xr.Dataset) -> Any:
    """Draw the chains, by ``az.plot_trace``."""
    chosen = largest(-data["ess"], MOST_PANELS)
    return _arviz("plot_trace", {"posterior": _variables(data["draws"], chosen)})


def calibration(data: xr.Dataset) -> Any:
    """Draw how the ranks depart from uniform, by ``az.plot_ecdf_pit``."""
    ranks = _variables(data["pit"], largest(-data["p_value"], MOST_PANELS))
    return _arviz("plot_ecdf_pit", {"prior_sbc": ranks}, envelope_prob=1 - data.attrs["level"])
