"""Success rates, their confidence intervals and the learning curve."""

import pytest
from msgspec.structs import replace

from etude.reporting.evaluation import EvaluationResult
from etude.reporting.metrics import compute_learning_curve
from etude.reporting.statistics import compute_fisher_p_value, compute_wilson_interval
from etude.training.names import SeriesName
from etude_core.schema.episode_records import EpisodeSummary, Outcome, StartCommand
from tests.support.factories import INSTRUCTION

SERIES = SeriesName("eval", INSTRUCTION.task_digest, "policy-0123abcd", "20260101-120000", version=7)


def make_summary(outcome: Outcome, operator_steps: int = 0) -> EpisodeSummary:
    return EpisodeSummary(
        episode="episode",
        start=StartCommand(INSTRUCTION, "evaluation", str(SERIES), max_steps=1000),
        scene_seed=None,
        outcome=outcome,
        termination_reason="label",
        step_count=300,
        duration_s=10.0,
        operator_steps=operator_steps,
    )


def test_statistics_match_scipy():
    from scipy import stats

    for success_count, trial_count in ((0, 10), (17, 20), (25, 25)):
        expected = stats.binomtest(success_count, trial_count).proportion_ci(0.95, "wilson")
        assert compute_wilson_interval(success_count, trial_count) == pytest.approx(expected)
    assert compute_fisher_p_value((4, 20), (13, 19)) == pytest.approx(stats.fisher_exact([[4, 16], [13, 6]]).pvalue)


def test_success_with_an_intervention_does_not_count_for_the_policy():
    episodes = [
        make_summary("success"),
        make_summary("discarded"),
        make_summary("success", operator_steps=150),
        make_summary("failure"),
    ]
    assert list(compute_learning_curve(episodes))[-1] == pytest.approx((40 / 60, 2 / 3, 1 / 3, 150 / 900, 10))
    episodes.append(replace(episodes[0], start=replace(episodes[0].start, series="another")))
    assert EvaluationResult.from_episodes(SERIES, episodes) == EvaluationResult(
        version=7, successes=1, episodes=3, discarded=1
    )


def test_excluded_episodes_are_counted_beside_the_rate():
    episodes = [make_summary(outcome) for outcome in ("success", "discarded", "discarded", "unlabelled")]
    result = EvaluationResult.from_episodes(SERIES, episodes, deleted_episodes=[make_summary("failure")])
    assert "100%, 1 of 1" in str(result)
    assert str(result).endswith("not counted: 2 discarded, 1 interrupted, 1 deleted")
    assert [result.json_fields[key] for key in ("episodes", "discarded", "interrupted")] == [1, 2, 1]
