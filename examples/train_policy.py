"""Train on a workspace's demonstrations: `python examples/train_policy.py WORKSPACE [UPDATES]`."""

import sys

import etude


def main(workspace_path: str, updates: int | None) -> None:
    result = etude.train(workspace_path, updates=updates, settings={"sac.utd_ratio": 8})
    print(f"Trained {result.reward} and {result.policy}")
    if errors := result.held_out_errors:
        print(f"Held-out action error {errors.policy:.3f}; that of the mean action is {errors.mean_action:.3f}")
    if result.warning:
        print(result.warning)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else None)
