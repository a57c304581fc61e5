// An operator's declaration (OpDef, OP_ADD) and the registration of its tiling function.
#pragma once

#include <deque>

#include "npu_model/host/context.h"

// A setting that steers the vendor's build or its graph engine, and changes nothing in one launch.
#define NPU_MODEL_SETTING(Class, name) \
    template <class... Arguments>      \
    Class& name(const Arguments&...) { \
        return *this;                  \
    }
#define NPU_MODEL_LIST_SETTING(Class, name, Item) \
    Class& name(const std::vector<Item>&) { return *this; }

namespace gert {

struct OpImplRegisterV2 {
    using Self = OpImplRegisterV2;
    using TilingFunction = ge::graphStatus (*)(TilingContext*);
    using ParseFunction = ge::graphStatus (*)(TilingParseContext*);

    Self& Tiling(TilingFunction function, size_t = 0) { return tiling_ = function, *this; }
    template <class Info>
    Self& TilingParse(ParseFunction function) {
        parse_ = function;
        new_compile_info_ = []() -> void* { return new Info(); };
        return *this;
    }
    NPU_MODEL_LIST_SETTING(Self, InputsDataDependency, int32_t)
    NPU_MODEL_LIST_SETTING(Self, TilingInputsDataDependency, int32_t)
    NPU_MODEL_LIST_SETTING(Self, OutputShapeDependOnCompute, int32_t)
    NPU_MODEL_SETTING(Self, InferShape)
    NPU_MODEL_SETTING(Self, InferShapeRange)
    NPU_MODEL_SETTING(Self, InferDataType)
    NPU_MODEL_SETTING(Self, GenSimplifiedKey)
    NPU_MODEL_SETTING(Self, PrivateAttr)

    TilingFunction tiling_ = nullptr;
    ParseFunction parse_ = nullptr;
    void* (*new_compile_info_)() = nullptr;
};

}  // namespace gert

namespace ge {

// The graph's view of a node, which only the functions that choose formats take. They never run.
struct TensorDesc {
    Shape GetShape() const { return {}; }
    Shape GetOriginShape() const { return {}; }
    DataType GetDataType() const { return DT_UNDEFINED; }
    Format GetFormat() const { return FORMAT_RESERVED; }
    Format GetOriginFormat() const { return FORMAT_RESERVED; }
};

struct Operator {
    TensorDesc GetInputDesc(uint32_t) const { return {}; }
    TensorDesc GetOutputDesc(uint32_t) const { return {}; }
    TensorDesc GetInputDescByName(const char*) const { return {}; }
    TensorDesc GetOutputDescByName(const char*) const { return {}; }
    size_t GetInputsSize() const { return 0; }
    graphStatus GetName(AscendString&) const { return GRAPH_FAILED; }
    template <class T>
    graphStatus GetAttr(const char*, T&) const {
        return GRAPH_FAILED;
    }
};

}  // namespace ge

namespace ops {

enum Option { IGNORE, OPTIONAL, REQUIRED, DYNAMIC, VIRTUAL };
enum class FollowType { ALL, DTYPE, FORMAT, SHAPE };
enum class DependScope { ALL, TILING };
enum class FormatCheckOption { DEFAULT, STRICT };
enum class ScalarType {
    UINT64,
    INT64,
    UINT32,
    INT32,
    UINT16,
    INT16,
    UINT8,
    INT8,
    FLOAT32,
    FLOAT16
};

struct ScalarVar {
    template <class T>
    ScalarVar(ScalarType, T number) : value(static_cast<double>(number)) {}
    double value;
};

struct OpParamDef {
    using Self = OpParamDef;

    Self& ParamType(Option option) { return option_ = option, *this; }
    Self& DataType(const std::vector<ge::DataType>& types) { return types_ = types, *this; }
    Self& Format(const std::vector<ge::Format>& formats) { return formats_ = formats, *this; }
    Self& DataTypeList(const std::vector<ge::DataType>& types) {
        return any_type_ = true, DataType(types);
    }
    Self& FormatList(const std::vector<ge::Format>& formats) {
        return any_format_ = true, Format(formats);
    }
    Self& Follow(const char* name, FollowType what = FollowType::ALL) {
        if (what == FollowType::ALL || what == FollowType::DTYPE) follows_ = name;
        return *this;
    }
    Self& InitValue(uint64_t value) { return InitValue({ScalarType::UINT64, value}); }
    Self& InitValue(const ScalarVar& value) { return initial_ = {value}, *this; }
    Self& InitValue(const std::vector<ScalarVar>& values) { return initial_ = values, *this; }

    NPU_MODEL_LIST_SETTING(Self, UnknownShapeFormat, ge::Format)
    NPU_MODEL_LIST_SETTING(Self, FormatForBinQuery, ge::Format)
    NPU_MODEL_LIST_SETTING(Self, DataTypeForBinQuery, ge::DataType)
    NPU_MODEL_SETTING(Self, AutoContiguous)
    NPU_MODEL_SETTING(Self, IgnoreContiguous)
    NPU_MODEL_SETTING(Self, ValueDepend)
    NPU_MODEL_SETTING(Self, Scalar)
    NPU_MODEL_SETTING(Self, ScalarList)
    NPU_MODEL_SETTING(Self, To)
    NPU_MODEL_SETTING(Self, Version)
    NPU_MODEL_SETTING(Self, Comment)
    NPU_MODEL_SETTING(Self, OutputShapeDependOnCompute)

    std::string name_, follows_;
    Option option_ = REQUIRED;
    std::vector<ge::DataType> types_;
    std::vector<ge::Format> formats_;
    bool any_type_ = false, any_format_ = false;
    std::vector<ScalarVar> initial_;
};

struct OpAttrDef {
    using Self = OpAttrDef;

    Self& AttrType(Option option) { return option_ = option, *this; }
    Self& Bool(bool value = false);
    Self& Int(int64_t value = 0);
    Self& Float(float value = 0);
    Self& String(const char* value = "");
    Self& ListBool(const std::vector<bool>& values = {});
    Self& ListInt(const std::vector<int64_t>& values = {});
    Self& ListFloat(const std::vector<float>& values = {});
    Self& ListListInt(const std::vector<std::vector<int64_t>>& values = {});
    NPU_MODEL_SETTING(Self, Version)
    NPU_MODEL_SETTING(Self, Comment)

    std::string name_, kind_, default_json_ = "null";
    Option option_ = REQUIRED;
};

// Inputs and outputs, each made when it is first named.
struct Parameters {
    Parameters();
    Parameters(const Parameters&);
    Parameters& operator=(const Parameters&);
    ~Parameters();
    OpParamDef& Input(const char* name);
    OpParamDef& Output(const char* name);

    std::deque<OpParamDef> inputs_, outputs_;
};

struct OpAICoreConfig : Parameters {
    using Self = OpAICoreConfig;

    explicit OpAICoreConfig(const char* /*soc*/ = "") {}
    NPU_MODEL_SETTING(Self, ExtendCfgInfo)
    NPU_MODEL_SETTING(Self, DynamicCompileStaticFlag)
    NPU_MODEL_SETTING(Self, DynamicFormatFlag)
    NPU_MODEL_SETTING(Self, DynamicRankSupportFlag)
    NPU_MODEL_SETTING(Self, DynamicShapeSupportFlag)
    NPU_MODEL_SETTING(Self, NeedCheckSupportFlag)
    NPU_MODEL_SETTING(Self, PrecisionReduceFlag)
};

struct OpAICoreDef {
    using Self = OpAICoreDef;

    Self& SetTiling(gert::OpImplRegisterV2::TilingFunction function) {
        return tiling_ = function, *this;
    }
    Self& AddConfig(const char* soc);
    Self& AddConfig(const char* soc, const OpAICoreConfig& config);
    NPU_MODEL_SETTING(Self, SetCheckSupport)
    NPU_MODEL_SETTING(Self, SetOpSelectFormat)
    NPU_MODEL_SETTING(Self, SetOpSupportInfo)
    NPU_MODEL_SETTING(Self, SetOpSpecInfo)
    NPU_MODEL_SETTING(Self, SetParamGeneralize)
    NPU_MODEL_SETTING(Self, LaunchWithZeroEleOutputTensors)

    gert::OpImplRegisterV2::TilingFunction tiling_ = nullptr;
    std::vector<std::pair<std::string, OpAICoreConfig>> configs_;
};

struct OpMC2Def {
    OpMC2Def& HcclGroup(const char*) { npu_model::refuse("HCCL"); }
    OpMC2Def& HcclGroup(const std::vector<const char*>&) { npu_model::refuse("HCCL"); }
};

struct OpDef : Parameters {
    explicit OpDef(const char* name);
    ~OpDef();

    OpAttrDef& Attr(const char* name);
    OpAICoreDef& AICore() { return core_; }
    OpMC2Def& MC2() { npu_model::refuse("HCCL"); }
    NPU_MODEL_SETTING(OpDef, SetInferShape)
    NPU_MODEL_SETTING(OpDef, SetInferShapeRange)
    NPU_MODEL_SETTING(OpDef, SetInferDataType)
    NPU_MODEL_SETTING(OpDef, FormatMatchMode)
    NPU_MODEL_SETTING(OpDef, EnableFallBack)
    NPU_MODEL_SETTING(OpDef, Comment)

    std::string op_type_;
    std::deque<OpAttrDef> attributes_;
    OpAICoreDef core_;
};

}  // namespace ops

#undef NPU_MODEL_SETTING
#undef NPU_MODEL_LIST_SETTING

namespace npu_model {

// These three keep what is registered for the host program's main (operators/host_main.cpp).
int add_operator(ops::OpDef* (*make)());
int add_config(const char* op_type, const char* soc, ops::OpAICoreConfig (*make)());
gert::OpImplRegisterV2& implementation_of(const char* op_type);

}  // namespace npu_model

#define NPU_MODEL_JOIN_NOW(a, b) a##b
#define NPU_MODEL_JOIN(a, b) NPU_MODEL_JOIN_NOW(a, b)
#define NPU_MODEL_REGISTERED [[maybe_unused]] static auto NPU_MODEL_JOIN(registered_, __COUNTER__)

#define OP_ADD(op_type, ...) \
    NPU_MODEL_REGISTERED =   \
        ::npu_model::add_operator([]() -> ::ops::OpDef* { return new op_type(#op_type); });
#define REGISTER_OP_AICORE_CONFIG(op_type, soc, ...) \
    NPU_MODEL_REGISTERED = ::npu_model::add_config(#op_type, #soc, __VA_ARGS__);
#define IMPL_OP(op_type) NPU_MODEL_REGISTERED = ::npu_model::implementation_of(#op_type)
#define IMPL_OP_OPTILING IMPL_OP
#define IMPL_OP_INFERSHAPE IMPL_OP
#define DEVICE_IMPL_OP_OPTILING(op_type) NPU_MODEL_REGISTERED = ::gert::OpImplRegisterV2()
