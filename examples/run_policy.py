"""Run the policy on the latest demonstration, and compare their actions: `python examples/run_policy.py WORKSPACE`."""

import sys

import numpy as np

import etude


def main(workspace_path: str) -> None:
    episodes = etude.open_workspace(workspace_path).list_episodes()
    episode = [one for one in episodes if one.purpose == "demonstration" and one.outcome == "success"][-1]
    errors = []
    with etude.load_policy(workspace_path) as policy:
        step = 0
        while step < episode.step_count:
            observation = {f"observation/{camera}": frames[step] for camera, frames in episode.frames.items()}
            reply = policy.infer({**observation, "observation/state": episode.states[step], "reset": step == 0})
            actions = reply["actions"]  # [ticks, axes]
            demo_actions = episode.actions[step : step + len(actions)]
            errors.append(np.abs(actions[: len(demo_actions)] - demo_actions))
            step += len(actions)
    for name, error in zip(episode.action_names, np.concatenate(errors).mean(axis=0), strict=True):
        print(f"{name}: mean absolute error {error:.3f}")


if __name__ == "__main__":
    main(sys.argv[1])
