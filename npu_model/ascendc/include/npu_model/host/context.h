// What a tiling function is given: shapes, types and attributes, and places for its results.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "graph/tensor.h"
#include "tiling/platform/platform_ascendc.h"

namespace gert {

class Shape {
public:
    static constexpr size_t kMaxDimNum = 25;
    static constexpr int64_t kInvalidDimValue = INT64_MIN;

    Shape() = default;
    Shape(std::initializer_list<int64_t> sizes) {
        for (int64_t size : sizes) AppendDim(size);
    }

    size_t GetDimNum() const { return axes_; }
    void SetDimNum(size_t axes) { axes_ = axes; }
    bool IsScalar() const { return axes_ == 0; }
    void SetScalar() { axes_ = 0; }
    int64_t GetDim(size_t axis) const {
        return axis < kMaxDimNum ? sizes_[axis] : kInvalidDimValue;
    }
    void SetDim(size_t axis, int64_t size) {
        if (axis >= kMaxDimNum) return;
        sizes_[axis] = size;
        if (axis >= axes_) axes_ = axis + 1;
    }
    Shape& AppendDim(int64_t size) {
        SetDim(axes_, size);
        return *this;
    }
    const int64_t& operator[](size_t axis) const { return sizes_[axis]; }
    int64_t& operator[](size_t axis) { return sizes_[axis]; }
    int64_t GetShapeSize() const {
        int64_t count = 1;
        for (size_t axis = 0; axis < axes_; ++axis) count *= sizes_[axis];
        return count;
    }
    bool operator==(const Shape& other) const {
        return axes_ == other.axes_ && !std::memcmp(sizes_, other.sizes_, axes_ * sizeof(int64_t));
    }
    bool operator!=(const Shape& other) const { return !(*this == other); }

private:
    size_t axes_ = 0;
    int64_t sizes_[kMaxDimNum] = {};
};

class StorageShape {
public:
    StorageShape() = default;
    StorageShape(std::initializer_list<int64_t> origin, std::initializer_list<int64_t> storage)
        : origin_(origin), storage_(storage) {}

    const Shape& GetShape() const { return origin_; }
    const Shape& GetOriginShape() const { return origin_; }
    const Shape& GetStorageShape() const { return storage_; }
    Shape& MutableShape() { return origin_; }
    Shape& MutableOriginShape() { return origin_; }
    Shape& MutableStorageShape() { return storage_; }
    bool operator==(const StorageShape& other) const {
        return origin_ == other.origin_ && storage_ == other.storage_;
    }
    bool operator!=(const StorageShape& other) const { return !(*this == other); }

private:
    Shape origin_, storage_;
};

struct StorageFormat {
    ge::Format GetOriginFormat() const { return format_; }
    ge::Format GetStorageFormat() const { return format_; }

    ge::Format format_ = ge::FORMAT_ND;
};

struct CompileTimeTensorDesc : StorageFormat {
    ge::DataType GetDataType() const { return type_; }
    const StorageFormat& GetFormat() const { return *this; }

    ge::DataType type_ = ge::DT_UNDEFINED;
};

struct Tensor : CompileTimeTensorDesc {
    const StorageShape& GetShape() const { return shape_; }
    const Shape& GetOriginShape() const { return shape_.GetOriginShape(); }
    const Shape& GetStorageShape() const { return shape_.GetStorageShape(); }
    int64_t GetShapeSize() const { return GetStorageShape().GetShapeSize(); }
    size_t GetSize() const { return ge::GetSizeInBytes(GetShapeSize(), type_); }
    const void* GetAddr() const { return data_; }
    template <class T>
    const T* GetData() const {
        return static_cast<const T*>(data_);
    }

    StorageShape shape_;
    const void* data_ = nullptr;
};

struct ContinuousVector {
    size_t GetSize() const { return size_; }
    size_t GetCapacity() const { return size_; }
    const void* GetData() const { return data_; }

    size_t size_ = 0;
    const void* data_ = nullptr;
};

template <class T>
struct TypedContinuousVector : ContinuousVector {
    const T* GetData() const { return static_cast<const T*>(data_); }
};

struct ContinuousVectorVector : ContinuousVector {
    const ContinuousVector* Get(size_t index) const {
        return index < size_ ? static_cast<const ContinuousVector*>(data_) + index : nullptr;
    }
};

struct RuntimeAttrs {
    size_t GetAttrNum() const { return values_.size(); }
    template <class T>
    const T* GetAttrPointer(size_t index) const {
        return static_cast<const T*>(index < values_.size() ? values_[index] : nullptr);
    }
    const int64_t* GetInt(size_t index) const { return GetAttrPointer<int64_t>(index); }
    const float* GetFloat(size_t index) const { return GetAttrPointer<float>(index); }
    const bool* GetBool(size_t index) const { return GetAttrPointer<bool>(index); }
    const char* GetStr(size_t index) const { return GetAttrPointer<char>(index); }
    const TypedContinuousVector<int64_t>* GetListInt(size_t index) const {
        return GetAttrPointer<TypedContinuousVector<int64_t>>(index);
    }
    const TypedContinuousVector<float>* GetListFloat(size_t index) const {
        return GetAttrPointer<TypedContinuousVector<float>>(index);
    }
    const ContinuousVectorVector* GetListListInt(size_t index) const {
        return GetAttrPointer<ContinuousVectorVector>(index);
    }

    std::vector<const void*> values_;
};

// The tensors that one declared input or output has: none if it is absent, many if it is a list.
struct AnchorInstanceInfo {
    size_t GetInstanceStart() const { return start_; }
    size_t GetInstanceNum() const { return count_; }

    size_t start_ = 0, count_ = 0;
};

// All inputs, or all outputs. Plain indices count the tensors that are there; the calls named
// Optional, Required and Dynamic count the declarations.
struct Side {
    const Tensor* at(size_t index) const {
        return index < tensors.size() ? &tensors[index] : nullptr;
    }
    const AnchorInstanceInfo* declared(size_t index) const {
        return index < anchors.size() ? &anchors[index] : nullptr;
    }
    const Tensor* at(size_t declaration, size_t place) const {
        const AnchorInstanceInfo* anchor = declared(declaration);
        return anchor && place < anchor->count_ ? at(anchor->start_ + place) : nullptr;
    }

    std::vector<Tensor> tensors;
    std::vector<AnchorInstanceInfo> anchors;
};

struct ComputeNodeInfo {
    using Desc = CompileTimeTensorDesc;

    const char* GetNodeType() const { return name_.c_str(); }
    const char* GetNodeName() const { return name_.c_str(); }
    size_t GetInputsNum() const { return inputs_.tensors.size(); }
    size_t GetOutputsNum() const { return outputs_.tensors.size(); }
    size_t GetIrInputsNum() const { return inputs_.anchors.size(); }
    size_t GetIrOutputsNum() const { return outputs_.anchors.size(); }
    const AnchorInstanceInfo* GetInputInstanceInfo(size_t i) const { return inputs_.declared(i); }
    const AnchorInstanceInfo* GetOutputInstanceInfo(size_t i) const { return outputs_.declared(i); }
    const Desc* GetInputTdInfo(size_t i) const { return inputs_.at(i); }
    const Desc* GetOutputTdInfo(size_t i) const { return outputs_.at(i); }
    const RuntimeAttrs* GetAttrs() const { return &attributes_; }

    std::string name_;
    Side inputs_, outputs_;
    RuntimeAttrs attributes_;
};

struct ExtendedKernelContext : ComputeNodeInfo {
    const ComputeNodeInfo* GetComputeNodeInfo() const { return this; }
    size_t GetComputeNodeInputNum() const { return GetInputsNum(); }
    size_t GetComputeNodeOutputNum() const { return GetOutputsNum(); }
    const AnchorInstanceInfo* GetIrInputInstanceInfo(size_t i) const { return inputs_.declared(i); }
    const AnchorInstanceInfo* GetIrOutputInstanceInfo(size_t i) const {
        return outputs_.declared(i);
    }

    const Desc* GetInputDesc(size_t i) const { return inputs_.at(i); }
    const Desc* GetOutputDesc(size_t i) const { return outputs_.at(i); }
    const Desc* GetOptionalInputDesc(size_t i) const { return inputs_.at(i, 0); }
    const Desc* GetRequiredInputDesc(size_t i) const { return inputs_.at(i, 0); }
    const Desc* GetDynamicInputDesc(size_t i, size_t j) const { return inputs_.at(i, j); }

    const Tensor* GetInputTensor(size_t i) const { return inputs_.at(i); }
    const Tensor* GetOptionalInputTensor(size_t i) const { return inputs_.at(i, 0); }
    const Tensor* GetRequiredInputTensor(size_t i) const { return inputs_.at(i, 0); }
    const Tensor* GetDynamicInputTensor(size_t i, size_t j) const { return inputs_.at(i, j); }

    fe::PlatFormInfos* GetPlatformInfo() const {
        static fe::PlatFormInfos platform;
        return &platform;
    }
};

class TilingData {
public:
    // The vendor sizes the buffer by the kernel's struct. This holds any that a kernel can copy.
    static constexpr size_t kCapacity = 1 << 18;

    size_t GetCapacity() const { return kCapacity; }
    size_t GetDataSize() const { return size_; }
    void SetDataSize(size_t size) { size_ = size; }
    void* GetData() { return bytes_; }
    const void* GetData() const { return bytes_; }
    template <class T>
    ge::graphStatus Append(const T* values, size_t count) {
        if (size_ + count * sizeof(T) > kCapacity) return ge::GRAPH_FAILED;
        std::memcpy(bytes_ + size_, values, count * sizeof(T));
        size_ += count * sizeof(T);
        return ge::GRAPH_SUCCESS;
    }
    template <class T>
    ge::graphStatus Append(const T& value) {
        return Append(&value, 1);
    }

private:
    size_t size_ = 0;
    alignas(64) uint8_t bytes_[kCapacity] = {};
};

struct TilingContext : ExtendedKernelContext {
    static constexpr size_t kMostWorkspaces = 16;

    const StorageShape* GetInputShape(size_t i) const { return shape(inputs_.at(i)); }
    const StorageShape* GetOutputShape(size_t i) const { return shape(outputs_.at(i)); }
    const StorageShape* GetOptionalInputShape(size_t i) const { return shape(inputs_.at(i, 0)); }
    const StorageShape* GetRequiredInputShape(size_t i) const { return shape(inputs_.at(i, 0)); }
    const StorageShape* GetDynamicInputShape(size_t i, size_t j) const {
        return shape(inputs_.at(i, j));
    }

    const void* GetCompileInfo() const { return compile_info_; }
    template <class T>
    const T* GetCompileInfo() const {
        return static_cast<const T*>(compile_info_);
    }
    int32_t GetDeterministic() const { return 0; }
    int32_t GetDeterministicLevel() const { return 0; }

    TilingData* GetRawTilingData() const { return data_; }
    template <class T>
    T* GetTilingData() const {
        if (sizeof(T) > data_->GetCapacity()) return nullptr;
        data_->SetDataSize(sizeof(T));
        return static_cast<T*>(data_->GetData());
    }

    size_t GetWorkspaceNum() const { return workspace_count_; }
    size_t* GetWorkspaceSizes(size_t count) {
        if (count > kMostWorkspaces) return nullptr;
        workspace_count_ = count;
        return workspace_sizes_;
    }

    uint64_t GetTilingKey() const { return key_; }
    uint32_t GetBlockDim() const { return block_dim_; }
    uint32_t GetSimdNumBlocks() const { return block_dim_; }
    bool NeedAtomic() const { return clears_outputs_; }
    ge::graphStatus SetTilingKey(uint64_t key) { return key_ = key, ge::GRAPH_SUCCESS; }
    ge::graphStatus SetBlockDim(uint32_t blocks) { return block_dim_ = blocks, ge::GRAPH_SUCCESS; }
    ge::graphStatus SetSimdNumBlocks(uint32_t blocks) { return SetBlockDim(blocks); }
    ge::graphStatus SetNeedAtomic(bool on) { return clears_outputs_ = on, ge::GRAPH_SUCCESS; }
    // In the model all cores start together, and no cache for SIMT is cut from UB.
    ge::graphStatus SetScheduleMode(uint32_t) { return ge::GRAPH_SUCCESS; }
    ge::graphStatus SetLocalMemorySize(uint32_t) { return ge::GRAPH_SUCCESS; }
    ge::graphStatus SetDynUBufSize(uint32_t) { return ge::GRAPH_SUCCESS; }
    ge::graphStatus SetAicpuBlockDim(uint32_t) { npu_model::refuse("the AI CPU"); }

    const void* compile_info_ = nullptr;
    TilingData* data_ = nullptr;
    size_t workspace_sizes_[kMostWorkspaces] = {}, workspace_count_ = 0;
    uint64_t key_ = 0;
    uint32_t block_dim_ = 0;
    bool clears_outputs_ = false;

private:
    static const StorageShape* shape(const Tensor* tensor) {
        return tensor ? &tensor->shape_ : nullptr;
    }
};

struct TilingParseContext : ExtendedKernelContext {
    const char* GetCompiledJson() const { return "{}"; }
    template <class T>
    T* GetCompiledInfo() const {
        return static_cast<T*>(compile_info_);
    }

    void* compile_info_ = nullptr;
};

// The caller gives the outputs' shapes and types, so the functions that infer them are compiled
// but never run.
struct InferShapeContext : ExtendedKernelContext {
    const Shape* GetInputShape(size_t) const { return nullptr; }
    const Shape* GetOptionalInputShape(size_t) const { return nullptr; }
    const Shape* GetRequiredInputShape(size_t) const { return nullptr; }
    const Shape* GetDynamicInputShape(size_t, size_t) const { return nullptr; }
    Shape* GetOutputShape(size_t) const { return nullptr; }
};

struct InferDataTypeContext : ExtendedKernelContext {
    ge::DataType GetInputDataType(size_t) const { return ge::DT_UNDEFINED; }
    ge::DataType GetOptionalInputDataType(size_t) const { return ge::DT_UNDEFINED; }
    ge::DataType GetRequiredInputDataType(size_t) const { return ge::DT_UNDEFINED; }
    ge::DataType GetDynamicInputDataType(size_t, size_t) const { return ge::DT_UNDEFINED; }
    ge::DataType GetOutputDataType(size_t) const { return ge::DT_UNDEFINED; }
    ge::graphStatus SetOutputDataType(size_t, ge::DataType) { return ge::GRAPH_FAILED; }
};

template <class T>
struct Range {
    T* GetMin() const { return nullptr; }
    T* GetMax() const { return nullptr; }
    void SetMin(const T*) {}
    void SetMax(const T*) {}
};

struct InferShapeRangeContext : ExtendedKernelContext {
    const Range<Shape>* GetInputShapeRange(size_t) const { return nullptr; }
    Range<Shape>* GetOutputShapeRange(size_t) const { return nullptr; }
};

}  // namespace gert
