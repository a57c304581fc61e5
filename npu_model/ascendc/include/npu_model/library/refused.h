// Library calls that are not modelled. They compile, so that a branch which is not taken does no
// harm, and are refused by name when they run.
#pragma once

#include "npu_model/library/overloads.h"

namespace AscendC {

// The first argument is a tensor, so that a kernel's own scalar function of the name is not hidden.
#define NPU_MODEL_REFUSED_AS(name, ...)                      \
    template <__VA_ARGS__, class... Arguments>               \
    void name(const npu_model::LocalBase&, Arguments&&...) { \
        npu_model::refuse(#name);                            \
    }
#define NPU_MODEL_REFUSED(name)                                            \
    NPU_MODEL_REFUSED_AS(name, class T = void, bool = false, bool = false) \
    NPU_MODEL_REFUSED_AS(name, const auto& config, class T = void, class U = void)

NPU_MODEL_REFUSED(BatchNorm)
NPU_MODEL_REFUSED(Digamma)
NPU_MODEL_REFUSED(GroupNorm)
NPU_MODEL_REFUSED(Lgamma)
NPU_MODEL_REFUSED(ReduceXorSum)

// Only the 950 has these.
NPU_MODEL_REFUSED(AntiQuantize)
NPU_MODEL_REFUSED(BitwiseAnd)
NPU_MODEL_REFUSED(BitwiseNot)
NPU_MODEL_REFUSED(BitwiseOr)
NPU_MODEL_REFUSED(BitwiseXor)
NPU_MODEL_REFUSED(Clamp)
NPU_MODEL_REFUSED(Dequantize)
NPU_MODEL_REFUSED(Fma)
NPU_MODEL_REFUSED(Hypot)
NPU_MODEL_REFUSED(IsFinite)
NPU_MODEL_REFUSED(IsInf)
NPU_MODEL_REFUSED(IsNan)
NPU_MODEL_REFUSED(LogicalAnd)
NPU_MODEL_REFUSED(LogicalAnds)
NPU_MODEL_REFUSED(LogicalNot)
NPU_MODEL_REFUSED(LogicalOr)
NPU_MODEL_REFUSED(LogicalOrs)
NPU_MODEL_REFUSED(LogicalXor)
NPU_MODEL_REFUSED(PhiloxRandom)
NPU_MODEL_REFUSED(Quantize)
NPU_MODEL_REFUSED(Rint)
NPU_MODEL_REFUSED(SinCos)
NPU_MODEL_REFUSED(Where)

#undef NPU_MODEL_REFUSED
#undef NPU_MODEL_REFUSED_AS

}  // namespace AscendC
