"""Writes the files in this folder. Needs torch and safetensors; see README.md."""

import argparse
import collections
from pathlib import Path

import numpy as np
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

FLOAT8 = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]
powers = {name: (2 ** (base % 6)).to(getattr(torch, name)) for name in FLOAT8}
tensor, parameter = base.clone(), torch.nn.Parameter(base.clone())
tensor.note = parameter.note = "an attribute"
mixed = {
    "readable": {
        "tensor": tensor,
        "parameter": parameter,
        "array": base.numpy(),
        "fortran": np.asfortranarray(base.numpy()).astype(">f4"),
        "by_default": collections.defaultdict(list, {(1, "k"): base}),
        0.5: base,
    },
    "float8": powers,
    "scale": np.float32(0.125),
    "device": torch.device("cpu"),
    "options": argparse.Namespace(sizes={1, 2}, huge=10**700, data=b"\xff", dtype=torch.half),
    "complex": base.to(torch.complex64),
    "sparse": base.to_sparse(),
    "quantized": torch.quantize_per_tensor(base, 1, 0, torch.qint8),
    "meta": base.to("meta"),
    "words": np.array(["a"]),
}
torch.save(mixed, FOLDER / "mixed.pt")
torch.save(mixed, FOLDER / "mixed_5.pt", pickle_protocol=5)
save_file(powers | {"complex": mixed["complex"]}, FOLDER / "float8.safetensors")
