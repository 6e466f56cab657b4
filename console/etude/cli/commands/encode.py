"""`etude encode`: fills the feature cache ahead of training."""

from argparse import Namespace

from etude.cli.output import print_result
from etude.services.event_loop import start_event_loop
from etude.services.launcher import SERVER_MODULES
from etude.ui.keyboard import Keyboard
from etude.ui.state import Stage, UiState
from etude_core.config.training_settings import TrainingSettings
from etude_core.errors import EtudeError
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import Acknowledgment, EncodeEpisodes, ServiceRole


def run(arguments: Namespace) -> None:
    """Encode the frames of every labeled episode, locally or on the Ray cluster `arguments.ray`."""
    workspace = Workspace(arguments.workspace)
    labeled = [episode for episode in workspace.episodes.list_summaries() if episode.is_labeled]
    if not (names := [episode.episode for episode in workspace.episodes.select_intact(labeled)]):
        raise EtudeError(f"{workspace.root} has no labelled episode; run `etude record` or `etude import` first.")
    # This may pin the workspace's encoders, so they must be those that training will ask for.
    features = TrainingSettings.load(workspace.root).resolve_config("cpu").features
    modules: dict[ServiceRole, str] = {"policy": SERVER_MODULES["policy"]}
    ui_state = UiState("Encoding")
    with start_event_loop(workspace, arguments.device, modules, ui_state, Keyboard({}), arguments.json) as event_loop:
        event_loop.initialize_services(features=features)
        with event_loop.track_stage(Stage("encode", "Episodes", len(names), "encoded", is_counted_by_service=True)):
            event_loop.clients.call("policy", EncodeEpisodes(names, arguments.ray), Acknowledgment)
    print_result(arguments, f"{len(names)} episodes have their features.", "train", episodes=len(names))
