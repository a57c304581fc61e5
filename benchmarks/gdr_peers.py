"""Finds other libraries' chunked gated delta rules on `sys.path`. See README.md to install them.

Each loader raises `ImportError` when its library is absent.
"""

import ast
import functools
import importlib.util
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name


def _functions_in(path: Path, pattern: str, **scope: Any) -> SimpleNamespace:
    """Defines the functions of a source file whose names match `pattern`, and nothing else."""
    module = ast.parse("from __future__ import annotations\n" + path.read_text())
    module.body[1:] = [
        node
        for node in module.body[1:]
        if (isinstance(node, ast.FunctionDef) and re.search(pattern, node.name))
        # Calls such as `f.defvjp(...)` belong to the functions.
        or (isinstance(node, ast.Expr) and re.search(pattern, ast.unparse(node).partition("(")[0]))
    ]
    scope |= {"functools": functools, "jax": jax, "jnp": jax.numpy, "lax": jax.lax}
    exec(compile(module, path, "exec"), scope)
    return SimpleNamespace(**scope)


def load_maxtext(name: str = "jax_chunk_gated_delta_rule") -> Callable[..., Any]:
    """A function of MaxText's Qwen3 model, without importing MaxText's many dependencies."""
    spec = importlib.util.find_spec("maxtext")
    if spec is None or not spec.submodule_search_locations:
        raise ImportError("No module named 'maxtext'")
    root = Path(spec.submodule_search_locations[0])
    try:
        packing = _functions_in(
            root / "kernels/attention/gdn_packing.py", "doubling|segment_(ids|m)"
        )
        model = _functions_in(
            root / "models/qwen3.py", name, gdn_packing=packing, checkpoint_name=checkpoint_name
        )
        return getattr(model, name)
    except (OSError, AttributeError) as error:
        raise ImportError(f"{root} is not laid out like MaxText 0.2.7: {error}") from None


def load_transformers() -> Callable[..., Any]:
    """transformers' torch version, unwrapped so that it cannot hand over to another kernel."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    return inspect.unwrap(torch_chunk_gated_delta_rule)


def load_flash_linear_attention() -> Callable[..., Any]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return chunk_gated_delta_rule


def load_tokamax() -> Callable[..., Any]:
    """Its Kimi delta attention with a scalar gate. That takes heads first, and no groups."""
    from tokamax._src.ops.kda.api import kimi_delta_attention

    def rule(q, k, v, g, beta):
        q, k = (x.repeat(v.shape[2] // k.shape[2], axis=2) for x in (q, k))
        tokens = (jax.numpy.moveaxis(x, 2, 0) for x in (q, k, v, g[..., None], beta))
        out, _ = kimi_delta_attention(*tokens, per_channel_gate=False, implementation="mosaic")
        return jax.numpy.moveaxis(out, 0, 2)

    return rule
