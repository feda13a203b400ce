"""For each kind of target: how its calibration is fitted, and how its answers are scored."""
