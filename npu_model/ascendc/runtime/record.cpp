// Turns calls into forms and values, and keeps the table of buffers on chip.
#include <unordered_map>

#include "internal.h"

// The linker's bounds of the program's code and variables.
extern "C" char __executable_start, _end;

namespace npu_model {
namespace {

struct Trace {
    std::unordered_map<std::string_view, int> forms;
    std::vector<std::string*> keys;
    std::unordered_map<std::string, int> buffer_numbers;
    std::vector<LocalRegion> buffers;
    std::vector<int64_t> calls, values;
    int64_t count = 0;
    bool has_effects = false;

    ~Trace() {
        for (std::string* key : keys) delete key;
    }
};

Trace* trace = nullptr;

struct Declared {
    static constexpr int kMost = 256;  // the latest of the running core
    int32_t buffers[kMost];
    int64_t count;
};

bool is_source(std::string_view keyword) {
    for (auto each : {"a", "b", "src", "offsets", "sel_mask", "pattern", "element"}) {
        if (keyword == each) return true;
    }
    return false;
}

// Known only for GM that neither the host nor the kernel has touched.
bool is_unwritten(const Operand& element) {
    if (!element.in_gm) return false;
    const Allocation& own = allocations()[allocation_of(element.global)];
    return !own.is_written && !own.is_stale && !own.has_stores;
}

}  // namespace

void begin_records() {
    delete trace;
    trace = new Trace;
}

void send_calls() {
    send(Message::kValues, trace->values);
    send(Message::kCalls, trace->calls);
    trace->calls.clear();
    trace->values.clear();
    trace->has_effects = true;
}

bool discard_calls() {
    trace->calls.clear();
    trace->values.clear();
    return !trace->has_effects;
}

int element_size(ElementType type) {
    constexpr int kSizes[] = {2, 2, 4, 1, 1, 2, 2, 4, 4, 8, 8, 8, 1};
    return kSizes[static_cast<int>(type)];
}

int64_t bytes_of(int64_t elements, int64_t element_bits) {
    if (element_bits >= 8) return uint64_t(elements) * (element_bits / 8);
    if (elements % 2) fail("an offset or a count of %ld int4 values is no whole byte", elements);
    return elements / 2;
}

Hardware memory_of(TPosition position) {
    bool is_310p = chip().family == Family::k310P;
    switch (position) {
        case TPosition::GM:
            return Hardware::GM;
        case TPosition::A1:
        case TPosition::B1:
        case TPosition::SPM:
        case TPosition::TSCM:
            return Hardware::L1;
        case TPosition::C1:
            return is_310p ? Hardware::UB : Hardware::L1;
        case TPosition::A2:
            return Hardware::L0A;
        case TPosition::B2:
            return Hardware::L0B;
        case TPosition::C2:
            return is_310p ? Hardware::L0C : Hardware::BIAS;
        case TPosition::CO1:
            return Hardware::L0C;
        case TPosition::CO2:
            return is_310p ? Hardware::UB : Hardware::GM;
        case TPosition::C2PIPE2GM:
        case TPosition::C2PIPE2LOCAL:
            return Hardware::FIXBUF;
        default:
            return Hardware::UB;
    }
}

LocalRegion new_buffer(TPosition position, int64_t address, int64_t size_bytes, const char* name,
                       int slot) {
    Declared& declared = per_core<Declared>();
    Hardware memory = memory_of(position);
    if (memory == Hardware::GM) refuse("a LocalTensor at a position that lies in GM on this chip");
    // Cores that declare the same buffer share its number, and so the forms of their calls.
    std::vector<int64_t> numbers = {site(), int64_t(memory), address, size_bytes, slot};
    std::string key(reinterpret_cast<const char*>(numbers.data()), 8 * numbers.size());
    auto [entry, is_new] =
        trace->buffer_numbers.try_emplace(key + (name ? name : ""), trace->buffers.size());
    LocalRegion region = {entry->second, position, address, size_bytes};
    if (is_new) {
        trace->buffers.push_back(region);
        send(Message::kBuffer, numbers, name ? name : "");
    }
    declared.buffers[declared.count++ % Declared::kMost] = region.buffer;
    return region;
}

LocalRegion region_at(uint64_t pointer) {
    const Declared& declared = per_core<Declared>();
    for (int64_t n = declared.count - 1; n >= 0 && n >= declared.count - Declared::kMost; --n) {
        LocalRegion region = trace->buffers[declared.buffers[n % Declared::kMost]];
        // An address that was cut to 32 bits is taken to be in UB.
        bool is_plain = pointer >> 32 == 0 && memory_of(region.position) == Hardware::UB;
        int64_t offset = pointer - (is_plain ? region.address : physical_address(region));
        if (offset >= 0 && offset < region.size_bytes) {
            return {region.buffer, region.position, region.address + offset,
                    region.size_bytes - offset};
        }
    }
    fail("the address %u on chip lies in none of this core's buffers", uint32_t(pointer));
}

void LocalBase::SetAddr(const AscendC::TBuffAddr& address) {
    region = new_buffer(TPosition(address.logicPos), address.bufferAddr, address.dataLen);
    slot = address.bufferHandle;
}

Operand Operand::as(ElementType other) const {
    Operand changed = *this;
    changed.type = other;
    return changed;
}

Operand Operand::plus_bytes(int64_t bytes) const {
    Operand moved = *this;
    if (in_gm) moved.global = static_cast<const char*>(global) + bytes;
    moved.local.address += in_gm ? 0 : bytes;
    moved.local.size_bytes -= in_gm ? 0 : bytes;
    return moved;
}

// A form is the method's name, and for each argument its keyword, a tag and what records.py reads
// for that tag.
Record::Record(const char* method) { put(method, strlen(method) + 1); }

void Record::put(const void* bytes, size_t size) {
    if (form_size_ + size > kMostBytes || value_count_ == kMostValues) {
        refuse("a call with so many arguments");
    }
    memcpy(form_ + form_size_, bytes, size);
    form_size_ += size;
}

void Record::put_keyword(const char* keyword, char tag) {
    put(keyword, strlen(keyword) + 1);
    put(&tag, 1);
}

void Record::put_operand(const char* keyword, const Operand& operand) {
    core();  // Fails outside a launch.
    int32_t owner = operand.in_gm ? allocation_of(operand.global) : operand.local.buffer;
    if (owner < 0 && operand.in_gm) {
        if (operand.global >= &__executable_start && operand.global < &_end) {
            refuse("a GlobalTensor on a global variable");
        }
        fail(operand.global ? "it uses a GlobalTensor whose pointer does not lead to device memory"
                            : "it uses a GlobalTensor that is null or was never set");
    }
    if (owner < 0) fail("it uses a LocalTensor that was given no memory");
    int64_t offset = operand.in_gm
                         ? static_cast<const uint8_t*>(operand.global) - allocations()[owner].start
                         : operand.local.address - trace->buffers[owner].address;
    int size = element_size(operand.type);
    uint8_t fixed[] = {uint8_t(operand.type), operand.in_gm, operand.bypasses_l2,
                       uint8_t(offset & (size - 1))};
    put(&owner, sizeof owner);
    put(fixed, sizeof fixed);
    values_[value_count_++] = offset >> __builtin_ctz(size);
    if (operand.in_gm) {
        if (!strcmp(keyword, "dst")) written_[written_count_++] = {owner, 0, 0};
    } else if (!is_source(keyword) && operand.memory() == Hardware::UB) {
        // A call that writes past its buffer's end gets a finding.
        const LocalRegion& buffer = trace->buffers[owner];
        written_[written_count_++] = {-1, operand.local.address,
                                      buffer.address + buffer.size_bytes};
    }
}

Record& Record::tensor(const char* keyword, const Operand& operand) {
    if (core().has_other_overflow) refuse("a call after SetOverflow has changed the mode");
    if (operand.memory() == Hardware::L1 && !strcmp(keyword, "dst")) l1_dst_ = operand.local;
    put_keyword(keyword, 'o');
    put_operand(keyword, operand);
    return *this;
}

Record& Record::tensors(const char* keyword, const Operand* operands, int count) {
    put_keyword(keyword, 'O');
    put(&count, sizeof count);
    for (int n = 0; n < count; ++n) put_operand(keyword, operands[n]);
    return *this;
}

Record& Record::scalar(const char* keyword, ElementType type, const void* value, size_t size) {
    if (type == ElementType::kOther) refuse("a scalar of this type");
    put_keyword(keyword, 's');
    put(&type, 1);
    memcpy(&(values_[value_count_++] = 0), value, size);
    return *this;
}

Record& Record::numbers(const char* keyword, const int64_t* values, int count) {
    put_keyword(keyword, 'N');
    put(&count, sizeof count);
    put(values, 8 * count);
    return *this;
}

Record& Record::numbers(const char* keyword, std::initializer_list<int64_t> values) {
    return numbers(keyword, values.begin(), values.size());
}

Record& Record::words(const char* keyword, const uint64_t* values, int count) {
    put_keyword(keyword, 'W');
    put(&count, sizeof count);
    put(values, 8 * count);
    return *this;
}

#define NPU_MODEL_PLAIN(name, Type, tag)                    \
    Record& Record::name(const char* keyword, Type value) { \
        put_keyword(keyword, tag);                          \
        put(&value, sizeof value);                          \
        return *this;                                       \
    }
NPU_MODEL_PLAIN(number, int64_t, 'q')
NPU_MODEL_PLAIN(word, uint64_t, 'Q')
NPU_MODEL_PLAIN(real, double, 'd')
NPU_MODEL_PLAIN(flag, bool, '?')
NPU_MODEL_PLAIN(type, ElementType, 'y')
#undef NPU_MODEL_PLAIN

Record& Record::text(const char* keyword, const char* value) {
    put_keyword(keyword, 't');
    put(value, strlen(value) + 1);
    return *this;
}

Record& Record::none(const char* keyword) {
    put_keyword(keyword, '-');
    return *this;
}

void Record::emit() {
    if (l1_dst_.buffer >= 0 && core().send_to_cube) return core().send_to_cube(*this, l1_dst_);
    int number = core().number, size = form_size_;
    record_raw_stores();
    int32_t place = site();
    put(&place, sizeof place);
    std::string_view form(form_, std::exchange(form_size_, size));
    auto found = trace->forms.find(form);
    if (found == trace->forms.end()) {
        send(Message::kForm, {}, form);
        trace->keys.push_back(new std::string(form));
        found = trace->forms.emplace(*trace->keys.back(), trace->forms.size()).first;
    }
    if (++trace->count > settings().most_calls) {
        stop(Message::kRefusal, "a launch of more than " + std::to_string(settings().most_calls) +
                                    " calls (an endless loop, or too large a problem)");
    }
    trace->calls.push_back(int64_t(found->second) << 16 | number);
    trace->values.insert(trace->values.end(), values_, values_ + value_count_);
    for (int n = 0; n < written_count_; ++n) {
        if (written_[n].allocation >= 0 || core().has_vector) {
            mark_stale(written_[n].allocation, written_[n].start, written_[n].stop);
        } else {
            mark_partners_stale();
        }
        trace->has_effects = true;
    }
}

void Record::emit(int64_t* results, int count) {
    emit();
    send_calls();
    send(Message::kResults, {site(), core().number, count});
    std::vector<int64_t> values = reply();
    memcpy(results, values.data(), 8 * count);
}

void read_element(const Operand& element, void* value, size_t size, bool is_cached) {
    if (!element.in_gm && !core().has_vector && element.memory() == Hardware::UB) {
        memset(value, 0, size);
        return;
    }
    // A core that keeps reading GM may be waiting for another core to change it.
    struct Reads {
        const void* last;
        uint8_t count;
    };
    if (element.in_gm) {
        Reads& reads = per_core<Reads>();
        if (std::exchange(reads.last, element.global) == element.global || !++reads.count) yield();
    }
    Record("read_element").tensor("element", element).flag("is_cached", is_cached).emit();
    read_bytes(element, value, size);
    // The check cannot follow a value through C++, so it is told here. No call makes this NaN.
    bool is_float = element.type <= ElementType::kFloat32;
    uint64_t all_ones = ~0ULL;
    bool is_nan = is_float && !memcmp(value, &all_ones, size);
    if (is_nan || is_unwritten(element)) {
        report(Severity::kWarning, "unwritten", "write those bytes first, or do not use the value",
               "it reads memory that nothing has written, which on a chip may hold anything");
    }
}

void write_element(const Operand& element, const void* value, size_t size, bool is_cached) {
    // Before a core's first store, the others get a turn. One that polls for it is then seen to
    // spin.
    struct Stores {
        bool has_begun;
    };
    if (element.in_gm && !std::exchange(per_core<Stores>().has_begun, true)) yield();
    Record("write_element")
        .tensor("element", element)
        .scalar("value", element.type, value, size)
        .flag("is_cached", is_cached)
        .emit();
    trace->has_effects = true;
    if (element.in_gm || core().has_vector) note_store(element, value, size);
}

}  // namespace npu_model
