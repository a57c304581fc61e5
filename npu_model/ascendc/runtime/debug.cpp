// printf by its arguments' types, and DumpTensor.
#include "internal.h"

namespace npu_model {
namespace {

constexpr int64_t kMostDumpedBytes = 30 * 1024;

int print_one(std::string format, char conversion, const Printed& value) {
    if (strchr("fFeEgGaA", conversion)) return printf((format + conversion).c_str(), value.real);
    if (conversion == 's' || conversion == 'p') {
        return printf((format + conversion).c_str(), reinterpret_cast<const char*>(value.whole));
    }
    if (!value.size) return printf((format + 'f').c_str(), value.real);
    if (conversion == 'c') return printf((format + 'c').c_str(), int(value.whole));
    bool is_signed = conversion == 'd' || conversion == 'i';
    int64_t whole = is_signed || value.size == 8 ? value.whole : uint32_t(value.whole);
    return std::printf((format + 'l' + conversion).c_str(), whole);
}

template <class T>
void print_element(const uint8_t* bytes) {
    T value;
    memcpy(static_cast<void*>(&value), bytes, sizeof value);
    print(!std::is_integral_v<T> ? "%f" : std::is_signed_v<T> ? "%d" : "%u", {value});
}

struct Printer {
    const char* name;
    void (*print)(const uint8_t*);
};

constexpr Printer kPrinters[] = {
    {"float16", print_element<half>},    {"bfloat16", print_element<bfloat16_t>},
    {"float32", print_element<float>},   {"int8", print_element<int8_t>},
    {"uint8", print_element<uint8_t>},   {"int16", print_element<int16_t>},
    {"uint16", print_element<uint16_t>}, {"int32", print_element<int32_t>},
    {"uint32", print_element<uint32_t>}, {"int64", print_element<int64_t>},
    {"uint64", print_element<uint64_t>}, {"float64", print_element<double>}};

// How many of the last axes start at element `index`.
int axes_starting_at(const AscendC::ShapeInfo& shape, int64_t index) {
    int count = 0;
    for (int64_t size = 1; count < shape.shapeDim; ++count) {
        size *= shape.shape[shape.shapeDim - 1 - count];
        if (index % size) break;
    }
    return count;
}

}  // namespace

int print(const char* format, std::initializer_list<Printed> arguments) {
    const Printed* next = arguments.begin();
    auto take = [&]() -> const Printed& {
        if (next == arguments.end()) fail("printf has fewer arguments than its format asks for");
        return *next++;
    };
    int count = 0;
    for (const char* at = format; *at; ++at) {
        if (*at != '%' || *++at == '%') {
            count += putchar(*at) != EOF;
            continue;
        }
        std::string flags = "%";
        for (; *at && strchr("-+ #.0123456789*hlLqjzt", *at); ++at) {
            if (*at == '*') flags += std::to_string(take().whole);
            if (!isalpha(*at) && *at != '*') flags += *at;
        }
        if (!*at) break;
        count += print_one(flags, *at, take());
    }
    return count;
}

int64_t system_cycle() {
    report(Severity::kWarning, "unsupported", "read the modelled time in this report",
           "GetSystemCycle gives no time here, only a number that grows");
    struct Readings {
        int64_t count;
    };
    return ++per_core<Readings>().count;
}

void dump(const Operand& tensor, uint32_t label, uint32_t count, const AscendC::ShapeInfo& given) {
    constexpr const char* kMemories[] = {"GM", "UB", "L1", "L0A", "L0B", "L0C", "BIAS", "FIXBUF"};
    Hardware memory = tensor.memory();
    if (!tensor.in_gm && !(memory == Hardware::UB ? core().has_vector : core().has_cube)) return;
    if (tensor.type == ElementType::kOther) refuse("DumpTensor of this type");
    int64_t size = element_size(tensor.type);
    if (count * size > kMostDumpedBytes) {
        report(Severity::kWarning, "unsupported", "dump it in parts",
               "DumpTensor prints nothing for more than %ld bytes", kMostDumpedBytes);
        return;
    }
    std::vector<uint8_t> bytes(count * size + 1);
    read_bytes(tensor, bytes.data(), count * size);
    const Printer& printer = kPrinters[static_cast<int>(tensor.type)];
    int64_t address = tensor.in_gm ? uint32_t(uint64_t(tensor.global)) : tensor.local.address;
    std::printf("DumpTensor: desc=%u, addr=0x%lx, data_type=%s, position=%s, dump_size=%u\n", label,
                address, printer.name, kMemories[static_cast<int>(memory)], count);
    AscendC::ShapeInfo shape = given.shapeDim ? given : AscendC::ShapeInfo(1, &count);
    for (int64_t index = 0, total = GetShapeSize(shape); index < total; ++index) {
        fputs(std::string(axes_starting_at(shape, index), '[').c_str(), stdout);
        index < count ? printer.print(&bytes[index * size]) : void(putchar('-'));
        int ended = axes_starting_at(shape, index + 1);
        fputs(std::string(ended, ']').c_str(), stdout);
        fputs(index + 1 == total ? "\n" : ended ? ",\n" : given.shapeDim ? "," : ", ", stdout);
    }
}

}  // namespace npu_model
