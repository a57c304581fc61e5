"""The cases recorded from the vendor's code."""

import dataclasses
import functools
import json

from streamk_jax import Tiling
from tests.datasets import read_text


@functools.cache
def recorded(name):
    return json.loads(read_text(f"streamk/{name}.json"))


def tiling_of(params):
    fields = {field.name for field in dataclasses.fields(Tiling)}
    return Tiling(**{name: value for name, value in params.items() if name in fields})
