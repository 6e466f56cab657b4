"""Action selection for one observation."""
