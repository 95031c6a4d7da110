import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import pymc_moments as pmm
from pymc_moments import summaries as s


def ends(y):
    return y[[0, -1]]


@pmm.batched
def extremes(y):
    return {"low": y.min(axis=1), "high": y.max(axis=1)}


def test_plain_batched_and_ready_made_parts_keep_their_order_and_labels():
    summary = ends + s.mean() + s.combine(extremes, total=sum, raw=s.zeros(), y=extremes)
    expected = {"ends[0]": 3, "ends[1]": 0, "mean": 4, "low": 0, "high": 9, "total": 12}
    expected |= {"raw.zeros": 1, "y.low": 0, "y.high": 9}
    assert list(pickle.loads(pickle.dumps(summary)).of([3, 9, 0]).items()) == list(expected.items())
    assert summary.is_batched
    assert summary.names is None
    assert_array_equal(summary(np.arange(6).reshape(2, 3))["ends"], [[0, 2], [3, 5]])


def test_functions_may_return_dicts_series_and_matrices():
    summary = s.combine(
        lambda y: {"a": y[:2]}, lambda y: pd.Series({"b": y[2]}), lambda y: np.diag(y[:1])
    )
    assert summary.of([1, 2, 3]).to_dict() == {"a[0]": 1, "a[1]": 2, "b": 3, "statistic_2[0, 0]": 1}


def test_a_function_may_belong_to_no_module():
    assert s.combine(eval("lambda y: y[0]", {})).of([4, 5]).tolist() == [4]


def test_functions_that_work_in_place_harm_nothing():
    def erase(y):
        y[...] = 0
        return y

    data = np.ones((2, 2))
    summary = s.combine(erase, s.zeros().after(erase), s.mean(), again=pmm.batched(erase))
    assert_array_equal(summary(data)["mean"], 1)
    assert_array_equal(data, 1)


def test_ragged_data_reach_every_kind_of_part():
    values = (len + s.mean().after(np.diff))([[1, 2, 7], [], [0, 5]])
    assert_array_equal(values["len"], [3, 0, 2])
    assert_array_equal(values["diff.mean"], [3, np.nan, 5])


def test_columns_and_transforms():
    frame = pd.DataFrame({"hare": [1, 10, 100], "lynx": [0, 0, 1]})
    summary = s.mean().after(np.log10).per_column({"hare": 0}) + s.zeros().per_column(frame.columns)
    assert summary.of(frame).to_dict() == {"hare.log10.mean": 1, "hare.zeros": 0, "lynx.zeros": 2}
    assert np.isnan(s.mean().after(np.log)([[-1, 1]])).all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: s.mean() + s.moments(), ValueError, r"\['mean'\] occur more than once"),
        (lambda: (s.mean() + np.mean).of([1]), ValueError, "more than once"),
        (lambda: s.combine(), ValueError, "at least one"),
        (lambda: s.mean() + 1, TypeError, "got 1"),
        (lambda: s.mean() + s.zeros, TypeError, r"zeros\(...\)"),
        (lambda: s.combine(pmm.batched(np.sum))(np.eye(2)), ValueError, "leading batch axis"),
        (lambda: s.combine(np.unique)([[1, 1], [1, 2]]), ValueError, "same shape"),
        (lambda: s.mean().after(np.sum).of([1, 2]), ValueError, "leading batch axis"),
        (lambda: s.mean().per_column(["a", "b"]).of(np.eye(3)), ValueError, r"got \(3, 3\)"),
        (lambda: s.mean().per_column("ab"), TypeError, "list of names"),
        (lambda: s.mean().of(["a", "b"]), TypeError, "real numbers"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
