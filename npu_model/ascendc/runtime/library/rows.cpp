#include "rows.h"

namespace npu_model::library {

void to_blocks(Work& work, const Operand& dst, const Operand& values, int64_t count) {
    constexpr int64_t kMostValues = 254 * 8;  // an even number of repeats keeps half aligned
    for (int64_t done = 0; done < count; done += kMostValues) {
        work.emit([&] {
            Record record("brcb");
            record.tensor("dst", dst.plus_bytes(done * kBlockBytes)).tensor("a", at(values, done));
            return record.number("repeats", ceil_div(std::min(kMostValues, count - done), 8));
        });
    }
}

void even_elements(Work& work, const Operand& dst, const Operand& pairs, int64_t count) {
    work.emit([&] {
        Record record("gather_mask");
        record.tensor("dst", dst).tensor("a", pairs).number("pattern", 1);
        return record.number("count", 2 * count);
    });
}

Matrix Rows::widened(const Matrix& values, int64_t columns) {
    if (values.start.type == kFloat) return values;
    int64_t rows = values.pitch ? count_ : 1;
    Matrix wide = work_.take(kFloat, rows, columns);
    work_.move(wide, values, rows, columns);
    return {wide.start, values.pitch ? wide.pitch : 0};
}

Matrix Rows::float_place(const Matrix& dst, int64_t columns) {
    return dst.start.type == kFloat ? dst : work_.take(kFloat, count_, columns);
}

void Rows::store(const Matrix& dst, const Matrix& values, int64_t columns) {
    if (dst.start.type != kFloat) work_.move(dst, values, count_, columns);
}

void Rows::reduce_repeats(const char* method, const Operand& dst, const Matrix& values,
                          int64_t lanes, int64_t repeats) {
    const char* name = method[0] == 'a'   ? "whole_reduce_sum"
                       : method[1] == 'a' ? "whole_reduce_max"
                                          : "whole_reduce_min";
    // The 310P stores an index beside every extreme.
    bool paired = on_310p() && method[0] != 'a';
    Operand target = paired ? work_.take(dst.type, 2 * repeats) : dst;
    for (int64_t done = 0; done < repeats; done += kMostRepeats) {
        auto record = [&] {
            Record made(name);
            made.tensor("dst", at(target, done << paired)).tensor("a", values.from(done).start);
            made.number("mask", lanes).number("repeats", std::min(kMostRepeats, repeats - done));
            if (paired) made.text("order", "value_index");
            return made.number("src_repeat_stride", values.pitch / block_lanes(dst.type));
        };
        work_.emit(record, true);
    }
    if (paired) even_elements(work_, dst, target, repeats);
}

void Rows::reduce(const char* method, const Operand& dst, const Matrix& values, int64_t columns) {
    int64_t full = kRepeatBytes / size_of(dst.type), mark = work_.mark();
    Matrix folded = values;
    if (columns > full) {
        // Strips of one repeat's width are folded into the first.
        folded = work_.take(dst.type, count_, full);
        work_.move(folded, values, count_, full);
        int64_t whole = columns / full;
        if (whole - 1 <= count_ && values.pitch <= kMostRepeats * block_lanes(dst.type)) {
            for (int64_t strip = 1; strip < whole; ++strip) {
                call(method, {folded, values.from(0, strip * full), folded}, full);
            }
        } else {
            for (int64_t row = 0; row < count_; ++row) {
                Matrix sum = {folded.from(row).start, 0}, strips = {values.from(row).start, full};
                work_.call(method, {sum, strips.from(1), sum}, whole - 1, full);
            }
        }
        call(method, {folded, values.from(0, whole * full), folded}, columns % full);
    }
    reduce_repeats(method, dst, folded, std::min(columns, full), count_);
    work_.release(mark);
}

Operand Rows::statistic(const char* method, const Matrix& values, int64_t columns) {
    Operand blocks = new_statistic();
    int64_t mark = work_.mark();
    Operand compact = work_.take(kFloat, count_);
    reduce(method, compact, values, columns);
    to_blocks(work_, blocks, compact, count_);
    work_.release(mark);
    return blocks;
}

Operand Rows::load_statistic(const Operand& whole, Layout layout) {
    if (layout == Layout::kBlocks) {
        Operand copy = new_statistic();
        work_.move({copy, 8}, of(whole, block_lanes(whole.type)), count_, 8);
        return copy;
    }
    // Vector calls start on a block, so the rows before these in their block come along.
    int64_t lanes = block_lanes(whole.type), skipped = first_ % lanes, most = count_ + lanes - 1;
    Operand blocks = work_.take(kFloat, round_up(most, 8) * 8),
            values = at(whole, first_ - skipped);
    if (whole.type != kFloat) {
        Operand wide = work_.take(kFloat, most);
        work_.move(wide, values, skipped + count_);
        values = wide;
    }
    to_blocks(work_, blocks, values, skipped + count_);
    return at(blocks, skipped * 8);
}

void Rows::store_statistic(const Operand& whole, const Operand& statistic, Layout layout) {
    if (!given(whole)) return;
    int64_t lanes = block_lanes(whole.type), mark = work_.mark();
    if (layout == Layout::kBlocks) {
        return work_.move(of(whole, lanes), {statistic, 8, lanes != 8}, count_, lanes);
    }
    Matrix values = {statistic, 8};
    if (whole.type != kFloat) {
        values = work_.take(whole.type, count_, 1);
        work_.move(values, {statistic, 8}, count_, 1);
    }
    // The sum of one lane is a copy that can start at any element.
    reduce_repeats("add", at(whole, first_), values, 1, count_);
    work_.release(mark);
}

}  // namespace npu_model::library
