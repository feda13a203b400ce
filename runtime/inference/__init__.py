"""From windows to predictions: the bundle, its back ends and its calibration."""
