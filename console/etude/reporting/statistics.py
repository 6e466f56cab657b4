"""Confidence intervals and significance tests for success rates."""

import math

Z_SCORE_95 = 1.959964


def compute_wilson_interval(success_count: int, trial_count: int) -> tuple[float, float]:
    """Return Wilson's 95% score interval within [0, 1]. Unlike the normal interval, it is valid at 0% and 100%."""
    if not trial_count:
        return 0.0, 1.0
    denominator = trial_count + Z_SCORE_95**2
    center = (success_count + Z_SCORE_95**2 / 2) / denominator
    variance = success_count * (trial_count - success_count) / trial_count
    half_width = Z_SCORE_95 * math.sqrt(variance + Z_SCORE_95**2 / 4) / denominator
    return max(0.0, center - half_width), min(1.0, center + half_width)


def compute_fisher_p_value(first_counts: tuple[int, int], second_counts: tuple[int, int]) -> float:
    """Return the two-sided p-value of Fisher's exact test. Each argument is (successes, trials)."""
    first_successes, first_trials = first_counts
    second_successes, second_trials = second_counts
    total_successes = first_successes + second_successes
    combination_counts = [
        math.comb(first_trials, successes) * math.comb(second_trials, total_successes - successes)
        for successes in range(total_successes + 1)
    ]
    observed_count = combination_counts[first_successes]
    return sum(count for count in combination_counts if count <= observed_count) / sum(combination_counts)
