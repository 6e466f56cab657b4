"""Print each episode of a workspace, with the shapes of its arrays: `python examples/list_episodes.py WORKSPACE`."""

import sys

import etude


def main(workspace_path: str) -> None:
    episodes = etude.open_workspace(workspace_path).list_episodes()
    while episodes:
        episode = episodes.pop(0)  # so that its frames are freed afterwards
        print(f"{episode.name}: {episode.instruction!r}, {episode.purpose}, {episode.outcome}")
        print(f"  states {episode.states.shape}, actions {episode.actions.shape}, at {episode.rate_hz:g} Hz")
        for camera, frames in episode.frames.items():
            print(f"  frames of {camera} {frames.shape}")


if __name__ == "__main__":
    main(sys.argv[1])
