// What a kernel can ask about its core and its launch, and the calls for caches.
#pragma once

#include "npu_model/core/tensors.h"

namespace npu_model {

uint8_t* system_workspace();
void set_system_workspace(uint8_t* workspace);
// The part at the start of a workspace that the vendor's library keeps for itself.
int64_t system_workspace_bytes();
int64_t system_cycle();
void clean_data_cache(const Operand& tensor, bool entire);

// `block_idx` and its like are variables on the chip, and kernels also use the names for their own.
template <int64_t (*kRead)()>
struct SystemVariable {
    operator int64_t() const { return kRead(); }
};

inline int64_t group_index() { return core().block_index / core().sub_block_count; }
inline int64_t block_count() { return core().block_count; }
inline int64_t core_type() {
    return core().has_cube == core().has_vector ? AscendC::MIX
           : core().has_cube                    ? AscendC::AIC
                                                : AscendC::AIV;
}

}  // namespace npu_model

inline constexpr npu_model::SystemVariable<npu_model::group_index> block_idx;
inline constexpr npu_model::SystemVariable<npu_model::block_count> block_num;
inline constexpr npu_model::SystemVariable<npu_model::core_type> g_coreType;

inline int64_t get_block_idx() { return block_idx; }
inline int64_t get_block_num() { return block_num; }
inline int64_t get_subblockid() { return npu_model::core().sub_block_index; }
inline int64_t get_subblockdim() { return npu_model::core().sub_block_count; }
inline uint8_t* GetSysWorkSpacePtr() { return npu_model::system_workspace(); }

namespace AscendC {

using ::g_coreType;
using ::GetSysWorkSpacePtr;

inline int64_t GetBlockIdx() { return npu_model::core().block_index; }
inline int64_t GetBlockNum() { return npu_model::core().block_count; }
inline int64_t GetSubBlockIdx() { return npu_model::core().sub_block_index; }
inline int64_t GetSubBlockNum() { return npu_model::core().sub_block_count; }
inline int64_t GetTaskRatio() { return npu_model::core().sub_block_count; }
inline int64_t GetTaskRation() { return GetTaskRatio(); }
constexpr int16_t GetDataBlockSizeInBytes() { return ONE_BLK_SIZE; }
inline uint32_t GetRuntimeUBSize() { return npu_model::chip().capacity(Hardware::UB); }
inline int64_t GetSystemCycle() { return npu_model::system_cycle(); }

inline void SetSysWorkspace(GM_ADDR workspace) { npu_model::set_system_workspace(workspace); }
inline void SetSysWorkspaceForce(GM_ADDR workspace) { SetSysWorkspace(workspace); }
inline GM_ADDR GetUserWorkspace(GM_ADDR workspace) {
    return workspace ? workspace + npu_model::system_workspace_bytes() : nullptr;
}

inline void InitSocState() { npu_model::Record("init_soc_state").emit(); }

enum class CacheLine : uint64_t { SINGLE_CACHE_LINE, ENTIRE_DATA_CACHE };
enum class DcciDst : uint64_t { CACHELINE_ALL, CACHELINE_UB, CACHELINE_OUT, CACHELINE_ATOMIC };

template <class T, CacheLine kLines, DcciDst = DcciDst::CACHELINE_OUT>
void DataCacheCleanAndInvalid(const GlobalTensor<T>& tensor) {
    npu_model::clean_data_cache(tensor, kLines == CacheLine::ENTIRE_DATA_CACHE);
}
template <class T, CacheLine kLines, DcciDst>
void DataCacheCleanAndInvalid(const LocalTensor<T>& tensor) {
    npu_model::clean_data_cache(tensor, kLines == CacheLine::ENTIRE_DATA_CACHE);
}
template <class T>
void DataCachePreload(const GlobalTensor<uint64_t>&, T) {
    npu_model::approximate("DataCachePreload");
}
inline void ICachePreLoad(int64_t length) {
    npu_model::Record("i_cache_pre_load").number("length", length).emit();
}

}  // namespace AscendC
