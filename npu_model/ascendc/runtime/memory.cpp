// GM and UB as the program sees them.
//
// The executor holds the true values. The copies here serve GetValue until a recorded call may have
// changed them, and are then fetched again. Raw pointers lead to protected pages: a first fault
// opens a page for reading, a second for writing, and what has changed before the next call is
// recorded as stores of the scalar unit.
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "internal.h"

namespace npu_model {
namespace {

// Each allocation lies in the middle of 8 GiB of addresses, so that a pointer which has left it
// still tells where it came from. Memories on chip start on multiples of 4 GiB, so that the low
// half of a pointer is the address on the chip.
constexpr uint64_t kFirstPlace = 1ULL << 44, kFirstOnChip = 1ULL << 43;
constexpr int kPlaceBits = 33, kMostAllocations = 4096;
// In the shared file, as in child.py. Its first part is for what is fetched from a core.
constexpr int kFileBits = 31;
constexpr int64_t kWindowBytes = 1 << 22, kFetchedBytes = 1 << 16, kBlock = 32;
constexpr int64_t kBlocksAhead = 256;

struct UbCopy {
    std::vector<uint8_t> bytes, is_stale;  // the second for each block
};

struct OpenPage {
    uint8_t* start;
    int64_t first_store;          // -1 while it is only read
    int site;                     // of that store
    std::vector<uint8_t> before;  // its bytes at that time
};

// A launch from Python comes before main, and so before ordinary variables are made.
[[gnu::init_priority(103)]] std::vector<UbCopy> ub_copies;
[[gnu::init_priority(103)]] std::vector<OpenPage> open_pages;
bool has_raw_stores = false, has_ub_pages = false, has_noted_raw_read = false;

int64_t page_bytes() { return getpagesize(); }
int64_t in_pages(int64_t size) { return (size / page_bytes() + 1) * page_bytes(); }
uint64_t base_of(Hardware memory) { return kFirstOnChip + (uint64_t(memory) << 32); }
bool is_in_ub(const void* pointer) {
    return uint64_t(pointer) >> 32 == base_of(Hardware::UB) >> 32;
}

uint8_t* mapped(uint64_t address, int64_t size, int protection, int64_t file_offset) {
    int flags = file_offset < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
    void* found = mmap(reinterpret_cast<void*>(address), size, protection, flags,
                       file_offset < 0 ? -1 : settings().memory, std::max<int64_t>(file_offset, 0));
    if (found == MAP_FAILED || (address && uint64_t(found) != address)) {
        fail("there is no room for %ld bytes of device memory", size);
    }
    return static_cast<uint8_t*>(found);
}

const uint8_t* fetch(int owner, Hardware memory, int64_t start, int64_t size) {
    static const uint8_t* window = mapped(0, kWindowBytes, PROT_READ, 0);
    send_calls();
    send(Message::kFetch, {site(), owner, int64_t(memory), start, size});
    reply();
    return window;
}

UbCopy& own_ub() {
    ub_copies.resize(std::max<size_t>(ub_copies.size(), core().number + 1));
    UbCopy& copy = ub_copies[core().number];
    if (copy.bytes.empty()) {
        copy.bytes.assign(chip().capacity(Hardware::UB), kUnwritten);
        copy.is_stale.assign(copy.bytes.size() / kBlock + 1, core().vectors_per_cube > 0);
    }
    return copy;
}

const uint8_t* fresh_ub(int64_t start, int64_t size) {
    UbCopy& copy = own_ub();
    uint8_t* stale = copy.is_stale.data();
    int64_t first = start / kBlock, stop = (start + size - 1) / kBlock + 1;
    if (memchr(stale + first, true, stop - first)) {
        // The reads that come next are likely to follow this one.
        stop = std::min<int64_t>(std::max(stop, first + kBlocksAhead), copy.bytes.size() / kBlock);
        int64_t count = (stop - first) * kBlock;
        const uint8_t* fetched = fetch(core().number, Hardware::UB, first * kBlock, count);
        memcpy(&copy.bytes[first * kBlock], fetched, count);
        memset(stale + first, false, stop - first);
    }
    return copy.bytes.data() + start;
}

const uint8_t* fresh_gm(int number, int64_t start, int64_t size) {
    Allocation& own = allocations()[number];
    for (int64_t piece = start / kFetchedBytes;
         own.is_stale && piece * kFetchedBytes < start + size; ++piece) {
        own.fetched.resize(own.size / kFetchedBytes + 1);
        if (own.fetched[piece]) continue;
        int64_t first = piece * kFetchedBytes;
        fetch(number, Hardware::GM, first, std::min(kFetchedBytes, own.size - first));
        own.fetched[piece] = true;
    }
    return own.bytes + start;
}

template <class Predicate>
void close_pages(Predicate closes) {
    for (const OpenPage& page : open_pages) {
        if (closes(page.start)) mprotect(page.start, page_bytes(), PROT_NONE);
    }
    auto is_closed = [&](const OpenPage& page) { return closes(page.start); };
    open_pages.erase(std::remove_if(open_pages.begin(), open_pages.end(), is_closed),
                     open_pages.end());
}

Operand operand_at(const uint8_t* pointer, ElementType type) {
    if (is_in_ub(pointer)) return {type, region_at(uint64_t(pointer))};
    return {type, {}, pointer, true};
}

// Which bytes of a page were stored to. A store of the value that unwritten memory already holds
// changes nothing, so the rest of a word that has changed counts too, if it looks unwritten.
std::vector<bool> stored_bytes(const OpenPage& page) {
    int number = allocation_of(page.start);
    uint8_t fill = number < 0 ? kUnwritten : allocations()[number].fill;
    std::vector<bool> stored(page_bytes());
    for (int64_t word = 0; word < page_bytes(); word += 4) {
        if (!memcmp(page.start + word, &page.before[word], 4) && word != page.first_store / 4 * 4) {
            continue;
        }
        for (int64_t at = word; at < word + 4; ++at) {
            stored[at] = page.start[at] != page.before[at] || page.before[at] == fill;
        }
    }
    stored[page.first_store] = true;
    if (number >= 0) {
        const Allocation& own = allocations()[number];
        for (int64_t at = own.start + own.size - page.start; at < page_bytes(); ++at) {
            stored[at] = page.start[at] != page.before[at] || at == page.first_store;
        }
    }
    return stored;
}

void record_stores_of(const OpenPage& page) {
    std::vector<bool> stored = stored_bytes(page);
    for (int64_t at = 0, size; at < page_bytes(); at += size) {
        auto all_stored = [&](int count) {
            auto first = stored.begin() + at;
            return at % count == 0 && std::count(first, first + count, true) == count;
        };
        size = all_stored(4) ? 4 : all_stored(2) ? 2 : 1;
        if (!stored[at]) continue;
        ElementType type = size == 4   ? ElementType::kUint32
                           : size == 2 ? ElementType::kUint16
                                       : ElementType::kUint8;
        Operand element = operand_at(page.start + at, type);
        Record("write_element")
            .number("site", page.site)
            .tensor("element", element)
            .scalar("value", type, page.start + at, size)
            .emit();
        if (element.in_gm) allocations()[allocation_of(page.start)].has_stores = true;
        if (!element.in_gm) memcpy(&own_ub().bytes[element.local.address], page.start + at, size);
    }
}

// Returns false if the address is none that a kernel may use.
bool open_page(uint8_t* address) {
    uint8_t* start = address - uint64_t(address) % page_bytes();
    for (OpenPage& page : open_pages) {
        if (page.start != start) continue;
        if (page.first_store >= 0) return false;
        page = {start, address - start, site(), {start, start + page_bytes()}};
        has_raw_stores = true;
        return mprotect(start, page_bytes(), PROT_READ | PROT_WRITE) == 0;
    }
    // What is fetched must not replace a store that the executor has yet to see.
    record_raw_stores();
    if (is_in_ub(address)) {
        int64_t offset = uint32_t(uint64_t(start));
        int64_t size = std::min(page_bytes(), chip().capacity(Hardware::UB) - offset);
        if (size <= 0 || !core().has_vector) return false;
        mprotect(start, page_bytes(), PROT_READ | PROT_WRITE);
        memcpy(start, fresh_ub(offset, size), size);
        has_ub_pages = true;
    } else {
        int number = allocation_of(address);
        if (number < 0) return false;
        Allocation& own = allocations()[number];
        if (address < own.start || address >= own.start + own.size) return false;
        if (own.is_stale && !std::exchange(has_noted_raw_read, true)) {
            send(Message::kRawRead, {site()});
        }
        fresh_gm(number, address - own.start, 1);
        own.has_open_pages = true;
    }
    open_pages.push_back({start, -1, 0, {}});
    return mprotect(start, page_bytes(), PROT_READ) == 0;
}

void on_fault(int number, siginfo_t* info, void*) {
    if (std::exchange(in_handler, true)) _exit(128 + number);
    auto* address = static_cast<uint8_t*>(info->si_addr);
    if (number == SIGSEGV && is_launching() && open_page(address)) {
        in_handler = false;
        return;
    }
    const char* code = is_launching() ? "kernel" : "host code";
    if (number == SIGFPE) fail("the %s crashed: it divides an integer by zero", code);
    if (number != SIGSEGV) fail("the %s crashed: %s", code, strsignal(number));
    if (allocation_of(address) >= 0) {
        fail(is_launching() ? "the %s crashed: a pointer leads outside its tensor in GM"
                            : "the %s crashed: it follows a pointer to device memory; use "
                              "aclrtMemcpy",
             code);
    }
    fail("the %s crashed: it uses the invalid address %p", code, static_cast<void*>(address));
}

[[gnu::constructor(102)]] void watch_faults() {
    constexpr size_t kStackBytes = 1 << 18;
    stack_t own = {malloc(kStackBytes), 0, kStackBytes};
    sigaltstack(&own, nullptr);
    struct sigaction action = {};
    action.sa_sigaction = on_fault;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    for (int each : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP}) {
        sigaction(each, &action, nullptr);
    }
    mapped(base_of(Hardware::UB), kWindowBytes, PROT_NONE, -1);
}

}  // namespace

std::vector<Allocation>& allocations() {
    static auto* all = new std::vector<Allocation>(kMostAllocations);
    return *all;
}

int new_allocation(int64_t size, int place, bool is_written, uint8_t fill) {
    auto& all = allocations();
    if (place < 0) {
        // Python gives the kernel's arguments the first places, so others count from the end.
        for (place = kMostAllocations - 1; place >= 0 && all[place].start;) --place;
    }
    if (place < 0) refuse("a program with more than %d allocations of GM", kMostAllocations);
    if (size < 0 || in_pages(size) >> kFileBits) refuse("an allocation of 2 GiB or more");
    int64_t offset = int64_t(place + 1) << kFileBits;
    uint64_t address = kFirstPlace + (uint64_t(2 * place + 1) << (kPlaceBits - 1));
    Allocation& own = all[place] = {};
    own.start = mapped(address, in_pages(size), PROT_NONE, offset);
    own.bytes = mapped(0, in_pages(size), PROT_READ | PROT_WRITE, offset);
    own.size = size;
    own.is_written = is_written;
    own.fill = fill;
    if (!is_written) memset(own.bytes, fill, size);
    return place;
}

void free_allocation(int number) {
    Allocation& own = allocations()[number];
    madvise(own.bytes, in_pages(own.size), MADV_REMOVE);
    munmap(own.start, in_pages(own.size));
    munmap(own.bytes, in_pages(own.size));
    own = {};
}

int allocation_of(const void* pointer) {
    uint64_t place = (uint64_t(pointer) - kFirstPlace) >> kPlaceBits;
    return place < kMostAllocations && allocations()[place].start ? place : -1;
}

void announce_allocation(int number, const char* name) {
    const Allocation& own = allocations()[number];
    send(Message::kAllocation, {number, own.size, own.is_written, own.fill}, name);
}

uint8_t* global_scratch(int64_t size_bytes, const char* name) {
    int number = new_allocation(size_bytes);
    allocations()[number].is_scratch = true;
    announce_allocation(number, name);
    return allocations()[number].start;
}

uint64_t physical_address(const LocalRegion& region) {
    if (region.buffer < 0) return 0;
    return base_of(memory_of(region.position)) + region.address;
}

void mark_stale(int allocation, int64_t start, int64_t stop) {
    if (allocation >= 0) {
        Allocation& own = allocations()[allocation];
        own.is_stale = true;
        own.fetched.clear();
        if (std::exchange(own.has_open_pages, false)) {
            close_pages([&](const uint8_t* page) { return allocation_of(page) == allocation; });
        }
        return;
    }
    UbCopy& copy = own_ub();
    int64_t first = std::max<int64_t>(start, 0) / kBlock;
    int64_t last = std::min<int64_t>((stop + kBlock - 1) / kBlock, copy.is_stale.size());
    if (first < last) memset(&copy.is_stale[first], true, last - first);
    close_ub_pages();
}

void mark_partners_stale() {
    for (size_t number = core().number + 1; number < ub_copies.size() && number % 3; ++number) {
        std::fill(ub_copies[number].is_stale.begin(), ub_copies[number].is_stale.end(), true);
    }
}

void read_bytes(const Operand& from, void* bytes, int64_t size) {
    // What lies outside its memory reads as unwritten. The check reports the call.
    memset(bytes, kUnwritten, size);
    int number = from.in_gm ? allocation_of(from.global) : -1;
    if (from.in_gm && number < 0) fail("it reads through a GlobalTensor that points to no GM");
    int64_t start = from.local.address, room = chip().capacity(from.memory());
    if (from.in_gm) {
        start = static_cast<const uint8_t*>(from.global) - allocations()[number].start;
        room = allocations()[number].size;
    }
    if (start < 0 || (size = std::min(size, room - start)) <= 0) return;
    record_raw_stores();
    memcpy(bytes,
           from.in_gm                      ? fresh_gm(number, start, size)
           : from.memory() == Hardware::UB ? fresh_ub(start, size)
                                           : fetch(core().number, from.memory(), start, size),
           size);
}

void note_store(const Operand& to, const void* bytes, int64_t size) {
    if (to.in_gm) {
        Allocation& own = allocations()[allocation_of(to.global)];
        own.has_stores = true;
        int64_t start = static_cast<const uint8_t*>(to.global) - own.start;
        if (start >= 0 && start + size <= own.size) memcpy(own.bytes + start, bytes, size);
    } else if (to.memory() == Hardware::UB) {
        int64_t start = to.local.address;
        if (start >= 0 && start + size <= chip().capacity(Hardware::UB)) {
            memcpy(&own_ub().bytes[start], bytes, size);
        }
        close_ub_pages();
    }
}

void record_raw_stores() {
    if (!std::exchange(has_raw_stores, false)) return;
    for (OpenPage& page : open_pages) {
        if (page.first_store < 0) continue;
        record_stores_of(page);
        page.first_store = -1;
        mprotect(page.start, page_bytes(), PROT_READ);
    }
}

void close_ub_pages() {
    record_raw_stores();
    if (std::exchange(has_ub_pages, false)) close_pages(is_in_ub);
}

void begin_memory() {
    ub_copies.clear();
    has_noted_raw_read = false;
}

void end_memory() {
    close_pages([](const uint8_t*) { return true; });
    for (size_t number = 0; number < allocations().size(); ++number) {
        Allocation& own = allocations()[number];
        if (own.is_scratch) free_allocation(number);
        own.is_stale = own.has_open_pages = false;
    }
}

}  // namespace npu_model
