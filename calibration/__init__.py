"""Fitting calibrations, and auditing the answers. docs/api.md describes the names below."""

from limphome.calibration.auditing.report.render import report_html
from limphome.calibration.auditing.run import Audit, Limits, audit
from limphome.calibration.refit import Refit, calibrate, undo_calibration

__all__ = ["Audit", "Limits", "Refit", "audit", "calibrate", "report_html", "undo_calibration"]
