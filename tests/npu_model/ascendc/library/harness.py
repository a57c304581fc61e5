"""A kernel that runs many uses of the AscendC library calls, and compares each with NumPy."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from npu_model import ascendc

F16, BF16, F32 = np.float16, ml_dtypes.bfloat16, np.float32
RNG = np.random.default_rng(0)
CPP = {"float16": "half", "bfloat16": "bfloat16_t", "float32": "float", "bool": "bool"}
_TOLERANCE = {"float16": 2e-3, "bfloat16": 8e-3, "float32": 3e-6}

_HEAD = """
#include "kernel_operator.h"
#include "tiling/tiling_api.h"
using namespace AscendC;

struct Case {
    TPipe pipe;
    GM_ADDR in;
    GM_ADDR out;
    uint32_t most = 0, least = 0, used = 0;

    Case(GM_ADDR in, GM_ADDR out) : in(in), out(out) {}
    LocalTensor<uint8_t> bytes(uint32_t size) {
        TBuf<> buffer;
        pipe.InitBuffer(buffer, size);
        used += (size + 31) / 32 * 32;
        return buffer.Get<uint8_t>();
    }
    template <class T>
    LocalTensor<T> load(uint32_t at, uint32_t size) {
        GlobalTensor<uint8_t> source;
        source.SetGlobalBuffer(in + at);
        auto tensor = bytes(size);
        DataCopy(tensor, source, size);
        return tensor.ReinterpretCast<T>();
    }
    template <class T>
    void store(LocalTensor<T> tensor, uint32_t at, uint32_t size) {
        GlobalTensor<uint8_t> target;
        target.SetGlobalBuffer(out + at);
        DataCopy(target, tensor.template ReinterpretCast<uint8_t>(), size);
    }
    // A temporary buffer of this size, and no other free UB.
    LocalTensor<uint8_t> only(uint32_t size) {
        auto tensor = bytes(size);
        uint64_t ub;
        platform.GetCoreMemSize(platform_ascendc::CoreMemType::UB, ub);
        bytes(ub - used - 8192);
        return tensor;
    }
    platform_ascendc::PlatformAscendC& platform =
        *platform_ascendc::PlatformAscendCManager::GetInstance();
};
#define SHAPE(...) ge::Shape(std::vector<int64_t>{__VA_ARGS__})
#define LEAST c.most, c.least
"""


class Case(NamedTuple):
    """`code` sees each array as a LocalTensor. Masked elements of a result are not compared."""

    code: str
    given: dict
    expected: dict
    slack: float = 1  # times the tolerance of the result's type
    floor: float = 1  # errors count relative to the expected size, or to this if that is smaller


def _padded(array):
    raw = np.ascontiguousarray(array).tobytes()
    return raw + bytes(-len(raw) % 32)


def run_cases(cases, chip, folder):
    """Returns the launch, and each case's results."""
    lines, data, places, end = [], bytearray(), {}, 0
    for name, case in cases.items():
        lines.append("{ Case c(in, out);")
        # Results start as zeros, unless they are inputs too.
        blank = {key: np.zeros(a.shape, a.dtype) for key, a in case.expected.items()}
        for key, array in (blank | case.given).items():
            raw, kind = _padded(array), CPP.get(array.dtype.name, f"{array.dtype.name}_t")
            lines.append(f"auto {key} = c.load<{kind}>({len(data)}, {len(raw)});")
            data += raw
        lines += [_flag("MTE2_V"), _flag("MTE2_MTE3"), case.code + ";", _flag("V_MTE3")]
        for key, array in case.expected.items():
            places[name, key], size = end, len(_padded(array))
            lines.append(f"c.store({key}, {end}, {size});")
            end += size
        lines.append("}")
    source = folder / "cases.asc"
    body = "\n".join(lines)
    source.write_text(
        f"{_HEAD}__global__ __vector__ void cases(GM_ADDR in, GM_ADDR out) {{\n{body}\n}}\n"
    )
    launch = ascendc.load(source, chip=chip).launch(
        {"in": np.frombuffer(data, np.uint8), "out": ascendc.empty(end, np.uint8)}
    )
    raw = np.asarray(launch.outputs["out"]).tobytes()
    return launch, {
        name: {
            key: np.frombuffer(raw, a.dtype, a.size, places[name, key]).reshape(a.shape)
            for key, a in case.expected.items()
        }
        for name, case in cases.items()
    }


def _flag(event):
    return f"SetFlag<HardEvent::{event}>(0); WaitFlag<HardEvent::{event}>(0);"


def assert_agrees(case, results):
    for key, expected in case.expected.items():
        kept = ~np.ma.getmaskarray(expected)
        got, wanted = (np.asarray(a)[kept].astype(np.float64) for a in (results[key], expected))
        tolerance = case.slack * _TOLERANCE.get(expected.dtype.name, 0)
        np.testing.assert_allclose(got, wanted, tolerance, tolerance * case.floor, err_msg=key)


def uniform(low, high, shape, dtype=F32):
    return RNG.uniform(low, high, shape).astype(dtype)


def wide(array):
    return array.astype(np.float64)


def first_columns(array, count):
    return np.ma.masked_array(
        array, np.broadcast_to(np.arange(array.shape[-1]) >= count, array.shape)
    )
