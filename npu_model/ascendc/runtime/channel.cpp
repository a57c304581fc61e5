// Messages to the Python process, and the ways in which a run ends early.
#include <execinfo.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/time.h>
#include <unistd.h>

#include <cerrno>
#include <cstdarg>
#include <unordered_map>

#include "internal.h"

namespace npu_model {

bool in_handler = false;

namespace {

constexpr int kMostFrames = 48;
constexpr size_t kMostWaitingBytes = 1 << 20;

// Never destroyed, as the program's own destructors may still send.
std::string& outbox() {
    static auto* waiting = new std::string;
    return *waiting;
}

template <class Transfer, class Bytes>
void transfer_all(Transfer transfer, int descriptor, Bytes* bytes, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t count = transfer(descriptor, bytes + done, size - done);
        if (count <= 0 && !(count < 0 && errno == EINTR)) _exit(1);  // Python has gone.
        if (count > 0) done += count;
    }
}

void flush_outbox() {
    transfer_all(write, settings().requests, outbox().data(), outbox().size());
    outbox().clear();
}

std::string formatted(const char* format, va_list arguments) {
    char text[1024];
    vsnprintf(text, sizeof text, format, arguments);
    return text;
}

#define NPU_MODEL_FORMAT(text, format)               \
    va_list arguments;                               \
    va_start(arguments, format);                     \
    std::string text = formatted(format, arguments); \
    va_end(arguments)

int callers(int64_t* addresses) {
    if (in_handler || !is_launching()) {
        void* frames[kMostFrames];
        int count = backtrace(frames, kMostFrames);
        for (int n = 0; n < count; ++n) addresses[n] = reinterpret_cast<int64_t>(frames[n]);
        return count;
    }
    // Many times faster. A frame starts with its caller's frame and its return address.
    auto [low, high] = stack_bounds();
    int count = 0;
    auto* frame = static_cast<const char*>(__builtin_frame_address(0));
    while (count < kMostFrames && frame >= low && frame + 2 * sizeof(void*) <= high) {
        addresses[count++] = reinterpret_cast<const int64_t*>(frame)[1];
        low = frame + 1;
        frame = *reinterpret_cast<const char* const*>(frame);
    }
    return count;
}

void on_timeout(int) {
    in_handler = true;
    fail(
        "the %s is still running after %ld s of processor time, so it may be in an endless loop; "
        "raise the time limit if it is not",
        is_launching() ? "kernel" : "host code", settings().seconds);
}

[[gnu::constructor(101)]] void start_channel() {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    setvbuf(stdout, nullptr, _IOLBF, 0);
    int64_t unused[kMostFrames];
    callers(unused);  // The first use loads a library, which a handler must not do.
    signal(SIGPROF, on_timeout);
    restart_clock();
    atexit(flush_outbox);
}

}  // namespace

const Settings& settings() {
    static const Settings* given = [] {
        auto* read = new Settings;
        const char* text = getenv("NPU_MODEL_CHANNEL");
        int length = 0;
        if (!text ||
            sscanf(text, "%d %d %d %ld %ld %d %n", &read->requests, &read->replies, &read->memory,
                   &read->seconds, &read->most_calls, &read->malloc_fill, &length) != 6) {
            fputs("this program runs only under npu-model\n", stderr);
            _exit(2);
        }
        read->chip_name = text + length;
        for (int each : {read->requests, read->replies, read->memory}) {
            fcntl(each, F_SETFD, FD_CLOEXEC);
        }
        return read;
    }();
    return *given;
}

void restart_clock() {
    itimerval limit = {{0, 0}, {settings().seconds, 0}};
    setitimer(ITIMER_PROF, &limit, nullptr);
}

void send(Message kind, const std::vector<int64_t>& numbers, std::string_view text) {
    int64_t head[] = {int64_t(kind), int64_t(numbers.size()), int64_t(text.size())};
    outbox().append(reinterpret_cast<const char*>(head), sizeof head);
    outbox().append(reinterpret_cast<const char*>(numbers.data()), 8 * numbers.size());
    outbox().append(text);
    if (outbox().size() > kMostWaitingBytes) flush_outbox();
}

std::vector<int64_t> reply() {
    flush_outbox();
    int64_t count;
    transfer_all(read, settings().replies, reinterpret_cast<char*>(&count), sizeof count);
    std::vector<int64_t> numbers(count);
    transfer_all(read, settings().replies, reinterpret_cast<char*>(numbers.data()), 8 * count);
    return numbers;
}

int site() {
    static auto& known = *new std::unordered_map<std::string_view, int>;
    int64_t addresses[kMostFrames];
    int count = callers(addresses);
    std::string_view key(reinterpret_cast<const char*>(addresses), 8 * count);
    if (auto found = known.find(key); found != known.end()) return found->second;
    send(Message::kSite, {addresses, addresses + count});
    return known.emplace(*new std::string(key), known.size()).first->second;
}

void stop(Message kind, std::string_view text) {
    send(kind, {site()}, text);
    fflush(stdout);
    flush_outbox();
    _exit(1);
}

void refuse(const char* format, ...) {
    NPU_MODEL_FORMAT(text, format);
    stop(Message::kRefusal, text);
}

void fail(const char* format, ...) {
    NPU_MODEL_FORMAT(text, format);
    stop(Message::kFailure, text);
}

void report(Severity severity, const char* kind, const char* fix, const char* format, ...) {
    NPU_MODEL_FORMAT(text, format);
    if (!is_launching()) return;
    send(Message::kFinding, {site(), severity == Severity::kError},
         std::string(kind) + '\0' + fix + '\0' + text);
}

void report_cut(int64_t given, int64_t kept, int bits) {
    report(Severity::kError, "truncated", "split the call, or use a form of it with wider fields",
           "the value %ld does not fit a parameter of %d bits, and C++ cuts it to %ld", given, bits,
           kept);
}

void approximate(const char* call) {
    if (!is_launching()) return;
    struct Last {
        const char* call;
    };
    if (std::exchange(per_core<Last>().call, call) != call) send(Message::kApproximate, {}, call);
}

double chip_constant(const char* name) {
    static auto& known = *new std::unordered_map<std::string, double>;
    auto [entry, is_new] = known.try_emplace(name);
    if (is_new) {
        send(Message::kConstant, {}, name);
        entry->second = __builtin_bit_cast(double, reply()[0]);
    }
    return entry->second;
}

const Chip& chip() {
    static const Chip modelled = [] {
        Chip made = {Family(int(chip_constant("family"))),
                     int(chip_constant("cube_cores")),
                     int(chip_constant("vector_cores")),
                     {}};
        int memory = static_cast<int>(Hardware::UB);
        for (std::string name : {"ub", "l1", "l0a", "l0b", "l0c", "bt", "fb"}) {
            made.capacities[memory++] = chip_constant((name + "_bytes").c_str());
        }
        return made;
    }();
    return modelled;
}

}  // namespace npu_model
