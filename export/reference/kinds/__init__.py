"""What the reference model does for each kind of target."""
