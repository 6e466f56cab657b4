"""An episode as one row, for `etude episodes` and the web page. It omits the version, which a blind test hides."""

from etude_core.schema.episode_records import EpisodeSummary


def make_episode_row(summary: EpisodeSummary) -> dict[str, object]:
    """Return the row of `summary`. Its keys are the public fields of `etude episodes --json`."""
    return {
        "episode": summary.episode,
        "instruction": summary.start.instruction.text,
        "outcome": summary.outcome,
        "detected": summary.is_auto_labeled,
        "purpose": summary.start.purpose,
        "ending": summary.termination_reason,
        "steps": summary.step_count,
        "operator_steps": summary.operator_steps,
        "seconds": round(summary.duration_s, 2),
    }
