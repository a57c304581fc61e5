// `Rows`: some rows of a matrix, and statistics of each. A statistic is a block of 8 equal floats
// for each row, as the vendor's softmax calls store theirs.
#pragma once

#include "work.h"

namespace npu_model::library {

enum class Layout { kBlocks, kCompact };

class Rows {
public:
    Rows(Work& work, int64_t first, int64_t count) : work_(work), first_(first), count_(count) {}

    Matrix of(const Operand& whole, int64_t pitch) const {
        return {at(whole, first_ * pitch), pitch};
    }
    // The same values as float, in scratch memory if they need a cast.
    Matrix widened(const Matrix& values, int64_t columns);
    // Where to compute what `store` will bring to `dst`.
    Matrix float_place(const Matrix& dst, int64_t columns);
    void store(const Matrix& dst, const Matrix& values, int64_t columns);
    void call(const char* method, const std::vector<Matrix>& operands, int64_t columns,
              Option option = {}) {
        work_.call(method, operands, count_, columns, option);
    }

    // One element for each row. `method` is "add", "max" or "min".
    void reduce(const char* method, const Operand& dst, const Matrix& values, int64_t columns);
    Operand statistic(const char* method, const Matrix& values, int64_t columns);
    Operand new_statistic() { return work_.take(kFloat, round_up(count_, 8) * 8); }
    void update(const char* method, const std::vector<Operand>& statistics, Option option = {}) {
        work_.call(method, statistics, count_ * 8, option);
    }
    // From and to the kernel's tensors, which hold all rows. An absent tensor is not stored to.
    Operand load_statistic(const Operand& whole, Layout layout);
    void store_statistic(const Operand& whole, const Operand& statistic, Layout layout);

private:
    void reduce_repeats(const char* method, const Operand& dst, const Matrix& values, int64_t lanes,
                        int64_t repeats);

    Work& work_;
    int64_t first_, count_;
};

// Spreads each of `count` values over a block. It reads and writes whole groups of 8.
void to_blocks(Work& work, const Operand& dst, const Operand& values, int64_t count);
// The first of each two elements.
void even_elements(Work& work, const Operand& dst, const Operand& pairs, int64_t count);

}  // namespace npu_model::library
