// The launch that Python asks for: its kernel, and its arguments as arguments.py encodes them.
#include <unistd.h>

#include "internal.h"

namespace npu_model::request {
namespace {

enum Tag { kNull, kWritten, kEmpty, kSigned, kUnsigned, kReal, kFields, kBytes };

struct Value {
    int64_t tag, first, second;
};

constexpr size_t kHead = 4;  // the kernel, the blocks, the kind and the tiling key
size_t taken = 0;

const std::vector<int64_t>& numbers() {
    static const std::vector<int64_t> sent = (send(Message::kRequest, {}), reply());
    return sent;
}

Value peek() {
    const int64_t* at = &numbers().at(kHead + 3 * taken);
    return {at[0], at[1], at[2]};
}

Value take() {
    Value value = peek();
    ++taken;
    return value;
}

[[noreturn]] void reject(const std::string& expected) {
    send(Message::kBadArgument, {int64_t(taken - 1)}, expected);
    reply();
    _exit(1);
}

}  // namespace

int kernel() {
    overrides = {int(numbers()[2]), uint64_t(numbers()[3])};
    return numbers()[0];
}

int64_t blocks() { return numbers()[1]; }

bool skips_fields() { return peek().tag == kFields && ++taken; }

void* pointer() {
    Value value = take();
    if (value.tag == kNull) return nullptr;
    if (value.tag != kWritten && value.tag != kEmpty && value.tag != kBytes) {
        reject("an array, empty(...) or None, as it is a pointer");
    }
    if (!allocations()[value.first].start) {
        new_allocation(value.second, value.first, value.tag != kEmpty);
    }
    return allocations()[value.first].start;
}

void bytes(void* object, size_t size) {
    Value value = take();
    if ((value.tag != kWritten && value.tag != kBytes) || size_t(value.second) != size) {
        reject("a dict of the struct's fields, or its " + std::to_string(size) + " bytes");
    }
    int number = new_allocation(size, value.first, true);
    memcpy(object, allocations()[number].bytes, size);
    free_allocation(number);
}

double real() {
    Value value = take();
    if (value.tag == kSigned) return value.first;
    if (value.tag == kUnsigned) return uint64_t(value.first);
    if (value.tag != kReal) reject("a number");
    return __builtin_bit_cast(double, value.first);
}

int64_t whole(int bits, bool is_signed) {
    Value value = take();
    uint64_t most = ~0ULL >> (64 - bits + is_signed);
    int64_t least = is_signed ? -int64_t(most) - 1 : 0;
    bool fits = value.tag == kSigned     ? value.first >= least
                : value.tag == kUnsigned ? uint64_t(value.first) <= most
                                         : false;
    if (!fits) {
        reject("a whole number from " + std::to_string(least) + " to " + std::to_string(most));
    }
    return value.first;
}

void* placed(const void* object, size_t size) {
    // Kernels copy a struct in whole blocks, and the vendor's framework leaves room for that.
    size_t room = (size + 31) / 32 * 32;
    Allocation& own = allocations()[new_allocation(room, -1, true)];
    memcpy(own.bytes, object, size);
    return own.start;
}

void finish() { exit(0); }

}  // namespace npu_model::request

// For a source that has only kernels. Python does not ask for it to be run.
[[gnu::weak]] int main() { return 2; }
