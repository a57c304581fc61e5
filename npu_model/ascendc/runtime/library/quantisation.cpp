// AscendQuant, AscendDequant and AscendAntiQuant, with the manual's order of steps and types.
#include "rows.h"

namespace npu_model::library {
namespace {

// A row of parameters in the type that the call computes in.
Operand converted(Work& work, const Operand& row, Type type, int64_t count) {
    if (row.type == type) return row;
    Operand result = work.take(type, count);
    if (row.type == Type::kUint64) {
        even_elements(work, result, row.as(kFloat), count);
    } else {
        work.move(result, row, count);
    }
    return result;
}

// values = values (add or mul) parameter, which is a scalar or has one element for each column.
void combine(Work& work, bool adds, const Matrix& values, const Parameter& parameter, int64_t rows,
             int64_t columns) {
    if (!given(parameter.tensor)) {
        return work.call(adds ? "adds" : "muls", {values, values}, rows, columns, parameter.scalar);
    }
    int64_t mark = work.mark();
    Operand row = converted(work, parameter.tensor, values.start.type, columns);
    work.call(adds ? "add" : "mul", {values, values, {row, 0}}, rows, columns);
    work.release(mark);
}

// Casts integers of 4 or 8 bits. Both types go through half.
Operand from_bytes(Work& work, const Operand& dst, const Operand& src, int64_t first,
                   int64_t count) {
    Operand halves = dst.type == kHalf ? dst : work.take(kHalf, count);
    bool is_int4 = src.type == Type::kOther;
    work.emit([&] {
        Record record("cast");
        record.tensor("dst", halves).tensor("a", at(src.as(Type::kInt8), first >> is_int4));
        return record.number("count", count).flag("int4", is_int4);
    });
    return converted(work, halves, dst.type == kHalf ? kHalf : kFloat, count);
}

}  // namespace

void quantise(const Operand& dst, const Operand& src, const Parameter& scale,
              const Parameter& offset, int64_t channels, int64_t count, const Operand& scratch) {
    const char* call = "AscendQuant";
    require_type(call, src.type, {kHalf, kFloat});
    int64_t width = given(scale.tensor) ? channels : 1;
    if (given(scale.tensor) && (width < 1 || width % 32 || count % width)) {
        fail("%s needs a multiple of 32 scales that divides calCount; got %d and %d", call,
             int(width), int(count));
    }
    auto pass = [&](Work& work, int64_t first, int64_t some) {
        int64_t rows = width > 1 ? some : 1, columns = width > 1 ? width : some;
        Matrix halves = {work.take(kHalf, some * width), columns};
        work.move(halves.start, at(src, first * width), some * width);
        combine(work, false, halves, scale, rows, columns);
        combine(work, true, halves, offset, rows, columns);
        work.move(at(dst, first * width), halves.start, some * width);
    };
    in_passes(call, scratch, count / width, width > 1 ? 1 : 32, pass);
}

void dequantise(const Operand& dst, const Operand& src, const Parameter& scale,
                AscendC::DequantParams p, bool folds_one_row, const Operand& scratch) {
    const char* call = "AscendDequant";
    require_type(call, dst.type, {kHalf, Type::kBfloat16, kFloat});
    if (given(scale.tensor)) {
        require_type(call, scale.tensor.type, {kFloat, Type::kBfloat16, Type::kUint64});
    }
    if (p.calCount < 1 || p.calCount > p.n) {
        fail("%s needs a calCount from 1 to n, which is %u; got %u", call, p.n, p.calCount);
    }
    if (folds_one_row && p.m == 1 && p.calCount % block_lanes(dst.type) == 0 &&
        p.n % p.calCount == 0) {
        p = {p.n / p.calCount, p.calCount, p.calCount};
    }
    if (p.m > 1) require_whole_blocks(call, "n", p.n, src.type);
    in_passes(call, scratch, p.m, 1, [&](Work& work, int64_t first, int64_t count) {
        Rows rows(work, first, count);
        Matrix out = rows.of(dst, round_up(p.n, block_lanes(dst.type)));
        Matrix values = rows.float_place(out, p.calCount);
        work.move(values, rows.of(src, p.n), count, p.calCount);
        combine(work, false, values, scale, count, p.calCount);
        rows.store(out, values, p.calCount);
    });
}

void antiquantise(const AntiQuant& q, const Operand& scratch) {
    const char* call = "AscendAntiQuant";
    require_type(call, q.dst.type, {kHalf, Type::kBfloat16});
    bool per_tensor = !given(q.scale.tensor);
    int64_t columns = per_tensor ? 1 : q.transposed ? q.k : q.k ? q.count / q.k : 0;
    if (!per_tensor && (q.groups < 1 || q.k % q.groups || !columns || columns % 32)) {
        fail(
            "%s needs rows of whole blocks, and a shape of scale whose groups divide k; got rows "
            "of %d, %d groups and k = %d",
            call, int(columns), int(q.groups), int(q.k));
    }
    int64_t group = per_tensor ? 0 : q.k / q.groups;
    if (q.transposed && group % 16) refuse("%s with groups of %d", call, int(group));
    auto apply = [&](Work& work, bool adds, const Operand& values, Parameter p, int64_t first,
                     int64_t count) {
        if (per_tensor) return combine(work, adds, {values, count}, p, 1, count);
        if (q.transposed) {
            // Each group is a row, with a parameter of its own.
            Rows rows(work, first * q.groups, count * q.groups);
            Operand blocks = rows.load_statistic(p.tensor, Layout::kCompact);
            Matrix each = spread(blocks), groups = {values, group};
            if (values.type == kHalf) {
                each = spread(work.take(kHalf, count * q.groups * 16));
                work.move({each.start, 16}, spread(blocks), count * q.groups, 16);
            }
            return rows.call(adds ? "add" : "mul", {groups, groups, each}, group);
        }
        for (int64_t row = first, end = first + count; row < end;) {
            int64_t some = std::min(end, (row / group + 1) * group) - row;
            Parameter own = {at(p.tensor, row / group * columns)};
            combine(work, adds, {at(values, (row - first) * columns), columns}, own, some, columns);
            row += some;
        }
    };
    auto pass = [&](Work& work, int64_t first, int64_t count) {
        Operand out = at(q.dst, first * columns);
        Operand values = from_bytes(work, out, q.src, first * columns, count * columns);
        if (q.has_offset) apply(work, true, values, q.offset, first, count);
        apply(work, false, values, q.scale, first, count);
        if (out.type != kHalf) work.move(out, values, count * columns);
    };
    int64_t step = per_tensor ? 64 : q.src.type == Type::kOther && columns % 64 ? 2 : 1;
    in_passes(call, scratch, q.count / columns, step, pass);
}

}  // namespace npu_model::library
