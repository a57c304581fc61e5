// The main of an operator's host program. `host REQUEST REPLY` describes the operators that are
// declared, and runs a tiling function if the request holds a call. host.py is the other side.
#include "npu_model/host.h"

#include <cxxabi.h>

#include <cstdarg>
#include <fstream>
#include <iomanip>

namespace npu_model {
namespace {

constexpr int kFailed = 71, kNotModelled = 72;

struct Registry {
    std::vector<ops::OpDef* (*)()> operators;
    std::vector<std::tuple<std::string, const char*, ops::OpAICoreConfig (*)()>> configs;
    std::map<std::string, gert::OpImplRegisterV2> implementations;
};

// Host code registers, and may ask about the chip, before main starts.
Registry& registry() {
    static Registry all;
    return all;
}

// Pairs of a name and a number, from the environment.
const std::map<std::string, double>& constants() {
    static const auto all = [] {
        std::map<std::string, double> read;
        std::istringstream text(std::getenv("NPU_MODEL_CHIP"));
        for (std::string name; text >> name;) text >> read[name];
        return read;
    }();
    return all;
}

[[noreturn]] void stop(int status, const char* format, va_list values) {
    std::vfprintf(stderr, format, values);
    std::fputc('\n', stderr);
    std::exit(status);
}

std::string json(const std::string& text) {
    std::ostringstream out;
    out << std::quoted(text);
    return out.str();
}

template <class T, class = std::enable_if_t<std::is_integral_v<T> || std::is_enum_v<T>>>
std::string json(T number) {
    return std::to_string(+number);
}

std::string json(double number) {
    if (std::isnan(number)) return "NaN";
    if (std::isinf(number)) return number < 0 ? "-Infinity" : "Infinity";
    std::ostringstream out;
    out << std::setprecision(17) << number;
    return out.str();
}

std::string json(const ops::ScalarVar& scalar) { return json(scalar.value); }
std::string json(const ops::OpParamDef& parameter);
std::string json(const ops::OpAttrDef& attribute);
std::string json(const std::pair<std::string, ops::OpAICoreConfig>& config);
std::string json(const ops::OpDef* op);

template <class List, class Item = typename List::value_type>
std::string json(const List& items) {
    std::string text;
    for (const Item& item : items) text += (text.empty() ? "" : ",") + json(item);
    return "[" + text + "]";
}

// A JSON array of anything.
template <class First, class... Rest>
std::string row(const First& first, const Rest&... rest) {
    return (("[" + json(first)) + ... + ("," + json(rest))) + "]";
}

std::string json(const ops::OpParamDef& p) {
    return row(p.name_, p.option_, p.types_, p.any_type_, p.formats_, p.any_format_, p.follows_,
               p.initial_);
}

std::string json(const ops::OpAttrDef& a) {
    return row(a.name_, a.kind_, a.option_, a.default_json_);
}

std::string json(const std::pair<std::string, ops::OpAICoreConfig>& config) {
    return row(config.first, config.second.inputs_, config.second.outputs_);
}

std::string json(const ops::OpDef* op) {
    return row(op->op_type_, op->inputs_, op->outputs_, op->attributes_, op->core_.configs_);
}

template <class T>
T read(std::istream& request) {
    T value{};
    request >> value;
    return value;
}

// A count, a space and that many bytes. The zeros after them end a string and widen a number.
const void* read_bytes(std::istream& request) {
    size_t size = read<size_t>(request);
    char* bytes = new char[size + 8]();
    request.ignore().read(bytes, size);
    return bytes;
}

void read_side(std::istream& request, gert::Side& side) {
    side.anchors.resize(read<size_t>(request));
    for (gert::AnchorInstanceInfo& anchor : side.anchors) {
        anchor = {side.tensors.size(), read<size_t>(request)};
        for (size_t i = 0; i < anchor.count_; ++i) {
            gert::Tensor& tensor = side.tensors.emplace_back();
            tensor.type_ = static_cast<ge::DataType>(read<int>(request));
            tensor.format_ = static_cast<ge::Format>(read<int>(request));
            for (int axes = read<int>(request); axes--;) {
                tensor.shape_.MutableStorageShape().AppendDim(read<int64_t>(request));
            }
            tensor.shape_.MutableOriginShape() = tensor.GetStorageShape();
            if (read<bool>(request)) tensor.data_ = read_bytes(request);
        }
    }
}

// `depth` is 0 for a number or a string, 1 for a list and 2 for a list of lists.
const void* read_attribute(std::istream& request, int depth) {
    if (depth == 0) return read_bytes(request);
    size_t size = read<size_t>(request);
    if (depth == 1) return new gert::ContinuousVector{size, read_bytes(request)};
    auto* lists = new gert::ContinuousVector[size];
    for (size_t i = 0; i < size; ++i) {
        lists[i] = *static_cast<const gert::ContinuousVector*>(read_attribute(request, 1));
    }
    return new gert::ContinuousVector{size, lists};
}

std::string run_tiling(const ops::OpDef& op, std::istream& request) {
    gert::TilingContext context;
    context.name_ = op.op_type_;
    context.data_ = new gert::TilingData;
    read_side(request, context.inputs_);
    read_side(request, context.outputs_);
    for (int left = read<int>(request); left--;) {
        context.attributes_.values_.push_back(read_attribute(request, read<int>(request)));
    }

    const gert::OpImplRegisterV2& registered = implementation_of(context.GetNodeType());
    auto tiling = op.core_.tiling_ ? op.core_.tiling_ : registered.tiling_;
    if (!tiling) fail("no tiling function is registered with SetTiling or IMPL_OP_OPTILING");
    if (registered.parse_) {
        gert::TilingParseContext parsing{context, registered.new_compile_info_()};
        if (registered.parse_(&parsing))
            fail("the function given to TilingParse returned an error");
        context.compile_info_ = parsing.compile_info_;
    }
    if (tiling(&context)) fail("it returned an error");
    while (!tied_tilings.empty()) {
        release_tiling(tied_tilings.back().fields, tied_tilings.back().size);
    }

    size_t size = context.data_->GetDataSize();
    if (size > context.data_->GetCapacity()) fail("SetDataSize was given %zu bytes", size);
    auto* bytes = static_cast<const uint8_t*>(context.data_->GetData());
    size_t* workspaces = context.workspace_sizes_;
    return row(std::vector<uint8_t>(bytes, bytes + size), context.key_, context.block_dim_,
               std::vector<size_t>(workspaces, workspaces + context.workspace_count_),
               context.clears_outputs_, std::string(saved_tiling_name), saved_tiling_size);
}

template <class Item>
Item& named(std::deque<Item>& items, const char* name) {
    for (Item& item : items) {
        if (item.name_ == name) return item;
    }
    items.emplace_back().name_ = name;
    return items.back();
}

template <class T>
ops::OpAttrDef& declare(ops::OpAttrDef& attribute, const char* kind, const T& value) {
    attribute.kind_ = kind, attribute.default_json_ = json(value);
    return attribute;
}

std::vector<uint64_t> declared_integers(const std::vector<uint64_t>& words) {
    std::vector<uint64_t> values;
    size_t next = 1;
    if (words[0] != ASCENDC_TPL_UI_LIST) {
        for (uint64_t ranges = words.at(next++); ranges--; next += 2) {
            for (uint64_t v = words.at(next); v <= words.at(next + 1); ++v) values.push_back(v);
        }
    }
    values.insert(values.end(), words.begin() + next, words.end());
    return values;
}

}  // namespace

double chip_constant(const char* name) {
    auto found = constants().find(name);
    if (found == constants().end()) refuse("the chip's %s", name);
    return found->second;
}

const Chip& chip() {
    auto number = [](const char* name) { return static_cast<int>(chip_constant(name)); };
    static const Chip modelled = {
        static_cast<Family>(number("family")),
        number("cube_cores"),
        number("vector_cores"),
        {0, number("ub_bytes"), number("l1_bytes"), number("l0a_bytes"), number("l0b_bytes"),
         number("l0c_bytes"), number("bt_bytes"), number("fb_bytes")}};
    return modelled;
}

void refuse(const char* format, ...) {
    va_list values;
    va_start(values, format);
    stop(kNotModelled, format, values);
}

void fail(const char* format, ...) {
    va_list values;
    va_start(values, format);
    stop(kFailed, format, values);
}

// The kernel's own calls say that they are approximate.
void approximate(const char*) {}

// What stands in for a function of a source that was left out. Data must not be stood in for.
void missing(const char* symbol, bool called) {
    const char* name = abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr);
    bool is_function = name && (std::strchr(name, '(') || !std::strncmp(symbol, "_ZT", 3));
    if (called || !is_function) {
        refuse("%s, which no source that was compiled defines,", name ? name : symbol);
    }
}

void log_error(const char* file, int line, const char* format, ...) {
    const char* slash = std::strrchr(file, '/');
    std::fprintf(stderr, "%s:%d: ", slash ? slash + 1 : file, line);
    va_list values;
    va_start(values, format);
    std::vfprintf(stderr, format, values);
    va_end(values);
    std::fputc('\n', stderr);
}

void log_invalid(const char* file, int line, const char* what,
                 std::initializer_list<LogWord> words) {
    std::string text;
    for (const LogWord& word : words) text += (text.empty() ? "" : "; ") + word.text;
    log_error(file, line, "invalid %s: %s", what, text.c_str());
}

int add_operator(ops::OpDef* (*make)()) { return registry().operators.push_back(make), 0; }

int add_config(const char* op_type, const char* soc, ops::OpAICoreConfig (*make)()) {
    return registry().configs.emplace_back(op_type, soc, make), 0;
}

gert::OpImplRegisterV2& implementation_of(const char* op_type) {
    return registry().implementations[op_type];
}

uint64_t template_key(const std::vector<TemplateParameter>& parameters,
                      const std::vector<uint64_t>& arguments) {
    if (arguments.size() != parameters.size()) {
        fail("the tiling key got %zu template arguments, and ASCENDC_TPL_ARGS_DECL declares %zu",
             arguments.size(), parameters.size());
    }
    uint64_t key = 0;
    int shift = 0;
    for (size_t i = 0; i < arguments.size(); shift += parameters[i++].bits) {
        uint64_t code = arguments[i];
        if (!parameters[i].integers.empty()) {
            std::vector<uint64_t> values = declared_integers(parameters[i].integers);
            code = std::find(values.begin(), values.end(), code) - values.begin();
            if (code == values.size()) code = UINT64_MAX;
        }
        if (code >> parameters[i].bits) {
            fail("ASCENDC_TPL_ARGS_DECL does not allow %s = %s", parameters[i].name,
                 json(arguments[i]).c_str());
        }
        key |= code << shift;
    }
    return key;
}

}  // namespace npu_model

namespace ops {

using npu_model::declare;
using npu_model::named;

Parameters::Parameters() = default;
Parameters::Parameters(const Parameters&) = default;
Parameters& Parameters::operator=(const Parameters&) = default;
Parameters::~Parameters() = default;
OpParamDef& Parameters::Input(const char* name) { return named(inputs_, name); }
OpParamDef& Parameters::Output(const char* name) { return named(outputs_, name); }

OpDef::OpDef(const char* name) : op_type_(name) {}
OpDef::~OpDef() = default;
OpAttrDef& OpDef::Attr(const char* name) { return named(attributes_, name); }

OpAICoreDef& OpAICoreDef::AddConfig(const char* soc) { return AddConfig(soc, OpAICoreConfig()); }
OpAICoreDef& OpAICoreDef::AddConfig(const char* soc, const OpAICoreConfig& config) {
    configs_.emplace_back(soc, config);
    return *this;
}

OpAttrDef& OpAttrDef::Bool(bool value) { return declare(*this, "Bool", value); }
OpAttrDef& OpAttrDef::Int(int64_t value) { return declare(*this, "Int", value); }
OpAttrDef& OpAttrDef::Float(float value) { return declare(*this, "Float", value); }
OpAttrDef& OpAttrDef::String(const char* value) {
    return declare(*this, "String", std::string(value));
}
OpAttrDef& OpAttrDef::ListBool(const std::vector<bool>& values) {
    return declare(*this, "ListBool", values);
}
OpAttrDef& OpAttrDef::ListInt(const std::vector<int64_t>& values) {
    return declare(*this, "ListInt", values);
}
OpAttrDef& OpAttrDef::ListFloat(const std::vector<float>& values) {
    return declare(*this, "ListFloat", values);
}
OpAttrDef& OpAttrDef::ListListInt(const std::vector<std::vector<int64_t>>& values) {
    return declare(*this, "ListListInt", values);
}

}  // namespace ops

int main(int, char** arguments) {
    using namespace npu_model;
    std::vector<const ops::OpDef*> operators;
    for (auto make : registry().operators) {
        ops::OpDef* op = make();
        for (auto& [op_type, soc, config] : registry().configs) {
            if (op_type == op->op_type_) op->AICore().AddConfig(soc, config());
        }
        operators.push_back(op);
    }
    std::ifstream request(arguments[1], std::ios::binary);
    size_t which;
    std::string reply = request >> which ? run_tiling(*operators[which], request) : json(operators);
    std::ofstream(arguments[2]) << reply;
}
