"""Whether a dump differs from the reference by rounding or by a bug, and where."""

from npu_model.diagnosis.report import Diagnosis, Finding
from npu_model.diagnosis.verdicts import diagnose

__all__ = ["Diagnosis", "Finding", "diagnose"]
