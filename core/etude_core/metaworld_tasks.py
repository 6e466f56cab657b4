"""Meta-World's tasks with their instructions and paraphrases, which are model-written."""

import difflib
import re

from etude_core.errors import EtudeError

DEFAULT_TASK = "window-close"

# ReWiND's 20 training tasks. The first text is the task's instruction, and the others are paraphrases.
TRAINING_TASKS = {
    "button-press": (
        "press the button from the side",
        "push the button in horizontally",
        "hit the button that faces you",
        "move forward and press the button",
    ),
    "button-press-topdown-wall": (
        "press the button from above",
        "reach over the wall and push the button down",
        "push down on the button",
        "come down onto the button behind the wall",
    ),
    "coffee-pull": (
        "pull the mug away from the coffee machine",
        "take the cup out of the coffee maker",
        "bring the coffee mug towards you",
        "grab the mug and draw it back",
    ),
    "dial-turn": ("turn the dial", "rotate the dial", "spin the knob around", "give the round knob a twist"),
    "door-open": ("open the door", "pull the door open", "swing the door out", "tug the door handle until it opens"),
    "door-unlock": (
        "unlock the door",
        "turn the lock so that the door can open",
        "release the door's latch",
        "undo the lock on the door",
    ),
    "drawer-close": ("close the drawer", "push the drawer shut", "slide the drawer back in", "shut the open drawer"),
    "faucet-open": ("open the faucet", "turn the tap on", "rotate the faucet handle open", "start the water running"),
    "hand-insert": (
        "put the block into the hole",
        "lower the block into the opening in the table",
        "carry the block down into the pit",
        "insert the block in the gap",
    ),
    "handle-press": ("press the handle down", "push down on the lever", "lower the handle", "force the bar downwards"),
    "handle-pull-side": (
        "pull the handle up from the side",
        "lift the sideways lever",
        "raise the handle on the side",
        "grip the bar sideways and pull it upwards",
    ),
    "peg-insert-side": (
        "insert the peg into the side hole",
        "pick up the peg and slide it into the box",
        "put the rod in the slot sideways",
        "fit the peg in the opening",
    ),
    "pick-place": (
        "pick up the puck and hold it at the goal",
        "lift the puck to the target",
        "grab the small cylinder and carry it to the marker",
        "take the puck up to the goal",
    ),
    "plate-slide": (
        "slide the plate into the net",
        "push the plate forward into the goal",
        "shove the disc into the cabinet",
        "move the plate ahead into its slot",
    ),
    "plate-slide-back-side": (
        "slide the plate sideways out of the net",
        "drag the plate out of the goal to the side",
        "take the disc from the cabinet sideways",
        "move the plate sideways out of its slot",
    ),
    "push": (
        "push the puck to the goal",
        "slide the puck across the table to the target",
        "shove the small cylinder to the marker",
        "move the puck along to the goal",
    ),
    "reach": ("reach the goal", "move the hand to the target", "touch the marker", "bring the gripper to the goal"),
    "stick-pull": (
        "pull the flask with the stick",
        "use the stick to drag the bottle",
        "grab the rod and haul the thermos with it",
        "hook the flask with the stick and pull",
    ),
    "stick-push": (
        "push the flask with the stick",
        "use the stick to shove the bottle",
        "grab the rod and nudge the thermos with it",
        "poke the flask along with the stick",
    ),
    "window-open": ("open the window", "slide the window open", "push the pane open", "move the sash aside to open it"),
}

UNSEEN_TASKS = {
    "assembly": "put the ring on the peg",
    "basketball": "drop the ball into the basket",
    "bin-picking": "move the cube to the other bin",
    "box-close": "put the lid on the box",
    "button-press-topdown": "push the button down from the top",
    "button-press-wall": "go around the wall and press the button",
    "coffee-button": "press the button of the coffee machine",
    "coffee-push": "push the mug under the coffee machine",
    "disassemble": "lift the ring off the peg",
    "door-close": "close the door",
    "door-lock": "lock the door",
    "drawer-open": "open the drawer",
    "faucet-close": "close the faucet",
    "hammer": "hit the nail with the hammer",
    "handle-press-side": "press the handle down from the side",
    "handle-pull": "pull the handle up",
    "lever-pull": "swing the lever up",
    "peg-unplug-side": "pull the peg out of the side hole",
    "pick-out-of-hole": "lift the puck out of the hole",
    "pick-place-wall": "carry the puck over the wall to the goal",
    "plate-slide-back": "slide the plate back out of the net",
    "plate-slide-side": "slide the plate sideways into the net",
    "push-back": "pull the puck back to the goal",
    "push-wall": "push the puck around the wall to the goal",
    "reach-wall": "reach the goal behind the wall",
    "shelf-place": "put the block on the shelf",
    "soccer": "kick the ball into the goal",
    "sweep": "sweep the block off the table",
    "sweep-into": "sweep the block into the hole",
    "window-close": "close the window",
}

TASK_INSTRUCTIONS = {task: texts[0] for task, texts in TRAINING_TASKS.items()} | UNSEEN_TASKS

DEFAULT_STEP_LIMIT = 200
# The scripted demonstrations of these tasks can take more than 150 steps.
_LONG_TASK_STEP_LIMITS = {"disassemble": 300, "push-back": 500}


def get_step_limit(task: str) -> int:
    """Return the maximum number of steps in an episode of `task` when it is learned from its own demonstrations."""
    return _LONG_TASK_STEP_LIMITS.get(task, DEFAULT_STEP_LIMIT)


def resolve_task_name(raw_name: str) -> str:
    """Return the task that `raw_name` names in any letter case, with or without Meta-World's version suffix."""
    task = re.sub(r"-v[23]$", "", re.sub(r"[\s_]+", "-", raw_name.strip().lower()))
    if task not in TASK_INSTRUCTIONS:
        close_matches = difflib.get_close_matches(task, TASK_INSTRUCTIONS, 1)
        hint = f"did you mean {close_matches[0]}? " if close_matches else ""
        raise EtudeError(f"Unknown task {raw_name!r}; {hint}`etude demo --help` lists the tasks.")
    return task
