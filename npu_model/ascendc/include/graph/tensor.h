// The graph engine's data types, formats and shapes, which host code takes.
#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "npu_model/operators/type_codes.h"

namespace ge {

using char_t = char;
using float32_t = float;
using float64_t = double;
using graphStatus = uint32_t;
using Status = uint32_t;

constexpr graphStatus GRAPH_SUCCESS = 0, GRAPH_FAILED = 0xFFFFFFFF;
constexpr graphStatus GRAPH_PARAM_INVALID = 50331649, GRAPH_PARAM_OUT_OF_RANGE = 50331650;
constexpr Status SUCCESS = GRAPH_SUCCESS, FAILED = GRAPH_FAILED;
constexpr int64_t UNKNOWN_DIM = -1, UNKNOWN_DIM_NUM = -2;
// The size of a type narrower than a byte is given as this number plus its bits.
constexpr int kDataTypeSizeBitOffset = 1000;

#define NPU_MODEL_CODE(name, number, bits) DT_##name = number,
enum DataType { NPU_MODEL_DATA_TYPES(NPU_MODEL_CODE) DT_MAX };
#undef NPU_MODEL_CODE
#define NPU_MODEL_CODE(name, number) FORMAT_##name = number,
enum Format { NPU_MODEL_FORMATS(NPU_MODEL_CODE) FORMAT_MAX = 0xff };
#undef NPU_MODEL_CODE

inline int GetSizeByDataType(DataType type) {
#define NPU_MODEL_CODE(name, number, bits) \
    if (type == number && bits) return bits % 8 ? kDataTypeSizeBitOffset + bits : bits / 8;
    NPU_MODEL_DATA_TYPES(NPU_MODEL_CODE)
#undef NPU_MODEL_CODE
    return -1;
}

inline int64_t GetSizeInBytes(int64_t count, DataType type) {
    int size = GetSizeByDataType(type);
    if (size < 0 || count < 0) return -1;
    if (size < kDataTypeSizeBitOffset) return count * size;
    return (count * (size - kDataTypeSizeBitOffset) + 7) / 8;
}

inline int32_t GetPrimaryFormat(int32_t format) { return format & 0xff; }
inline int32_t GetSubFormat(int32_t format) { return format >> 8 & 0xffff; }

class AscendString {
public:
    AscendString(const char* text = "") : text_(text ? text : "") {}
    const char* GetString() const { return text_.c_str(); }
    size_t GetLength() const { return text_.size(); }
    bool operator==(const AscendString& other) const { return text_ == other.text_; }
    bool operator!=(const AscendString& other) const { return text_ != other.text_; }
    bool operator<(const AscendString& other) const { return text_ < other.text_; }

private:
    std::string text_;
};

struct TypeUtils {
    static bool GetDataTypeLength(DataType type, uint32_t& length) {
        int size = GetSizeByDataType(type);
        if (size > 0) length = size;
        return size > 0;
    }
    static std::string DataTypeToSerialString(DataType type) {
#define NPU_MODEL_CODE(name, number, bits) \
    if (type == number) return "DT_" #name;
        NPU_MODEL_DATA_TYPES(NPU_MODEL_CODE)
#undef NPU_MODEL_CODE
        return "UNDEFINED";
    }
    static std::string FormatToSerialString(Format format) {
#define NPU_MODEL_CODE(name, number) \
    if (format == number) return #name;
        NPU_MODEL_FORMATS(NPU_MODEL_CODE)
#undef NPU_MODEL_CODE
        return "RESERVED";
    }
    static AscendString DataTypeToAscendString(DataType type) {
        return DataTypeToSerialString(type).c_str();
    }
    static AscendString FormatToAscendString(Format format) {
        return FormatToSerialString(format).c_str();
    }
};

class Shape {
public:
    Shape() = default;
    explicit Shape(const std::vector<int64_t>& sizes) : sizes_(sizes) {}

    size_t GetDimNum() const { return sizes_.size(); }
    int64_t GetDim(size_t axis) const { return axis < sizes_.size() ? sizes_[axis] : 0; }
    std::vector<int64_t> GetDims() const { return sizes_; }
    graphStatus SetDim(size_t axis, int64_t size) {
        if (axis >= sizes_.size()) return GRAPH_FAILED;
        sizes_[axis] = size;
        return GRAPH_SUCCESS;
    }
    // Unlike gert::Shape, this counts no elements in a shape without axes.
    int64_t GetShapeSize() const {
        int64_t count = !sizes_.empty();
        for (int64_t size : sizes_) count *= size;
        return count;
    }

private:
    std::vector<int64_t> sizes_;
};

}  // namespace ge
