// `Record`: one call of the tile language's Builder, with its arguments by keyword.
#pragma once

#include "npu_model/core/runtime.h"
#include "npu_model/core/scalars.h"

namespace npu_model {

// A tensor with its C++ type taken away. LocalTensor and GlobalTensor convert to it.
struct Operand {
    ElementType type = ElementType::kOther;
    LocalRegion local;
    const void* global = nullptr;
    bool in_gm = false;
    bool bypasses_l2 = false;

    Hardware memory() const { return in_gm ? Hardware::GM : memory_of(local.position); }
    Operand as(ElementType other) const;
    Operand plus_bytes(int64_t bytes) const;
};

// Record("adds").tensor("dst", y).tensor("a", x).scalar("s", s).number("count", n).emit();
//
// Calls that differ only in their tensors' addresses and their scalars have one form, which goes
// through the Builder once. A tensor in GM that the call writes must have the keyword "dst".
// The keywords of `is_source` in record.cpp are for tensors that it only reads.
class Record {
public:
    explicit Record(const char* method);

    Record& tensor(const char* keyword, const Operand& operand);
    Record& tensors(const char* keyword, const Operand* operands, int count);
    // A value that goes to a register, and so may be data.
    template <class T>
    Record& scalar(const char* keyword, T value) {
        return scalar(keyword, element_type<T>(), &value, sizeof(T));
    }
    Record& scalar(const char* keyword, ElementType type, const void* value, size_t size);

    Record& number(const char* keyword, int64_t value);
    Record& numbers(const char* keyword, std::initializer_list<int64_t> values);
    Record& numbers(const char* keyword, const int64_t* values, int count);
    // Unsigned words, such as those of a bit mask.
    Record& word(const char* keyword, uint64_t value);
    Record& words(const char* keyword, const uint64_t* values, int count);
    Record& real(const char* keyword, double value);
    Record& flag(const char* keyword, bool value);
    Record& text(const char* keyword, const char* value);
    Record& type(const char* keyword, ElementType value);
    Record& none(const char* keyword);

    void emit();
    // For a method that returns integer Scalars. It waits until the executor has their values.
    void emit(int64_t* results, int count);

private:
    void put(const void* bytes, size_t size);
    void put_keyword(const char* keyword, char tag);
    void put_operand(const char* keyword, const Operand& operand);

    static constexpr int kMostBytes = 1024, kMostValues = 40;
    char form_[kMostBytes];
    int64_t values_[kMostValues];
    int form_size_ = 0, value_count_ = 0;
    // What it may write: allocations of GM, and ranges of UB.
    struct Written {
        int allocation;
        int64_t start, stop;
    } written_[kMostValues];
    int written_count_ = 0;
    LocalRegion l1_dst_;
};

// GetValue and SetValue.
// `is_cached` says whether an element of GM passes through the scalar unit's data cache.
void read_element(const Operand& element, void* value, size_t size, bool is_cached = true);
void write_element(const Operand& element, const void* value, size_t size, bool is_cached = true);

}  // namespace npu_model
