"""Device faults that the Koch emulator can inject."""

# By name: the emulator command that injects the fault, and the one that repairs it.
KOCH_FAULTS = {
    "dead_servo": ("kill left_follower elbow_flex", "revive left_follower elbow_flex"),
    "overload": ("overload right_follower wrist_flex", "status"),
    "pulled_cable": ("unplug right_follower", "plug right_follower"),
    "frozen_camera": ("freeze side", "thaw side"),
}
