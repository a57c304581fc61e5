// The Matmul object's walk over tiles and batches.
#include "matmul_messages.h"

namespace npu_model::library {
namespace {

uint64_t new_version() {
    static uint64_t last = 0;
    return ++last;
}

int64_t ub_bytes_of(const Factor& f, int64_t side, int64_t k) {
    int64_t rows = f.k_is_rows ? k : side, columns = f.k_is_rows ? side : k;
    int64_t count = f.in_fractals ? f.pitch * columns : (rows - 1) * f.pitch + columns;
    return count * size_of(f.start.type) >> f.is_int4;
}

// How one matrix of a batch lies among the others.
struct Batched {
    int64_t pitch, stride;
    int64_t group = 0, group_stride = 0;  // in BSNGD, so many lie side by side

    int64_t start(int64_t index) const {
        return group ? index / group * group_stride + index % group * stride : index * stride;
    }
};

// The sizes are the layout's B, S, N, G and D.
Batched batched(LayoutMode layout, const int64_t (&sizes)[5], Batched dense) {
    auto [b, s, n, g, d] = sizes;
    if (layout != LayoutMode::BSNGD && layout != LayoutMode::SBNGD) return dense;
    if (b * s * n * g * d < 1) fail("this layout needs SetALayout, SetBLayout and SetCLayout");
    if (layout == LayoutMode::SBNGD) return {b * n * g * d, d};
    return {n * g * d, d, n * g, s * n * g * d};
}

void check_setup(const MatmulSetup& s, bool is_client) {
    const MatmulConfig& c = s.fixed.cfg;
    auto is_one_of = [](CubeFormat format, CubeFormat other) {
        return format == CubeFormat::ND || format == CubeFormat::NZ || format == other;
    };
    const std::pair<bool, const char*> refused[] = {
        {s.unmodelled, s.unmodelled},
        {!is_one_of(s.a.format, CubeFormat::VECTOR), "this CubeFormat of A"},
        {!is_one_of(s.b.format, CubeFormat::ND), "this CubeFormat of B"},
        {!is_one_of(s.c.format, CubeFormat::ND_ALIGN), "this CubeFormat of C"},
        {c.intraBlockPartSum, "intraBlockPartSum"},
        {c.enableStaticPadZeros, "enableStaticPadZeros"},
        {c.isCO1Shared, "isCO1Shared"},
        {c.bmmOutMode != BatchOutMode::SINGLE_BATCH, "a bmmOutMode"},
        {c.enableMixDualMaster && is_client, "enableMixDualMaster on vector cores"},
        {c.enableRelu && chip().family != Family::k950, "enableRelu on this chip"}};
    for (auto [is_used, name] : refused) {
        if (is_used) refuse("Matmul with %s", name);
    }
    // These change when the same sums are made, and the report names them.
    const std::pair<bool, const char*> untimed[] = {
        {true, "Matmul"},
        {c.doMTE2Preload, "Matmul without its doMTE2Preload"},
        {c.scheduleType == ScheduleType::OUTER_PRODUCT, "Matmul without its OUTER_PRODUCT"},
        {c.enableKdimReorderLoad, "Matmul without its enableKdimReorderLoad"},
        {c.enableL1CacheUB, "Matmul without its enableL1CacheUB"},
        {c.enVecND2NZ, "Matmul without its enVecND2NZ"},
        {is_client && s.a.is_shared != s.b.is_shared, "Matmul without its IBShare"}};
    for (auto [is_used, name] : untimed) {
        if (is_used) approximate(name);
    }
}

}  // namespace

MatmulEngine::~MatmulEngine() {
    if (has_run_ && is_launching()) End();
}

void MatmulEngine::Init(const TCubeTiling* given_tiling, AscendC::TPipe*) {
    TCubeTiling& t = product_.tiling = given_tiling ? *given_tiling : TCubeTiling();
    const MatmulApiStaticTiling& fixed = setup_.fixed;
#define NPU_MODEL_TAKE(type, name) \
    if (fixed.name != -1) t.name = fixed.name;
    NPU_MODEL_CUBE_FIELDS(NPU_MODEL_TAKE)
#undef NPU_MODEL_TAKE
    if (given_tiling) {
        // The whole matrices may be larger than the constant shape of one core's share.
        const TCubeTiling& g = *given_tiling;
        if (g.M > 0) t.M = g.M, t.N = g.N, t.Ka = g.Ka, t.Kb = g.Kb;
    }
    has_tiling_ = true, c_pitch_ = 0;
    restart();
}

void MatmulEngine::restart() {
    next_ = taken_ = 0;
    product_.a.version = new_version(), product_.b.version = new_version();
}

void MatmulEngine::SetOrgShape(int m, int n, int ka, int kb, int kc) {
    TCubeTiling& t = product_.tiling;
    t.M = m, t.N = n, t.Ka = ka, t.Kb = kb, c_pitch_ = kc;
    restart();
}

void MatmulEngine::SetTail(int m, int n, int k) {
    TCubeTiling& t = product_.tiling;
    if (m != -1) t.singleCoreM = m;
    if (n != -1) t.singleCoreN = n;
    if (k != -1) t.singleCoreK = k;
    restart();
}

void MatmulEngine::SetQuantScalar(uint64_t scale) {
    product_.scale = scale, product_.has_scale = true, product_.scales = {};
}

void MatmulEngine::set_scales(const Operand& scales) {
    if (scales.memory() == Hardware::UB) refuse("SetQuantVector with a tensor in UB");
    product_.scales = scales, product_.has_scale = false;
}

void MatmulEngine::SetHF32(bool enable, int32_t transMode) {
    product_.hf32 = enable, product_.hf32_ties_even = !transMode;
}

void MatmulEngine::set_factor(bool is_a, const Operand& matrix, bool transposed) {
    const MatrixType& type = is_a ? setup_.a : setup_.b;
    if (!is_active()) return;
    if (transposed && !type.may_transpose) {
        // The manual forbids it for all types, but one of the vendor's samples does it with half.
        report(size_of(type.type) == 2 ? Severity::kWarning : Severity::kError, "unsupported",
               "give true as the fourth argument of its MatmulType",
               "SetTensor%c transposes a matrix whose MatmulType does not allow it",
               is_a ? 'A' : 'B');
    }
    Factor& f = is_a ? product_.a : product_.b;
    (is_a ? a_bytes_ : b_bytes_) = matrix.memory() == Hardware::UB ? matrix.local.size_bytes : 0;
    f.start =
        sent_to_gm(is_a ? a_staging_ : b_staging_, matrix, is_a ? "Matmul's A" : "Matmul's B");
    f.is_int4 = type.type == Type::kOther;
    if (f.is_int4) f.start.type = Type::kInt8;
    f.k_is_rows = is_a == transposed, f.in_fractals = type.format == CubeFormat::NZ;
    f.copy_in = type.copy_in;
    restart();
}

void MatmulEngine::set_bias(const Operand& bias) {
    if (is_active()) product_.bias = sent_to_gm(bias_staging_, bias, "Matmul's bias");
}

Product MatmulEngine::product() const {
    check_setup(setup_, is_client_);
    const MatmulConfig& config = setup_.fixed.cfg;
    Product p = product_;
    const TCubeTiling& t = p.tiling;
    if (!has_tiling_) fail("Matmul has no tiling; give it to REGIST_MATMUL_OBJ or to Init");
    if (!given(p.a.start) || !given(p.b.start))
        fail("Matmul needs SetTensorA and SetTensorB first");
    if (std::min({t.baseM, t.baseN, t.baseK, t.singleCoreM, t.singleCoreN, t.singleCoreK}) < 1) {
        fail(
            "Matmul's sizes must be above 0; one core has %d x %d x %d, in base blocks of %d x %d "
            "x %d",
            t.singleCoreM, t.singleCoreN, t.singleCoreK, t.baseM, t.baseN, t.baseK);
    }
    if (!config.enableSetBias) p.bias = {};
    if (given(p.bias) && !t.isBias) {
        report(Severity::kError, "unsupported", "call EnableBias(true) in the tiling",
               "SetBias on a Matmul whose tiling has isBias = 0");
    }
    auto set_pitch = [&](Factor& f, int64_t side, int64_t k, int64_t own_side, int64_t ub_bytes) {
        // A matrix in L1 is one core's share.
        if (f.start.memory() == Hardware::L1) {
            if (!f.in_fractals) refuse("Matmul of a matrix in TSCM that is not NZ");
            side = own_side, k = t.singleCoreK;
        }
        int64_t rows = f.k_is_rows ? k : side, columns = f.k_is_rows ? side : k;
        f.pitch = f.in_fractals ? round_up(rows, 16) : columns;
        if (ub_bytes && ub_bytes_of(f, own_side, t.singleCoreK) > ub_bytes) {
            refuse("Matmul of a matrix in UB that is smaller than the shape of SetOrgShape");
        }
        if (f.copy_in && (t.baseK % 16 || f.start.memory() != Hardware::GM)) {
            refuse("a Matmul callback with this baseK or position");
        }
    };
    set_pitch(p.a, t.M, t.Ka, t.singleCoreM, a_bytes_);
    set_pitch(p.b, t.N, t.Kb, t.singleCoreN, b_bytes_);
    if (p.a.is_int4 && p.a.k_is_rows) refuse("Matmul of a transposed A of int4b_t");
    p.loads_panels = config.doMultiDataLoad || config.doSpecialMDL;
    p.relu = config.enableRelu, p.pads_rows = setup_.c.format == CubeFormat::ND_ALIGN;
    return p;
}

int64_t MatmulEngine::tile_count() const {
    const TCubeTiling& t = product_.tiling;
    int64_t steps = setup_.fixed.cfg.isPartialOutput ? ceil_div(t.singleCoreK, t.baseK) : 1;
    return ceil_div(t.singleCoreM, t.baseM) * ceil_div(t.singleCoreN, t.baseN) * steps;
}

Tile MatmulEngine::tile_at(int64_t index) const {
    const TCubeTiling& t = product_.tiling;
    int64_t down = ceil_div(t.singleCoreM, t.baseM), across = ceil_div(t.singleCoreN, t.baseN);
    int64_t depth = setup_.fixed.cfg.isPartialOutput ? t.baseK : t.singleCoreK;
    int64_t steps = ceil_div(t.singleCoreK, depth), first_k = index % steps * depth;
    index /= steps;
    int64_t row = (t.iterateOrder ? index / across : index % down) * t.baseM;
    int64_t column = (t.iterateOrder ? index % across : index / down) * t.baseN;
    return {row,
            column,
            std::min<int64_t>(t.baseM, t.singleCoreM - row),
            std::min<int64_t>(t.baseN, t.singleCoreN - column),
            first_k,
            std::min(depth, t.singleCoreK - first_k)};
}

bool MatmulEngine::is_skipped(const Tile& tile) const {
    int64_t above = tile.column / product_.tiling.baseN - tile.row / product_.tiling.baseM;
    return setup_.tiles == Tiles::kUpper ? above < 0 : setup_.tiles == Tiles::kLower && above > 0;
}

// For a kernel that must know which tile comes next.
void MatmulEngine::require_plain_order() const {
    const TCubeTiling& t = product_.tiling;
    bool is_grid = t.singleCoreM > t.baseM && t.singleCoreN > t.baseN;
    if (is_grid && (t.iterateOrder ? t.stepM : t.stepN) > 1) {
        refuse("the order of Matmul's tiles with %s above 1", t.iterateOrder ? "stepM" : "stepN");
    }
    if (setup_.fixed.cfg.scheduleType == ScheduleType::OUTER_PRODUCT ||
        setup_.tiles != Tiles::kAll) {
        refuse("the order of Matmul's tiles with OUTER_PRODUCT or a triangular policy");
    }
}

Target MatmulEngine::dense(const Operand& start, int64_t rows, int64_t columns) const {
    if (setup_.c.format == CubeFormat::NZ) {
        int64_t strip = setup_.fixed.cfg.isEnableChannelSplit ? 8 : 16;
        return {start, std::max(strip, block_lanes(start.type)), rows};
    }
    bool pads = setup_.c.format == CubeFormat::ND_ALIGN;
    return {start, 0, pads ? round_up(columns, block_lanes(start.type)) : columns};
}

Target MatmulEngine::whole(const Operand& dst, int atomic) const {
    const TCubeTiling& t = product_.tiling;
    Target target = dst.in_gm ? dense(dst, t.M, c_pitch_ ? c_pitch_ : t.N)
                              : dense(dst, t.singleCoreM, t.singleCoreN);
    target.atomic = atomic;
    return target;
}

void MatmulEngine::multiply_all(const Product& p, const Target& target, bool is_sequential) {
    if (setup_.fixed.cfg.isPartialOutput) refuse("isPartialOutput with another call than Iterate");
    if (is_sequential && tile_count() > 1) refuse("enSequentialWrite for several tiles at once");
    for (int64_t index = 0; index < tile_count(); ++index) {
        Tile tile = tile_at(index);
        if (is_skipped(tile)) continue;
        multiply(this, p, tile, false);
        Target own = dense(target.start, tile.rows, tile.columns);
        own.atomic = target.atomic;
        write_sums(this, p, tile, is_sequential ? own : part_of(target, tile));
    }
}

bool MatmulEngine::iterate(bool waits, bool accumulates, const Operand& own_sums) {
    if (!is_active()) return false;
    Product p = product();
    while (next_ < tile_count() && is_skipped(tile_at(next_))) ++next_;
    if (next_ == tile_count()) return false;
    tile_ = tile_at(next_);
    if (given(own_sums)) require_plain_order();
    if (waits || !is_client_ || setup_.c.position == TPosition::GM) {
        on_cube(false, [&] { multiply(this, p, tile_, accumulates, own_sums); });
        first_reply_ = -1;
    } else if (!next_) {
        // The cube runs ahead, and leaves every tile in the workspace.
        if (accumulates) refuse("an asynchronous Iterate with enPartialSum");
        if (!given(workspace_)) fail("an asynchronous Iterate needs SetWorkspace first");
        require_plain_order();
        int partner = core().sub_block_index;
        first_reply_ = client().sent;
        client().sent += tile_count();
        if (has_run_) order("MTE2", "MTE3");
        on_cube(false, [&] {
            for (int64_t index = 0; index < tile_count(); ++index) {
                Tile tile = tile_at(index);
                Operand place = at(workspace_, index * p.tiling.baseM * p.tiling.baseN);
                multiply(this, p, tile, false);
                write_sums(this, p, tile, dense(place, tile.rows, tile.columns));
                message("post_message", partner, "FIX");
            }
        });
        yield();
    }
    ++next_;
    return has_new_tile_ = true;
}

Operand MatmulEngine::next_in_workspace() {
    if (!is_client_ || first_reply_ < 0 || !next_ || taken_ == tile_count()) {
        fail("this GetTensorC needs an asynchronous Iterate that has a tile left");
    }
    tile_ = tile_at(taken_);
    await_replies(first_reply_ + taken_ + 1);
    return at(workspace_, taken_++ * product_.tiling.baseM * product_.tiling.baseN);
}

void MatmulEngine::get_tile(const Operand& dst, bool waits, int atomic, bool is_sequential) {
    if (!is_active()) return;
    Product p = product();
    if (is_sequential) require_plain_order();
    bool is_ahead = is_client_ && first_reply_ >= 0;
    if (is_ahead && dst.in_gm) refuse("GetTensorC to GM after an asynchronous Iterate for UB");
    if (!std::exchange(has_new_tile_, false) && is_client_ && !waits && !is_ahead) {
        refuse("several asynchronous GetTensorC for one Iterate, with C in GM,");
    }
    Operand waiting = is_ahead ? next_in_workspace() : Operand();
    Target target =
        is_sequential ? dense(dst, tile_.rows, tile_.columns) : part_of(whole(dst, atomic), tile_);
    target.atomic = atomic;
    if (atomic && !dst.in_gm) refuse("GetTensorC to a LocalTensor with enAtomic");
    if (is_ahead) return fetch(target, waiting, tile_.rows, tile_.columns, waits);
    deliver(target, waits, tile_.rows, tile_.columns,
            [&](const Target& to) { write_sums(this, p, tile_, to); });
}

void MatmulEngine::iterate_all(const Operand& dst, bool waits, int atomic, bool is_sequential,
                               bool is_idle) {
    if (!is_active() || (is_idle && !(setup_.a.is_shared && setup_.b.is_shared))) return;
    if (atomic && !dst.in_gm) refuse("IterateAll to a LocalTensor with enAtomic");
    bool is_joint =
        is_client_ && setup_.a.is_shared && setup_.b.is_shared && core().sub_block_count > 1;
    if (is_joint) {
        if (!dst.in_gm || is_idle) {
            refuse("Matmul with A and B both shared, to UB or with fakeMsg,");
        }
        meet_other_vector_core();
        if (core().sub_block_index) {
            ++client().sent, has_run_ = true;
            return waits ? await_replies(client().sent) : void();
        }
    }
    restart();
    Product p = product();
    const TCubeTiling& t = p.tiling;
    deliver(whole(dst, atomic), waits, t.singleCoreM, t.singleCoreN, [&](const Target& target) {
        if (is_joint) message("await_message", 1);
        multiply_all(p, target, is_sequential);
        if (is_joint) answer_second_vector_core();
    });
}

// IterateBatch's second and third arguments are the two counts in a mixed kernel. On a cube core
// they are enPartialSum and enAtomic, and the counts come from SetBatchNum or the tiling.
Batches MatmulEngine::either_form(Batches given) const {
    if (is_client_ || given.a > 1 || (given.a && !batch_a_)) return given;
    const TCubeTiling& t = product_.tiling;
    bool is_normal = setup_.a.layout == LayoutMode::NORMAL;
    given.accumulates = given.a, given.atomic = given.b;
    given.a = batch_a_ ? batch_a_ : is_normal ? t.ALayoutInfoB : t.BatchNum;
    given.b = batch_b_ ? batch_b_ : is_normal ? t.BLayoutInfoB : t.BatchNum;
    return given;
}

void MatmulEngine::iterate_batch(const Operand& dst, bool waits, const Batches& batches,
                                 int64_t loops) {
    if (!is_active()) return;
    Product p = product();
    const TCubeTiling& t = p.tiling;
    int64_t count = std::max(batches.a, batches.b), m = t.singleCoreM, n = t.singleCoreN;
    if (!given(dst)) fail("IterateNBatch needs SetWorkspace first");
    if (std::min(batches.a, batches.b) < 1 || count % batches.a || count % batches.b) {
        fail("one of Matmul's batch counts must divide the other; got %d and %d", int(batches.a),
             int(batches.b));
    }
    if (batches.accumulates) refuse("IterateBatch with enPartialSum");
    if (setup_.a.layout == LayoutMode::NONE) refuse("IterateBatch with LayoutMode::NONE");
    if (setup_.a.layout != LayoutMode::NORMAL &&
        (t.CLayoutInfoG < std::max(t.ALayoutInfoG, t.BLayoutInfoG) ||
         t.ALayoutInfoN != t.BLayoutInfoN)) {
        refuse("IterateBatch that sums over G or broadcasts over N");
    }
    bool is_part =
        t.Ka != t.singleCoreK || t.Kb != t.singleCoreK || t.N != n || (p.a.k_is_rows && t.M != m);
    if (is_part && setup_.a.layout == LayoutMode::NORMAL) {
        refuse("IterateBatch on parts of larger matrices");
    }
    auto packed = [&](const Factor& f, int64_t side, int64_t stride) -> Batched {
        int64_t rows = f.k_is_rows ? t.singleCoreK : side,
                columns = f.k_is_rows ? side : t.singleCoreK;
        if (f.in_fractals)
            rows = round_up(rows, 16), columns = round_up(columns, block_lanes(f.start.type));
        return {f.in_fractals ? rows : columns, stride ? stride : rows * columns};
    };
    Batched a =
        batched(setup_.a.layout,
                {t.ALayoutInfoB, t.ALayoutInfoS, t.ALayoutInfoN, t.ALayoutInfoG, t.ALayoutInfoD},
                packed(p.a, m, batches.stride_a));
    Batched b =
        batched(setup_.b.layout,
                {t.BLayoutInfoB, t.BLayoutInfoS, t.BLayoutInfoN, t.BLayoutInfoG, t.BLayoutInfoD},
                packed(p.b, n, batches.stride_b));
    Target one = dense(dst, m, n);
    if (one.strip) refuse("IterateBatch with C as NZ");
    Batched c = {one.pitch, m * one.pitch};
    if (!batches.is_sequential) {
        c = batched(
            setup_.c.layout,
            {t.CLayoutInfoB, t.CLayoutInfoS1, t.CLayoutInfoN, t.CLayoutInfoG, t.CLayoutInfoS2}, c);
    }
    if ((loops > 1 || !dst.in_gm) && c.pitch != one.pitch && c.pitch != count * one.pitch) {
        refuse("a batch of results that lie apart, for UB or from IterateNBatch,");
    }
    first_reply_ = is_client_ ? client().sent : 0, taken_ = 0;
    for (int64_t loop = 0; loop < loops; ++loop) {
        deliver(one, waits, count * m, n, [&](const Target& to) {
            for (int64_t index = loop * count; index < (loop + 1) * count; ++index) {
                Product each = p;
                each.a.start = at(p.a.start, a.start(index / (count / batches.a)));
                each.b.start = at(p.b.start, b.start(index / (count / batches.b)));
                each.a.pitch = a.pitch, each.b.pitch = b.pitch;
                each.a.version = new_version(), each.b.version = new_version();
                if (given(p.bias) && setup_.fixed.cfg.isBiasBatch)
                    each.bias = at(p.bias, index * n);
                Operand start = at(to.start, c.start(index));
                multiply_all(each, {start, 0, c.pitch, batches.atomic}, false);
            }
        });
    }
}

Operand MatmulEngine::next_batch(const Operand& dst, int64_t count) {
    if (!is_client_) refuse("GetBatchTensorC on a cube core");
    int64_t rows = count * product_.tiling.singleCoreM, columns = product_.tiling.singleCoreN;
    if (first_reply_ < 0 || first_reply_ + taken_ >= client().sent) {
        fail("GetBatchTensorC needs an IterateNBatch that has a batch left");
    }
    await_replies(first_reply_ + taken_ + 1);
    Target from = dense(workspace_, rows, columns);
    from.start = at(workspace_, taken_++ * rows * from.pitch);
    if (given(dst)) fetch(dense(dst, rows, columns), from.start, rows, columns, true);
    return from.start;
}

void MatmulEngine::End() {
    if (!has_run_) return;
    WaitIterateAll();
    std::optional<OnCubeCore> scope;
    if (is_client_) scope.emplace();
    give_up_sums(this);
    settle_cube();
    restart();
}

}  // namespace npu_model::library
