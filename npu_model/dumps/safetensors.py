""".safetensors files."""

from pathlib import Path

import safetensors

from npu_model.dumps.forms import Values

_TYPES = ("F16", "BF16", "F32", "F64", "BOOL", *(f"{s}{n}" for s in "IU" for n in (8, 16, 32, 64)))


def read_safetensors(path: Path) -> dict[str, Values]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            names = file.keys()
            for name in names:
                if (stored := file.get_slice(name).get_dtype()) not in _TYPES:
                    raise ValueError(f"{name} is {stored}; the types read are {', '.join(_TYPES)}")
            return {name: file.get_tensor(name) for name in names}
    except safetensors.SafetensorError as error:
        raise EOFError(str(error)[:200]) from None
