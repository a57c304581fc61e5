// Constants that kernels take from the vendor's headers, though the manual lists few of them.
#pragma once

#include "npu_model/core/language.h"

namespace AscendC {

constexpr int32_t DEFAULT_BLK_NUM = 8, DEFAULT_BLK_STRIDE = 1;
constexpr uint8_t DEFAULT_REPEAT_STRIDE = 8, HALF_DEFAULT_REPEAT_STRIDE = 4;
constexpr uint8_t ONE_FOURTH_DEFAULT_REPEAT_STRIDE = 2, MAX_REPEAT_TIMES = 255;
constexpr uint16_t DEFAULT_DATA_COPY_NBURST = 1, DEFAULT_DATA_COPY_STRIDE = 0;
constexpr uint64_t FULL_MASK = ~0ULL;
constexpr int32_t BLOCK_CUBE = 16, CUBE_MAX_SIZE = 256, DEFAULT_C0_SIZE = 32;
constexpr int32_t ONE_BYTE_BIT_SIZE = 8, HALF_FACTOR = 2, SIXTEEN = 16, K_MAX_DIM = 8;
constexpr int32_t ONE_BLK_FLOAT_NUM = 8, ONE_BLK_HALF_NUM = 16;
constexpr int32_t ONE_REPEAT_FLOAT_SIZE = 64, ONE_REPEAT_HALF_SIZE = 128;
constexpr int32_t B8_BYTE_SIZE = 1, B16_BYTE_SIZE = 2, B32_BYTE_SIZE = 4, B64_BYTE_SIZE = 8;
constexpr int32_t B8_DATA_NUM_PER_BLOCK = 32, B16_DATA_NUM_PER_BLOCK = 16;
constexpr int32_t B32_DATA_NUM_PER_BLOCK = 8;
constexpr int32_t B16_DATA_NUM_PER_REPEAT = 128, B32_DATA_NUM_PER_REPEAT = 64;
constexpr int32_t AIC_TYPE = AIC, AIV_TYPE = AIV, MIX_TYPE = MIX;
constexpr uint32_t VECTOR_REG_WIDTH = 256, BRCB_BROADCAST_NUMBER = 8;
// Values of unitFlag.
constexpr uint8_t UFMode0 = 0, UFMode2 = 2, UFMode3 = 3;
// The cross-core flags that SyncAll uses on the chip.
constexpr uint16_t SYNC_AIC_FLAG = 11, SYNC_AIV_FLAG = 12;
constexpr uint16_t SYNC_AIC_AIV_FLAG = 13, SYNC_AIV_ONLY_ALL = 14;

// Kernels size arrays and templates with these, so they go by the family and not by the chip's
// file. A test holds them to the built-in chips.
#if __NPU_ARCH__ == 2002
constexpr uint32_t TOTAL_UB_SIZE = 256 * 1024, TOTAL_L1_SIZE = 1024 * 1024;
constexpr uint32_t TOTAL_L0C_SIZE = 256 * 1024, RESERVED_WORKSPACE = 2 << 20;
#elif __NPU_ARCH__ == 3510
constexpr uint32_t TOTAL_UB_SIZE = 248 * 1024, TOTAL_L1_SIZE = 512 * 1024;
constexpr uint32_t TOTAL_L0C_SIZE = 256 * 1024, RESERVED_WORKSPACE = 16 << 20;
#else
constexpr uint32_t TOTAL_UB_SIZE = 192 * 1024 - 256, TOTAL_L1_SIZE = 512 * 1024 - 256;
constexpr uint32_t TOTAL_L0C_SIZE = 128 * 1024, RESERVED_WORKSPACE = 16 << 20;
#endif
constexpr uint32_t TOTAL_L0A_SIZE = 64 * 1024, TOTAL_L0B_SIZE = 64 * 1024;

constexpr uint32_t GetUBSizeInBytes() { return TOTAL_UB_SIZE; }
constexpr uint32_t GetVecLen() { return VECTOR_REG_WIDTH; }

}  // namespace AscendC
