"""`etude illustrate`: replaces the noun phrases of each demonstration's instruction with crops of the objects."""

from argparse import Namespace

from etude.cli.output import print_result
from etude.reporting.crop_gallery import render_crop_gallery
from etude.services.event_loop import start_event_loop
from etude.services.launcher import SERVER_MODULES
from etude.ui.keyboard import Keyboard
from etude.ui.state import Stage, UiState
from etude_core.errors import EtudeError
from etude_core.schema.episode_records import EpisodeSummary
from etude_core.storage.atomic_io import write_atomically
from etude_core.storage.workspace import Workspace
from etude_core.transport.messages import AnnotateCrops, CropAnnotation, ServiceRole


def _list_text_only_demonstrations(workspace: Workspace) -> list[EpisodeSummary]:
    return [episode for episode in workspace.list_demonstrations() if not episode.start.instruction.images]


def _annotate_episodes(arguments: Namespace, workspace: Workspace, names: list[str]) -> None:
    modules: dict[ServiceRole, str] = {"policy": SERVER_MODULES["policy"]}
    ui_state = UiState(f"Cropping with {arguments.detector}")
    with (
        start_event_loop(workspace, arguments.device, modules, ui_state, Keyboard({}), arguments.json) as event_loop,
        event_loop.track_stage(Stage("illustrate", "Crop", len(names), "episodes")) as stage,
    ):
        for name in names:
            annotation = event_loop.clients.call("policy", AnnotateCrops(name, arguments.detector), CropAnnotation)
            workspace.episodes.set_image_instruction(name, annotation.instruction)
            stage.completed_count += 1


def run(arguments: Namespace) -> None:
    """Annotate the demonstrations, or reject the crops of `arguments.reject`, and write the gallery."""
    workspace = Workspace(arguments.workspace)
    if not (episodes := _list_text_only_demonstrations(workspace)):
        raise EtudeError(f"{workspace.root} has no successful demonstration whose instruction is words alone.")
    if arguments.reject:
        with workspace.acquire_lock():
            # Read them all first, so that an unknown name changes nothing.
            for summary in list(map(workspace.episodes.read_summary, arguments.reject)):
                workspace.episodes.set_image_instruction(summary.episode, None)
    elif names := [episode.episode for episode in episodes if arguments.again or episode.image_instruction is None]:
        _annotate_episodes(arguments, workspace, names)
    episodes = _list_text_only_demonstrations(workspace)
    gallery_path = workspace.root / "crops.html"
    write_atomically(gallery_path, render_crop_gallery(episodes).encode())
    annotated_count = sum(len(episode.instructions) > 1 for episode in episodes)
    text = f"{annotated_count} of {len(episodes)} demonstrations have pictures too. Look them over in {gallery_path}"
    print_result(arguments, text, "train", illustrated=annotated_count, episodes=len(episodes), sheet=str(gallery_path))
