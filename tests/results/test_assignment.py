"""The assignments behind relabelling, against SciPy's."""

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from quivers.results.compiled.assignment import cheapest_assignments


@pytest.mark.parametrize("size", [1, 2, 3, 6, 40])
@pytest.mark.parametrize("has_ties", [False, True])
def test_the_total_is_least(size, has_ties):
    costs = np.random.default_rng(size).normal(size=(50, size, size)).swapaxes(1, 2)
    costs = costs.round() if has_ties else costs
    for each, columns in zip(costs, cheapest_assignments(costs), strict=True):
        assert sorted(columns) == list(range(size))
        assert each[np.arange(size), columns].sum() == pytest.approx(each[linear_sum_assignment(each)].sum())


def test_equal_costs_move_nothing_and_huge_ones_still_give_permutations():
    assert cheapest_assignments(np.zeros((1, 4, 4))).tolist() == [[0, 1, 2, 3]]
    assert cheapest_assignments(np.zeros((0, 4, 4))).shape == (0, 4)
    huge = np.random.default_rng(0).choice([-1.7e308, 0.0, 1.7e308], (50, 4, 4))
    assert (np.sort(cheapest_assignments(huge)) == np.arange(4)).all()
