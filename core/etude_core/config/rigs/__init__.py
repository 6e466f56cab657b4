"""The tables of `rig.toml` that belong to one kind of rig, each with its validation."""
