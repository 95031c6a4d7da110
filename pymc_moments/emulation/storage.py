"""An emulator as a tree of plain arrays, which netCDF stores without pickle."""

from dataclasses import fields
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_moments.emulation.coding import ArgumentCoding, StatisticCoding
from pymc_moments.emulation.fence import Fence
from pymc_moments.emulation.learning import LearnedDensity, Member
from pymc_moments.emulation.rounds import Posterior, Simulations
from pymc_moments.emulation.sources import Sources
from pymc_moments.numerics.conditional_mixture import Mixture
from pymc_moments.numerics.mixture import StudentMixture
from pymc_moments.numerics.network import Network

FORMAT, VERSION = "pymc_moments.emulator", 1
# A model is recognised by what it makes of this many of the simulated points.
PROBES = 5


def save(
    path: str | PathLike[str], simulations: Simulations, posterior: Posterior, check: pd.DataFrame
) -> None:
    """Write an emulator's parts to a netCDF file."""
    groups = {
        "/": xr.Dataset(attrs={"format": FORMAT, "version": VERSION}),
        "model": _dataset(_signature(posterior.sources, simulations.points)),
        "simulations": _dataset({"points": simulations.points, "rounds": simulations.rounds}),
        "cover": _fields(posterior.cover),
        "check": check_dataset(check),
    }
    for index, density in enumerate(posterior.densities):
        root = f"likelihood_{index}"
        groups[root] = _dataset({"simulated": simulations.statistics[index]})
        groups[f"{root}/fence"] = _fields(density.fence)
        groups[f"{root}/arguments"] = _fields(density.arguments)
        groups[f"{root}/statistics"] = _fields(density.statistics)
        for number, (mixture, network) in enumerate(density.members):
            groups[f"{root}/members/{number}"] = _fields(mixture).merge(_fields(network))
    xr.DataTree.from_dict(groups).to_netcdf(path, engine="h5netcdf")


def load(
    path: str | PathLike[str], sources: Sources
) -> tuple[Simulations, Posterior, pd.DataFrame]:
    """Read what `save` wrote, and refuse it unless it was fitted to the same model."""
    tree = xr.load_datatree(path, engine="h5netcdf")
    found = tree.attrs.get("format"), tree.attrs.get("version")
    if found != (FORMAT, VERSION):
        raise ValueError(
            f"{path} is not an emulator in version {VERSION} of the saved format, but has format "
            f"{found[0]!r} and version {found[1]}. Give a file that Emulator.save wrote."
        )
    points, rounds = (tree["simulations"][name].to_numpy() for name in ("points", "rounds"))
    for part, value in _signature(sources, points).items():
        if not _same(tree["model"][part].to_numpy(), value):
            raise ValueError(
                f"The emulator in {path} was fitted to a model with other {part.replace('_', ' ')}"
                ". Load it with the model and data that it was fitted to, or fit a new one."
            )
    nodes = [tree[f"likelihood_{index}"] for index in range(len(sources.sizes))]
    densities = [
        LearnedDensity(
            _build(ArgumentCoding, node["arguments"]),
            _build(StatisticCoding, node["statistics"]),
            tuple(_member(node[f"members/{n}"]) for n in range(len(node["members"].children))),
            _build(Fence, node["fence"]),
        )
        for node in nodes
    ]
    check = tree["check"].to_dataset().to_dataframe().set_index(["likelihood", "statistic"])
    return (
        Simulations(points, [node["simulated"].to_numpy() for node in nodes], rounds),
        Posterior(sources, densities, _build(StudentMixture, tree["cover"])),
        check,
    )


def check_dataset(check: pd.DataFrame) -> xr.Dataset:
    """Put the table of checks in a form that netCDF takes."""
    table = check.reset_index()
    names = {name: ("row", table[name].to_numpy(str)) for name in check.index.names}
    return xr.Dataset({name: ("row", table[name].to_numpy()) for name in check}, coords=names)


def _signature(sources: Sources, points: np.ndarray) -> dict[str, np.ndarray]:
    """Describe everything about the model that the fit depends on, bar the simulator's code."""
    problem = sources.problem
    variables = zip(problem.space.variables, problem.space.shapes, strict=True)
    signature = {
        "variables": np.array([f"{var.name}{list(shape)}" for var, shape in variables]),
        "statistics": np.array(
            [f"{lik.name}: {name}" for lik in problem.likelihoods for name in lik.simulation.names]
        ),
        "kinds_of_likelihood": np.where(sources.normal, "normal", "mixture"),
        "observed_data": np.concatenate([lik.simulation.observed for lik in problem.likelihoods]),
    }
    if points.shape[1] == problem.space.size:
        probes = points[:PROBES]
        signature["priors"] = problem.log_density(probes)
        arguments = [param for params in problem.parameters(probes) for param in params]
        signature["simulator_arguments"] = np.concatenate([a.ravel() * 1.0 for a in arguments])
    return signature


def _same(stored: np.ndarray, current: np.ndarray) -> bool:
    if stored.shape != current.shape or current.dtype.kind != "f":
        return stored.tolist() == current.tolist()
    # Another machine may round differently, even in a value that should be zero.
    margin = 1e-12 * np.median(np.abs(np.nan_to_num(current)))
    return np.allclose(stored, current, rtol=1e-8, atol=margin, equal_nan=True)


def _dataset(arrays: dict[str, Any]) -> xr.Dataset:
    return xr.Dataset(
        {
            name: ([f"{name}_{axis}" for axis in range(np.ndim(array))], np.asarray(array))
            for name, array in arrays.items()
        }
    )


def _fields(record: Any) -> xr.Dataset:
    return _dataset({field.name: getattr(record, field.name) for field in fields(record)})


def _build[T](kind: type[T], node: Any) -> T:
    return kind(*(node[field.name].to_numpy() for field in fields(kind)))  # type: ignore[arg-type]


def _member(node: Any) -> Member:
    mixture = Mixture(*(int(node[field.name]) for field in fields(Mixture)))
    sizes = tuple(node["sizes"].to_numpy().tolist())
    return Member(mixture, Network(sizes, node["parameters"].to_numpy()))
