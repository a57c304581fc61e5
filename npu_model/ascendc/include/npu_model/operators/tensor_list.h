// A list of tensors, as a DYNAMIC input or output arrives. It is words of 64 bits: the byte offset
// of the addresses; for each tensor its number of axes (the low half of a word) and their sizes;
// then the addresses.
#pragma once

#include "npu_model/core/tensors.h"

namespace AscendC {

class ListTensorDesc;

template <class T>
class TensorDesc {
public:
    void SetShapeAddr(uint64_t* sizes) { sizes_ = sizes; }
    uint64_t GetDim() const { return axes_; }
    uint64_t GetIndex() const { return index_; }
    uint64_t GetShape(uint32_t axis) const { return sizes_[axis]; }
    T* GetDataPtr() const { return data_; }
    GlobalTensor<T> GetDataObj() const {
        uint64_t count = 1;
        for (uint64_t axis = 0; axis < axes_; ++axis) count *= sizes_[axis];
        GlobalTensor<T> tensor;
        tensor.SetGlobalBuffer(data_, count);
        return tensor;
    }

private:
    friend class ListTensorDesc;

    uint64_t axes_ = 0, index_ = 0;
    uint64_t* sizes_ = nullptr;
    T* data_ = nullptr;
};

class ListTensorDesc {
public:
    ListTensorDesc() = default;
    ListTensorDesc(void* list, uint32_t length = ~0U, uint32_t count = ~0U) {
        Init(list, length, count);
    }
    // The manual says that the last two only serve a check.
    void Init(void* list, uint32_t /*length*/ = ~0U, uint32_t /*count*/ = ~0U) {
        words_ = static_cast<const uint64_t*>(list);
    }

    uint32_t GetSize() const {
        uint32_t count = 0;
        for (const uint64_t* at = words_ + 1; at < addresses(); at = next(at)) ++count;
        return count;
    }
    template <class T>
    T* GetDataPtr(uint32_t index) const {
        if (index >= GetSize()) npu_model::fail("tensor %u of a list of %u", index, GetSize());
        return reinterpret_cast<T*>(addresses()[index]);
    }
    template <class T>
    void GetDesc(TensorDesc<T>& desc, uint32_t index) const {
        desc.data_ = GetDataPtr<T>(index);
        const uint64_t* at = words_ + 1;
        for (uint32_t i = 0; i < index; ++i) at = next(at);
        desc.index_ = index, desc.axes_ = static_cast<uint32_t>(*at);
        if (!desc.sizes_) npu_model::fail("GetDesc needs SetShapeAddr first");
        std::memcpy(desc.sizes_, at + 1, desc.axes_ * sizeof(uint64_t));
    }

private:
    const uint64_t* addresses() const { return words_ + words_[0] / sizeof(uint64_t); }
    // A tensor without axes still has one word for its sizes.
    static const uint64_t* next(const uint64_t* at) {
        uint32_t axes = static_cast<uint32_t>(*at);
        return at + 1 + (axes ? axes : 1);
    }

    const uint64_t* words_ = nullptr;
};

}  // namespace AscendC
