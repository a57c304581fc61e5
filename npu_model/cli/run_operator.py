"""Launches a kernel as the options of `run` say: through its tiling function, or by hand."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from npu_model.ascendc import Launch, Source
from npu_model.ascendc.child import Output
from npu_model.ascendc.operators.source import OperatorSource
from npu_model.cli import run_options


class Given(NamedTuple):
    arguments: Sequence[str]
    attributes: Sequence[str]
    inputs: Path | None
    block_dim: int | None
    tiling_key: int | None


def launched(source: Source, given: Given, output: Output) -> Launch:
    values = run_options.named_values(given.arguments)
    has_tiling = not values.keys().isdisjoint(source.parameters[-1:])
    by_hand = has_tiling or given.block_dim is not None or given.tiling_key is not None
    if isinstance(source, OperatorSource) and source.layout and not by_hand:
        return _called(source, values, given, output)
    if given.attributes:
        raise ValueError(
            "--attr is for an operator's own tiling function, which runs only for its folder, and "
            "only without --block-dim, --tiling-key or a tiling in --arg"
        )
    arguments = run_options.kernel_arguments(source, values, given.inputs)
    blocks = 1 if given.block_dim is None else given.block_dim
    if isinstance(source, OperatorSource):
        return source.launch(arguments, blocks, output=output, tiling_key=given.tiling_key)
    if given.tiling_key is not None:
        raise ValueError(f"--tiling-key is given, but {source.path.name} has no tiling keys")
    return source.launch(arguments, blocks, output=output)


def _called(source: OperatorSource, values: dict[str, Any], given: Given, output: Output) -> Launch:
    op_def = source.op_def
    names = [each.name for each in op_def.inputs + op_def.outputs]
    kinds = {each.name: each.kind for each in op_def.attributes}
    pairs = (run_options.pair("--attr", text) for text in given.attributes)
    attributes = {name: _attribute(text, kinds.get(name, "String")) for name, text in pairs}
    tensors = run_options.with_inputs(values, names, given.inputs)
    return source.call(tensors, attributes, output=output)


def _attribute(text: str, kind: str) -> Any:
    """Text that is no value stays text, and the operator's declaration then rejects it."""
    if kind == "String":
        return text
    listed = f"[{text}]" if kind.startswith("List") and not text.startswith("[") else text
    try:
        return float(text) if kind == "Float" else json.loads(listed.lower())
    except ValueError:
        return text
