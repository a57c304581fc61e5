// What is not modelled. One unknown name would fail a whole file, even in a branch that never runs,
// so calls are declared and refuse when they are reached.
#pragma once

#include "npu_model/core/runtime.h"

namespace npu_model {

struct AnyResult {
    template <class T>
    operator T() const {
        refuse("this result");
    }
};

}  // namespace npu_model

#define NPU_MODEL_REFUSING(name, ...)                  \
    template <__VA_ARGS__, class... Arguments>         \
    ::npu_model::AnyResult name(const Arguments&...) { \
        ::npu_model::refuse(#name);                    \
    }
// It takes any arguments, and template arguments that are types, values, or types and then values.
#define NPU_MODEL_UNMODELLED(name)                 \
    NPU_MODEL_REFUSING(name, class...)             \
    NPU_MODEL_REFUSING(name, auto, auto...)        \
    NPU_MODEL_REFUSING(name, class, auto, auto...) \
    NPU_MODEL_REFUSING(name, class, class, auto, auto...)

namespace AscendC {

// clang-format off
NPU_MODEL_UNMODELLED(CheckLocalMemoryIA)
NPU_MODEL_UNMODELLED(CreateCubeResGroup)
NPU_MODEL_UNMODELLED(GetArchVersion)
NPU_MODEL_UNMODELLED(GetHcclContext)
NPU_MODEL_UNMODELLED(GetICachePreloadStatus)
NPU_MODEL_UNMODELLED(GetProgramCounter)
NPU_MODEL_UNMODELLED(GetStoreAtomicConfig)
NPU_MODEL_UNMODELLED(InitDump)
NPU_MODEL_UNMODELLED(LoadDataUnzip)
NPU_MODEL_UNMODELLED(LoadImageToLocal)
NPU_MODEL_UNMODELLED(LoadUnzipIndex)
NPU_MODEL_UNMODELLED(MarkStamp)
NPU_MODEL_UNMODELLED(MetricsProfStart)
NPU_MODEL_UNMODELLED(MetricsProfStop)
NPU_MODEL_UNMODELLED(NotifyEvent)
NPU_MODEL_UNMODELLED(SetAippFunctions)
NPU_MODEL_UNMODELLED(SetNextTaskStart)
NPU_MODEL_UNMODELLED(SetStoreAtomicConfig)
NPU_MODEL_UNMODELLED(SetSyncBaseAddr)
NPU_MODEL_UNMODELLED(WaitEvent)
NPU_MODEL_UNMODELLED(WaitPreTaskEnd)
NPU_MODEL_UNMODELLED(GetCtrlSpr)
NPU_MODEL_UNMODELLED(SetCtrlSpr)
NPU_MODEL_UNMODELLED(ResetCtrlSpr)
NPU_MODEL_UNMODELLED(GetSaturationFlag)
NPU_MODEL_UNMODELLED(SetSaturationFlag)

// Only the 950 has these, so on other chips the names are free for the author's use.
#if __NPU_ARCH__ == 3510
NPU_MODEL_UNMODELLED(AbsSub)
NPU_MODEL_UNMODELLED(AllocMutexID)
NPU_MODEL_UNMODELLED(Ands)
NPU_MODEL_UNMODELLED(AtomicAdd)
NPU_MODEL_UNMODELLED(AtomicCas)
NPU_MODEL_UNMODELLED(AtomicExch)
NPU_MODEL_UNMODELLED(AtomicMax)
NPU_MODEL_UNMODELLED(AtomicMin)
NPU_MODEL_UNMODELLED(ClearSpr)
NPU_MODEL_UNMODELLED(DeInterleave)
NPU_MODEL_UNMODELLED(Divs)
NPU_MODEL_UNMODELLED(ExpSub)
NPU_MODEL_UNMODELLED(GetSpr)
NPU_MODEL_UNMODELLED(GetSsbufBaseAddr)
NPU_MODEL_UNMODELLED(Interleave)
NPU_MODEL_UNMODELLED(MmadMx)
NPU_MODEL_UNMODELLED(Mull)
NPU_MODEL_UNMODELLED(MulsCast)
NPU_MODEL_UNMODELLED(Neg)
NPU_MODEL_UNMODELLED(Nop)
NPU_MODEL_UNMODELLED(Ors)
NPU_MODEL_UNMODELLED(Prelu)
NPU_MODEL_UNMODELLED(ReleaseMutexID)
NPU_MODEL_UNMODELLED(Subs)
NPU_MODEL_UNMODELLED(Truncate)
#endif

// The library's inner functions, which some of the vendor's operators call.
NPU_MODEL_UNMODELLED(DataCopyGM2UBImpl)
NPU_MODEL_UNMODELLED(DataCopyPadGm2UBImpl)
NPU_MODEL_UNMODELLED(DataCopyPadUB2GMImpl)
NPU_MODEL_UNMODELLED(DataCopyUB2GMImpl)
NPU_MODEL_UNMODELLED(DuplicateImpl)
NPU_MODEL_UNMODELLED(LoadDataImpl)
NPU_MODEL_UNMODELLED(MmadImpl)
NPU_MODEL_UNMODELLED(TransDataTo5HDImpl)
// clang-format on

enum class PipeMode : uint8_t { SCALAR_MODE, MTE3_MODE, MAX };

template <PipeMode>
struct GroupBarrier {
    GroupBarrier(GM_ADDR, uint32_t, uint32_t) { npu_model::refuse("GroupBarrier"); }
    void Arrive(uint32_t) {}
    void Wait(uint32_t) {}
    uint64_t GetWorkspaceLen() { return 0; }
};

namespace Reg {}

}  // namespace AscendC

// Whole ways of programming cannot be declared name by name. They stop the compiler instead.
#define NPU_MODEL_PRAGMA(text) _Pragma(#text)
#define NPU_MODEL_REGISTER_API \
    NPU_MODEL_PRAGMA(GCC error "the register API (Reg, MicroAPI) is not modelled")
#define NPU_MODEL_SIMT NPU_MODEL_PRAGMA(GCC error "SIMT is not modelled")
#define NPU_MODEL_HCCL NPU_MODEL_PRAGMA(GCC error "HCCL is not modelled")
#define NPU_MODEL_TENSOR_API NPU_MODEL_PRAGMA(GCC error "the tensor API is not modelled")

#define MicroAPI NPU_MODEL_REGISTER_API
#define RegTensor NPU_MODEL_REGISTER_API
#define MaskReg NPU_MODEL_REGISTER_API
#define __VEC_SCOPE__ NPU_MODEL_REGISTER_API
#define __simd_vf__ NPU_MODEL_REGISTER_API
#define __simd_callee__ NPU_MODEL_REGISTER_API
#define Simt NPU_MODEL_SIMT
#define __simt_vf__ NPU_MODEL_SIMT
#define __simt_callee__ NPU_MODEL_SIMT
#define threadIdx NPU_MODEL_SIMT
#define Hccl NPU_MODEL_HCCL
#define Mc2InitTiling NPU_MODEL_HCCL
#define TensorTrait NPU_MODEL_TENSOR_API
