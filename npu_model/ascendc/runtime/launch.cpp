// Runs a kernel on each core of a launch. Cores are coroutines: each runs until it ends or waits
// for another, so the calls are recorded in an order in which they can be executed.
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <algorithm>
#include <memory>

#include "internal.h"

extern "C" {
[[gnu::weak]] extern char __start_npu_model_block_local[], __stop_npu_model_block_local[];
}

namespace npu_model {

Overrides overrides;

namespace {

constexpr size_t kStackBytes = 8 << 20;
constexpr int kUnits = 3, kMostBlocks = 65535;

struct Coroutine : RunningCore {
    Coroutine() {
        void* found = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
        if (found == MAP_FAILED) fail("there is no room for a core's stack");
        stack = static_cast<char*>(found);
        mprotect(stack, getpagesize(), PROT_NONE);
    }
    ~Coroutine() { munmap(stack, kStackBytes); }

    char* stack;
    ucontext_t context;
    int64_t blocks_between = 0, all_blocks = 0;  // of its kind of core
    bool is_done = false;
    std::vector<char> block_local{__start_npu_model_block_local, __stop_npu_model_block_local};
};

struct Launch {
    int64_t blocks;
    void (*body)(void*);
    void* argument;
    Kind kind = Kind::kVector;
    int authority = 0;  // of what last set the kind
    bool is_inferred = false;
    bool is_announced = false, restarts = false, is_stuck = false, has_progress = false;
    uint8_t* system_workspace = nullptr;
    std::vector<std::unique_ptr<Coroutine>> cores = {};
    Coroutine* running = nullptr;
    RunningCore* acting = nullptr;
    ucontext_t scheduler = {};
};

enum Authority { kUnknown, kQualifier, kDefaultTaskType, kTaskType, kCaller };

Launch* present = nullptr;

void clear_storage(RunningCore& own) {
    for (auto& entry : own.storage) free(entry.second);
    own.storage.clear();
}

void run_core() {
    Coroutine& own = *present->running;
    // With more blocks than cores, a core runs several in turn.
    for (; own.block_index < own.all_blocks; own.block_index += own.blocks_between) {
        // While this core runs, its copy holds the variables' first values.
        std::copy(own.block_local.begin(), own.block_local.end(), __start_npu_model_block_local);
        present->body(present->argument);
        settle_slots();
        if (own.block_index + own.blocks_between < own.all_blocks) {
            Record("pipe_barrier").text("pipe", "ALL").emit();
        }
        close_ub_pages();
        clear_storage(own);
    }
    abandon_core();
}

void add_core(int number, int64_t block, int64_t cores, int ratio, int vectors_per_cube) {
    bool is_unified = chip().family == Family::k310P, is_cube = number % kUnits == 0;
    auto& own = present->cores[number] = std::make_unique<Coroutine>();
    static_cast<Core&>(*own) = {
        is_cube, is_unified || !is_cube, block, present->blocks, block % ratio,
        ratio,   vectors_per_cube,       number};
    own->blocks_between = cores * ratio;
    own->all_blocks = present->blocks * ratio;
    getcontext(&own->context);
    own->context.uc_stack = {own->stack, 0, kStackBytes};
    makecontext(&own->context, run_core, 0);
}

void add_cores() {
    Kind kind = chip().family == Family::k310P ? Kind::kCube : present->kind;
    int vectors = kind == Kind::kMix11 ? 1 : kind == Kind::kMix12 ? 2 : 0;
    int64_t cores = kind == Kind::kVector ? chip().vector_cores : chip().cube_cores;
    cores = std::min(cores, present->blocks);
    present->cores.clear();
    present->cores.resize(kUnits * cores);
    for (int n = 0; n < cores; ++n) {
        add_core(kind == Kind::kVector ? n / 2 * kUnits + 1 + n % 2 : n * kUnits, n, cores, 1,
                 vectors);
        for (int sub = 0; sub < vectors; ++sub) {
            add_core(n * kUnits + 1 + sub, n * vectors + sub, cores, vectors, vectors);
        }
    }
}

void swap_block_local(Coroutine& own) {
    std::swap_ranges(own.block_local.begin(), own.block_local.end(), __start_npu_model_block_local);
}

void run_cores() {
    for (bool has_work = true; has_work && !present->restarts;) {
        has_work = present->has_progress = false;
        for (auto& each : present->cores) {
            if (!each || each->is_done || present->restarts) continue;
            present->acting = present->running = each.get();
            swap_block_local(*each);
            swapcontext(&present->scheduler, &each->context);
            swap_block_local(*each);
            has_work |= !each->is_done;
        }
        present->is_stuck |= !present->has_progress;
    }
}

void switch_core() {
    close_ub_pages();
    RunningCore* acting = present->acting;
    swapcontext(&present->running->context, &present->scheduler);
    present->acting = acting;
}

void choose(Kind kind, Authority authority) {
    if (authority <= present->authority) return;
    present->authority = authority;
    if (std::exchange(present->kind, kind) == kind || chip().family == Family::k310P) return;
    if (!discard_calls()) refuse("a choice of the kernel's type after its work has begun");
    present->restarts = true;
    abandon_core();
}

Kind kind_of(KernelMetaType type) {
    switch (type) {
        case KERNEL_TYPE_AIV_ONLY:
        case KERNEL_TYPE_MIX_AIV_1_0:
        case KERNEL_TYPE_MIX_VECTOR_CORE:
            return Kind::kVector;
        case KERNEL_TYPE_AIC_ONLY:
        case KERNEL_TYPE_MIX_AIC_1_0:
            return Kind::kCube;
        case KERNEL_TYPE_MIX_AIC_1_1:
            return Kind::kMix11;
        case KERNEL_TYPE_MIX_AIC_1_2:
            return Kind::kMix12;
        default:
            if (type == KERNEL_TYPE_AICORE && chip().family == Family::k310P) return Kind::kCube;
            refuse("this kernel type");
    }
}

void announce(const char* kernel, std::initializer_list<Parameter> parameters) {
    for (size_t number = 0; number < allocations().size(); ++number) {
        if (!allocations()[number].start) continue;
        const char* name = "";
        for (const Parameter& each : parameters) {
            if (!*name && allocation_of(each.pointer) == int(number)) name = each.name;
        }
        announce_allocation(number, name);
    }
    // The executor copies GM now, before any store of the kernel has changed it.
    send(Message::kLaunch, {site(), present->blocks}, kernel);
    reply();
}

}  // namespace

bool is_launching() { return present && present->running; }

RunningCore& running_core() {
    if (!is_launching())
        fail("host code makes a call that only a kernel can; launch it with <<<>>>");
    return *present->acting;
}

Core& core() { return running_core(); }

RunningCore* core_numbered(int number) {
    return size_t(number) < present->cores.size() ? present->cores[number].get() : nullptr;
}

bool runs_in_rounds() { return present->running->blocks_between < present->running->all_blocks; }

std::pair<const char*, const char*> stack_bounds() {
    return {present->running->stack, present->running->stack + kStackBytes};
}

void* core_storage(const void* key, size_t size, void (*construct)(void*)) {
    auto& storage = running_core().storage;
    for (auto& entry : storage) {
        if (entry.first == key) return entry.second;
    }
    void* place = calloc(1, size);
    storage.emplace_back(key, place);
    construct(place);
    return place;
}

OnCubeCore::OnCubeCore() : own_(&running_core()) {
    close_ub_pages();
    present->acting = core_numbered(core().number / kUnits * kUnits);
    if (!present->acting) {
        present->acting = static_cast<RunningCore*>(own_);
        fail("this call needs a cube core, and the kernel was launched on vector cores alone");
    }
}

OnCubeCore::~OnCubeCore() { present->acting = static_cast<RunningCore*>(own_); }

void note_progress() { present->has_progress = true; }

void yield() {
    note_progress();
    switch_core();
}

bool wait_until(bool (*is_ready)(const void*), const void* context) {
    while (!is_ready(context)) {
        if (present->is_stuck) return false;
        switch_core();
    }
    note_progress();
    return true;
}

void abandon_core() {
    present->running->is_done = true;
    clear_storage(*present->running);
    yield();
    __builtin_unreachable();
}

uint8_t* system_workspace() {
    core();
    if (!present->system_workspace) {
        present->system_workspace = global_scratch(system_workspace_bytes(), "system workspace");
    }
    return present->system_workspace;
}

void set_system_workspace(uint8_t* workspace) {
    core();
    present->system_workspace = workspace;
}

int64_t system_workspace_bytes() { return chip().family == Family::k310P ? 2 << 20 : 16 << 20; }

void default_task_type(KernelMetaType type) { choose(kind_of(type), kDefaultTaskType); }

void task_type(uint64_t tiling_key, KernelMetaType type) {
    if (tiling_key == overrides.tiling_key) choose(kind_of(type), kTaskType);
}

void enter(const char* kernel, int kind, bool is_inferred, std::initializer_list<Parameter> list) {
    core();
    if (!std::exchange(present->is_announced, true)) announce(kernel, list);
    if (overrides.kind >= 0) choose(Kind(overrides.kind), kCaller);
    if (present->authority == kUnknown) present->is_inferred = is_inferred;
    choose(Kind(kind), kQualifier);
}

void launch(int64_t blocks, void (*body)(void*), void* context) {
    if (present) refuse("a launch from within a kernel");
    if (blocks < 1 || blocks > kMostBlocks) {
        fail("a launch takes 1 to %d blocks; got %ld", kMostBlocks, blocks);
    }
    chip();
    Launch own = {blocks, body, context};
    present = &own;
    restart_clock();
    begin_memory();
    begin_records();
    do {
        own.restarts = own.is_stuck = false;
        begin_signals();
        add_cores();
        run_cores();
    } while (own.restarts);
    own.running = nullptr;
    if (!own.is_announced) fail("what is launched is not a __global__ function");
    send_calls();
    send(Message::kEnd, {int64_t(own.kind), own.is_inferred && own.authority == kQualifier});
    for (int64_t written : reply()) allocations()[written].is_written = true;
    end_memory();
    present = nullptr;
    restart_clock();
}

}  // namespace npu_model
