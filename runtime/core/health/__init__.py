"""Whether each sensor is present, and if not, why. Start at `machine`."""
