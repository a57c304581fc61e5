// LayerNorm and its relatives. Half is computed in float.
#include "formula.h"
#include "rows.h"

namespace npu_model::library {
namespace {

constexpr Layout kCompact = Layout::kCompact;

void check(const char* call, Type type, const NormShape& shape) {
    require_type(call, type, {kHalf, kFloat});
    require_whole_blocks(call, "the padded row", shape.pitch, type);
    if (shape.columns < 1 || shape.columns > shape.pitch) {
        fail("%s needs rows of 1 to %d elements; its tiling says %d", call,
             static_cast<int>(shape.pitch), static_cast<int>(shape.columns));
    }
}

Operand row_means(Rows& rows, const Matrix& values, int64_t columns) {
    Operand mean = rows.statistic("add", values, columns);
    rows.update("muls", {mean, mean}, 1.0 / columns);
    return mean;
}

// Rsqrt would give only 9 bits.
Operand inverse_deviation(Rows& rows, const Operand& variance, double epsilon) {
    Operand root = rows.new_statistic(), inverse = rows.new_statistic();
    rows.update("adds", {root, variance}, epsilon);
    rows.update("sqrt", {root, root});
    rows.update("duplicate", {inverse}, 1.0);
    rows.update("div", {inverse, inverse, root});
    return inverse;
}

}  // namespace

void normalise(const Norm& n, const NormShape& shape, const Operand& scratch) {
    check(n.name, n.x.type, shape);
    int64_t pitch = shape.pitch, columns = shape.columns;
    in_passes(n.name, scratch, shape.rows, 1, [&](Work& work, int64_t first, int64_t count) {
        Rows rows(work, first, count);
        Matrix dst = rows.of(n.dst, pitch), x = rows.widened(rows.of(n.x, pitch), pitch);
        Matrix y = dst.start.type == kFloat ? dst : x;
        if (given(n.residual)) {
            Matrix residual = rows.widened(rows.of(n.residual, pitch), pitch);
            rows.call("muls", {y, x}, pitch, n.alpha);
            rows.call("add", {y, y, residual}, pitch);
            x = y;
        }
        if (given(n.mean)) {
            Operand mean = n.has_statistics ? rows.load_statistic(n.mean, kCompact)
                                            : row_means(rows, x, columns);
            if (!n.has_statistics) rows.store_statistic(n.mean, mean, kCompact);
            rows.call("sub", {y, x, spread(mean)}, pitch);
            x = y;
        }
        Operand variance;
        if (n.has_statistics) {
            variance = rows.load_statistic(n.variance, kCompact);
        } else {
            Matrix squares = work.take(kFloat, count, pitch);
            rows.call("mul", {squares, x, x}, pitch);
            variance = row_means(rows, squares, columns);
            rows.store_statistic(n.variance, variance, kCompact);
        }
        Operand inverse = inverse_deviation(rows, variance, n.epsilon);
        rows.store_statistic(n.inverse_deviation, inverse, kCompact);
        rows.call("mul", {y, x, spread(inverse)}, pitch);
        for (auto [method, row] : {std::pair("mul", n.gamma), std::pair("add", n.beta)}) {
            // The padding of gamma and beta may lie past their tensors.
            if (given(row)) rows.call(method, {y, y, rows.widened({row, 0}, columns)}, columns);
        }
        rows.store(dst, y, pitch);
    });
}

void layer_norm_gradient(const Norm& n, const Operand& gradient, const Operand& normalised,
                         const NormShape& shape, const Operand& scratch) {
    check(n.name, n.x.type, shape);
    int64_t pitch = shape.pitch, columns = shape.columns;
    in_passes(n.name, scratch, shape.rows, 1, [&](Work& work, int64_t first, int64_t count) {
        Rows rows(work, first, count);
        Matrix x = rows.widened(rows.of(n.x, pitch), pitch);
        Matrix dy = rows.widened(rows.of(gradient, pitch), pitch);
        Operand mean = rows.load_statistic(n.mean, kCompact);
        Operand variance = rows.load_statistic(n.variance, kCompact);
        Matrix inverse = spread(inverse_deviation(rows, variance, n.epsilon));
        Matrix z = work.take(kFloat, count, pitch), g = work.take(kFloat, count, pitch);
        Matrix product = work.take(kFloat, count, pitch);
        rows.call("sub", {z, x, spread(mean)}, pitch);
        rows.call("mul", {z, z, inverse}, pitch);
        rows.call("mul", {g, dy, rows.widened({n.gamma, 0}, pitch)}, pitch);
        // dx = (g - mean(g) - z * mean(g * z)) / deviation
        rows.call("mul", {product, g, z}, pitch);
        rows.call("mul", {product, z, spread(row_means(rows, product, columns))}, pitch);
        rows.call("sub", {g, g, spread(row_means(rows, g, columns))}, pitch);
        rows.call("sub", {g, g, product}, pitch);
        rows.call("mul", {g, g, inverse}, pitch);
        work.move(rows.of(n.dst, pitch), g, count, pitch);
        work.move(rows.of(normalised, pitch), z, count, pitch);
    });
}

void layer_norm_parameter_gradients(const Operand& gamma, const Operand& beta,
                                    const Operand& normalised, const Operand& gradient,
                                    const NormShape& shape, const Operand& scratch) {
    const char* call = "LayerNormGradBeta";
    check(call, gradient.type, shape);
    auto pass = [&](Work& work, int64_t first, int64_t columns) {
        Rows rows(work, 0, shape.rows);
        Matrix dy = rows.widened({at(gradient, first), shape.pitch}, columns);
        Matrix z = rows.widened({at(normalised, first), shape.pitch}, columns);
        Matrix product = work.take(kFloat, shape.rows, columns);
        Matrix sum = {work.take(kFloat, columns), 0};
        rows.call("mul", {product, dy, z}, columns);
        for (auto [dst, values] : {std::pair(gamma, product), std::pair(beta, dy)}) {
            work.call("duplicate", {sum.start}, columns, 0.0);
            rows.call("add", {sum, values, sum}, columns);
            work.move(at(dst, first), sum.start, columns);
        }
    };
    in_passes(call, scratch, shape.pitch, block_lanes(gradient.type), pass);
}

void welford_update(const Moments& updated, const Moments& old, const Operand& x,
                    const AscendC::WelfordUpdateParam& p, bool keeps_rest, const Operand& scratch) {
    const char* call = "WelfordUpdate";
    require_type(call, x.type, {kHalf, kFloat});
    if (p.rnLength != 1) refuse("%s with rnLength %u", call, p.rnLength);
    int64_t total = keeps_rest ? p.abLength : p.abComputeLength;
    in_passes(call, scratch, total, 16, [&](Work& work, int64_t first, int64_t count) {
        Operand mean = at(updated.mean, first), squares = at(updated.squares, first);
        Operand before = work.take(kFloat, count), after = work.take(kFloat, count);
        work.move(mean, at(old.mean, first), count);
        work.move(squares, at(old.squares, first), count);
        count = std::clamp<int64_t>(p.abComputeLength - first, 0, count);
        Operand values = Rows(work, 0, 1).widened({at(x, first), count}, count).start;
        work.call("sub", {before, values, mean}, count);
        work.call("muls", {after, before}, count, p.nRec);
        work.call("add", {mean, mean, after}, count);
        work.call("sub", {after, values, mean}, count);
        work.call("mul", {after, after, before}, count);
        work.call("add", {squares, squares, after}, count);
    });
}

void welford_finalize(const Moments& result, const Moments& parts, const Operand& counts,
                      const AscendC::WelfordFinalizePara& p, bool corrects,
                      const Operand& scratch) {
    int64_t count = p.abLength;
    in_passes("WelfordFinalize", scratch, 1, 1, [&](Work& work, int64_t, int64_t) {
        Rows row(work, 0, 1);
        Matrix weights = work.take(kFloat, 1, count), terms = work.take(kFloat, 1, count);
        Matrix means = {parts.mean, count};
        bool is_even = !given(counts) && !p.tailCountLength;
        if (given(counts)) {
            work.move(weights.start, counts, count);
        } else {
            row.call("duplicate", {weights}, count, double(is_even ? p.rnLength : p.tailCount));
            if (!is_even) row.call("duplicate", {weights}, p.headCountLength, double(p.headCount));
        }
        row.call("mul", {terms, means, weights}, count);
        Operand mean = row.statistic("add", is_even ? means : terms, count);
        row.update("muls", {mean, mean}, is_even ? p.abRec : p.rRec);
        row.call("sub", {terms, means, spread(mean)}, count);
        row.call("mul", {terms, terms, terms}, count);
        row.call("mul", {terms, terms, weights}, count);
        row.call("add", {terms, terms, {parts.squares, count}}, count);
        Operand variance = row.statistic("add", terms, count);
        row.update("muls", {variance, variance}, corrects ? p.rRecWithCorrection : p.rRec);
        row.store_statistic(result.mean, mean, kCompact);
        row.store_statistic(result.squares, variance, kCompact);
    });
}

}  // namespace npu_model::library
