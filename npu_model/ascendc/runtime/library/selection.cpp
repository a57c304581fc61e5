// Select with a mask of bytes, and DropOut.
#include "formula.h"

namespace npu_model::library {
namespace {

// Set where a flag is not 0, and as wide as `type`.
Value mask_from(Formula& formula, const Operand& flags, Type type) {
    Value ones = size_of(flags.type) == 1
                     ? cast(formula.input(flags.as(Type::kUint8)), kHalf).bits()
                     : formula.input(flags).bits();
    ones = max(min(ones, 1), -1);
    ones = ones * ones;
    if (size_of(ones.type) == size_of(type)) return -ones;
    Value number = cast(ones, size_of(ones.type) == 2 ? kHalf : kFloat);
    return -min(cast(number, type).bits(), 1);
}

// `result` makes the formula for one run of values and flags.
void with_byte_mask(const char* call, const Masked& m, const Operand& scratch,
                    const std::function<Value(Value values, Value mask)>& result) {
    require_type(call, m.src.type, {kHalf, kFloat});
    if (m.mask_columns < m.columns) {
        fail("%s needs a mask of %d columns or more; got %d", call, int(m.columns),
             int(m.mask_columns));
    }
    bool is_one_run = m.mask_columns == m.columns || m.rows == 1;
    if (!is_one_run) {
        require_whole_blocks(call, "srcLastAxis", m.columns, m.src.type);
        require_whole_blocks(call, "maskLastAxis", m.mask_columns, m.mask.type);
    }
    for (int64_t row = 0; row < (is_one_run ? 1 : m.rows); ++row) {
        Formula formula;
        Value mask = mask_from(formula, at(m.mask, row * m.mask_columns), m.src.type);
        Value chosen = result(formula.input(at(m.src, row * m.columns)), mask);
        formula.run(call, at(m.dst, row * m.columns), chosen, (is_one_run ? m.rows : 1) * m.columns,
                    scratch);
    }
}

}  // namespace

void select_by_bytes(const Masked& m, double scalar, bool scalar_first, const Operand& scratch) {
    with_byte_mask("Select", m, scratch, [&](Value values, Value mask) {
        Value other = like(values, scalar);
        return scalar_first ? choose(mask, values, other) : choose(mask, other, values);
    });
}

void drop_out(const Masked& m, int mode, double kept_share, const Operand& scratch) {
    if (mode < 0 || mode > 4) refuse("DropOut with dropOutMode %d", mode);
    if (mode ? mode <= 2 : m.mask_columns >= m.columns) {
        return with_byte_mask("DropOut", m, scratch, [&](Value values, Value mask) {
            return (values.bits() & mask).as(values.type) * (1 / kept_share);
        });
    }
    require_type("DropOut", m.src.type, {kHalf, kFloat});
    bool is_one_run = mode == 3 || m.mask_columns * 8 == m.columns || m.rows == 1;
    if (!is_one_run && (m.mask_columns % kBlockBytes || m.mask_columns * 8 < m.columns)) {
        refuse("DropOut with %d bytes of bits for rows of %d", int(m.mask_columns), int(m.columns));
    }
    in_passes("DropOut", scratch, 1, 1, [&](Work& work, int64_t, int64_t) {
        for (int64_t row = 0; row < (is_one_run ? 1 : m.rows); ++row) {
            work.emit([&] {
                Record record("select");
                uint32_t zero = 0;
                record.tensor("dst", at(m.dst, row * m.columns));
                record.tensor("sel_mask", at(m.mask, row * m.mask_columns));
                record.tensor("a", at(m.src, row * m.columns));
                record.scalar("b", m.src.type, &zero, size_of(m.src.type));
                return record.number("count", (is_one_run ? m.rows : 1) * m.columns);
            });
        }
        work.call("muls", {m.dst, m.dst}, m.rows * m.columns, 1 / kept_share);
    });
}

}  // namespace npu_model::library
