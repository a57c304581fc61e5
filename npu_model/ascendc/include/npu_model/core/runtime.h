// What the headers may ask of the runtime, which is compiled once and linked to every program.
#pragma once

#include "npu_model/core/language.h"

namespace npu_model {

using AscendC::Hardware;
using AscendC::TPosition;

enum class Family { k310P, kA2, k950 };

struct Chip {
    Family family;
    int cube_cores, vector_cores;
    int64_t capacities[static_cast<int>(Hardware::MAX)];

    int64_t capacity(Hardware memory) const { return capacities[static_cast<int>(memory)]; }
};

// The chip that is modelled. Host code may ask too.
const Chip& chip();
// One of its numeric constants, by its name in the chip files.
double chip_constant(const char* name);

class Record;
struct LocalRegion;

struct Core {
    bool has_cube, has_vector;  // a unified core has both
    int64_t block_index, block_count;
    int64_t sub_block_index, sub_block_count;
    int vectors_per_cube;  // 0 unless the launch has both kinds of core
    int number;            // 3 * group + unit, as the executor counts cores
    // Set once a vector core has its cube core as a server, which makes its copies to L1 for it.
    void (*send_to_cube)(Record& copy, const LocalRegion& dst) = nullptr;
    bool has_other_overflow = false;  // than the chip's default, which is the only one modelled
};

// The core that is running. Cores take turns, so state that each has needs `per_core`.
Core& core();

void* core_storage(const void* key, size_t size, void (*construct)(void*));

// The running core's own T, made anew in each launch. It is never destroyed.
template <class T>
T& per_core() {
    static_assert(std::is_trivially_destructible_v<T>);
    static char key;
    return *static_cast<T*>(core_storage(&key, sizeof(T), [](void* place) { new (place) T(); }));
}

// Lets the other cores run until they end or wait.
void yield();
// Lets them run until `is_ready` holds. Returns false if it never will.
bool wait_until(bool (*is_ready)(const void*), const void* context);

// While it lives, a vector core's calls are recorded for the cube core of its group.
class OnCubeCore {
public:
    OnCubeCore();
    ~OnCubeCore();
    OnCubeCore(const OnCubeCore&) = delete;

private:
    void* own_;
};

// Each of these takes printf's arguments, and adds the author's file and line.
// Ends the run because something is not modelled: refuse("LoadData with %s", name).
[[noreturn, gnu::format(printf, 1, 2)]] void refuse(const char* format, ...);
// Ends the run because the kernel is wrong and cannot go on.
[[noreturn, gnu::format(printf, 1, 2)]] void fail(const char* format, ...);
// Adds a finding to the launch's hazards, and goes on.
enum class Severity { kWarning, kError };
[[gnu::format(printf, 4, 5)]] void report(Severity severity, const char* kind, const char* fix,
                                          const char* format, ...);
// Makes the launch's report say that this call's bits and time are approximate.
void approximate(const char* call);

// Some bytes of a core's own memories.
struct LocalRegion {
    int32_t buffer = -1;  // -1 until it is given memory
    TPosition position = TPosition::MAX;
    int64_t address = 0;
    int64_t size_bytes = 0;
};

Hardware memory_of(TPosition position);
// Declares a buffer. With no name, it takes the one in the author's source line.
LocalRegion new_buffer(TPosition position, int64_t address, int64_t size_bytes,
                       const char* name = nullptr, int slot = -1);
// Takes memory from the running core's TPipe, as InitBuffer does.
LocalRegion allocate(TPosition position, int64_t size_bytes, const char* name = nullptr,
                     int slot = -1);
// The first byte of a memory that no buffer of the running core has reached.
int64_t first_free(Hardware memory);

// GetPhyAddr's number for a place on chip, and back. It can be used as a pointer.
uint64_t physical_address(const LocalRegion& region);
LocalRegion region_at(uint64_t physical_address);
// New GM for a library call's own use, which lasts until the launch ends. It starts unwritten.
uint8_t* global_scratch(int64_t size_bytes, const char* name);

}  // namespace npu_model
