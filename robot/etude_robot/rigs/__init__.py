"""One `RigBackend` for each kind of rig: its robot spec, its devices and its checks."""
