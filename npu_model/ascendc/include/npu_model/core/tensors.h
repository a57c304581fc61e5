// LocalTensor and GlobalTensor: typed addresses.
#pragma once

#include "npu_model/core/record.h"

namespace AscendC {

enum class DataFormat : uint8_t { ND, NZ, NCHW, NC1HWC0, NHWC, NCDHW, NDC1HWC0, FRACTAL_Z_3D };
enum class CacheMode {
    CACHE_MODE_DISABLE,
    CACHE_MODE_NORMAL,
    CACHE_MODE_LAST,
    CACHE_MODE_PERSISTENT
};
enum class CacheRwMode { READ = 1, WRITE, RW };

struct ShapeInfo {
    static constexpr int kMostAxes = 8;

    ShapeInfo() = default;
    ShapeInfo(uint8_t axes, const uint32_t sizes[], DataFormat format = DataFormat::ND)
        : ShapeInfo(axes, sizes, axes, sizes, format) {}
    ShapeInfo(uint8_t axes, const uint32_t sizes[], uint8_t original_axes,
              const uint32_t original_sizes[], DataFormat format)
        : shapeDim(axes), originalShapeDim(original_axes), dataFormat(format) {
        if (axes > kMostAxes || original_axes > kMostAxes) {
            npu_model::fail("a ShapeInfo has at most %d axes", kMostAxes);
        }
        std::memcpy(shape, sizes, axes * sizeof(uint32_t));
        std::memcpy(originalShape, original_sizes, original_axes * sizeof(uint32_t));
    }

    uint8_t shapeDim = 0, originalShapeDim = 0;
    uint32_t shape[kMostAxes] = {}, originalShape[kMostAxes] = {};
    DataFormat dataFormat = DataFormat::ND;
};

inline int GetShapeSize(const ShapeInfo& info) {
    int size = info.shapeDim != 0;
    for (int axis = 0; axis < info.shapeDim; ++axis) size *= info.shape[axis];
    return size;
}

template <class T>
using PrimT = T;
using TTagType = int32_t;
using TBufHandle = uint8_t*;

// What EnQue and FreeTensor read, and SetAddr takes.
struct TBuffAddr {
    uint32_t dataLen = 0;
    uint32_t bufferAddr = 0;
    TBufHandle bufferHandle = nullptr;
    uint8_t logicPos = 0;
};

}  // namespace AscendC

namespace npu_model {

// What a LocalTensor holds whatever its type.
struct LocalBase {
    LocalRegion region;
    void* slot = nullptr;  // the queue's slot that it came from
    AscendC::ShapeInfo shape_info;

    uint32_t GetLength() const { return region.size_bytes; }
    int32_t GetPosition() const { return static_cast<int32_t>(region.position); }
    AscendC::TBufHandle GetBufferHandle() const { return static_cast<uint8_t*>(slot); }
    void SetBufferLen(uint32_t size_bytes) { region.size_bytes = size_bytes; }
    void SetShapeInfo(const AscendC::ShapeInfo& info) { shape_info = info; }
    AscendC::ShapeInfo GetShapeInfo() const { return shape_info; }
    void SetUserTag(AscendC::TTagType tag);
    AscendC::TTagType GetUserTag() const;
    void SetAddr(const AscendC::TBuffAddr& address);
};

// A buffer that does not come from the TPipe.
LocalRegion placed_by_author(TPosition position, int64_t address, int64_t size_bytes);
// The bytes that `elements` take. An offset into int4 that is not a whole byte fails.
int64_t bytes_of(int64_t elements, int64_t element_bits);

}  // namespace npu_model

namespace AscendC {

template <class T>
class LocalTensor : public npu_model::LocalBase {
public:
    using PrimType = T;

    LocalTensor() = default;
    explicit LocalTensor(const npu_model::LocalRegion& place) { region = place; }
    LocalTensor(TPosition position, uint32_t address, uint32_t count) {
        region = npu_model::placed_by_author(position, address, bytes(count));
    }

    operator npu_model::Operand() const { return {npu_model::element_type<T>(), region}; }

    template <class Expression, class = typename Expression::IsTensorExpression>
    void operator=(const Expression& expression) const {
        expression.assign_to(*this);
    }

    LocalTensor operator[](uint32_t offset) const {
        LocalTensor rest = *this;
        // Addresses have 32 bits, so a negative offset leads backwards.
        int64_t skipped = bytes(static_cast<int32_t>(offset));
        rest.region.address += skipped;
        rest.region.size_bytes -= skipped;
        return rest;
    }
    template <class U>
    LocalTensor<U> ReinterpretCast() const {
        LocalTensor<U> other;
        static_cast<LocalBase&>(other) = *this;
        return other;
    }

    T GetValue(uint32_t index) const {
        T value;
        npu_model::read_element((*this)[index], &value, sizeof(T));
        return value;
    }
    template <class U>
    void SetValue(uint32_t index, U given) const {
        T value = static_cast<T>(given);
        npu_model::write_element((*this)[index], &value, sizeof(T));
    }
    T& operator()(uint32_t index) const { return *reinterpret_cast<T*>(GetPhyAddr(index)); }

    uint32_t GetSize() const { return region.size_bytes * 8 / npu_model::kElementBits<T>; }
    void SetSize(uint32_t count) { region.size_bytes = bytes(count); }
    uint64_t GetPhyAddr(uint32_t offset = 0) const {
        return npu_model::physical_address((*this)[offset].region);
    }
    template <class U>
    void SetAddrWithOffset(LocalTensor<U>& source, uint32_t offset) {
        *this = source[offset].template ReinterpretCast<T>();
    }

private:
    static int64_t bytes(int64_t count) {
        return npu_model::bytes_of(count, npu_model::kElementBits<T>);
    }
};

template <class T>
class GlobalTensor {
public:
    using PrimType = T;

    operator npu_model::Operand() const {
        return {npu_model::element_type<T>(), {}, address_, true, bypasses_l2_};
    }

    void SetGlobalBuffer(T* address, uint64_t count = 0) { address_ = address, count_ = count; }
    GlobalTensor operator[](uint64_t offset) const {
        GlobalTensor rest = *this;
        rest.address_ = GetPhyAddr(offset);
        rest.count_ = count_ > offset ? count_ - offset : 0;
        return rest;
    }
    template <class U>
    GlobalTensor<U> ReinterpretCast() const {
        GlobalTensor<U> other;
        other.SetGlobalBuffer((U*)address_,
                              count_ * npu_model::kElementBits<T> / npu_model::kElementBits<U>);
        other.bypasses_l2_ = bypasses_l2_;
        return other;
    }

    T GetValue(uint64_t index) const {
        std::remove_const_t<T> value;
        npu_model::read_element((*this)[index], &value, sizeof(T));
        return value;
    }
    void SetValue(uint64_t index, T value) const {
        npu_model::write_element((*this)[index], &value, sizeof(T));
    }
    T& operator()(uint64_t index) const { return *GetPhyAddr(index); }

    uint64_t GetSize() const { return count_; }
    T* GetPhyAddr(uint64_t offset = 0) const {
        return (T*)((uintptr_t)address_ + npu_model::bytes_of(offset, npu_model::kElementBits<T>));
    }
    template <CacheRwMode kMode = CacheRwMode::RW>
    void SetL2CacheHint(CacheMode mode) {
        if (kMode != CacheRwMode::WRITE) bypasses_l2_ = mode == CacheMode::CACHE_MODE_DISABLE;
    }
    void SetShapeInfo(const ShapeInfo& info) { shape_info_ = info; }
    ShapeInfo GetShapeInfo() const { return shape_info_; }

private:
    template <class U>
    friend class GlobalTensor;

    T* address_ = nullptr;
    uint64_t count_ = 0;
    bool bypasses_l2_ = false;
    ShapeInfo shape_info_;
};

}  // namespace AscendC
