"""Three model-written paraphrases of each task on which the reward is tested. Nothing trains on them."""

TEST_PARAPHRASES = {
    "window-close": ("shut the window", "slide the window closed", "push the pane shut"),
    "reach-wall": ("move the hand past the wall to the target", "touch the marker beyond the wall", "get to the goal"),
    "faucet-close": ("turn the tap off", "rotate the faucet handle shut", "stop the water running"),
    "coffee-button": ("push the coffee maker's button", "hit the switch on the machine", "start the coffee machine"),
    "button-press-wall": (
        "push the button behind the wall",
        "avoid the wall and hit the button",
        "press the button in",
    ),
    "door-lock": ("turn the lock shut", "fasten the door's latch", "secure the door"),
    "handle-press-side": ("push the sideways lever down", "lower the handle on the side", "force the side bar down"),
    "sweep-into": ("push the block into the pit", "brush the cube into the opening", "slide the block down the gap"),
    "button-press-topdown": ("press the button from overhead", "come down on the button", "hit the top of the button"),
    "coffee-push": ("slide the cup to the coffee maker", "move the mug into the machine", "shove the cup forward"),
    "door-close": ("shut the door", "push the door closed", "swing the door in"),
    "handle-pull": ("lift the lever", "raise the handle", "grip the bar and pull it upwards"),
    "pick-place-wall": (
        "lift the puck across the wall",
        "take the cylinder past the wall",
        "pick up the puck and place it",
    ),
    "plate-slide-back": ("drag the plate out of the goal", "draw the disc back", "take the plate from its slot"),
    "plate-slide-side": (
        "push the plate across into the goal",
        "shove the disc sideways",
        "move the plate to the side",
    ),
    "push-back": ("drag the puck towards you", "bring the block back to the marker", "slide the puck backwards"),
    "soccer": ("push the ball into the net", "score a goal", "roll the ball between the posts"),
}
