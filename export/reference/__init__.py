"""The reference model, and its training. Start at `training`."""
