#include "work.h"

#include "../internal.h"

namespace npu_model::library {
namespace {

constexpr const char* kKeywords[] = {"dst", "a", "b"};
constexpr const char* kTypeNames[] = {"half",     "bfloat16_t", "float",    "int8_t",   "uint8_t",
                                      "int16_t",  "uint16_t",   "int32_t",  "uint32_t", "int64_t",
                                      "uint64_t", "double",     "this type"};
// Select, and Brcb on the 310P, borrow the end of UB.
constexpr int64_t kBorrowedBytes = 8192;

void add_scalar(Record& record, const char* keyword, Type type, double value) {
    if (type == kHalf) {
        record.scalar(keyword, half(value));
    } else if (type == kFloat) {
        record.scalar(keyword, static_cast<float>(value));
    } else {
        int64_t whole = static_cast<int64_t>(value);
        record.scalar(keyword, type, &whole, size_of(type));
    }
}

// The 950 wants a mode for these casts, where the others round to nearest by default.
bool needs_mode(Type to, Type from) {
    bool to_bytes = from == kHalf && size_of(to) == 1;
    return chip().family == Family::k950 && (to_bytes || (to != from && from == bits_of(to)));
}

void add_option(Record& record, Type result, Type type, const Option& option) {
    const char* mode = option.round_mode;
    if (mode && !std::strcmp(mode, "none") && needs_mode(result, type)) mode = "rint";
    if (mode) record.text("round_mode", mode);
    if (option.scalar) add_scalar(record, "s", type, *option.scalar);
}

int64_t pitch_blocks(const Matrix& matrix) { return matrix.pitch / block_lanes(matrix.start.type); }

int64_t free_ub_bytes() {
    int64_t rest = chip().capacity(Hardware::UB) - first_free(Hardware::UB);
    return rest > kBorrowedBytes + 1024 ? rest - kBorrowedBytes : rest;
}

Operand free_ub(int64_t size_bytes) {
    int64_t start = first_free(Hardware::UB);
    return {Type::kUint8, new_buffer(TPosition::VECCALC, start, size_bytes, "the stack buffer")};
}

}  // namespace

int64_t size_of(Type type) { return element_size(type); }

Type bits_of(Type type) { return size_of(type) <= 2 ? Type::kInt16 : Type::kInt32; }

void require_type(const char* call, Type type, std::initializer_list<Type> listed) {
    if (std::find(listed.begin(), listed.end(), type) == listed.end()) {
        refuse("%s of %s", call, kTypeNames[static_cast<int>(type)]);
    }
}

void require_whole_blocks(const char* call, const char* name, int64_t count, Type type) {
    if (count % block_lanes(type)) {
        fail("%s needs %s to be a multiple of %d elements, which is 32 bytes; got %d", call, name,
             static_cast<int>(block_lanes(type)), static_cast<int>(count));
    }
}

void queue_signal(int slot, bool sets, bool is_full, const char* source, const char* target) {
    Record record("queue_step");
    record.text("call", "").flag("sets", sets).flag("is_full", is_full).number("slot", slot);
    record.text("source", source).text("target", target).emit();
}

void order(const char* source, const char* target) {
    // No buffer has this number.
    for (bool sets : {true, false}) queue_signal(1 << 20, sets, true, source, target);
}

void barrier(const char* pipe) { Record("pipe_barrier").text("pipe", pipe).emit(); }

Operand Work::take(Type type, int64_t count) {
    Operand taken = scratch_.as(type).plus_bytes(used_);
    used_ += round_up(count * size_of(type), kBlockBytes);
    peak_ = std::max(peak_, used_);
    return taken;
}

int64_t Work::spare_bytes() const {
    return dry_ ? 0 : (scratch_.local.size_bytes - used_) / kBlockBytes * kBlockBytes;
}

Matrix Work::take(Type type, int64_t rows, int64_t columns) {
    int64_t pitch = round_up(columns, block_lanes(type));
    return {take(type, rows * pitch), pitch};
}

void Work::call(const char* method, const std::vector<Operand>& operands, int64_t count,
                Option option) {
    if (dry_ || !count) return;
    Record record(method);
    for (size_t i = 0; i < operands.size(); ++i) record.tensor(kKeywords[i], operands[i]);
    add_option(record, operands[0].type, operands.back().type, option);
    record.number("count", count).emit();
    barrier("V");
}

void Work::repeated(const char* method, const std::vector<Matrix>& operands, int64_t lanes,
                    int64_t repeats, bool along_row, const Option& option) {
    auto record = [&] {
        Record made(method);
        int64_t steps[3], gaps[3], count = operands.size();
        for (int i = 0; i < count; ++i) {
            const Matrix& m = operands[i];
            made.tensor(kKeywords[i], m.start);
            gaps[i] = !m.spread;
            steps[i] =
                along_row ? gaps[i] * ceil_div(lanes, block_lanes(m.start.type)) : pitch_blocks(m);
        }
        add_option(made, operands[0].start.type, operands.back().start.type, option);
        made.number("count", lanes).number("repeats", repeats);
        return made.numbers("block_strides", gaps, count).numbers("repeat_strides", steps, count);
    };
    emit(record, true);
}

void Work::call(const char* method, const std::vector<Matrix>& operands, int64_t rows,
                int64_t columns, Option option) {
    if (dry_ || !rows || !columns) return;
    int64_t full = kRepeatBytes, widest_pitch = 0;
    bool packed = true;
    std::vector<Operand> starts;
    for (const Matrix& m : operands) {
        full = std::min(full, kRepeatBytes / size_of(m.start.type));
        widest_pitch = std::max(widest_pitch, pitch_blocks(m));
        packed &= !m.spread && (m.pitch == columns || rows == 1);
        starts.push_back(m.start);
    }
    if (packed) return call(method, starts, rows * columns, option);
    auto part = [&](int64_t row, int64_t column, int64_t lanes, int64_t repeats, bool along_row) {
        std::vector<Matrix> moved;
        for (const Matrix& m : operands) moved.push_back(m.from(row, column));
        repeated(method, moved, lanes, repeats, along_row, option);
    };
    // A repeat is a row of a strip of columns if that takes fewer calls, and else a piece of a row.
    if (widest_pitch <= kMostRepeats && ceil_div(columns, full) <= rows) {
        for (int64_t row = 0; row < rows; row += kMostRepeats) {
            for (int64_t column = 0; column < columns; column += full) {
                part(row, column, std::min(full, columns - column),
                     std::min(kMostRepeats, rows - row), false);
            }
        }
        return;
    }
    int64_t whole = columns / full;
    for (int64_t row = 0; row < rows; ++row) {
        for (int64_t done = 0; done < whole; done += kMostRepeats) {
            part(row, done * full, full, std::min(kMostRepeats, whole - done), true);
        }
        if (columns % full) part(row, whole * full, columns % full, 1, true);
    }
}

void Work::move(const Matrix& dst, const Matrix& src, int64_t rows, int64_t columns) {
    if (dst.start.type != src.start.type) {
        const char* mode = dst.start.type == Type::kBfloat16 ? "rint" : "none";
        return call("cast", {dst, src}, rows, columns, mode);
    }
    Matrix to = dst, from = src;
    to.start.type = from.start.type = bits_of(dst.start.type);
    call("adds", {to, from}, rows, columns, 0.0);
}

void Work::move(const Operand& dst, const Operand& src, int64_t count) {
    move({dst, count}, {src, count}, 1, count);
}

void Work::count_up(const Operand& dst, int64_t first, int64_t count) {
    emit([&] {
        Record record("create_vec_index");
        add_scalar(record, "first", dst.type, first);
        return record.tensor("dst", dst).number("count", count);
    });
}

void Work::emit(const std::function<Record()>& record, bool masked) {
    if (dry_) return;
    if (masked && !masked_) Record("set_mask_norm").emit();
    masked_ |= masked;
    record().emit();
    barrier("V");
}

void Work::finish() {
    if (masked_) Record("reset_mask").emit();
}

void in_passes(const char* call, const Operand& scratch, int64_t total, int64_t step,
               const Pass& pass) {
    if (!core().has_vector || total <= 0) return;
    approximate(call);
    auto measured = [&](int64_t count) {
        Work dry;
        pass(dry, 0, count);
        return dry;
    };
    // This model's needs are not the vendor's, so a buffer that is too small here is no fault.
    int64_t least = measured(std::min(step, total)).peak_bytes();
    bool own = scratch.local.buffer >= 0 && scratch.local.size_bytes >= least;
    int64_t room = own ? scratch.local.size_bytes : free_ub_bytes();
    if (least && room < least) {
        refuse("%s with under %d bytes of temporary space, in its own buffer or free in UB,", call,
               static_cast<int>(least));
    }
    int64_t count = total;
    while (count > step && measured(count).peak_bytes() > std::max<int64_t>(room, 0)) {
        count = round_up(count / 2, count > 256 ? std::max<int64_t>(step, 128) : step);
    }
    Work work(own || !least ? scratch : free_ub(std::min(room, measured(count).wanted_bytes())));
    for (int64_t first = 0; first < total; first += count) {
        pass(work, first, std::min(count, total - first));
        work.release(0);
    }
    work.finish();
}

}  // namespace npu_model::library
