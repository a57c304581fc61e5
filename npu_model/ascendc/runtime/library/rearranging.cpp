// Broadcast, padding, transposes, and the calls that fill a tensor.
#include "rearranging.h"

#include "rows.h"

namespace npu_model::library {
namespace {

using AscendC::DataFormat;
using AscendC::TransposeType;
using Shape = std::vector<int64_t>;
using SourceOf = std::function<Source(const Digits&)>;

// Exact for whole floats up to 2^22, which is more than UB holds.
Value quotient(Value index, int64_t divisor) {
    return cast(cast((index + 0.5) * (1.0 / divisor), Type::kInt32, "floor"), kFloat);
}

Value less(Value index, int64_t limit) { return sign_mask(index - (limit - 0.5)); }

// The place of an element in a dense tensor.
Value place_in(const Shape& shape, const Digits& digits) {
    Value place = digits[0];
    for (size_t axis = 1; axis < shape.size(); ++axis) place = place * shape[axis] + digits[axis];
    return place;
}

void rearrange_whole(const char* call, const Operand& dst, const Operand& src, const Shape& shape,
                     const Operand& scratch, const SourceOf& source_of) {
    if (size_of(src.type) != 2 && size_of(src.type) != 4) require_type(call, src.type, {});
    in_passes(call, scratch, 1, 1,
              [&](Work& work, int64_t, int64_t) { rearrange(work, dst, src, shape, source_of); });
}

void repeat_rows(const Operand& dst, const Operand& src, int64_t rows, int64_t columns,
                 const Operand& scratch) {
    require_whole_blocks("Broadcast along axis 0", "srcShape[1]", columns, src.type);
    Type unit = bits_of(src.type);
    int64_t width = columns * size_of(src.type) / size_of(unit);
    in_passes("Broadcast", scratch, 1, 1, [&](Work& work, int64_t, int64_t) {
        work.move({dst.as(unit), width}, {src.as(unit), 0}, rows, width);
    });
}

void repeat_columns(const Operand& dst, const Operand& src, int64_t rows, int64_t columns,
                    const Operand& scratch) {
    // There is no Brcb of bytes, so they go through half.
    bool is_bytes = size_of(src.type) == 1;
    Type type = is_bytes ? Type::kUint8 : bits_of(src.type);
    auto pass = [&](Work& work, int64_t first, int64_t count) {
        Operand values = at(src.as(type), first), out = at(dst.as(type), first * columns);
        if (is_bytes) {
            Operand halves = work.take(kHalf, count);
            work.move(halves, values, count);
            values = halves;
        }
        if (rows > 1 && columns % block_lanes(type)) {
            return rearrange(work, out, values, {count, columns}, [](auto& d) { return d[0]; });
        }
        Operand blocks = work.take(values.type, round_up(count, 8) * block_lanes(values.type));
        to_blocks(work, blocks, values, count);
        work.move({out, columns}, spread(blocks), count, columns);
    };
    in_passes("Broadcast", scratch, rows, block_lanes(type), pass);
}

}  // namespace

void rearrange(Work& work, const Operand& dst, const Operand& src, const Shape& shape,
               const SourceOf& source_of) {
    int64_t total = 1;
    for (int64_t size : shape) total *= size;
    if (!total) return;
    Formula formula;
    Digits digits;
    Value rest = formula.index();
    int64_t span = total;
    for (size_t axis = 0; axis + 1 < shape.size(); ++axis) {
        span /= shape[axis];
        digits.push_back(quotient(rest, span));
        rest = rest - digits.back() * span;
    }
    digits.push_back(rest);
    Source source = source_of(digits);
    if (source.exists) source.place = (source.place.bits() & *source.exists).as(kFloat);
    Value result = formula.gather(src.as(bits_of(src.type)), source.place).as(src.type);
    if (source.exists) {
        Value mask = *source.exists;
        if (size_of(src.type) == 2) mask = sign_mask(cast(cast(mask, kFloat), kHalf));
        Type type = src.type == Type::kBfloat16 || src.type == Type::kUint16 ? Type::kInt16
                    : src.type == Type::kUint32                              ? Type::kInt32
                                                                             : src.type;
        result = choose(mask, result, formula.constant(type, source.padding));
    }
    result = cast(result, dst.type);
    // The offsets are worked out in pieces as large as the scratch memory that is left.
    Work dry;
    formula.emit(dry, dst, result, 0, kBlockBytes);
    int64_t piece = kBlockBytes * std::max<int64_t>(1, work.spare_bytes() / dry.peak_bytes());
    for (int64_t first = 0; first < total; first += piece) {
        formula.emit(work, dst, result, first, std::min(piece, total - first));
        if (work.dry()) return work.could_use(dry.peak_bytes() * ceil_div(total, kBlockBytes));
    }
}

void broadcast(const Operand& dst, const Operand& src, const uint32_t* dst_shape,
               const uint32_t* src_shape, int axes, int axis, const Operand& scratch) {
    if (size_of(src.type) == 8 || src.type == Type::kOther) require_type("Broadcast", src.type, {});
    if (axes < 1 || axes > 2 || axis < 0 || axis >= axes) {
        fail("Broadcast needs a dim of 1 or 2 and an axis below it; got %d and %d", axes, axis);
    }
    int64_t rows = axes == 2 ? dst_shape[0] : 1, columns = dst_shape[axes - 1];
    int64_t src_rows = axes == 2 ? src_shape[0] : 1, src_columns = src_shape[axes - 1];
    if (!rows || !columns) return;
    if (src_rows == rows && src_columns == columns) {
        Type unit = size_of(src.type) == 1 ? Type::kInt16 : src.type;
        int64_t count = ceil_div(rows * columns * size_of(src.type), size_of(unit));
        return in_passes("Broadcast", scratch, 1, 1, [&](Work& work, int64_t, int64_t) {
            work.move(dst.as(unit), src.as(unit), count);
        });
    }
    if (src_rows * src_columns == 1) return repeat_columns(dst, src, 1, rows * columns, scratch);
    if (axis == 0 && src_rows == 1 && src_columns == columns) {
        return repeat_rows(dst, src, rows, columns, scratch);
    }
    if (axis != 1 || src_rows != rows || src_columns != 1) {
        fail("Broadcast along axis %d cannot turn %d x %d into %d x %d", axis, int(src_rows),
             int(src_columns), int(rows), int(columns));
    }
    repeat_columns(dst, src, rows, columns, scratch);
}

void pad(const Operand& dst, const Operand& src, const AscendC::PadParams& p,
         const PadTiling& tiling, const Operand& scratch) {
    int64_t width = tiling.srcWidth, padded = round_up(width, block_lanes(src.type));
    int64_t kept = padded == width ? width - p.rightPad : width;
    if (p.leftPad + kept + p.rightPad != padded) {
        refuse("Pad by %d and %d of rows of %d elements, which does not end on 32 bytes,",
               p.leftPad, p.rightPad, static_cast<int>(width));
    }
    rearrange_whole("Pad", dst, src, {tiling.srcHeight, padded}, scratch, [&](const Digits& d) {
        Value exists = less(d[1], p.leftPad + kept) & ~less(d[1], p.leftPad);
        return Source(d[0] * width + d[1] - p.leftPad, exists, p.padValue);
    });
}

void unpad(const Operand& dst, const Operand& src, const AscendC::UnPadParams& p,
           const UnPadTiling& tiling, const Operand& scratch) {
    int64_t width = tiling.srcWidth;
    require_whole_blocks("UnPad", "the width", width, src.type);
    if (p.rightPad >= width) fail("UnPad cannot take %d of %d columns", p.rightPad, int(width));
    rearrange_whole("UnPad", dst, src, {tiling.srcHeight, width - p.rightPad}, scratch,
                    [&](const Digits& d) { return d[0] * width + d[1]; });
}

void transpose(const Operand& dst, const Operand& src, TransposeType kind,
               const ConfusionTransposeTiling& tiling, const Operand& scratch) {
    int64_t b = tiling.batches, n = tiling.heads, s = tiling.rows, strips = tiling.columns / 16;
    if (tiling.columns % 16 || s % 16 || (kind == TransposeType::TRANSPOSE_NZ2NZ_0213 && n % 16)) {
        refuse("Transpose of sizes that are not whole fractals");
    }
    // In NZ, splitting or merging the last axis moves nothing. `order` lists the axes of the
    // source, [B, N, strips, S, 16], as the destination has them.
    auto permute = [&](const Shape& sizes, const std::vector<int>& order) {
        Shape shape;
        for (int axis : order) shape.push_back(sizes[axis]);
        rearrange_whole("Transpose", dst, src, shape, scratch, [&](const Digits& d) {
            Digits digits = d;
            for (size_t i = 0; i < order.size(); ++i) digits[order[i]] = d[i];
            return place_in(sizes, digits);
        });
    };
    Shape nz = {b, n, strips, s, 16};
    switch (kind) {
        case TransposeType::TRANSPOSE_NZ2ND_0213:
        case TransposeType::TRANSPOSE_NZ2ND_012_WITHOUT_N:
            return permute(nz, {0, 3, 1, 2, 4});
        case TransposeType::TRANSPOSE_NZ2NZ_0213:
            return permute(nz, {0, 3, 2, 1, 4});
        case TransposeType::TRANSPOSE_NZ2ND_012_WITH_N:
            return permute(nz, {0, 1, 3, 2, 4});
        case TransposeType::TRANSPOSE_NZ2NZ_012_WITH_N:
        case TransposeType::TRANSPOSE_NZ2NZ_012_WITHOUT_N:
            return permute({b * n * s * tiling.columns}, {0});
        case TransposeType::TRANSPOSE_ND2ND_ONLY:
            return permute({s, tiling.columns}, {1, 0});
        default:
            refuse("Transpose with TransposeType %d", static_cast<int>(kind));
    }
}

void change_format(const Operand& dst, const Operand& src, const AscendC::TransDataConfig& config,
                   const int64_t (&ncdhw)[5], const Operand& scratch) {
    if (size_of(src.type) != 2) require_type("TransData", src.type, {});
    bool packs = config.srcFormat == DataFormat::NCDHW;
    DataFormat other = packs ? config.dstFormat : config.srcFormat;
    bool is_fractal = other == DataFormat::FRACTAL_Z_3D;
    if ((!is_fractal && other != DataFormat::NDC1HWC0) ||
        (!packs && config.dstFormat != DataFormat::NCDHW)) {
        refuse("TransData from format %d to %d", int(config.srcFormat), int(config.dstFormat));
    }
    int64_t n = ncdhw[0], c = ncdhw[1], depth = ncdhw[2], area = ncdhw[3] * ncdhw[4];
    Shape plain = {n, c, depth, round_up(area, 16)};
    Shape packed = is_fractal ? Shape{depth, ceil_div(c, 16), area, round_up(n, 16), 16}
                              : Shape{n, depth, ceil_div(c, 16), area, 16};
    auto from_plain = [&](const Digits& d) {
        Digits i = is_fractal ? Digits{d[3], d[1] * 16 + d[4], d[0], d[2]}
                              : Digits{d[0], d[2] * 16 + d[4], d[1], d[3]};
        return Source(place_in(plain, i), less(i[0], n) & less(i[1], c), 0);
    };
    auto from_packed = [&](const Digits& d) {
        Value c1 = quotient(d[1], 16), c0 = d[1] - c1 * 16;
        Digits i = is_fractal ? Digits{d[2], c1, d[3], d[0], c0} : Digits{d[0], d[2], c1, d[3], c0};
        return Source(place_in(packed, i), less(d[3], area), 0);
    };
    if (packs) return rearrange_whole("TransData", dst, src, packed, scratch, from_plain);
    rearrange_whole("TransData", dst, src, plain, scratch, from_packed);
}

void arange(const Operand& dst, double first, double step, int64_t count) {
    require_type("Arange", dst.type, {kHalf, kFloat, Type::kInt16, Type::kInt32});
    in_passes(
        "Arange", {}, count, block_lanes(dst.type), [&](Work& work, int64_t at_, int64_t some) {
            // Half holds whole numbers only up to 2,048.
            Operand out = at(dst, at_), values = dst.type == kHalf ? work.take(kFloat, some) : out;
            work.count_up(values, at_, some);
            work.call("muls", {values, values}, some, step);
            work.call("adds", {values, values}, some, first);
            if (dst.type == kHalf) work.move(out, values, some);
        });
}

void fill_global(const char* call, const Operand& dst, int64_t count, const void* value) {
    if (!core().has_vector || count <= 0) return;
    int64_t size = size_of(dst.type);
    // A pattern of 32 bits, in a type that Duplicate takes.
    unsigned char bytes[8];
    for (int i = 0; i < 8; ++i) bytes[i] = static_cast<const unsigned char*>(value)[i % size];
    if (std::memcmp(bytes, bytes + 4, 4))
        refuse("%s with a 64-bit value whose halves differ", call);
    int32_t pattern;
    std::memcpy(&pattern, bytes, 4);
    in_passes(call, {}, 1, 1, [&](Work& work, int64_t, int64_t) {
        int64_t piece = std::min(round_up(count * size, kBlockBytes), work.spare_bytes());
        piece = std::max(piece, kBlockBytes) / size;
        Operand values = work.take(dst.type, piece);
        if (work.dry()) return work.could_use(std::min<int64_t>(count * size, 1 << 16));
        work.call("duplicate", {values.as(Type::kInt32)}, piece * size / 4, double(pattern));
        order("V", "MTE3");
        for (int64_t first = 0; first < count; first += piece) {
            Record copy("copy_rows");
            copy.tensor("dst", at(dst, first)).tensor("src", values);
            copy.number("count", std::min(piece, count - first)).numbers("pitches", {0, 0}).emit();
        }
        order("MTE3", "V");
    });
}

}  // namespace npu_model::library
