"""One chip: its constants, each with its source."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from npu_model.numerics import Arithmetic

Value = bool | int | float | str | tuple[int | str, ...]

BASES = ("source", "doc", "derived", "reported", "assumed", "fitted", "override")
_ARITHMETIC_FIELDS = ("mmad", "narrowing", "fused_multiply_add", "subnormals", "hf32_bits")


class Constant(NamedTuple):
    """A hardware figure. `basis` is one of `BASES`; `source` says where it is from."""

    name: str
    value: Value
    basis: str
    source: str


@dataclasses.dataclass(frozen=True)
class Chip:
    """A chip's cores, memories, paths, rates and arithmetic. Make one with `get_chip`.

    `chip["name"]` reads any constant; `npu-model chips NAME --constants` lists them.
    """

    name: str
    family: str
    constants: tuple[Constant, ...] = dataclasses.field(repr=False)

    @functools.cached_property
    def _values(self) -> dict[str, Value]:
        return {constant.name: constant.value for constant in self.constants}

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __contains__(self, name: str) -> bool:
        return name in self._values

    @property
    def cube_cores(self) -> int:
        return int(self["cube_cores"])

    @property
    def vector_cores(self) -> int:
        return int(self["vector_cores"])

    @property
    def clock_mhz(self) -> float:
        return float(self["clock_mhz"])

    @property
    def ub_bytes(self) -> int:
        return self.capacity("UB")

    @property
    def unified(self) -> bool:
        """Whether one core holds both units, rather than a cube core having two vector cores."""
        return bool(self["unified"])

    @property
    def calibrated(self) -> bool:
        """Whether any of its constants was fitted to timings of this very chip."""
        return any(c.basis == "fitted" and not c.name.startswith("range_") for c in self.constants)

    @property
    def arithmetic(self) -> "Arithmetic":
        """The rounding rules that this chip is taken to have."""
        # Imported here so that listing chips does not load jax.
        from npu_model.numerics import Arithmetic

        return Arithmetic(**{name: self[name] for name in _ARITHMETIC_FIELDS if name in self})

    def with_fitted(
        self, values: Mapping[str, float], source: str, *, basis: str = "fitted"
    ) -> "Chip":
        constants = (
            Constant(old.name, float(f"{values[old.name]:.4g}"), basis, source)
            if old.name in values
            else old
            for old in self.constants
        )
        return dataclasses.replace(self, constants=tuple(constants))

    def capacity(self, memory: str) -> int:
        """Bytes in "UB", "L1", "L0A", "L0B" or "L0C" of one core, or in the shared "L2"."""
        return int(self[f"{memory.lower()}_bytes"])

    def copy_pipe(self, source: str, destination: str) -> str | None:
        """The pipe that copies between two memories, or None if the chip has no such path."""
        name = f"{source}_to_{destination}_pipe".lower()
        return str(self[name]) if name in self else None

    def to_dict(self) -> dict[str, Any]:
        constants = {
            name: {"value": value, "basis": basis, "source": source}
            for name, value, basis, source in self.constants
        }
        return {"name": self.name, "family": self.family, "constants": constants}
