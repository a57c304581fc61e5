// The softmax family. Half is computed in float.
#include "rows.h"

namespace npu_model::library {
namespace {

void check(const char* call, const Operand& src, const SoftmaxShape& shape) {
    require_type(call, src.type, {kHalf, kFloat});
    require_whole_blocks(call, "srcK", shape.srcK, src.type);
    if (!shape.oriSrcK || shape.oriSrcK > shape.srcK) {
        fail("%s needs oriSrcK from 1 to srcK, which is %u; got %u", call, shape.srcK,
             shape.oriSrcK);
    }
}

// SoftmaxFlashV3's first step: it shifts each eighth of a row by that part's mean, and returns the
// row's. As in the manual, a part's sum is that of 64 columns and of 8 in each strip past the
// 512th.
Operand shift_by_means(Work& work, Rows& rows, int64_t count, const Matrix& y, const Matrix& x,
                       int64_t columns, double weight) {
    auto block_sums = [&](const Matrix& dst, const Matrix& src) {
        for (int64_t row = 0; row < count; row += kMostRepeats) {
            auto record = [&] {
                Record made("block_reduce_sum");
                made.tensor("dst", dst.from(row).start).tensor("a", src.from(row).start);
                made.number("mask", 64).number("repeats", std::min(kMostRepeats, count - row));
                made.number("dst_repeat_stride", dst.pitch / 8);
                return made.number("src_repeat_stride", src.pitch / 8);
            };
            work.emit(record, true);
        }
    };
    Matrix sums = work.take(kFloat, count, 64);
    for (int strip = 0; strip < 8; ++strip)
        block_sums(sums.from(0, 8 * strip), x.from(0, 64 * strip));
    for (int64_t column = 512; column < columns; column += 64) {
        rows.call("add", {sums, sums, x.from(0, column)}, 64);
    }
    int64_t part = columns / 8;
    Operand shifts = rows.new_statistic();
    block_sums({shifts, 8}, sums);
    rows.update("muls", {shifts, shifts}, 1.0 / part);
    Operand mean = rows.statistic("add", {shifts, 8}, 8);
    rows.update("muls", {mean, mean}, 1.0 / 8);
    rows.update("sub", {shifts, mean, shifts});
    rows.update("muls", {shifts, shifts}, weight);
    to_blocks(work, sums.start, shifts, count * 8);
    for (int i = 0; i < 8; ++i) {
        Matrix shift = {at(sums.start, 8 * i), 64, true};
        rows.call("sub", {y.from(0, i * part), x.from(0, i * part), shift}, part);
    }
    return mean;
}

}  // namespace

SoftmaxShape softmax_shape(const char* call, const SoftmaxShape& given, const LocalBase& src,
                           bool is_nz, const AscendC::SoftmaxConfig& config) {
    if (is_nz) refuse("%s with isDataFormatNZ", call);
    if (config.oriSrcM && config.oriSrcK && given.srcK &&
        (config.oriSrcM != given.oriSrcM || config.oriSrcK != given.oriSrcK)) {
        refuse("%s with one shape in its config and another in its SoftMaxShapeInfo", call);
    }
    if (given.srcM && given.srcK) return given;
    const AscendC::ShapeInfo& info = src.shape_info;
    if (!info.shapeDim || !info.originalShapeDim) {
        fail("%s needs a SoftMaxShapeInfo, or SetShapeInfo on its source", call);
    }
    uint32_t columns = info.shape[info.shapeDim - 1];
    uint32_t rows = columns ? AscendC::GetShapeSize(info) / columns : 0;
    return {rows, columns, rows, info.originalShape[info.originalShapeDim - 1]};
}

void softmax(const Softmax& s, const SoftmaxShape& shape, const Operand& scratch) {
    check(s.name, s.src, shape);
    Layout layout = s.compact ? Layout::kCompact : Layout::kBlocks;
    int64_t columns = shape.srcK;
    in_passes(s.name, scratch, shape.srcM, 1, [&](Work& work, int64_t first, int64_t count) {
        Rows rows(work, first, count);
        Matrix dst = rows.of(s.dst, columns), x = rows.widened(rows.of(s.src, columns), columns);
        Matrix y = dst.start.type == kFloat ? dst : x;
        bool is_given = s.form == Softmax::kFromStatistics;
        Operand max = is_given ? rows.load_statistic(s.old_max, layout)
                               : rows.statistic("max", x, shape.oriSrcK);
        Operand decay, old_sum;
        if (s.updates) {
            decay = rows.load_statistic(s.old_max, layout);
            old_sum = rows.load_statistic(s.old_sum, layout);
            rows.store_statistic(s.own_max, max, layout);
            rows.update("max", {max, max, decay});
            rows.update("sub", {decay, decay, max});
            rows.update("exp", {decay, decay});
        }
        rows.call("sub", {y, x, spread(max)}, columns);
        rows.call("exp", {y, y}, columns);
        Operand sum = is_given ? rows.load_statistic(s.old_sum, layout)
                               : rows.statistic("add", y, shape.oriSrcK);
        if (s.updates) {
            rows.update("mul", {old_sum, old_sum, decay});
            rows.update("add", {sum, sum, old_sum});
            if (s.form != Softmax::kUnnormalised) rows.update("div", {decay, old_sum, sum});
            rows.store_statistic(s.decay, decay, layout);
        }
        rows.store_statistic(s.max, max, layout);
        rows.store_statistic(s.sum, sum, layout);
        if (s.form != Softmax::kUnnormalised) rows.call("div", {y, y, spread(sum)}, columns);
        if (s.form == Softmax::kLogarithm) {
            rows.call("ln", {y, y}, columns);
            rows.call("muls", {y, y}, columns, 1 / std::log(10.0));
        }
        rows.store(dst, y, columns);
    });
}

void shifted_softmax(const Softmax& s, const Operand& mean_out, const Operand& old_mean,
                     const AscendC::SoftMaxParams& p, const Operand& scratch) {
    int64_t columns = p.srcK;
    require_type(s.name, s.src.type, {kHalf});
    if (columns < 512 || columns % 64 || p.oriSrcK != p.srcK || p.splitMeanCnt != 8) {
        fail("%s needs srcK = oriSrcK, a multiple of 64 from 512, and splitMeanCnt = 8", s.name);
    }
    double weight = p.alpha / (1 - p.alpha);
    in_passes(s.name, scratch, p.srcM, 1, [&](Work& work, int64_t first, int64_t count) {
        Rows rows(work, first, count);
        auto load = [&](const Operand& from) { return rows.load_statistic(from, Layout::kBlocks); };
        auto store = [&](const Operand& to, const Operand& statistic) {
            rows.store_statistic(to, statistic, Layout::kBlocks);
        };
        Matrix x = rows.widened(rows.of(s.src, columns), columns);
        Operand own = shift_by_means(work, rows, count, x, x, columns, weight), mean = own;
        Operand max = rows.statistic("max", x, columns), subtracted = max, decay, old_sum;
        if (s.updates) {
            Operand previous = load(old_mean);
            decay = load(s.old_max), old_sum = load(s.old_sum), mean = rows.new_statistic();
            rows.update("muls", {mean, previous}, p.loopCnt - 1.0);
            rows.update("add", {mean, mean, own});
            rows.update("muls", {mean, mean}, 1.0 / p.loopCnt);
            // Each maximum moves by how far its own mean is from the new one.
            for (auto [shift, moved] : {std::pair(own, max), std::pair(previous, decay)}) {
                rows.update("sub", {shift, shift, mean});
                rows.update("muls", {shift, shift}, weight);
                rows.update("add", {moved, moved, shift});
            }
            rows.update("max", {max, max, decay});
            rows.update("sub", {decay, decay, max});
            rows.update("exp", {decay, decay});
            rows.update("sub", {subtracted = own, max, own});
        }
        rows.call("sub", {x, x, spread(subtracted)}, columns);
        rows.call("exp", {x, x}, columns);
        Operand sum = rows.statistic("add", x, columns);
        if (s.updates) {
            rows.update("mul", {old_sum, old_sum, decay});
            rows.update("add", {sum, sum, old_sum});
            store(s.decay, decay);
        }
        store(mean_out, mean), store(s.max, max), store(s.sum, sum);
        rows.store(rows.of(s.dst, columns), x, columns);
    });
}

void softmax_gradient(const char* call, const Operand& dst, const Operand& gradient,
                      const Operand& src, bool sums_only, const SoftmaxShape& shape,
                      const Operand& scratch) {
    check(call, src, shape);
    int64_t columns = shape.srcK;
    in_passes(call, scratch, shape.srcM, 1, [&](Work& work, int64_t first, int64_t count) {
        Rows rows(work, first, count);
        Matrix dy = rows.widened(rows.of(gradient, columns), columns);
        Matrix y = rows.widened(rows.of(src, columns), columns);
        Matrix product = work.take(kFloat, count, columns);
        rows.call("mul", {product, dy, y}, columns);
        Operand sum = rows.statistic("add", product, shape.oriSrcK);
        if (sums_only) return rows.store_statistic(dst, sum, Layout::kBlocks);
        Matrix out = rows.of(dst, columns), result = dst.type == kFloat ? out : product;
        rows.call("sub", {product, dy, spread(sum)}, columns);
        rows.call("mul", {result, product, y}, columns);
        rows.store(out, result, columns);
    });
}

bool adjust_softmax(const Operand& result, const Operand& max, bool compact, uint32_t from,
                    double to, const SoftmaxShape& shape) {
    bool changed = false;
    in_passes("AdjustSoftMaxRes", {}, 1, 1, [&](Work& work, int64_t, int64_t) {
        if (work.dry()) return;
        order("V", "S");
        for (int64_t row = 0; row < shape.srcM; ++row) {
            uint32_t bits = 0;
            read_element(at(max, compact ? row : row * block_lanes(max.type)), &bits,
                         size_of(max.type));
            if (bits != (max.type == kHalf ? from & 0xffff : from)) continue;
            work.call("duplicate", {at(result, row * shape.srcK)}, shape.srcK, to);
            changed = true;
        }
        order("S", "V");
    });
    return changed;
}

}  // namespace npu_model::library
