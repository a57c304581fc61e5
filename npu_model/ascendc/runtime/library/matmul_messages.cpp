#include "matmul_messages.h"

namespace npu_model::library {
namespace {

// Of a cube core whose vector cores share A and B, and so ask for each product together.
struct Meetings {
    int64_t asked = 0, served = 0;
};

// A vector core's DataCopy to TSCM.
void copy_on_cube(Record& copy, const LocalRegion& dst) {
    int partner = core().sub_block_index;
    message("post_message", partner, "MTE3");
    OnCubeCore scope;
    struct LastCopies {
        int64_t addresses[2] = {-1, -1};
    };
    auto& addresses = per_core<LastCopies>().addresses;
    if ((addresses[partner] = dst.address) == addresses[!partner]) {
        refuse("one place in TSCM for both vector cores of a cube");
    }
    placed_by_author(dst.position, dst.address, dst.size_bytes);
    message("await_message", partner);
    order("MTE1", "MTE2");
    copy.emit();
    order("MTE2", "MTE1");
}

}  // namespace

Client& client() { return per_core<Client>(); }

void message(const char* method, int partner, const char* pipe) {
    Record record(method);
    record.number("partner", partner);
    if (pipe) record.text("pipe", pipe);
    record.emit();
}

void await_replies(int64_t count) {
    for (; client().received < count; ++client().received) {
        message("await_message", core().sub_block_index);
    }
}

void meet_other_vector_core() {
    bool is_second = core().sub_block_index;
    Meetings* meetings = (OnCubeCore(), &per_core<Meetings>());
    if (is_second) message("post_message", 1, "MTE3"), ++meetings->asked;
    auto is_ready = [&] { return (meetings->asked > meetings->served) != is_second; };
    if (!wait_until([](const void* f) { return (*static_cast<const decltype(is_ready)*>(f))(); },
                    &is_ready)) {
        fail("with A and B both shared, both vector cores must call IterateAll equally often");
    }
}

void answer_second_vector_core() {
    message("post_message", 1, "FIX");
    ++per_core<Meetings>().served;
    note_progress();
}

bool registers_as_server(bool cube_only) {
    if (cube_only || on_310p()) return false;
    if (!core().vectors_per_cube && !core().has_cube) {
        fail("REGIST_MATMUL_OBJ in a kernel that is launched on vector cores only");
    }
    return core().vectors_per_cube && core().has_cube;
}

void register_object(MatmulEngine& object, bool cube_only) {
    if (!cube_only && !core().has_cube) object.connect();
}

void MatmulEngine::connect() {
    is_client_ = true;
    core().send_to_cube = copy_on_cube;
    sub_block_ = core().sub_block_index;
}

// As on the chip, an object on a vector core does nothing unless it is connected.
bool MatmulEngine::is_active() const { return is_client_ || core().has_cube; }

Operand MatmulEngine::staged(Staging& staging, ElementType type, int64_t size_bytes,
                             const char* name) {
    if (size_bytes > staging.size_bytes) {
        size_bytes = round_up(size_bytes, kBlockBytes);
        staging = {global_scratch(size_bytes, name), size_bytes};
    }
    return {type, {}, staging.start, true};
}

// A2's cube cannot read UB either.
Operand MatmulEngine::sent_to_gm(Staging& staging, const Operand& matrix, const char* name) {
    if (!is_client_ || matrix.memory() != Hardware::UB) return matrix;
    // The cube must be done with what the place held before.
    if (staging.start) on_cube(true, [] { order("MTE2", "FIX"); }), await_replies(client().sent);
    int64_t size_bytes = round_up(matrix.local.size_bytes, kBlockBytes);
    Operand copy = staged(staging, matrix.type, size_bytes, name);
    Record record("data_copy");
    record.tensor("dst", copy.as(Type::kUint8)).tensor("src", matrix.as(Type::kUint8));
    record.number("count", size_bytes).emit();
    return copy;
}

void MatmulEngine::fetch(const Target& dst, const Operand& packed, int64_t rows, int64_t columns,
                         bool waits) {
    int64_t unit = std::max<int64_t>(dst.strip, 1),
            count = dense(packed, rows, columns).pitch * unit;
    int64_t runs = dst.strip ? ceil_div(columns, dst.strip) : rows;
    if (dst.pitch * unit == count) count *= std::exchange(runs, 1);
    if (waits) order("V", "MTE2");
    Record copy("copy_rows");
    copy.tensor("dst", dst.start).tensor("src", packed).number("count", count);
    copy.number("rows", runs).numbers("pitches", {dst.pitch * unit, count}).emit();
    // The second flag keeps the next message, and so the next result, behind this copy.
    if (waits) order("MTE2", "V"), order("MTE2", "MTE3");
}

void MatmulEngine::WaitIterateAll() {
    if (is_client_) await_replies(client().sent);
}

void MatmulEngine::WaitGetTensorC() {
    if (is_client_) order("MTE2", "V");
}

}  // namespace npu_model::library
