"""The algorithm choices of the kernel, as a value."""

import dataclasses

from gdr_jax.tiling import Paths
from npu_model.arguments import one_of
from npu_model.kernel.operands import true_or_false, type_name

CHOICES = {
    "scan": ("auto", "hillis_steele", "serial"),
    "inverse": ("auto", "blocked", "rows"),
    "products": ("auto", "cube", "vector"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Variant:
    """Which algorithm each chunk runs. The defaults are the kernel's.

    "auto" follows the kernel's conditions, which depend on the chunk's length and the tiling.
    Any other choice holds for every chunk, whether or not it would fit the chip.

    Attributes:
        scan: The prefix sum of g: "hillis_steele" or "serial".
        inverse: "blocked" (16, 32, 64, joined on the cube) or "rows" (substitution in fp32).
        products: "cube" (fp16 operands) or "vector" (row by row in fp32).
        split: Whether a left operand enters the cube as hi + residual, or as one fp16 value.
        state_type: The type in which the state passes from one chunk to the next.

    Example:
        >>> Variant(split=False).products
        'auto'
    """

    scan: str = "auto"
    inverse: str = "auto"
    products: str = "auto"
    split: bool = True
    state_type: str = "float32"

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            one_of(name, getattr(self, name), choices)
        object.__setattr__(self, "split", true_or_false("split", self.split))
        object.__setattr__(self, "state_type", type_name("state_type", self.state_type))


def overridden(paths: Paths, variant: Variant) -> Paths:
    """The paths under `variant` of a chunk for which the kernel would take `paths`."""
    return paths._replace(
        scan=paths.scan if variant.scan == "auto" else variant.scan == "hillis_steele",
        blocked=paths.blocked if variant.inverse == "auto" else variant.inverse == "blocked",
        cube=paths.cube if variant.products == "auto" else variant.products == "cube",
    )


VECTOR_ONLY = Variant(scan="serial", inverse="rows", products="vector")
"""The kernel's first revision, which did not use the cube."""
