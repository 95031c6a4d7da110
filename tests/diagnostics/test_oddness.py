import numpy as np
import pytest
from scipy import stats

from pymc_moments.diagnostics.oddness import oddness


def awkward(rng, rows, k):
    """Correlated statistics: normal, skewed, heavy-tailed, rare, constant and copied."""
    z = 0.8 * rng.standard_normal((rows, 1)) + 0.6 * rng.standard_normal((rows, k))
    shapes = [
        lambda x: x,
        np.exp,
        lambda x: x / rng.standard_normal(rows),
        lambda x: (x > 2.5) * 1.0,
        lambda x: np.floor(np.exp(x)),
    ]
    columns = [shapes[index % 5](z[:, index]) for index in range(k)]
    return np.column_stack([*columns, np.ones(rows), columns[0]])


@pytest.mark.parametrize(("k", "rows"), [(3, 200), (50, 200), (50, 40)])
def test_the_p_value_is_exact_because_all_rows_are_treated_alike(k, rows):
    table = awkward(np.random.default_rng(k), rows, k)
    p_values = np.array(
        [oddness(table[row], np.delete(table, row, axis=0), 0.01).p_value for row in range(rows)]
    )
    for level in (0.01, 0.1, 0.5):
        assert level - 4 / rows <= (p_values <= level).mean() <= level


@pytest.mark.parametrize(("column", "value"), [(0, 6.0), (5, -6.0), (1, 1e4), (50, 2.0), (3, 9.0)])
def test_one_wild_statistic_among_fifty_is_found(column, value):
    table = awkward(np.random.default_rng(0), 2001, 50)
    observed = np.median(table, axis=0)
    observed[column] = value
    odd = oddness(observed, table[1:], 0.005)
    assert odd.p_value <= 0.005
    assert np.abs(odd.z).argmax() == column


def test_a_pair_that_is_odd_only_together_is_found():
    rng = np.random.default_rng(0)
    simulated = rng.standard_normal((2000, 50))
    simulated[:, 1] = simulated[:, 0] + 0.3 * simulated[:, 1]
    odd = oddness(np.r_[1.3, -1.3, rng.standard_normal(48)], simulated, 0.005)
    assert odd.p_value <= 0.005
    assert np.abs(odd.z).max() < odd.limit
    assert set(np.flatnonzero(np.abs(odd.z_given_rest) > odd.limit_given_rest)) == {0, 1}


def test_one_normal_statistic_gets_its_two_sided_tail_in_any_units():
    simulated = np.random.default_rng(0).standard_normal((20_000, 1))
    p_values = [oddness(np.array([1.5]) * u, simulated * u, 0.01).p_value for u in (1, 1e9, -1e-9)]
    np.testing.assert_allclose(p_values, 2 * stats.norm.sf(1.5), atol=0.01)
    assert np.ptp(p_values) < 1e-3
