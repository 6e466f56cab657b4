"""The Meta-World tasks on which ReWiND is evaluated. None is a training task."""

# ReWiND practices these eight, and tests its reward on all 17.
HELD_OUT_TASKS = (
    "window-close",
    "reach-wall",
    "faucet-close",
    "coffee-button",
    "button-press-wall",
    "door-lock",
    "handle-press-side",
    "sweep-into",
)
REWARD_TEST_TASKS = (
    *HELD_OUT_TASKS,
    "button-press-topdown",
    "coffee-push",
    "door-close",
    "handle-pull",
    "pick-place-wall",
    "plate-slide-back",
    "plate-slide-side",
    "push-back",
    "soccer",
)
