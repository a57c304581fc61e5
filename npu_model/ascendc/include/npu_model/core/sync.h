// Flags and barriers, within a core and across cores.
#pragma once

#include "npu_model/core/tensors.h"

namespace npu_model {

constexpr uint8_t event_between(pipe_t source, pipe_t target) { return source << 4 | target; }

void set_flag(pipe_t source, pipe_t target, int id);
void wait_flag(pipe_t source, pipe_t target, int id);
void pipe_barrier(pipe_t pipe);
void cross_core_set_flag(int mode, pipe_t pipe, int id);
void cross_core_wait_flag(int mode, pipe_t pipe, int id);
// `cores` is 0 for all that were launched.
void sync_all(bool vector_cores_only, int cores);
// Signals from one vector core to another.
void post_signal(int block, int event);
void await_signal(int block, int event);
void signal_next_block();
void await_previous_block();

}  // namespace npu_model

namespace AscendC {

enum class HardEvent : uint8_t {
#define NPU_MODEL_BOTH_WAYS(a, b)                           \
    a##_##b = npu_model::event_between(PIPE_##a, PIPE_##b), \
    b##_##a = npu_model::event_between(PIPE_##b, PIPE_##a)
    NPU_MODEL_BOTH_WAYS(MTE2, MTE1),
    NPU_MODEL_BOTH_WAYS(MTE1, M),
    NPU_MODEL_BOTH_WAYS(MTE2, V),
    NPU_MODEL_BOTH_WAYS(MTE3, V),
    NPU_MODEL_BOTH_WAYS(M, V),
    NPU_MODEL_BOTH_WAYS(MTE3, MTE1),
    NPU_MODEL_BOTH_WAYS(MTE1, V),
    NPU_MODEL_BOTH_WAYS(MTE2, M),
    NPU_MODEL_BOTH_WAYS(M, FIX),
    NPU_MODEL_BOTH_WAYS(MTE3, MTE2),
    NPU_MODEL_BOTH_WAYS(S, V),
    NPU_MODEL_BOTH_WAYS(S, MTE2),
    NPU_MODEL_BOTH_WAYS(S, MTE3),
    NPU_MODEL_BOTH_WAYS(S, M),
    NPU_MODEL_BOTH_WAYS(S, FIX),
    NPU_MODEL_BOTH_WAYS(MTE2, FIX),
    NPU_MODEL_BOTH_WAYS(MTE3, FIX),
    NPU_MODEL_BOTH_WAYS(MTE1, FIX),
    NPU_MODEL_BOTH_WAYS(V, FIX),
#undef NPU_MODEL_BOTH_WAYS
    V_V = npu_model::event_between(PIPE_V, PIPE_V),
    FIX_FIX = npu_model::event_between(PIPE_FIX, PIPE_FIX),
    MAX = 255
};

using TEventID = int8_t;
enum class MemDsbT { ALL, DDR, UB, SEQ };

struct SyncAllConfig {
    pipe_t triggerPipe, waitPipe;
};
inline constexpr SyncAllConfig DEFAULT_SYNC_ALL_CONFIG = {PIPE_ALL, PIPE_ALL};

template <HardEvent kEvent>
void SetFlag(int32_t id) {
    npu_model::set_flag(pipe_t(int(kEvent) >> 4), pipe_t(int(kEvent) & 15), id);
}
template <HardEvent kEvent>
void WaitFlag(int32_t id) {
    npu_model::wait_flag(pipe_t(int(kEvent) >> 4), pipe_t(int(kEvent) & 15), id);
}
template <pipe_t kPipe>
void PipeBarrier() {
    npu_model::pipe_barrier(kPipe);
}
// The modelled scalar unit finishes each access before the next.
template <MemDsbT>
void DataSyncBarrier() {}

template <pipe_t kSource, pipe_t kTarget>
struct TQueSync {
    void SetFlag(TEventID id) { npu_model::set_flag(kSource, kTarget, id); }
    void WaitFlag(TEventID id) { npu_model::wait_flag(kSource, kTarget, id); }
};

template <uint8_t kMode, pipe_t kPipe>
void CrossCoreSetFlag(uint16_t id) {
    npu_model::cross_core_set_flag(kMode, kPipe, id);
}
template <uint8_t kMode = 0, pipe_t kPipe = PIPE_S>
void CrossCoreWaitFlag(uint16_t id) {
    npu_model::cross_core_wait_flag(kMode, kPipe, id);
}

template <bool kVectorOnly = true, const SyncAllConfig& kConfig = DEFAULT_SYNC_ALL_CONFIG>
void SyncAll() {
    if (kConfig.triggerPipe != PIPE_ALL || kConfig.waitPipe != PIPE_ALL) {
        npu_model::refuse("SyncAll on some pipes only");
    }
    npu_model::sync_all(kVectorOnly, 0);
}
// The words in GM that this form polls are left as they are.
template <bool kVectorOnly = true>
void SyncAll(const GlobalTensor<int32_t>&, const LocalTensor<int32_t>&, int32_t cores = 0) {
    npu_model::sync_all(kVectorOnly, cores);
}

// These too pass their signals outside the words in GM.
template <bool = true>
void IBSet(const GlobalTensor<int32_t>&, const LocalTensor<int32_t>&, int32_t block,
           int32_t event) {
    npu_model::post_signal(block, event);
}
template <bool = true>
void IBWait(const GlobalTensor<int32_t>&, const LocalTensor<int32_t>&, int32_t block,
            int32_t event) {
    npu_model::await_signal(block, event);
}
inline void InitDetermineComputeWorkspace(const GlobalTensor<int32_t>&,
                                          const LocalTensor<int32_t>&) {
    npu_model::sync_all(true, 0);
}
inline void WaitPreBlock(const GlobalTensor<int32_t>&, const LocalTensor<int32_t>&) {
    npu_model::await_previous_block();
}
inline void NotifyNextBlock(const GlobalTensor<int32_t>&, const LocalTensor<int32_t>&) {
    npu_model::signal_next_block();
}

}  // namespace AscendC

using npu_model::pipe_barrier;
using npu_model::set_flag;
using npu_model::wait_flag;
