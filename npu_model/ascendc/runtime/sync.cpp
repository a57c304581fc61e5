// Flags and barriers. Those within a core are only recorded; those across cores also decide which
// core runs next.
#include <algorithm>

#include "internal.h"

namespace npu_model {
namespace {

constexpr int kUnitsInGroup = 3, kSecondVectorCore = 16;
// Meetings are counted as if they were a mode of cross-core flag that no chip has.
constexpr int kMeeting = 3;

void flag_call(const char* method, pipe_t source, pipe_t target, int id) {
    if (!has_pipe(source) || !has_pipe(target)) return;
    Record(method)
        .text("source", name_of(source))
        .text("target", name_of(target))
        .number("event_id", id)
        .emit();
}

// With one vector core to a cube core, the Builder still expects both to take part.
void emit_across(Record& record) {
    record.emit();
    if (core().vectors_per_cube == 1 && !core().has_cube) {
        ++core().number;
        record.emit();
        --core().number;
    }
}

bool is_same_kind(const Core& a, const Core& b) { return a.has_cube == b.has_cube; }

// The cores of the running one's kind, as the Builder counts them.
int cores_of_own_kind() {
    return core().block_count * (core().vectors_per_cube && !core().has_cube ? 2 : 1);
}

struct Wait {
    int mode, id;
    int64_t blocks;  // of a meeting: the first so many take part, or 0 for both kinds of core
};

bool is_awaited(const Wait& wait, const Core& own, const Core& other) {
    bool is_in_group = own.number / kUnitsInGroup == other.number / kUnitsInGroup;
    switch (wait.mode) {
        case 0:
            return is_same_kind(own, other);
        case 1:
            return is_in_group && !own.has_cube && !other.has_cube;
        case 2:
            return is_in_group && !is_same_kind(own, other);
        case kMeeting:
            return !wait.blocks || (is_same_kind(own, other) && other.block_index < wait.blocks);
        default:
            return is_in_group && !is_same_kind(own, other) &&
                   (!own.has_cube || other.sub_block_index == wait.id / kSecondVectorCore);
    }
}

bool is_answered(const void* context) {
    const Wait& wait = *static_cast<const Wait*>(context);
    const RunningCore& own = running_core();
    int sent_id = wait.id;
    if (wait.mode == 4) {
        sent_id = wait.id % kSecondVectorCore + kSecondVectorCore * own.sub_block_index;
    }
    bool has_sender = false;
    for (int number = 0; number < kUnitsInGroup * chip().vector_cores; ++number) {
        const RunningCore* other = core_numbered(number);
        if (!other || !is_awaited(wait, own, *other)) continue;
        if (other->sets[wait.mode][sent_id] <= own.waits[wait.mode][wait.id]) return false;
        has_sender = true;
    }
    return has_sender;
}

// But for mode 4, a wait answers whichever mode is set. Returns -1 if none is ready.
int answered_mode(int id) {
    for (int mode : {2, 1, 0}) {
        Wait wait = {mode, id, 0};
        if (is_answered(&wait)) return mode;
    }
    return -1;
}

// For a wait that hangs, the mode in which the flag is used, so that the finding fits.
int likely_mode(int id, int stated) {
    for (int mode : {0, 1, 2}) {
        for (int number = 0; number < kUnitsInGroup * chip().vector_cores; ++number) {
            if (core_numbered(number) && core_numbered(number)->sets[mode][id]) return mode;
        }
    }
    return core().vectors_per_cube ? 2 : stated;
}

void require_valid(int mode, int id) {
    if (runs_in_rounds()) {
        fail(
            "cores wait for each other in a launch of more blocks than the chip has cores, which "
            "hangs; launch fewer blocks");
    }
    if (mode == kMeeting || mode > 4) fail("a cross-core flag has mode 0, 1, 2 or 4; got %d", mode);
    if (id >= (mode == 4 && core().has_cube ? 2 : 1) * kSecondVectorCore) {
        fail("a cross-core flag's id must be below %d; got %d", kSecondVectorCore, id);
    }
}

// A signal that has been posted and not yet taken. Each has an id of its own.
struct Posted {
    int block, event, id, sender;
};

constexpr int kToNextBlock = -1;  // as an event
[[gnu::init_priority(103)]] std::vector<Posted> posted;
int signal_count = 0;

std::vector<Posted>::iterator oldest_like(const void* wanted) {
    return std::find_if(posted.begin(), posted.end(), [&](const Posted& each) {
        auto& own = *static_cast<const Posted*>(wanted);
        return each.block == own.block && each.event == own.event;
    });
}

}  // namespace

void begin_signals() {
    posted.clear();
    signal_count = 0;
}

void post_signal(int block, int event) {
    if (!core().has_vector) return;
    require_valid(0, 0);
    Posted own = {block, event, signal_count++, core().number};
    // IBSet waits until its word has been cleared.
    auto is_clear = [](const void* like) { return oldest_like(like) == posted.end(); };
    if (event != kToNextBlock && !wait_until(is_clear, &own)) {
        fail("IBSet would wait for ever, as no IBWait takes its last signal");
    }
    Record("post_signal").number("number", own.id).emit();
    posted.push_back(own);
    note_progress();
}

void await_signal(int block, int event) {
    if (!core().has_vector) return;
    require_valid(0, 0);
    Posted own = {block, event, signal_count++, core().number};
    bool has_come =
        wait_until([](const void* like) { return oldest_like(like) != posted.end(); }, &own);
    if (has_come) {
        own = *oldest_like(&own);
        posted.erase(oldest_like(&own));
    }
    Record("await_signal").number("number", own.id).number("sender", own.sender).emit();
    if (!has_come) abandon_core();
}

// The vendor's sample relies on these two to order a core's own pipes, on the first and last too.
void signal_next_block() {
    if (core().has_vector) pipe_barrier(PIPE_ALL);
    if (core().block_index + 1 < core().block_count * core().sub_block_count) {
        post_signal(core().block_index, kToNextBlock);
    }
}

void await_previous_block() {
    if (core().has_vector) pipe_barrier(PIPE_ALL);
    if (core().block_index) await_signal(core().block_index - 1, kToNextBlock);
}

const char* name_of(pipe_t pipe) {
    constexpr const char* kNames[] = {"S", "V", "M", "MTE1", "MTE2", "MTE3", "ALL"};
    return pipe <= PIPE_ALL ? kNames[pipe] : "FIX";
}

bool has_pipe(pipe_t pipe) {
    if (pipe == PIPE_V) return core().has_vector;
    return core().has_cube || (pipe != PIPE_M && pipe != PIPE_MTE1 && pipe != PIPE_FIX);
}

void set_flag(pipe_t source, pipe_t target, int id) {
    if (source != target) flag_call("set_flag", source, target, id);
}

void wait_flag(pipe_t source, pipe_t target, int id) {
    source == target ? pipe_barrier(source) : flag_call("wait_flag", source, target, id);
}

void pipe_barrier(pipe_t pipe) {
    if (pipe != PIPE_S && has_pipe(pipe)) Record("pipe_barrier").text("pipe", name_of(pipe)).emit();
}

void cross_core_set_flag(int mode, pipe_t pipe, int id) {
    require_valid(mode, id);
    Record record("cross_core_set_flag");
    emit_across(record.number("flag_id", id).number("mode", mode).text("pipe", name_of(pipe)));
    ++running_core().sets[mode][id];
    note_progress();
}

void cross_core_wait_flag(int mode, pipe_t pipe, int id) {
    require_valid(mode, id);
    Wait wait = {mode, id, 0};
    bool is_ready;
    if (mode == 4 && chip().family == Family::k950) {
        is_ready = wait_until(is_answered, &wait);
    } else {
        is_ready = wait_until(
            [](const void* own) { return answered_mode(*static_cast<const int*>(own)) >= 0; }, &id);
        mode = is_ready ? answered_mode(id) : likely_mode(id, mode);
    }
    Record record("cross_core_wait_flag");
    record.number("flag_id", id).number("mode", mode).text("pipe", name_of(pipe));
    emit_across(mode ? record : record.number("cores", cores_of_own_kind()));
    ++running_core().waits[mode][id];
    if (!is_ready) abandon_core();
}

void sync_all(bool vector_cores_only, int cores) {
    bool is_mixed = !vector_cores_only && core().vectors_per_cube;
    if (vector_cores_only && !core().has_vector) return;
    require_valid(0, 0);
    int launched = core().block_count * core().sub_block_count;
    if (cores < 0 || cores > launched) fail("SyncAll is for %d of %d cores", cores, launched);
    if (cores && core().block_index >= cores) return;
    Wait wait = {kMeeting, is_mixed, is_mixed ? 0 : cores ? cores : launched};
    int counted = wait.blocks * (core().vectors_per_cube == 1 ? 2 : 1);
    // The call holds both the set and the wait. Neither changes memory, so it may come first.
    Record record("sync_all");
    emit_across(
        record.number("cores", is_mixed ? core().block_count : counted).flag("mixed", is_mixed));
    ++running_core().sets[kMeeting][wait.id];
    note_progress();
    if (!wait_until(is_answered, &wait)) abandon_core();
    ++running_core().waits[kMeeting][wait.id];
}

void clean_data_cache(const Operand& tensor, bool entire) {
    if (tensor.in_gm || core().has_vector) {
        Record("clean_data_cache").flag("in_gm", tensor.in_gm).flag("entire", entire).emit();
    }
}

}  // namespace npu_model
