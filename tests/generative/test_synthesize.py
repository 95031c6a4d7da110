import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

import pymc_moments as pmm

TARGET = lfilter([1], [1, -0.7], np.random.default_rng(0).exponential(size=400))


def moments_and_lags(x):
    c = x - x.mean()
    return {
        "moments": [x.mean(), *((c**k).mean() for k in (2, 3, 4))],
        "lags": [(c[k:] * c[:-k]).mean() for k in (1, 2, 3)],
    }


def run(target=TARGET, statistics=moments_and_lags, **options):
    return pmm.synthesize(target, statistics, **{"random_seed": 1, "progressbar": False} | options)


def assert_matches(signal, target):
    for name, values in moments_and_lags(target).items():
        # A root mean square of 1e-3 over four statistics allows one of them 2e-3.
        assert_allclose(moments_and_lags(signal)[name], values, rtol=2e-3)


@pytest.fixture(scope="module")
def result():
    return run()


def test_a_new_signal_has_the_targets_statistics(result):
    assert result.converged
    assert_matches(result.signal, TARGET)
    assert abs(np.corrcoef(result.signal, TARGET)[0, 1]) < 0.35  # Four standard errors.


def test_the_result_reports_true_errors_and_a_falling_loss(result):
    for name, values in moments_and_lags(TARGET).items():
        gaps = np.divide(moments_and_lags(result.signal)[name], values) - 1
        assert_allclose(result.errors[name], np.sqrt(np.mean(gaps**2)), rtol=1e-6)
    assert (np.diff(result.loss) < 0).all()
    assert_allclose(result.loss[-1], (result.errors**2).sum())
    assert "converged after" in repr(result)


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_units_do_not_matter(result, unit):
    assert_allclose(run(TARGET * unit).signal / unit, result.signal, atol=1e-6)


def test_the_seed_decides_the_signal(result):
    assert_array_equal(run(pd.Series(TARGET)).signal, result.signal)
    assert not np.allclose(run(random_seed=2).signal, result.signal, atol=0.5)


def test_the_output_can_have_another_shape():
    longer = run(shape=1001).signal
    assert longer.shape == (1001,)
    assert_matches(longer, TARGET)


def test_a_statistic_of_zero_is_matched_too():
    result = run(TARGET - TARGET.mean(), lambda x: jnp.array([x.mean(), (x**3).mean(), 0]))
    assert result.converged
    assert abs(result.signal.mean()) < 1e-3


def test_weights_settle_a_conflict_as_least_squares_does():
    # Averages would agree. For twice the length, these ask for means of m and m / 2.
    def conflicting(x):
        return {"mean": x.mean(), "sum": x.sum()}

    with pytest.warns(pmm.MomentsWarning, match="No step lowers the loss"):
        result = run(statistics=conflicting, shape=800, weights={"mean": 3})
    assert not result.converged
    assert_allclose(result.signal.mean() / TARGET.mean(), (3 + 2) / (3 + 4), rtol=1e-6)


def test_a_weight_of_zero_frees_a_family():
    result = run(weights={"lags": 0})
    assert result.converged
    assert result.errors["lags"] > 0.5


def test_running_out_of_iterations_warns_and_progress_names_the_worst_family(capsys):
    with pytest.warns(pmm.MomentsWarning, match="Raise max_iter"):
        result = run(max_iter=2, progressbar=True)
    assert (len(result.loss), result.converged) == (3, False)
    assert result.errors.idxmax() in capsys.readouterr().out


def test_complex_statistics_match_in_both_parts():
    result = run(statistics=lambda x: jnp.fft.rfft(x)[1:4], tolerance=1e-6)
    assert_allclose(np.fft.rfft(result.signal)[1:4], np.fft.rfft(TARGET)[1:4], rtol=1e-4)


def test_statistics_that_insist_on_single_precision_work():
    kernel = jnp.ones((1, 1, 5), jnp.float32)

    def energy(x):
        return (jax.lax.conv(x[None, None], kernel, (1,), "VALID") ** 2).mean()

    found = run(statistics=energy).signal
    assert_allclose(energy(jnp.asarray(found)), energy(jnp.asarray(TARGET)), rtol=1.1e-3)


def test_a_second_call_sees_a_changed_function():
    exponent = [2]

    def moment(x):
        return (x ** exponent[0]).mean()

    run(statistics=moment)
    exponent[0] = 5
    assert_allclose(moment(run(statistics=moment).signal), moment(TARGET), rtol=1e-3)


def test_statistics_under_jit_are_traced_once_for_any_target():
    cube = jax.jit(lambda x: (x**3).mean())
    run(statistics=cube)
    with jax.no_tracing():
        assert_allclose(np.mean(run(5 * TARGET, cube).signal ** 3), np.mean(125 * TARGET**3), 1e-3)


def test_families_keep_their_order(result):
    assert list(result.errors.index) == ["moments", "lags"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"target": np.ones(9)}, ValueError, "constant"),
        ({"target": []}, ValueError, "empty"),
        ({"target": [1, np.nan, 2]}, ValueError, r"1 NaN.*index \[1\]"),
        ({"target": np.ma.masked_equal([1, 2, 3], 3)}, ValueError, "masked"),
        ({"target": "rain.wav"}, TypeError, "read the file"),
        ({"statistics": [1, 2]}, TypeError, "must be a function"),
        ({"statistics": lambda x: np.sort(x)}, TypeError, "jax.numpy"),
        ({"statistics": lambda x: x[x > 0].mean()}, TypeError, "jnp.where"),
        ({"statistics": lambda x: None}, ValueError, "no numbers"),
        ({"statistics": lambda x: {}}, ValueError, "empty dict"),
        ({"statistics": lambda x: (x > 5).mean()}, ValueError, "no gradient"),
        ({"statistics": lambda x: jnp.log(-x).mean()}, ValueError, "for the target"),
        ({"statistics": lambda x: jnp.log(x).mean()}, ValueError, "their logarithm"),
        (
            {"statistics": lambda x: jnp.where(x > 3, jnp.sqrt(x - 3), 0).mean()},
            ValueError,
            "its gradient",
        ),
        ({"statistics": jnp.sort, "shape": 9}, ValueError, "400 statistics for the target and 9"),
        ({"shape": 0}, ValueError, "at least 1"),
        ({"shape": (10**6, 10**6)}, ValueError, "limit"),
        ({"weights": {"lag": 1}}, ValueError, "'lag' is unknown.*'lags'"),
        ({"weights": {"lags": -1}}, ValueError, "0 or more"),
        ({"weights": {"lags": 0, "moments": 0}}, ValueError, "Every weight is 0"),
        ({"weights": [1, 2]}, TypeError, "must be a dict"),
        ({"tolerance": np.nan}, ValueError, "tolerance"),
        ({"max_iter": 0}, ValueError, "max_iter"),
    ],
)
def test_bad_input_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        run(**options)
