// DataCopy in whole blocks, with its changes of layout, and the atomic modes.
#pragma once

#include "npu_model/calls/operands.h"

namespace npu_model::calls {

// A field that the 950 has widened.
#if defined(__NPU_ARCH__) && __NPU_ARCH__ == 3510
template <class Narrow, class Wide>
using FieldByChip = Field<Wide>;
#else
template <class Narrow, class Wide>
using FieldByChip = Field<Narrow>;
#endif

}  // namespace npu_model::calls

namespace AscendC {

struct DataCopyParams {
    using Number = npu_model::Field<uint16_t>;

    Number blockCount = 1, blockLen;
    union {
        Number srcStride = 0;
        Number srcGap;
    };
    union {
        Number dstStride = 0;
        Number dstGap;
    };

    constexpr DataCopyParams() {}
    constexpr DataCopyParams(Number count, Number length, Number src_gap, Number dst_gap)
        : blockCount(count), blockLen(length), srcStride(src_gap), dstStride(dst_gap) {}
};

struct Nd2NzParams {
    using Number = npu_model::Field<uint16_t>;
    using Size = npu_model::calls::FieldByChip<uint16_t, uint32_t>;
    using Pitch = npu_model::calls::FieldByChip<uint16_t, uint64_t>;

    Number ndNum, nValue;
    Size dValue;
    Pitch srcNdMatrixStride, srcDValue;
    Number dstNzC0Stride, dstNzNStride;
    Size dstNzMatrixStride;

    constexpr Nd2NzParams() = default;
    constexpr Nd2NzParams(Number matrices, Number rows, Size columns, Pitch src_matrix,
                          Pitch src_pitch, Number dst_strip, Number dst_row, Size dst_matrix)
        : ndNum(matrices),
          nValue(rows),
          dValue(columns),
          srcNdMatrixStride(src_matrix),
          srcDValue(src_pitch),
          dstNzC0Stride(dst_strip),
          dstNzNStride(dst_row),
          dstNzMatrixStride(dst_matrix) {}
};

struct Nz2NdParamsFull {
    using Number = npu_model::Field<uint16_t>;

    Number ndNum = 1, nValue, dValue, srcNdMatrixStride = 1, srcNStride, dstDStride;
    Number dstNdMatrixStride = 1;

    constexpr Nz2NdParamsFull() = default;
    constexpr Nz2NdParamsFull(Number matrices, Number rows, Number columns, Number src_matrix,
                              Number src_strip, Number dst_pitch, Number dst_matrix)
        : ndNum(matrices),
          nValue(rows),
          dValue(columns),
          srcNdMatrixStride(src_matrix),
          srcNStride(src_strip),
          dstDStride(dst_pitch),
          dstNdMatrixStride(dst_matrix) {}
};

struct SliceInfo {
    uint32_t startIndex = 0, endIndex = 0, stride = 0, burstLen = 0, shapeValue = 0;

    constexpr SliceInfo() = default;
    constexpr SliceInfo(uint32_t start, uint32_t end, uint32_t gap, uint32_t blocks,
                        uint32_t size = 0)
        : startIndex(start), endIndex(end), stride(gap), burstLen(blocks), shapeValue(size) {}
};

}  // namespace AscendC

namespace npu_model::calls {

// An Mmad with cmatrixSource and no bias tensor reads the bias table from its start.
struct BiasTableStart {
    Operand tensor;
};

inline Record data_copy(const Operand& dst, const Operand& src) {
    if (src.memory() == Hardware::L0C) refuse("DataCopy from L0C with these parameters");
    if (dst.memory() == Hardware::BIAS && dst.local.address == 0) {
        per_core<BiasTableStart>().tensor = dst;
    }
    return Record("data_copy").tensor("dst", dst).tensor("src", src);
}

inline void copy_count(const Operand& dst, const Operand& src, uint32_t count) {
    int64_t block = kBlockBytes / element_bytes(src), dropped = count % block;
    if (dropped) {
        report(Severity::kError, "misaligned", "round the count up, or use DataCopyPad",
               "DataCopy moves whole 32-byte blocks, so it drops the last %d of %u elements",
               static_cast<int>(dropped), count);
    }
    if (count > dropped) data_copy(dst, src).number("count", count - dropped).emit();
}

inline void copy_bursts(const Operand& dst, const Operand& src,
                        const AscendC::DataCopyParams& given) {
    // The Builder counts 32-byte blocks on the way to the cube's two tables too.
    int64_t unit = dst.memory() == Hardware::BIAS ? 1 : dst.memory() == Hardware::FIXBUF ? 2 : 0;
    unit = unit == 0 ? 1 : on(Family::k950) ? unit : 2 * unit;
    int64_t bursts = given.blockCount;
    data_copy(dst, src)
        .number("block_count", bursts)
        .number("block_len", unit * given.blockLen)
        .number("src_stride", stride_if(bursts > 1, given.srcStride))
        .number("dst_stride", unit * stride_if(bursts > 1, given.dstStride))
        .emit();
}

inline void copy_nd2nz(const Operand& dst, const Operand& src, const AscendC::Nd2NzParams& given) {
    int64_t matrices = given.ndNum, rows = given.nValue, columns = given.dValue;
    bool has_strips = columns * element_bytes(src) > kBlockBytes;
    Record record("data_copy_nd2nz");
    record.tensor("dst", dst).tensor("src", src).number("rows", rows).number("columns", columns);
    if (has_strips) record.number("dst_c0_stride", given.dstNzC0Stride);
    if (rows > 1) {
        record.number("src_pitch", given.srcDValue).number("dst_n_stride", given.dstNzNStride);
    }
    record.number("matrices", matrices)
        .number("src_matrix_stride", stride_if(matrices > 1, given.srcNdMatrixStride))
        .number("dst_matrix_stride", stride_if(matrices > 1, given.dstNzMatrixStride))
        .emit();
}

inline void copy_nz2nd(const Operand& dst, const Operand& src,
                       const AscendC::Nz2NdParamsFull& given) {
    int64_t matrices = given.ndNum;
    Record("data_copy_nz2nd")
        .tensor("dst", dst)
        .tensor("src", src)
        .number("rows", given.nValue)
        .number("columns", given.dValue)
        .number("dst_pitch", given.dstDStride)
        .number("src_n_stride", given.srcNStride)
        .number("matrices", matrices)
        .number("src_matrix_stride", stride_if(matrices > 1, given.srcNdMatrixStride))
        .number("dst_matrix_stride", stride_if(matrices > 1, given.dstNdMatrixStride))
        .emit();
}

// The bursts that a list of SliceInfo picks from a tensor. Its first axis is the innermost.
struct Slices {
    Operand tensor;
    const AscendC::SliceInfo* axes;
    AscendC::ShapeInfo shape;

    int64_t length(uint32_t axis) const {
        return axis ? 1 : axes[0].burstLen * kBlockBytes / element_bytes(tensor);
    }
    int64_t step(uint32_t axis) const { return length(axis) + axes[axis].stride; }

    int64_t count(uint32_t axis) const {
        const AscendC::SliceInfo& slice = axes[axis];
        int64_t span = int64_t{slice.endIndex} - slice.startIndex + 1 + slice.stride;
        if (span <= 0 || !length(axis) || span % step(axis) || (axis && slice.burstLen != 1)) {
            refuse("DataCopy with a SliceInfo that is not whole bursts, as on axis %u,", axis);
        }
        return span / step(axis);
    }

    Operand burst(int64_t number, uint32_t rank) const {
        int64_t offset = 0, pitch = 1;
        for (uint32_t axis = 0; axis < rank; number /= count(axis++)) {
            offset += (axes[axis].startIndex + number % count(axis) * step(axis)) * pitch;
            pitch *= axes[0].shapeValue ? axes[axis].shapeValue : shape.shape[axis];
            if (!pitch && axis + 1 < rank) fail("a DataCopy of slices needs each shapeValue");
        }
        return tensor.plus_bytes(offset * element_bytes(tensor));
    }
};

inline void copy_slices(const Slices& dst, const Slices& src, uint32_t rank) {
    if (rank < 1 || rank > 8) fail("dimValue must be from 1 to 8; got %u", rank);
    int64_t bursts = 1;
    for (uint32_t axis = 0; axis < rank; bursts *= src.count(axis++)) {
        if (dst.count(axis) != src.count(axis) || dst.length(axis) != src.length(axis)) {
            refuse("DataCopy between slices of different shapes");
        }
    }
    approximate("DataCopy of slices");
    for (int64_t n = 0; n < bursts; ++n) {
        copy_count(dst.burst(n, rank), src.burst(n, rank), src.length(0));
    }
}

struct AtomicMode {
    const char* method = nullptr;
};

inline void set_atomic(const char* method, ElementType type) {
    per_core<AtomicMode>().method = method;
    if (method) Record(method).type("dtype", type).emit();
}

}  // namespace npu_model::calls

namespace AscendC {

#define NPU_MODEL_PATH(To, From)                                                             \
    template <class T>                                                                       \
    void DataCopy(const To<T>& dst, const From<T>& src, const uint32_t count) {              \
        using npu_model::calls::movable;                                                     \
        if (std::is_same_v<T, int4b_t>) npu_model::refuse("DataCopy of a count of int4b_t"); \
        npu_model::calls::copy_count(movable(dst), movable(src), count);                     \
    }                                                                                        \
    template <class T>                                                                       \
    void DataCopy(const To<T>& dst, const From<T>& src, const DataCopyParams& params) {      \
        using npu_model::calls::movable;                                                     \
        npu_model::calls::copy_bursts(movable(dst), movable(src), params);                   \
    }                                                                                        \
    template <class T>                                                                       \
    void DataCopy(const To<T>& dst, const From<T>& src, const SliceInfo dst_slices[],        \
                  const SliceInfo src_slices[], const uint32_t rank = 1) {                   \
        using npu_model::calls::movable;                                                     \
        npu_model::calls::copy_slices({movable(dst), dst_slices, dst.GetShapeInfo()},        \
                                      {movable(src), src_slices, src.GetShapeInfo()}, rank); \
    }
NPU_MODEL_PATH(LocalTensor, GlobalTensor)
NPU_MODEL_PATH(GlobalTensor, LocalTensor)
NPU_MODEL_PATH(LocalTensor, LocalTensor)
#undef NPU_MODEL_PATH

// To the bias table, which widens.
template <class T, class U>
void DataCopy(const LocalTensor<T>& dst, const LocalTensor<U>& src, const DataCopyParams& params) {
    npu_model::calls::copy_bursts(dst, src, params);
}

template <class T, bool kSmallC0 = false>
void DataCopy(const LocalTensor<T>& dst, const GlobalTensor<T>& src, const Nd2NzParams& params) {
    using npu_model::calls::movable;
    if (kSmallC0) npu_model::refuse("DataCopy with enableSmallC0");
    npu_model::calls::copy_nd2nz(movable(dst), movable(src), params);
}

template <class T>
void DataCopy(const LocalTensor<T>& dst, const LocalTensor<T>& src, const Nd2NzParams& params) {
    using npu_model::calls::movable;
    npu_model::calls::copy_nd2nz(movable(dst), movable(src), params);
}

template <class T>
void DataCopy(const GlobalTensor<T>& dst, const LocalTensor<T>& src,
              const Nz2NdParamsFull& params) {
    npu_model::calls::copy_nz2nd(dst, src, params);
}

template <class T>
void SetAtomicAdd() {
    npu_model::calls::set_atomic("set_atomic_add", npu_model::element_type<T>());
}

template <class T>
void SetAtomicMax() {
    npu_model::calls::set_atomic("set_atomic_max", npu_model::element_type<T>());
}

template <class T>
void SetAtomicMin() {
    npu_model::calls::set_atomic("set_atomic_min", npu_model::element_type<T>());
}

template <class T>
void SetAtomicType() {
    const char* method = npu_model::per_core<npu_model::calls::AtomicMode>().method;
    npu_model::calls::set_atomic(method, npu_model::element_type<T>());
}

inline void SetAtomicNone() {
    npu_model::per_core<npu_model::calls::AtomicMode>() = {};
    npu_model::Record("set_atomic_none").emit();
}

inline void DisableDmaAtomic() { SetAtomicNone(); }

}  // namespace AscendC
