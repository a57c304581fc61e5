"""Folders of inputs and expected outputs, and the probe that tells a chip's arithmetic."""

from npu_model.golden.folders import FolderDiagnosis, diagnose_folder, write_cases
from npu_model.golden.probe import Identification, identify, identify_folder, write_probe

__all__ = [
    "FolderDiagnosis",
    "Identification",
    "diagnose_folder",
    "identify",
    "identify_folder",
    "write_cases",
    "write_probe",
]
