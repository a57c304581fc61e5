"""How far one array is from another, by our measures and by the vendor's standards."""

from npu_model.compare.standards import Verdict, verdicts

__all__ = ["Verdict", "verdicts"]
