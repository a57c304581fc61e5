// `Work`: the basic vector calls of one library call, and the scratch memory that they use.
#pragma once

#include <algorithm>
#include <functional>
#include <optional>
#include <vector>

#include "npu_model/library.h"

namespace npu_model::library {

using Type = ElementType;
constexpr Type kHalf = Type::kFloat16, kFloat = Type::kFloat32;
constexpr int64_t kBlockBytes = 32, kRepeatBytes = 256, kMostRepeats = 255;

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
inline bool on_310p() { return chip().family == Family::k310P; }

int64_t size_of(Type type);
// The signed integer of the same width, through which bits move unchanged.
Type bits_of(Type type);
inline int64_t block_lanes(Type type) { return kBlockBytes / size_of(type); }
// A tensor of the kernel's counts even if it has no memory, so that its use fails.
inline bool given(const Operand& tensor) { return tensor.type != Type::kOther; }
inline Operand at(const Operand& tensor, int64_t index) {
    return tensor.plus_bytes(index * size_of(tensor.type));
}
// Refuses a type that the manual does not list for a call.
void require_type(const char* call, Type type, std::initializer_list<Type> listed);
void require_whole_blocks(const char* call, const char* name, int64_t count, Type type);

// Half of the flag of a queue's slot. Unlike an event id, any number can name a slot.
void queue_signal(int slot, bool sets, bool is_full, const char* source, const char* target);
// Later work of one pipe follows all earlier work of another.
void order(const char* source, const char* target);
void barrier(const char* pipe);

// A call's scalar operand or its rounding mode.
struct Option {
    Option() = default;
    Option(double value) : scalar(value) {}
    Option(const char* mode) : round_mode(mode) {}

    std::optional<double> scalar;
    const char* round_mode = nullptr;
};

// Rows in UB that start on blocks. A pitch of 0 gives every row the same values.
struct Matrix {
    Operand start;
    int64_t pitch;
    bool spread = false;  // a row is one block, which stands for all its columns

    Matrix from(int64_t row, int64_t column = 0) const {
        return {at(start, row * pitch + (spread ? 0 : column)), pitch, spread};
    }
};

inline Matrix spread(const Operand& blocks) { return {blocks, block_lanes(blocks.type), true}; }

// Each call is followed by a barrier. With no scratch memory it is a dry run, which records
// nothing and measures how much is needed.
class Work {
public:
    Work() = default;
    explicit Work(const Operand& scratch) : scratch_(scratch), dry_(false) {}

    Operand take(Type type, int64_t count);
    Matrix take(Type type, int64_t rows, int64_t columns);
    int64_t mark() const { return used_; }
    void release(int64_t mark) { used_ = mark; }
    int64_t peak_bytes() const { return peak_; }
    bool dry() const { return dry_; }
    // For a step that goes faster with more memory than it needs. A dry run has none to spare.
    int64_t spare_bytes() const;
    void could_use(int64_t bytes) { wanted_ = std::max(wanted_, used_ + bytes); }
    int64_t wanted_bytes() const { return std::max(peak_, wanted_); }

    // The operands are the destination and then the sources.
    void call(const char* method, const std::vector<Operand>& operands, int64_t count,
              Option option = {});
    void call(const char* method, const std::vector<Matrix>& operands, int64_t rows,
              int64_t columns, Option option = {});
    // Copies, or casts if the types differ.
    void move(const Matrix& dst, const Matrix& src, int64_t rows, int64_t columns);
    void move(const Operand& dst, const Operand& src, int64_t count);
    void count_up(const Operand& dst, int64_t first, int64_t count);
    // For a record that is not lane-wise. `masked` says that it leaves a mask set.
    void emit(const std::function<Record()>& record, bool masked = false);
    void finish();

private:
    void repeated(const char* method, const std::vector<Matrix>& operands, int64_t lanes,
                  int64_t repeats, bool along_row, const Option& option);

    Operand scratch_;
    bool dry_ = true, masked_ = false;
    int64_t used_ = 0, peak_ = 0, wanted_ = 0;
};

using Pass = std::function<void(Work& work, int64_t first, int64_t count)>;

// Works through `total` items in as few passes as the scratch memory allows. Passes start on
// multiples of `step`. Without `scratch`, the UB above the kernel's buffers is used.
void in_passes(const char* call, const Operand& scratch, int64_t total, int64_t step,
               const Pass& pass);

}  // namespace npu_model::library
