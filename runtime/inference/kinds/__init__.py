"""For each kind of target: its calibration, and how that turns outputs into answers."""
