"""`etude practice` on an instruction that has no demonstration, with the toy plugins."""

from etude.training.runs import TrainingRun, require_pretraining
from tests.support import in_process_cli, toy_workspace
from tests.support.cli_driver import CliDriver

NEW_INSTRUCTION = "light the lamp"


def test_layout_policy_is_pretrained_once_and_before_the_start_key_is_enabled(tiny_encoder, tmp_path):
    workspace = toy_workspace.make_toy_workspace(tmp_path)
    workspace.pin_encoder_spec(tiny_encoder)
    (tmp_path / "training.toml").write_text(
        "decision_period_s = 0.2\n[perception]\nupdates = 5\n[reward]\nupdates = 5\n"
    )
    in_process_cli.etude(tmp_path, "train", "--updates", "20")
    assert require_pretraining(workspace).config.perception.encoder == "keypoints"

    for expected_stages in (["start", "pretraining", "practice"], ["start", "practice"]):
        with CliDriver(tmp_path, "practice", "--instruction", NEW_INSTRUCTION) as operator:
            operator.wait_for_event("prompt", "bring the arm home")
            stages = [event["stage"] for event in operator.events if event["event"] == "stage"]
            assert list(dict.fromkeys(stages)) == expected_stages
            request = TrainingRun.load(workspace, NEW_INSTRUCTION).pretrain_request
            assert request.config.perception.encoder == "layout"
            assert workspace.get_model_path(request.model).exists()
            operator.press_key("\n")
            operator.confirm_prompt("start")
            operator.wait_for_event("prompt", "The policy is driving")
            operator.wait_for_steps(10)
            operator.press_key("f")
            operator.wait_for_event("prompt", "start")
    episode = workspace.episodes.load(workspace.episodes.list_summaries()[-1].episode)
    assert any(tick.motion and tick.motion.source == "policy" for tick in episode.ticks)
