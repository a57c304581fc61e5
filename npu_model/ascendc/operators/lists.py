"""Lists of tensors as arguments. A generated kernel takes the tensors one by one, lays each list
out as include/npu_model/operators/tensor_list.h describes, and calls the author's kernel."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from npu_model.ascendc.arguments import Empty

NAMESPACE = "npu_model_lists"


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(hasattr(item, "dtype") for item in value)


def distinct(tensor: Any) -> Any:
    """The same contents as another object, which a launch gives memory of its own."""
    return copy.copy(tensor) if isinstance(tensor, Empty) else np.asarray(tensor).view()


def flattened(arguments: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in arguments.items():
        flat |= (
            dict(zip(_names(name, value), value, strict=True)) if is_list(value) else {name: value}
        )
    return flat


def gathered(outputs: Mapping[str, Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The outputs with each list whole again, if any tensor of it is an output."""
    whole = dict(outputs)
    for name, value in arguments.items():
        if is_list(value) and any(item in outputs for item in _names(name, value)):
            whole[name] = [
                whole.pop(*item) for item in zip(_names(name, value), value, strict=True)
            ]
    return whole


def _names(name: str, tensors: Any) -> list[str]:
    return [f"{name}__{place}" for place in range(len(tensors))]


def wrapper(entry: str, head: str, arguments: Mapping[str, Any]) -> str:
    """C++ for the kernel NAMESPACE::<name>. `arguments` are in the order of the parameters."""
    lines = []
    for name, value in arguments.items():
        if is_list(value):
            words = []
            for place, tensor in enumerate(value):
                words += [len(tensor.shape) | place << 32, *(tensor.shape or [1])]
            items = [
                8 * (1 + len(words)),
                *words,
                *(f"(uint64_t){each}" for each in _names(name, value)),
            ]
            lines.append(f"uint64_t {name}_list[] = {{{', '.join(map(str, items))}}};")
            lines.append(f"GM_ADDR {name} = (GM_ADDR){name}_list;")
    cores = " ".join(re.findall(r"__mix__\s*\([^)]*\)|__vector__|__cube__", head))
    parameters = ", ".join(f"GM_ADDR {name}" for name in flattened(arguments))
    name = entry.partition("<")[0].rpartition("::")[2]
    return (
        f'#line 1 "<the lists>"\nnamespace {NAMESPACE} {{\n'
        f"__global__ {cores} void {name}({parameters}) {{\n"
        f"{' '.join(lines)} ::{entry}({', '.join(arguments)}); }} }}\n"
    )
