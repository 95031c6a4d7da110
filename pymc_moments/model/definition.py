"""What a simulator likelihood's variable carries: the user's functions, options and data."""

import copy
import uuid
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from pymc_moments.model.likelihoods import ABCSettings, Likelihood
from pymc_moments.model.synthetic import SyntheticSettings
from pymc_moments.simulation.functions import UserFunctions
from pymc_moments.simulation.layout import Layout, Shape
from pymc_moments.simulation.simulation import Simulation
from pymc_moments.simulation.streams import Streams


def as_array(data: Any) -> np.ndarray | None:
    """Return data as booleans, int64 or float64 with NaN for gaps; None if they are no array."""
    try:
        if isinstance(data, pd.Series | pd.DataFrame | pd.Index) and pd.isna(data).any(axis=None):
            return data.astype(float).to_numpy()
        if np.ma.is_masked(data):
            return data.astype(float).filled(np.nan)
        array = np.array(data)
        if array.dtype.kind == "O":
            array = np.array(array.tolist())
        if array.dtype.kind in "Of":
            return array.astype(float)
    except (TypeError, ValueError):
        return None
    return (
        {"b": array}.get(array.dtype.kind)
        if array.dtype.kind not in "iu"
        else array.astype(np.int64)
    )


@dataclass(eq=False)
class Definition:
    """Everything about one `ABC` or `SyntheticLikelihood` variable, bar its parameters.

    Attributes
    ----------
    record : {"data", "summary"}
        What the variable's values are.
    example : object
        The data that the variable was defined with, in the form that the summary expects.
    token : str
        Identifies the definition across copies of the model and across processes.
    """

    functions: UserFunctions
    settings: ABCSettings | SyntheticSettings
    record: str
    example: Any
    layout: Layout = field(init=False)
    statistics: np.ndarray = field(init=False)
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __post_init__(self) -> None:
        self.example = copy.deepcopy(self.example)
        self.layout, self.statistics = self.functions.observe(self.example)

    def summarise(self, values: np.ndarray) -> tuple[Layout, np.ndarray]:
        """Summarise data that PyMC holds as floats, in the form that the user gave them."""
        example = as_array(self.example)
        assert example is not None
        if np.array_equal(values, example, equal_nan=True):
            return self.layout, self.statistics
        return self.functions.observe(self.as_given(values))

    def as_given(self, values: np.ndarray) -> Any:
        """Return data that PyMC holds as floats in the type and container that the user gave."""
        example = as_array(self.example)
        assert example is not None
        if np.array_equal(values, example, equal_nan=True):
            return self.example
        data: Any = values
        with np.errstate(invalid="ignore"):
            if np.array_equal(values, values.astype(example.dtype)):
                data = values.astype(example.dtype)
        if isinstance(self.example, pd.DataFrame):
            data = pd.DataFrame(data, columns=self.example.columns)
        elif isinstance(self.example, pd.Series):
            data = pd.Series(data)
        return data

    def bind(
        self, name: str, value: np.ndarray, data_shape: Shape, executor: Any = None
    ) -> Likelihood:
        """Build the likelihood of the variable's current observed value."""
        if self.record == "data":
            layout, statistics = self.summarise(value)
            data_shape = value.shape
        else:
            layout, statistics = self.layout, value
        size = int(np.prod(data_shape))
        simulation = Simulation(self._sized(data_shape), layout, statistics, size, executor)
        return self.settings.bind(name, simulation)

    def draw(self, key: int, data_shape: Shape, params: list[np.ndarray]) -> np.ndarray:
        """Return one predictive draw. A caught failure is NaN."""
        functions, streams = self._sized(data_shape), Streams(key, 0, 1)
        if self.record == "summary":
            return functions.run([param[None] for param in params], streams, self.layout)[0]
        try:
            simulated = functions.simulate_one(params, streams)
        except Exception as error:
            functions.excuse(error, [param[None] for param in params], 0)
            simulated = np.nan
        data = as_array(simulated)
        if data is not None and data.shape == () and np.isnan(data):
            return np.full(data_shape, np.nan)
        if data is None or data.squeeze().shape != tuple(n for n in data_shape if n != 1):
            found = type(simulated).__name__ if data is None else f"shape {data.shape}"
            raise ValueError(
                f"The simulator returned {found}, but predictive draws must have the observed "
                f"shape {data_shape}. Pass record='summary' to draw the statistics instead."
            )
        return data.reshape(data_shape).astype(float)

    def _sized(self, data_shape: Shape) -> UserFunctions:
        return replace(self.functions, size=None if self.functions.size is None else data_shape)
