"""Writes the files in this folder. Needs torch and safetensors; see README.md."""

from pathlib import Path

import torch
from safetensors.torch import save_file

FOLDER = Path(__file__).parent
TYPES = "float16 bfloat16 float32 float64 int8 uint8 int16 uint16 int32 int64 bool".split()  # noqa: SIM905

base = torch.arange(24, dtype=torch.float32).reshape(4, 6)
typed = {name: base.to(getattr(torch, name)) for name in TYPES}
views = {
    "transposed": base.T,
    "sliced": base[1:, 1::2],
    "expanded": base[1].expand(3, 6),
    "scalar": base[2, 3],
    "empty": base[:0],
    "negated": base._neg_view(),
    "parameter": torch.nn.Parameter(base),
    "nested": {"pair": (base[0], [base[1]]), "none": None, "text": "left out"},
    "scale": 0.125,
    "lengths": [3, 1],
}
layer = torch.nn.Linear(6, 4, bias=False)
layer.weight.data = base

torch.save(typed["bfloat16"], FOLDER / "one.pt")
torch.save(typed, FOLDER / "types.pt")
torch.save(views, FOLDER / "views.pt")
torch.save(layer.state_dict(), FOLDER / "state_dict.pt", pickle_protocol=4)
torch.save(layer, FOLDER / "module.pt")
torch.save(base, FOLDER / "legacy.pt", _use_new_zipfile_serialization=False)
save_file({n: x.clone() for n, x in typed.items()}, FOLDER / "types.safetensors", {"by": "torch"})
