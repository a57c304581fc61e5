// In a mixed kernel, a vector core's calls on the Matmul object are messages to its cube core. The
// vector core records both sides, in an order that can happen.
#pragma once

#include "../internal.h"
#include "cube.h"

namespace npu_model::library {

// A vector core's count of the cube's replies, which arrive in order.
struct Client {
    int64_t sent = 0, received = 0;
};

Client& client();
void message(const char* method, int partner, const char* pipe = nullptr);
void await_replies(int64_t count);
// Vector cores that share A and B ask for each product together. The first returns once the second
// has asked, and records the product. The second returns once the cube has answered it.
void meet_other_vector_core();
// To be called on the cube core.
void answer_second_vector_core();

template <class Body>
void MatmulEngine::on_cube(bool replies, const Body& body) {
    has_run_ = true;
    if (!is_client_) return body();
    // The chip sends a message by MTE3, so it follows the vector core's earlier stores.
    int partner = core().sub_block_index;
    message("post_message", partner, "MTE3");
    client().sent += replies;
    OnCubeCore scope;
    message("await_message", partner);
    body();
    if (replies) message("post_message", partner, "FIX");
}

// Runs `body` on the cube with the place of a result. A2 has no path from there to UB, so a result
// for UB passes through GM.
template <class Body>
void MatmulEngine::deliver(const Target& dst, bool waits, int64_t rows, int64_t columns,
                           const Body& body) {
    Hardware memory = dst.start.memory();
    if (memory != Hardware::UB || on_310p()) {
        if (memory == Hardware::L1 && is_client_) refuse("Matmul to TSCM on vector cores");
        on_cube(true, [&] { body(dst); });
    } else {
        if (!is_client_) refuse("Matmul from a cube core straight to UB");
        Target staging = dense(dst.start, rows, columns);
        int64_t count = staging.pitch * (staging.strip ? round_up(columns, staging.strip) : rows);
        Type type = dst.start.type;
        staging.start = staged(c_staging_, type, count * size_of(type), "Matmul's C");
        on_cube(true, [&] { body(staging); });
        await_replies(client().sent);
        fetch(dst, staging.start, rows, columns, true);
    }
    if (!is_client_) return;
    if (waits) await_replies(client().sent);
    // The cube serves its two vector cores in turn.
    yield();
}

}  // namespace npu_model::library
