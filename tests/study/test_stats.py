import numpy as np
import pytest
from scipy.stats import expon, mannwhitneyu, norm, trim_mean

from gtrxl.storage.metrics import final_return
from gtrxl.study.curves import Measure, steps_per_second
from gtrxl.study.reporting import stats


@pytest.mark.parametrize("count", [1, 3, 4, 7, 8, 25])
def test_iqm_is_the_quarter_trimmed_mean(count):
    scores = np.random.default_rng(count).normal(size=count)
    assert stats.estimate_iqm([scores]).value == pytest.approx(trim_mean(scores, 0.25))


def coverage(estimate, truth, repeats=400):
    rng = np.random.default_rng(1)
    return np.mean([e.low <= truth <= e.high for e in (estimate(rng) for _ in range(repeats))])


SKEWED_IQM = expon.expect(lb=expon.ppf(0.25), ub=expon.ppf(0.75), conditional=True)


@pytest.mark.parametrize(
    ("draw", "truth", "least"),
    [
        (lambda rng: [rng.normal(3, 1, 5)], 3, 0.9),
        (lambda rng: [rng.normal(3, 1, 10)], 3, 0.92),
        (lambda rng: [rng.exponential(1, 20)], SKEWED_IQM, 0.92),
        (lambda rng: [rng.normal(mean, 1, 5) for mean in (-2, 0, 2)], 0, 0.92),
    ],
    ids=["5 seeds", "10 seeds", "skewed", "3 strata"],
)
def test_iqm_intervals_cover_the_truth(draw, truth, least):
    assert least <= coverage(lambda rng: stats.estimate_iqm(draw(rng)), truth) <= 0.985


def test_improvement_intervals_cover_the_truth():
    def estimate(rng):
        return stats.estimate_improvement([rng.normal(0.5, 1, 10)], [rng.normal(0, 1, 10)])

    assert 0.92 <= coverage(estimate, norm.cdf(0.5 / np.sqrt(2)), repeats=300) <= 0.985


def test_differences_between_strata_are_not_noise():
    assert stats.estimate_iqm([np.zeros(6), np.full(6, 100.0)]) == (50, 50, 50)


def test_environments_weigh_alike_however_many_runs_they_have():
    assert stats.estimate_iqm([np.ones(9), np.zeros(3)]) == pytest.approx((0.5, 0.5, 0.5))
    assert stats.median([np.ones(9), np.zeros(3)]) == 0.5
    few, many = np.array([0.0, 3]), np.array([1.0, 2, 4, 5, 6, 7])
    assert stats.iqm([few, many]) == pytest.approx(trim_mean([*few, *few, *few, *many], 0.25))


@pytest.mark.parametrize("count", [1, 2, 5, 6, 10])
def test_the_median_of_one_environment_is_the_plain_one(count):
    scores = np.random.default_rng(count).normal(size=count)
    assert stats.median([scores]) == pytest.approx(np.median(scores))


def test_improvement_counts_ties_as_half_and_stays_within_strata():
    ours, theirs = np.array([1.0, 2, 3, 3]), np.array([0.0, 3, 5])
    assert stats.estimate_improvement([ours], [theirs]).value == pytest.approx(
        mannwhitneyu(ours, theirs).statistic / 12
    )
    better = stats.estimate_improvement([ours + 10, ours + 110], [theirs, theirs + 100])
    assert better == pytest.approx((1, 1, 1))


def test_two_runs_have_no_interval_and_none_have_no_value():
    np.testing.assert_equal(stats.estimate_iqm([np.array([1.0, 3])]), (2, np.nan, np.nan))
    assert np.isnan(stats.estimate_iqm([np.ones(5), np.empty(0)])).all()


METRICS = {
    "global_step": np.array([10, 20, 30, 40, 50, 60]),
    "charts/episodic_return": np.array([np.nan, 9, 1, np.nan, 5, 9]),
    "charts/episodes": np.array([0, 1, 19, 0, 20, 20]),
    "losses/value_loss": np.array([8.0, 6, 1, 3, 2, 4]),
    "time/elapsed": np.array([30.0, 31, 32, 33, 34, 44]),
}


def test_curves_weigh_by_episodes_and_invent_nothing_outside_the_run():
    curve = Measure().curve(METRICS, np.array([10, 30, 40, 60, 70]))
    np.testing.assert_allclose(curve, [np.nan, 1.4, 1.4, 7, np.nan])


def test_one_lucky_episode_does_not_reach_a_threshold():
    assert Measure().time_to(METRICS, 5) == (50, 34)
    assert Measure().time_to(METRICS, 9.5) == (np.inf, np.inf)


@pytest.mark.parametrize(
    ("measure", "score"),
    [
        (Measure(), 9),
        (Measure(window=40), (19 + 100 + 180) / 59),
        (Measure(score="best", window=30), 7),
        (Measure(score="best", window=40), 1.4),  # the second window is not whole
        (Measure(score="best", window=61), np.nan),
        (Measure(score="best", minimize=True), 1),
        (Measure(metric="losses/value_loss", window=30), 3),  # not weighted by episodes
        (Measure(metric="losses/value_loss", score="best", window=20, minimize=True), 2),
        (Measure(metric="info/absent"), np.nan),
    ],
)
def test_a_score_is_the_mean_in_a_window(measure, score):
    assert measure(METRICS) == pytest.approx(score, nan_ok=True)


def survivor(lengths, reward=1.0):
    """Episodes of 4 steps end in the first two of ten updates. The unfinished are this long."""
    ended = np.r_[4, 4, np.full(8, np.nan)]
    running = np.r_[1, 1, np.broadcast_to(lengths, 8)]
    return {
        "global_step": np.arange(1, 11) * 10,
        "charts/episodes": np.r_[5, 5, np.zeros(8)],
        "charts/episodic_return": reward * ended,
        "charts/episodic_length": ended,
        "charts/running_return": reward * running,
        "charts/running_length": running,
        "info/success": ended / 8,
    }


@pytest.mark.parametrize(("reward", "best"), [(1, 80), (-1, -4)])
def test_episodes_that_outlast_those_that_ended_are_scored_so_far(reward, best):
    metrics = survivor(np.arange(1, 9) * 10, reward)
    assert final_return(metrics) == Measure()(metrics) == Measure(window=7)(metrics) == 80 * reward
    assert Measure(score="best")(metrics) == best
    assert Measure(metric="charts/episodic_length")(metrics) == 80
    assert Measure(metric="info/success")(metrics) == 0.5
    assert Measure().curve(metrics, np.array([20, 50, 100])) * reward == pytest.approx([4, 30, 80])
    assert np.isnan(Measure()(metrics, ended_only=True))
    reached = Measure().time_to(metrics | {"time/elapsed": np.arange(10.0)}, 25 * reward)
    assert reached == ((50, 4) if reward > 0 else (np.inf, np.inf))  # a cost so far proves nothing


def test_otherwise_the_latest_episodes_that_ended_count():
    assert final_return(survivor(3)) == 4
    assert final_return({k: x for k, x in survivor(50).items() if "running" not in k}) == 4


def test_a_run_in_which_no_episode_ever_ends_has_its_return_so_far():
    metrics = {key: values[2:] for key, values in survivor(np.arange(1, 9), -1).items()}
    assert final_return(metrics) == Measure(score="best")(metrics) == -8


def test_a_falling_metric_reaches_its_threshold_from_above():
    assert Measure(metric="losses/value_loss", minimize=True).time_to(METRICS, 2) == (30, 32)


def test_speed_leaves_out_compilation():
    assert steps_per_second(METRICS) == 10
