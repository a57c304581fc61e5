// Reductions along one axis of a matrix, and TopK.
#include "rearranging.h"
#include "rows.h"

namespace npu_model::library {
namespace {

void reduce_rows(const Reduction& r, const Operand& scratch) {
    Type working = r.in_float ? kFloat : r.src.type;
    auto pass = [&](Work& work, int64_t first, int64_t count) {
        Rows rows(work, first, count);
        Matrix values = rows.of(r.src, r.pitch);
        if (r.in_float) values = rows.widened(values, r.columns);
        Operand dst = at(r.dst, first),
                sums = working == dst.type ? dst : work.take(working, count);
        rows.reduce(r.method, sums, values, r.columns);
        if (r.averages) work.call("muls", {sums, sums}, count, 1.0 / r.columns);
        if (working != dst.type) work.move(dst, sums, count);
    };
    bool writes_blocks = r.averages || (on_310p() && r.method[0] != 'a');
    in_passes(r.name, scratch, r.rows, writes_blocks ? block_lanes(r.dst.type) : 1, pass);
}

void reduce_columns(const Reduction& r, const Operand& scratch) {
    in_passes(r.name, scratch, 1, 1, [&](Work& work, int64_t, int64_t) {
        Matrix result = {r.dst, 0}, values = {r.src, r.pitch};
        work.move(r.dst, r.src, r.columns);
        work.call(r.method, {result, values.from(1), result}, r.rows - 1, r.columns);
        if (r.averages) work.call("muls", {r.dst, r.dst}, r.columns, 1.0 / r.rows);
    });
}

// Leaves one row's scores and indices in order, in the tensors that held them.
void sort_row(Work& work, const Operand& scores, const Operand& indices, int64_t count) {
    int64_t mark = work.mark(), length = 8 * count / size_of(scores.type);
    Operand records = work.take(scores.type, length), spare = work.take(scores.type, length);
    work.emit([&] {
        Record record("sort");
        record.tensor("dst", records).tensor("scores", scores).tensor("work", spare);
        return record.tensor("indices", indices.as(Type::kUint32)).number("repeats", count / 32);
    });
    work.emit([&] {
        Record record("extract");
        record.tensor("values", scores).tensor("indices", indices.as(Type::kUint32));
        return record.tensor("records", records).number("repeats", count / 32);
    });
    work.release(mark);
}

}  // namespace

void reduce(const Reduction& r, const Operand& scratch) {
    require_type(r.name, r.src.type, {kHalf, kFloat});
    if (r.rows > 1) require_whole_blocks(r.name, "the padded row", r.pitch, r.src.type);
    if (r.rows < 1 || r.columns < 1 || r.columns > r.pitch) {
        fail("%s needs a row or more, of 1 to %d elements; got %d of %d", r.name,
             static_cast<int>(r.pitch), static_cast<int>(r.rows), static_cast<int>(r.columns));
    }
    if (!r.along_rows) return reduce_columns(r, scratch);
    if (!std::strcmp(r.method, "mul")) refuse("%s with the pattern AR", r.name);
    reduce_rows(r, scratch);
}

void cumulative_sum(const Operand& dst, const Operand& last_row, const Operand& src, int64_t rows,
                    int64_t columns, bool along_rows, const Operand& scratch) {
    require_type("CumSum", src.type, {kHalf, kFloat});
    require_whole_blocks("CumSum", "inner", columns, src.type);
    auto accumulate = [](Work& work, const Matrix& sums, int64_t height, int64_t width) {
        for (int64_t row = 1; row < height; ++row) {
            work.call("add", {sums.from(row), sums.from(row), sums.from(row - 1)}, 1, width);
        }
    };
    auto down = [&](Work& work, int64_t first, int64_t width) {
        Rows all(work, 0, rows);
        Matrix out = {at(dst, first), columns}, sums = all.float_place(out, width);
        work.move(sums, {at(src, first), columns}, rows, width);
        accumulate(work, sums, rows, width);
        all.store(out, sums, width);
    };
    auto across = [&](Work& work, int64_t first, int64_t height) {
        Matrix sums = work.take(kFloat, columns, height);
        auto place = [&](const Digits& d) { return min(d[1], height - 1) * columns + d[0]; };
        rearrange(work, sums.start, at(src, first * columns), {columns, sums.pitch}, place);
        accumulate(work, sums, columns, height);
        rearrange(work, at(dst, first * columns), sums.start, {height, columns},
                  [&](const Digits& d) { return d[1] * sums.pitch + d[0]; });
    };
    if (along_rows) in_passes("CumSum", scratch, rows, 1, across);
    if (!along_rows) in_passes("CumSum", scratch, columns, block_lanes(src.type), down);
    if (!given(last_row)) return;
    in_passes("CumSum", scratch, 1, 1, [&](Work& work, int64_t, int64_t) {
        work.move(last_row, at(dst, (rows - 1) * columns), columns);
    });
}

void top_k(const TopK& t, const AscendC::TopKInfo& info, const Operand& scratch) {
    Type type = t.src.type;
    require_type("TopK", type, {kHalf, kFloat});
    if (on_310p()) refuse("TopK on the 310P");
    if (info.inner % 32 || t.k < 1 || t.k > info.n || info.n > info.inner) {
        fail("TopK needs 1 <= k <= n <= inner, a multiple of 32; got %d, %d and %d", t.k, info.n,
             info.inner);
    }
    auto pass = [&](Work& work, int64_t first, int64_t count) {
        Matrix values = Matrix{t.values, round_up(t.k, block_lanes(type))}.from(first);
        Matrix places = Matrix{t.indices, round_up(t.k, 8)}.from(first);
        if (t.packed)
            values = work.take(type, count, t.k), places = work.take(Type::kInt32, count, t.k);
        Operand scores = work.take(type, info.inner), indices = work.take(Type::kInt32, info.inner);
        double sign = t.largest ? 1 : -1;
        for (int64_t i = 0, row = first; i < count; ++i, ++row) {
            if (info.n < info.inner) work.call("duplicate", {scores}, info.inner, -HUGE_VAL);
            work.call("muls", {scores, at(t.src, row * info.inner)}, info.n, sign);
            if (given(t.src_indices)) {
                work.move(indices, at(t.src_indices, t.packed * row * info.inner), info.inner);
            } else {
                work.count_up(indices, 0, info.inner);
            }
            sort_row(work, scores, indices, info.inner);
            work.call("muls", {values.from(i).start, scores}, t.k, sign);
            uint8_t finished = 0;
            if (given(t.finished) && !work.dry()) {
                order("V", "S");
                read_element(at(t.finished, row), &finished, 1);
                order("S", "V");
            }
            if (finished) work.call("duplicate", {indices}, t.k, double(info.n));
            work.move(places.from(i).start, indices, t.k);
        }
        if (!t.packed) return;
        for (auto [dst, rows] : {std::pair(t.values, values), std::pair(t.indices, places)}) {
            rearrange(work, at(dst, first * t.k), rows.start, {count, t.k},
                      [pitch = rows.pitch](const Digits& d) { return d[0] * pitch + d[1]; });
        }
    };
    in_passes("TopK", scratch, info.outter, t.packed ? 16 : 1, pass);
}

}  // namespace npu_model::library
