// What host code may ask about the chip. The answers come from the chip that is modelled.
#pragma once

#include <cstdint>
#include <string>

#include "npu_model/core/runtime.h"

enum class NpuArch : uint32_t {
    DAV_1001 = 1001,
    DAV_2002 = 2002,
    DAV_2102 = 2102,
    DAV_2201 = 2201,
    DAV_3002 = 3002,
    DAV_3003 = 3003,
    DAV_3102 = 3102,
    DAV_3113 = 3113,
    DAV_3510 = 3510,
    DAV_5102 = 5102,
    DAV_RESV = 0xFFFF
};

namespace npu_model {

template <class T>
T by_family(T on_310p, T on_a2, T on_950) {
    Family family = chip().family;
    return family == Family::k310P ? on_310p : family == Family::kA2 ? on_a2 : on_950;
}

}  // namespace npu_model

namespace fe {

enum class LocalMemType { L0_A, L0_B, L0_C, L1, L2, UB, HBM, FB, BT, RESERVED };

class PlatFormInfos {
public:
    uint32_t GetCoreNum() const { return npu_model::chip().cube_cores; }
    uint32_t GetCoreNumByType(const std::string& type) const {
        return type == "VectorCore" ? npu_model::chip().vector_cores : GetCoreNum();
    }

    void GetLocalMemSize(LocalMemType memory, uint64_t& size) const {
        static const char* const names[] = {"l0a_bytes", "l0b_bytes", "l0c_bytes", "l1_bytes",
                                            "l2_bytes",  "ub_bytes",  nullptr,     "fb_bytes",
                                            "bt_bytes",  nullptr};
        const char* name = names[static_cast<int>(memory)];
        if (!name) npu_model::refuse("the size of global memory");
        size = static_cast<uint64_t>(npu_model::chip_constant(name));
    }

    // An entry of the vendor's platform file. Of an instruction's entry, code only asks whether it
    // is there and whether it names a type; the lists of types are assumed.
    bool GetPlatformRes(const std::string& section, const std::string& key,
                        std::string& value) const {
        using npu_model::by_family;
        auto number = [](const char* name) {
            return std::to_string(static_cast<int64_t>(npu_model::chip_constant(name)));
        };
        const char* text = nullptr;
        if (key == "SoC_version" || key == "Short_SoC_version") {
            text = by_family("Ascend310P", "Ascend910B", "Ascend950");
        } else if (key == "cube_vector_combine") {
            text = by_family("fuse", "split", "split");
        } else if (key == "Intrinsic_mmad") {
            text = by_family("s32s8s8,f16f16f16,f32f16f16", "s32s8s8,f32f16f16,f32f32f32",
                             "s32s8s8,f32f16f16,f32f32f32");
        } else if (key == "Intrinsic_fix_pipe_l0c2out") {
            text = by_family("", "f32,s32,f16", "f32,s32,f16");
        } else if (key == "Intrinsic_data_move_l12bt") {
            text = by_family("", "f16,f32,s32", "f16,f32,s32,bf16");
        } else if (key == "ai_core_cnt" || key == "cube_core_cnt") {
            value = number("cube_cores");
        } else if (key == "vector_core_cnt") {
            value = number("vector_cores");
        } else if (key == "cube_freq") {
            value = number("clock_mhz");
        } else {
            npu_model::refuse("GetPlatformRes(\"%s\", \"%s\")", section.c_str(), key.c_str());
        }
        if (text) value = text;
        return !value.empty();
    }
    bool GetPlatformResWithLock(const std::string& section, const std::string& key,
                                std::string& value) const {
        return GetPlatformRes(section, key, value);
    }
};

}  // namespace fe

namespace platform_ascendc {

using CoreMemType = fe::LocalMemType;
enum class SocVersion {
    ASCEND910,
    ASCEND910B,
    ASCEND310P,
    ASCEND310B,
    ASCEND950,
    ASCEND910_95 = ASCEND950,
    ASCEND910_55,
    ASCEND910_93,
    AS31XM1,
    ASCEND031,
    ASCEND035,
    ASCEND310,
    ASCEND610,
    ASCEND610Lite,
    BS9SX1A,
    MC61AM21A,
    MC62CM12A,
    KIRINX90,
    KIRIN9030,
    RESERVED_VERSION = 99999
};
enum class ReservedSize { RESERVED_SIZE_8K, RESERVED_SIZE_16K, RESERVED_SIZE_32K };

class PlatformAscendC {
public:
    explicit PlatformAscendC(const fe::PlatFormInfos* = nullptr) {}

    uint32_t GetCoreNum() const { return GetCoreNumAiv(); }
    uint32_t GetCoreNumAic() const { return npu_model::chip().cube_cores; }
    uint32_t GetCoreNumAiv() const { return npu_model::chip().vector_cores; }
    // The 310P's separate vector cores are not modelled, so a tiling must leave them out.
    uint32_t GetCoreNumVector() const { return 0; }
    uint32_t GetVecRegLen() const { return npu_model::by_family(0, 0, 256); }

    // An A3 answers as an A2.
    SocVersion GetSocVersion() const {
        return npu_model::by_family(SocVersion::ASCEND310P, SocVersion::ASCEND910B,
                                    SocVersion::ASCEND950);
    }
    NpuArch GetCurNpuArch() const {
        return npu_model::by_family(NpuArch::DAV_2002, NpuArch::DAV_2201, NpuArch::DAV_3510);
    }

    void GetCoreMemSize(CoreMemType memory, uint64_t& size) const {
        fe::PlatFormInfos().GetLocalMemSize(memory, size);
        // An A2 holds back 256 bytes of each (reported by tilelang-ascend: 196,352 and 524,032).
        if (memory == CoreMemType::UB || memory == CoreMemType::L1) {
            size -= npu_model::by_family(0, 256, 0);
        }
        if (memory == CoreMemType::UB) size -= reserved_bytes_;
    }
    void ReserveLocalMemory(ReservedSize size) { reserved_bytes_ = 8192 << static_cast<int>(size); }

    // In bytes per cycle, for one core.
    void GetCoreMemBw(CoreMemType memory, uint64_t& rate) const {
        if (memory != CoreMemType::L2 && memory != CoreMemType::HBM) {
            npu_model::fail("GetCoreMemBw takes L2 or HBM");
        }
        using npu_model::chip_constant;
        double gb_per_s =
            chip_constant(memory == CoreMemType::L2 ? "l2_gb_per_s" : "memory_gb_per_s");
        rate =
            static_cast<uint64_t>(1000 * gb_per_s / chip_constant("clock_mhz") / GetCoreNumAic());
    }

    uint32_t CalcTschNumBlocks(uint32_t slices, uint32_t cube_cores, uint32_t vector_cores) const {
        if (cube_cores == 0 || cube_cores > vector_cores) return slices;
        uint32_t ratio = vector_cores / cube_cores;
        return (slices + ratio - 1) / ratio;
    }
    uint32_t CalcTschBlockDim(uint32_t slices, uint32_t cube_cores, uint32_t vector_cores) const {
        return CalcTschNumBlocks(slices, cube_cores, vector_cores);
    }

    uint32_t GetLibApiWorkSpaceSize() const { return npu_model::by_family(2, 16, 16) << 20; }
    uint32_t GetResCubeGroupWorkSpaceSize() const { npu_model::refuse("CubeResGroup"); }
    uint32_t GetResGroupBarrierWorkSpaceSize() const { npu_model::refuse("GroupBarrier"); }

private:
    static inline uint32_t reserved_bytes_ = 0;
};

struct PlatformAscendCManager {
    // The chip is chosen by whoever runs the source, whatever name it gives here.
    static PlatformAscendC* GetInstance(const char* /*soc_version*/ = nullptr) {
        static PlatformAscendC platform;
        return &platform;
    }
};

}  // namespace platform_ascendc
