"""A failing learner on the screen, in the closing line and in the exit status of `etude practice`."""

from types import SimpleNamespace

import pytest

from etude.cli.main import main
from etude.session.learner_coordinator import LearnerCoordinator
from etude.session.practice import PracticeResult
from etude.training.runs import TrainingRun
from etude.ui.state import Stage, UiState
from etude_core.transport.messages import ErrorReply, PolicyUpdate
from tests.support.format_fixtures import copy_fixture_workspace


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    return copy_fixture_workspace("direct", tmp_path, monkeypatch)


def test_first_failure_is_shown_until_the_learner_succeeds(workspace):
    replies = [ErrorReply("The cause."), ErrorReply("No open run."), PolicyUpdate("path", 2, 0, warnings=["Skipped."])]

    def send_request(role, request, on_reply):
        if role == "learner":
            on_reply(replies.pop(0))

    ui_state = UiState()
    event_loop = SimpleNamespace(
        clients=SimpleNamespace(call=lambda *_: None, send_request=send_request), ui_state=ui_state
    )
    episodes = []
    coordinator = LearnerCoordinator(event_loop, TrainingRun.load(workspace, None), episodes)
    coordinator.open_run()
    for expected in (
        ("version 2, NOT LEARNING", "Nothing is being learned: The cause."),
        ("version 2, learning", "Skipped."),
    ):
        episodes.append(workspace.episodes.list_summaries()[-1])
        coordinator.submit_episodes()
        ui_state.show_message("Going")
        assert (ui_state.policy, ui_state.warning) == expected


@pytest.mark.parametrize(("learner_error", "exit_status"), [("", 0), ("The cause.", 1)])
def test_failure_sets_the_closing_line_and_the_exit_status(workspace, monkeypatch, capsys, learner_error, exit_status):
    result = PracticeResult(Stage("practice", "Practise"), "", learner_error, ["Skipped."])
    monkeypatch.setattr("etude.cli.commands.practice.run_practice", lambda *_: result)
    assert main(["practice", "--workspace", str(workspace.root)]) == exit_status
    output = capsys.readouterr()
    assert ("NOT LEARNING: The cause." in output.out) == bool(learner_error)
    assert output.err == "etude: warning: Skipped.\n"
