#include "cube.h"

namespace npu_model::library {
namespace {

constexpr int64_t kFractal = 16, kMostPanels = 32;
// Two Mmads into one accumulator need a barrier between them only below this many fractals.
constexpr int64_t kSmallSum = 10;

// A buffer that one pipe fills and another empties, guarded as a queue's slot is.
struct Slot {
    Operand memory;
    const char *producer = nullptr, *consumer = nullptr;
    bool is_releasing = false;

    void signal(bool sets, bool is_full) const {
        queue_signal(memory.local.buffer, sets, is_full, is_full ? producer : consumer,
                     is_full ? consumer : producer);
    }
    void acquire() {
        if (std::exchange(is_releasing, false)) signal(false, false);
    }
    void hand_over() const { signal(true, true), signal(false, true); }
    void release() {
        acquire();
        signal(is_releasing = true, false);
    }
};

// Part of a factor in L1, which later tiles can use again.
struct Panel : Slot {
    uint64_t version = 0;
    int64_t side = 0, first_k = 0, length = 0;
};

struct Sums : Slot {
    const void* owner = nullptr;
    bool is_held = false, is_handed_over = false;
};

// The sizes of the buffers. Index 0 is A, and 1 is B.
struct Plan {
    int64_t step, panel_k[2], panels[2], panel_bytes[2], step_bytes[2], step_slots;
    int64_t sum_bytes, sum_slots, columns, from_ub[2], l1_start;
};

struct Cube {
    Plan plan;
    Panel panels[2][kMostPanels];
    Slot steps[2], row_in_l1, bias_table, scales;
    Operand b_steps[2];  // guarded together with A's
    Sums sums[2];
    int64_t next_panel[2], next_step, next_sums;
};

Cube& cube() { return per_core<Cube>(); }
int64_t capacity(Hardware memory) { return chip().capacity(memory); }
int64_t element_bits(const Factor& f) { return f.is_int4 ? 4 : 8 * size_of(f.start.type); }
int64_t block_of(const Factor& f) { return 8 * kBlockBytes / element_bits(f); }
Type sum_type(const Factor& f) { return size_of(f.start.type) == 1 ? Type::kInt32 : kFloat; }

Plan plan_for(const Product& p) {
    const TCubeTiling& t = p.tiling;
    const Factor* factors[] = {&p.a, &p.b};
    int64_t unit = std::max(kFractal, block_of(p.a)), bits = element_bits(p.a);
    int64_t sides[] = {t.baseM, t.baseN}, steps[] = {t.stepKa, t.stepKb};
    int64_t depths[] = {t.depthA1, t.depthB1};
    Plan plan = {};
    plan.step = std::max(unit, t.baseK / unit * unit);
    plan.columns = round_up(t.baseN, 2 * kFractal);
    plan.step_slots = t.dbL0A > 1 || t.dbL0B > 1 ? 2 : 1;
    for (int i : {0, 1}) {
        const Factor& f = *factors[i];
        int64_t side = round_up(sides[i], f.k_is_rows ? unit : kFractal);
        plan.step_bytes[i] = side * plan.step * bits / 8;
        if (2 * plan.step_bytes[i] > capacity(Hardware::L0A)) plan.step_slots = 1;
        steps[i] = p.loads_panels && !f.copy_in ? std::max<int64_t>(steps[i], 1) : 1;
        plan.panels[i] = std::clamp<int64_t>(depths[i] / steps[i], 1, kMostPanels);
        if (f.start.memory() == Hardware::L1) plan.panels[i] = 0;
        plan.from_ub[i] = f.start.memory() == Hardware::UB;
    }
    plan.sum_bytes =
        round_up(t.baseM, kFractal) * round_up(t.baseN, p.b.is_int4 ? unit : kFractal) * 4;
    plan.sum_slots = t.dbL0C > 1 && 2 * plan.sum_bytes <= capacity(Hardware::L0C) ? 2 : 1;
    // The panels lie at the end of L1, above the kernel's own buffers, and shrink until they fit.
    auto bytes = [&](int i) { return plan.panels[i] * steps[i] * plan.step_bytes[i]; };
    int64_t rows_bytes = plan.columns * (4 * given(p.bias) + 8 * given(p.scales));
    int64_t room = capacity(Hardware::L1) - rows_bytes;
    while (bytes(0) + bytes(1) > room - first_free(Hardware::L1)) {
        int i = bytes(1) > bytes(0);
        if (plan.panels[i] * steps[i] <= 1) i = !i;
        if (plan.panels[i] * steps[i] <= 1) fail("L1 has no room for a base block of A and of B");
        --(plan.panels[i] > 2 || steps[i] == 1 ? plan.panels[i] : steps[i]);
    }
    for (int i : {0, 1}) {
        plan.panel_k[i] = steps[i] * plan.step, plan.panel_bytes[i] = steps[i] * plan.step_bytes[i];
    }
    plan.l1_start = room - bytes(0) - bytes(1);
    return plan;
}

void lay_out(const Product& p) {
    Cube& c = cube();
    Plan plan = plan_for(p);
    if (!std::memcmp(&plan, &c.plan, sizeof plan)) return;
    if (c.sums[0].is_held || c.sums[1].is_held) {
        refuse("Iterate with another tiling or bias while sums wait in L0C for GetTensorC");
    }
    settle_cube();
    if (on_310p() && c.plan.step) barrier("ALL");
    c = {};
    c.plan = plan;
    auto place = [](Slot& slot, TPosition position, int64_t address, int64_t size, const char* name,
                    int number, const char* producer, const char* consumer) {
        slot = {
            {Type::kUint8, new_buffer(position, address, size, name, number)}, producer, consumer};
        return address + size;
    };
    int64_t address = plan.l1_start;
    for (int i : {0, 1}) {
        for (int n = 0; n < plan.panels[i]; ++n) {
            address = place(c.panels[i][n], TPosition::A1, address, plan.panel_bytes[i],
                            i ? "Matmul's B" : "Matmul's A", n, plan.from_ub[i] ? "MTE3" : "MTE2",
                            "MTE1");
        }
    }
    if (given(p.bias) && !on_310p()) {
        int64_t size = 4 * plan.columns;
        address =
            place(c.row_in_l1, TPosition::A1, address, size, "Matmul's bias", -1, "MTE2", "MTE1");
        place(c.bias_table, TPosition::C2, 0, size, "Matmul's bias table", -1, "MTE1", "M");
    }
    if (given(p.scales)) {
        place(c.scales, TPosition::A1, address, 8 * plan.columns, "Matmul's scales", -1, "MTE2",
              "FIX");
    }
    for (int n = 0; n < plan.step_slots; ++n) {
        int64_t a = plan.step_bytes[0], b = plan.step_bytes[1];
        place(c.steps[n], TPosition::A2, n * a, a, "Matmul's step of A", n, "MTE1", "M");
        c.b_steps[n].local = new_buffer(TPosition::B2, n * b, b, "Matmul's step of B", n);
    }
    for (int n = 0; n < plan.sum_slots; ++n) {
        place(c.sums[n], TPosition::CO1, n * plan.sum_bytes, plan.sum_bytes, "Matmul's sums", n,
              "M", on_310p() ? "V" : "FIX");
    }
}

void copy_blocks(const Operand& dst, const Operand& src, int64_t bursts, int64_t length,
                 int64_t src_gap, int64_t dst_gap = 0) {
    bool fits = src_gap <= UINT16_MAX;
    for (int64_t n = 0; n < (fits ? 1 : bursts); ++n) {
        Record copy("data_copy");
        copy.tensor("dst", dst.plus_bytes(n * (length + dst_gap) * kBlockBytes));
        copy.tensor("src", src.plus_bytes(n * (length + src_gap) * kBlockBytes));
        copy.number("block_count", fits ? bursts : 1).number("block_len", length);
        copy.number("src_stride", fits ? src_gap : 0).number("dst_stride", dst_gap).emit();
    }
}

// One row from GM, of any length.
void copy_row(const Operand& dst, const Operand& src, int64_t count) {
    Record copy("copy_rows");
    copy.tensor("dst", dst.as(src.type)).tensor("src", src);
    copy.number("count", count).numbers("pitches", {0, 0}).emit();
}

void load_panel(const Operand& panel, const Factor& f, int64_t row, int64_t column, int64_t rows,
                int64_t columns) {
    Operand src = element_of(f, row, column), dst = panel.as(src.type);
    int64_t block = block_of(f), strips = ceil_div(columns, block), tall = round_up(rows, kFractal);
    if (f.in_fractals) {
        int64_t height = std::min(tall, f.pitch - row);
        return copy_blocks(dst, src, strips, height, f.pitch - height, tall - height);
    }
    if (!src.in_gm) {
        if (f.pitch % block) refuse("Matmul of rows in UB that are not whole blocks");
        for (int64_t n = 0; n < strips; ++n) {
            copy_blocks(dst.plus_bytes(n * tall * kBlockBytes), src.plus_bytes(n * kBlockBytes),
                        rows, 1, f.pitch / block - 1);
        }
        return;
    }
    // Values that the copy has no type for move in pairs.
    bool in_halves = on_310p() && size_of(src.type) == 1, in_pairs = in_halves || f.is_int4;
    if (in_halves && (columns | f.pitch) % 2) refuse("Matmul on the 310P of odd rows of int8_t");
    if (in_halves) src = src.as(kHalf), dst = dst.as(kHalf);
    Record copy("copy_matrix");
    copy.tensor("dst", dst).tensor("src", src).number("rows", rows);
    copy.number("columns", columns >> in_pairs).number("src_pitch", f.pitch >> in_pairs).emit();
}

Panel& panel_with(const Product& p, int i, int64_t side, int64_t width, int64_t first_k,
                  int64_t length) {
    Cube& c = cube();
    const Factor& f = i ? p.b : p.a;
    for (int n = 0; n < c.plan.panels[i]; ++n) {
        Panel& old = c.panels[i][n];
        if (old.version == f.version && old.side == side && old.first_k == first_k &&
            old.length == length) {
            return old;
        }
    }
    Panel& panel = c.panels[i][c.next_panel[i]++ % c.plan.panels[i]];
    panel.version = f.version, panel.side = side, panel.first_k = first_k, panel.length = length;
    panel.acquire();
    if (f.copy_in) {
        AscendC::LocalTensor<int8_t> block(panel.memory.local);
        int across = side / (i ? p.tiling.baseN : p.tiling.baseM), along = first_k / c.plan.step;
        if (i) f.copy_in(block, f.start.global, along, across, length, width, p.info, p.data);
        if (!i) f.copy_in(block, f.start.global, across, along, width, length, p.info, p.data);
    } else if (f.k_is_rows) {
        load_panel(panel.memory, f, first_k, side, length, width);
    } else {
        load_panel(panel.memory, f, side, first_k, width, length);
    }
    panel.hand_over();
    return panel;
}

// `in_l1` starts at the step, and its pitch is the rows of its strips.
void load_step(const Operand& dst, const Factor& in_l1, int64_t width, int64_t depth) {
    Operand src = in_l1.start;
    if (on_310p() && size_of(src.type) == 1 && in_l1.k_is_rows) {
        refuse("Matmul on the 310P of int8_t whose rows do not run along k");
    }
    if (!(in_l1.is_int4 && in_l1.k_is_rows)) {
        Record load("load_matrix");
        load.tensor("dst", dst.as(src.type)).tensor("src", src).number("side", width);
        load.number("k", depth >> in_l1.is_int4).number("src_rows", in_l1.pitch);
        return load.flag("transpose", in_l1.k_is_rows).emit();
    }
    // int4 is transposed in squares of 64 x 64.
    int64_t across = ceil_div(width, 64);
    for (int64_t square = 0; square < across * ceil_div(depth, 64); ++square) {
        Record load("load_data_with_transpose");
        load.tensor("dst", dst.as(src.type).plus_bytes(square * 64 * kBlockBytes));
        load.tensor("src", element_of(in_l1, square / across * 64, square % across * 64));
        load.number("repeats", 1).flag("int4", true).emit();
    }
}

Sums* sums_of(const void* owner) {
    Cube& c = cube();
    return c.sums[0].owner == owner ? &c.sums[0] : c.sums[1].owner == owner ? &c.sums[1] : nullptr;
}

Sums& place_for_sums(const void* owner, bool accumulates) {
    Cube& c = cube();
    Sums* sums = sums_of(owner);
    if (accumulates && !sums) refuse("Iterate with enPartialSum after other sums have taken L0C");
    if (sums && sums->is_held && !accumulates) barrier("M");
    if (!sums || !(accumulates || sums->is_held)) {
        if (sums) sums->owner = nullptr;
        sums = &c.sums[c.next_sums++ % c.plan.sum_slots];
        if (sums->is_held) sums = &c.sums[c.next_sums++ % c.plan.sum_slots];
        if (sums->is_held) refuse("Iterate while another Matmul's sums fill L0C");
    }
    sums->acquire();
    sums->owner = owner, sums->is_held = true, sums->is_handed_over = false;
    return *sums;
}

// The 310P has no bias table. It starts the sums from a row in UB.
void start_from_bias(const Product& p, const Tile& tile, const Operand& sums) {
    in_passes("Matmul", p.ub_workspace, 1, 1, [&](Work& work, int64_t, int64_t) {
        Operand row = at(p.bias, tile.column);
        Operand copy = work.take(row.type, round_up(tile.columns, kFractal));
        if (work.dry()) return;
        if (row.in_gm) order("V", "MTE2"), copy_row(copy, row, tile.columns), order("MTE2", "V");
        Record start("broadcast_vec_to_mm");
        start.tensor("c", sums).tensor("bias", row.in_gm ? copy : row);
        start.number("m", tile.rows).number("n", tile.columns).emit();
        barrier("V"), order("V", "M");
    });
}

Operand bias_in_table(const Product& p, const Tile& tile) {
    Cube& c = cube();
    Operand row = at(p.bias, tile.column), table = c.bias_table.memory.as(sum_type(p.a));
    if (row.in_gm) {
        c.row_in_l1.acquire();
        copy_row(c.row_in_l1.memory, row, tile.columns);
        c.row_in_l1.hand_over();
    }
    c.bias_table.acquire();
    Record copy("data_copy");
    copy.tensor("dst", table).tensor("src", row.in_gm ? c.row_in_l1.memory.as(row.type) : row);
    copy.number("count", round_up(tile.columns, 64 / size_of(row.type))).emit();
    if (row.in_gm) c.row_in_l1.release();
    c.bias_table.hand_over();
    return table;
}

void fixpipe(const Product& p, const Tile& tile, const Target& to, const Operand& sums) {
    Slot& scales = cube().scales;
    int64_t columns = tile.columns;
    if (to.strip) columns = round_up(columns, std::min(to.strip, kFractal));
    if (p.pads_rows)
        columns =
            std::min(round_up(columns, block_lanes(to.start.type)), round_up(columns, kFractal));
    Record record("fixpipe");
    record.tensor("dst", to.start).tensor("src", sums).number("m", tile.rows).number("n", columns);
    record.number("dst_pitch", to.pitch * std::max<int64_t>(to.strip, 1)).flag("relu", p.relu);
    if (to.strip) record.text("layout", "NZ").flag("channel_split", to.strip < kFractal);
    if (p.has_scale) record.word("deq_scalar", p.scale);
    bool loads_scales = given(p.scales) && p.scales.in_gm;
    if (loads_scales) {
        scales.acquire();
        copy_row(scales.memory, at(p.scales, tile.column).as(Type::kUint32), 2 * tile.columns);
        scales.hand_over();
    }
    if (given(p.scales)) {
        record.tensor("scale",
                      loads_scales ? scales.memory.as(Type::kUint64) : at(p.scales, tile.column));
    }
    record.emit();
    if (loads_scales) scales.release();
}

// The 310P takes sums through UB, a few fractals' height at a time.
void through_ub(const Product& p, const Tile& tile, const Target& to, const Operand& sums) {
    Type type = to.start.type;
    int64_t across = ceil_div(tile.columns, kFractal), down = ceil_div(tile.rows, kFractal);
    int64_t line = kFractal / block_lanes(type), width = across * kFractal;
    auto pass = [&](Work& work, int64_t first, int64_t rows) {
        int64_t tall = round_up(rows, kFractal);
        Operand strips = work.take(type, tall * width), in_rows = at(to.start, first * to.pitch);
        if (!to.strip && to.start.in_gm) in_rows = work.take(type, rows * width);
        if (work.dry()) return;
        Record copy("data_copy_enhanced");
        copy.tensor("dst", strips).tensor("src", at(sums, first * kFractal));
        copy.number("block_count", across).number("block_len", tall / kFractal);
        if (p.has_scale) copy.text("deq_scale", "DEQ16").word("deq_value", p.scale);
        copy.number("src_stride", down - tall / kFractal).emit();
        barrier("V");
        int64_t pitch = to.start.in_gm ? width : to.pitch;
        for (int64_t n = 0; n < across && !to.strip; ++n) {
            int64_t length = std::min(line, pitch / block_lanes(type) - n * line);
            copy_blocks(at(in_rows, n * kFractal), at(strips, n * tall * kFractal), rows, length,
                        line - length, pitch / block_lanes(type) - length);
        }
        if (to.start.in_gm) order("V", "MTE3");
        if (to.strip) {
            copy_blocks(at(to.start, first * kFractal), strips, across, rows * line,
                        (tall - rows) * line, (to.pitch - rows) * line);
        } else if (to.start.in_gm) {
            Record store("copy_rows");
            store.tensor("dst", at(to.start, first * to.pitch)).tensor("src", in_rows);
            store.number("count", tile.columns).number("rows", rows);
            store.numbers("pitches", {to.pitch, width}).emit();
        }
        to.start.in_gm ? order("MTE3", "V") : barrier("V");
    };
    if (given(p.scales) || size_of(type) == 1)
        refuse("Matmul on the 310P with SetQuantVector or to int8_t");
    if (!to.strip && !to.start.in_gm)
        require_whole_blocks("Matmul", "a row of C in UB", to.pitch, type);
    in_passes("Matmul", p.ub_workspace, tile.rows, kFractal, pass);
}

}  // namespace

Operand element_of(const Factor& f, int64_t row, int64_t column) {
    int64_t block = block_of(f), index = row * f.pitch + column;
    if (f.in_fractals) {
        if (column % block) refuse("Matmul with a base block that starts within a strip of NZ");
        index = column * f.pitch + row * block;
    }
    return f.start.plus_bytes(bytes_of(index, element_bits(f)));
}

Target part_of(const Target& whole, const Tile& tile) {
    Target part = whole;
    part.start = at(whole.start, whole.strip ? tile.column * whole.pitch + tile.row * whole.strip
                                             : tile.row * whole.pitch + tile.column);
    return part;
}

void multiply(const void* owner, const Product& p, const Tile& tile, bool accumulates,
              const Operand& own_sums) {
    lay_out(p);
    Cube& c = cube();
    Operand sums = given(own_sums) ? own_sums : place_for_sums(owner, accumulates).memory;
    sums.type = sum_type(p.a);
    bool has_bias = given(p.bias) && !accumulates && !tile.first_k;
    if (has_bias && on_310p()) start_from_bias(p, tile, sums), accumulates = true, has_bias = false;
    int64_t sides[] = {tile.row, tile.column}, widths[] = {tile.rows, tile.columns};
    Panel* panels[2] = {};
    for (int64_t done = 0; done < tile.depth; done += c.plan.step) {
        int64_t depth = std::min(c.plan.step, tile.depth - done);
        Factor in_l1[] = {p.a, p.b};
        for (int i : {0, 1}) {
            Factor& f = in_l1[i];
            int64_t side = sides[i], k = tile.first_k + done;
            if (c.plan.panels[i]) {
                int64_t within = done % c.plan.panel_k[i];
                int64_t length = std::min(c.plan.panel_k[i], tile.depth - done + within);
                if (!within) panels[i] = &panel_with(p, i, side, widths[i], k, length);
                f.start = panels[i]->memory.as(f.start.type), f.in_fractals = true;
                f.pitch = round_up(f.k_is_rows ? length : widths[i], kFractal);
                side = 0, k = within;
            }
            f.start = f.k_is_rows ? element_of(f, k, side) : element_of(f, side, k);
        }
        Operand bias = has_bias && !done ? bias_in_table(p, tile) : Operand();
        int64_t turn = c.next_step++ % c.plan.step_slots;
        Slot& step = c.steps[turn];
        step.acquire();
        load_step(step.memory, in_l1[0], tile.rows, depth);
        load_step(c.b_steps[turn], in_l1[1], tile.columns, depth);
        step.hand_over();
        for (int i : {0, 1}) {
            bool is_last = done + depth == tile.depth || (done + depth) % c.plan.panel_k[i] == 0;
            if (panels[i] && is_last) panels[i]->release();
        }
        Type type = p.a.start.type;
        int64_t n = p.b.is_int4 && p.b.k_is_rows ? round_up(tile.columns, 64) : tile.columns;
        Record mmad("mmad");
        mmad.tensor("c", sums)
            .tensor("a", step.memory.as(type))
            .tensor("b", c.b_steps[turn].as(type));
        // With m = 1 the chip would read A as a plain vector, and it lies in fractals.
        mmad.number("m", std::max<int64_t>(tile.rows, 2)).number("n", n).number("k", depth);
        if (given(bias)) mmad.tensor("bias", bias);
        if (p.hf32) mmad.flag("hf32", true).flag("hf32_ties_even", p.hf32_ties_even);
        if (p.a.is_int4) mmad.flag("int4", true);
        mmad.flag("init", !accumulates && !done).emit();
        if (ceil_div(tile.rows, kFractal) * ceil_div(n, kFractal) < kSmallSum) barrier("M");
        if (given(bias)) c.bias_table.release();
        step.release();
    }
}

void write_sums(const void* owner, const Product& p, const Tile& tile, const Target& to) {
    Sums* sums = sums_of(owner);
    if (!sums) fail("GetTensorC has no sums to take; call Iterate first");
    if (to.atomic < 0 || to.atomic > 3) fail("enAtomic must be 0 to 3; got %d", to.atomic);
    if (!std::exchange(sums->is_handed_over, true)) sums->hand_over();
    constexpr const char* kAtomics[] = {"", "set_atomic_add", "set_atomic_max", "set_atomic_min"};
    if (to.atomic) Record(kAtomics[to.atomic]).type("dtype", to.start.type).emit();
    (on_310p() ? through_ub : fixpipe)(p, tile, to, sums->memory.as(sum_type(p.a)));
    if (to.atomic) Record("set_atomic_none").emit();
    sums->release();
    sums->is_held = false;
}

void give_up_sums(const void* owner) {
    Sums* sums = sums_of(owner);
    if (sums && std::exchange(sums->is_held, false)) barrier("M");
}

void settle_cube() {
    Cube& c = cube();
    for (auto& panels : c.panels) {
        for (Panel& panel : panels) panel.acquire();
    }
    for (Slot* slot : {c.steps, c.steps + 1, &c.row_in_l1, &c.bias_table, &c.scales})
        slot->acquire();
    for (Sums& sums : c.sums) sums.acquire();
}

}  // namespace npu_model::library
