"""An operator's session at a real-time rig."""
