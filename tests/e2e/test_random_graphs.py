"""A quick share of scripts/random_graphs.py."""

import pytest

from tests.e2e.graph_trials import can_run, trials


@pytest.mark.slow
def test_each_graph_gives_a_good_result_or_a_true_message():
    seeds = list(filter(can_run, range(12)))
    assert {seed: outcome for seed, outcome in zip(seeds, trials(seeds), strict=True) if not outcome.holds} == {}
