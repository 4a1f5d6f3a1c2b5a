import dp_accounting
import numpy as np
import pytest
from scipy import stats

from athena.privacy import BudgetSpent, Ledger
from athena.privacy.ledger import RENYI_ORDERS, compute_gaussian_divergences, convert_to_epsilon


@pytest.mark.parametrize("aggregator", ["gnmax", "lnmax"])
def test_ledger_stops_at_its_budget_according_to_an_independent_accountant(aggregator):
    ledger = Ledger(2, 1e-5)
    labels = []
    with pytest.raises(BudgetSpent):
        while True:
            labels.append(getattr(ledger, aggregator)(np.array([240.0, 10, 0]), 40))
    # Two counts change by one each.
    event = dp_accounting.GaussianDpEvent(40 / 2**0.5) if aggregator == "gnmax" else dp_accounting.LaplaceDpEvent(20)
    renyi_epsilon = dp_accounting.rdp.RdpAccountant(RENYI_ORDERS.tolist()).compose(event, len(labels)).get_epsilon(1e-5)
    assert dp_accounting.pld.PLDAccountant().compose(event, len(labels)).get_epsilon(1e-5) <= renyi_epsilon
    assert 1.9 < renyi_epsilon <= 2
    assert np.mean(np.array(labels) == 0) > 0.85
    assert ledger.data_dependent_epsilon < renyi_epsilon + 0.1


def test_conversion_to_epsilon_matches_an_independent_accountant():
    accountant = dp_accounting.rdp.RdpAccountant(RENYI_ORDERS.tolist()).compose(dp_accounting.GaussianDpEvent(5), 30)
    assert convert_to_epsilon(30 * RENYI_ORDERS / 50, 1e-6) == pytest.approx(accountant.get_epsilon(1e-6))


@pytest.mark.parametrize("vote_gap", [5, 60, 150, 240])
def test_data_dependent_cost_bounds_the_exact_divergence_for_two_classes(vote_gap):
    def compute_log_probabilities(gap):
        return stats.norm.logcdf(np.array([gap, -gap]) / (40 * 2**0.5))[:, None]

    log_probabilities = compute_log_probabilities(vote_gap)
    bound = compute_gaussian_divergences(float(log_probabilities[1, 0]), 40)
    for neighbor_gap in (vote_gap - 2, vote_gap + 2):
        terms = RENYI_ORDERS * log_probabilities + (1 - RENYI_ORDERS) * compute_log_probabilities(neighbor_gap)
        assert (np.logaddexp(*terms) / (RENYI_ORDERS - 1) <= bound + 1e-12).all()
    assert (bound <= RENYI_ORDERS / 1600).all()
    assert vote_gap < 200 or bound[150] < RENYI_ORDERS[150] / 160_000


def test_abstention_costs_less_than_an_answer():
    ledger = Ledger(20, 1e-5)
    assert ledger.confident_gnmax(np.full(10, 25.0), 200, 10, 40) == -1
    assert ledger.spent == pytest.approx(1 / 200)
    assert ledger.confident_gnmax(np.array([0.0, 900]), 200, 10, 40) == 1
    assert ledger.spent == pytest.approx(2 / 200 + 1 / 1600)
