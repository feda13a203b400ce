"""Fitting calibrations, and auditing how good the answers are. docs/api.md describes the names below."""

from limphome.calibration.auditing import Audit, Limits, audit
from limphome.calibration.refitting import Refit, calibrate, undo_calibration
from limphome.calibration.report import report_html

__all__ = ["Audit", "Limits", "Refit", "audit", "calibrate", "report_html", "undo_calibration"]
