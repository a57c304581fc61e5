// What the parts of the runtime share.
//
// The author's program runs in a child of the Python process. It sends its calls through a pipe,
// and gets values back through a file that both have open.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "npu_model/core.h"

namespace npu_model {

// channel.cpp. In the order of `Message` in child.py.
enum class Message : int64_t {
    kSite,
    kBuffer,
    kAllocation,
    kForm,
    kCalls,
    kValues,
    kLaunch,
    kEnd,
    kFetch,
    kResults,
    kFinding,
    kApproximate,
    kRawRead,
    kCopiedBack,
    kConstant,
    kRequest,
    kBadArgument,
    kRefusal,
    kFailure
};

struct Settings {
    int requests, replies, memory;  // file descriptors
    int64_t seconds, most_calls;
    int malloc_fill;  // the byte with which aclrtMalloc fills its memory
    std::string chip_name;
};

const Settings& settings();
void send(Message kind, const std::vector<int64_t>& numbers, std::string_view text = {});
// Sends what is waiting, and returns Python's answer.
std::vector<int64_t> reply();
// The number of the present chain of callers.
int site();
[[noreturn]] void stop(Message kind, std::string_view text);
void restart_clock();
// Set while a signal's handler runs, whose callers are not found through frame pointers.
extern bool in_handler;

// memory.cpp
constexpr uint8_t kUnwritten = 0xff;  // All ones are NaN in every float type.

struct Allocation {
    uint8_t* start = nullptr;  // as the program sees it; null once it is freed
    uint8_t* bytes = nullptr;  // the runtime's own view, which is never protected
    int64_t size = 0;
    uint8_t fill = 0;  // what its unwritten bytes hold
    bool is_written = false, is_scratch = false;
    bool is_stale = false;    // whether recorded calls have changed it in this launch
    bool has_stores = false;  // of the scalar unit
    bool has_open_pages = false;
    std::vector<bool> fetched;  // pieces that were brought up to date since the last such call
};

std::vector<Allocation>& allocations();
int new_allocation(int64_t size, int place = -1, bool is_written = false,
                   uint8_t fill = kUnwritten);
void free_allocation(int number);
// The allocation that a pointer was derived from, or -1.
int allocation_of(const void* pointer);
void announce_allocation(int number, const char* name);
void mark_stale(int allocation, int64_t start, int64_t stop);
// A cube core may write to the UB of its vector cores.
void mark_partners_stale();
// The present value of some bytes, for which the executor may have to catch up first.
void read_bytes(const Operand& from, void* bytes, int64_t size);
// Keeps the runtime's copy true after a store of the scalar unit.
void note_store(const Operand& to, const void* bytes, int64_t size);
void record_raw_stores();
void close_ub_pages();
void begin_memory();
void end_memory();

// record.cpp
int element_size(ElementType type);
void send_calls();
// Returns false if some are sent already or have changed memory.
bool discard_calls();
void begin_records();

// launch.cpp
struct RunningCore : Core {
    std::vector<std::pair<const void*, void*>> storage;
    int sets[5][32] = {}, waits[5][32] = {};  // of cross-core flags, by mode and id
};

struct Overrides {
    int kind = -1;
    uint64_t tiling_key = 0;
};

extern Overrides overrides;
bool is_launching();
RunningCore& running_core();
// All cores of the launch, by number; null where there is none.
RunningCore* core_numbered(int number);
bool runs_in_rounds();
// Ends the running core's part in the launch.
[[noreturn]] void abandon_core();
void note_progress();
std::pair<const char*, const char*> stack_bounds();

// sync.cpp
void begin_signals();
const char* name_of(pipe_t pipe);
bool has_pipe(pipe_t pipe);

// queues.cpp
void settle_slots();

}  // namespace npu_model
