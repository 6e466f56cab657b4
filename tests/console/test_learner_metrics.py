"""The learner's TensorBoard scalars."""

import contextlib
import math

from etude.reporting.learner_metrics import LearnerMetricsLog
from etude.reporting.metrics import TensorBoardLogger
from etude_core.transport.messages import PolicyUpdate


def test_finite_metrics_of_every_session_are_kept(tmp_path):
    for update_count in (10, 20):
        TensorBoardLogger(tmp_path).close()  # deletes the previous session's `practice/*` file
        with contextlib.closing(LearnerMetricsLog(tmp_path)) as log:
            log.write_update(PolicyUpdate("policy", 1, update_count, {"critic_loss": 0.5, "entropy": math.nan}))
    content = b"".join(path.read_bytes() for path in tmp_path.glob("learner/events.*"))
    assert content.count(b"learner/critic_loss") == 2
    assert b"learner/entropy" not in content
