"""Print the reward's final progress for each labeled episode: `python examples/score_episodes.py WORKSPACE`."""

import sys

import etude


def main(workspace_path: str) -> None:
    with etude.load_reward(workspace_path) as reward:
        for episode in etude.open_workspace(workspace_path).list_episodes():
            if episode.outcome in ("success", "failure") and episode.step_count:
                progress = reward.score_episode(episode)  # [observations], in [0, 1]
                print(f"{episode.name}: {episode.outcome}, final progress {progress[-1]:.2f}")


if __name__ == "__main__":
    main(sys.argv[1])
