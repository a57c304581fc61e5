// TPipe's memory and event ids, and the slots of queues with the flags that guard them.
#include <algorithm>

#include "internal.h"

namespace npu_model {

struct Pipes {
    pipe_t source, target;
};

struct Slot {
    enum State { kFree, kHeld, kQueued };

    LocalRegion region;
    Slot* next_of_core = nullptr;
    State state = kFree;
    bool is_releasing = false;  // whether FreeTensor has set a flag that nothing has waited for
    Pipes filled = {}, released = {};
    AscendC::TTagType tag = 0;
};

namespace {

struct PipeState {
    int64_t next[static_cast<int>(Hardware::MAX)];
    int64_t reached[static_cast<int>(Hardware::MAX)];  // by allocators too
    uint8_t held_events[256];
    Slot* slots;
    AscendC::TPipe* pipe;
};

PipeState& state() { return per_core<PipeState>(); }
int64_t& next_in(TPosition position) { return state().next[static_cast<int>(memory_of(position))]; }
int64_t in_blocks(int64_t size_bytes) { return (size_bytes + 31) / 32 * 32; }

// The pipe that fills a slot, and the one that empties it.
Pipes pipes_between(TPosition source, TPosition target, bool is_transformed) {
    Hardware from = memory_of(source), to = memory_of(target);
    bool is_310p = chip().family == Family::k310P;
    if (from == Hardware::L0C) return {PIPE_M, is_310p ? PIPE_V : PIPE_FIX};
    if (from == Hardware::GM) {
        if (to == Hardware::UB) return {PIPE_MTE2, PIPE_V};
        if (to != Hardware::L1) return {PIPE_MTE2, PIPE_M};
        // The 310P rearranges ND to NZ in UB.
        return {is_310p && is_transformed ? PIPE_MTE3 : PIPE_MTE2, PIPE_MTE1};
    }
    if (from == Hardware::L1) {
        if (to == Hardware::FIXBUF) return {PIPE_MTE1, PIPE_FIX};
        return {PIPE_MTE1, to == Hardware::UB ? PIPE_V : PIPE_M};
    }
    if (to == Hardware::GM) return {PIPE_V, PIPE_MTE3};
    if (to == Hardware::L1) return {PIPE_MTE3, PIPE_MTE1};
    return to == Hardware::UB ? Pipes{PIPE_MTE2, PIPE_MTE3} : Pipes{PIPE_V, PIPE_M};
}

// `call` is the queue's call, or empty for a wait that the author did not write.
void record_step(const char* call, const Slot& slot, bool sets, const Pipes* pipes, bool is_full) {
    if (!(memory_of(slot.region.position) == Hardware::UB ? core().has_vector : core().has_cube)) {
        return;
    }
    Record record("queue_step");
    record.text("call", call).flag("sets", sets).flag("is_full", is_full);
    if (pipes && has_pipe(pipes->source) && has_pipe(pipes->target)) {
        record.number("slot", slot.region.buffer)
            .text("source", name_of(pipes->source))
            .text("target", name_of(pipes->target));
    }
    record.emit();
}

void settle(Slot& slot) {
    if (std::exchange(slot.is_releasing, false))
        record_step("", slot, false, &slot.released, false);
}

Slot& slot_of(const LocalBase& tensor, const char* call) {
    if (!tensor.slot) fail("%s takes a tensor that came from AllocTensor or DeQue", call);
    return *static_cast<Slot*>(tensor.slot);
}

void give(LocalBase& tensor, Slot& slot) {
    slot.state = Slot::kHeld;
    tensor.region = slot.region;
    tensor.slot = &slot;
}

}  // namespace

void settle_slots() {
    for (Slot* slot = state().slots; slot; slot = slot->next_of_core) settle(*slot);
}

int64_t first_free(Hardware memory) {
    return std::max(state().next[static_cast<int>(memory)],
                    state().reached[static_cast<int>(memory)]);
}

LocalRegion allocate(TPosition position, int64_t size_bytes, const char* name, int slot) {
    int64_t address = std::exchange(next_in(position), next_in(position) + in_blocks(size_bytes));
    return new_buffer(position, address, in_blocks(size_bytes), name, slot);
}

LocalRegion rest_of_memory(TPosition position) {
    Hardware memory = memory_of(position);
    int64_t start = first_free(memory);
    return new_buffer(position, start, std::max<int64_t>(chip().capacity(memory) - start, 0),
                      "the stack buffer");
}

LocalRegion placed_by_author(TPosition position, int64_t address, int64_t size_bytes) {
    int64_t& reached = state().reached[static_cast<int>(memory_of(position))];
    reached = std::max(reached, in_blocks(address + size_bytes));
    return new_buffer(position, address, in_blocks(size_bytes));
}

LocalRegion take(Hardware memory, TPosition position, uint32_t& next, int64_t size_bytes) {
    constexpr TPosition kUsual[] = {TPosition::GM, TPosition::VECCALC,  TPosition::A1,
                                    TPosition::A2, TPosition::B2,       TPosition::CO1,
                                    TPosition::C2, TPosition::C2PIPE2GM};
    if (position == TPosition::MAX) position = kUsual[static_cast<int>(memory)];
    if (memory_of(position) != memory) fail("this position lies outside its allocator's memory");
    return placed_by_author(position, std::exchange(next, next + in_blocks(size_bytes)),
                            size_bytes);
}

void LocalBase::SetUserTag(AscendC::TTagType tag) { slot_of(*this, "SetUserTag").tag = tag; }
AscendC::TTagType LocalBase::GetUserTag() const { return slot_of(*this, "GetUserTag").tag; }

TPosition Queue::position() const {
    bool lies_at_source = memory_of(target_) == Hardware::GM || source_ == TPosition::CO1;
    return lies_at_source ? source_ : target_;
}

void Queue::make_slots(int count) {
    if (count > kMostSlots) fail("a queue has at most %d buffers; got %d", kMostSlots, count);
    // Tensors may outlive their queue, so slots are never deleted.
    slots_ = new Slot[count];
    count_ = count;
    next_ = queued_ = 0;
    for (int n = 0; n < count; ++n)
        slots_[n].next_of_core = std::exchange(state().slots, &slots_[n]);
}

void Queue::InitBufHandle(const void*, uint32_t slot, AscendC::TBufHandle, uint32_t address,
                          uint32_t size_bytes) {
    if (slot >= uint32_t(count_)) fail("the queue has %d buffers, and so none at %u", count_, slot);
    slots_[slot].region =
        new_buffer(position(), address, size_bytes, nullptr, count_ > 1 ? slot : -1);
}

int64_t Queue::initialise(int count, int64_t size_bytes, int64_t address) {
    make_slots(count);
    for (int n = 0; n < count; ++n, address += in_blocks(size_bytes)) {
        InitBufHandle(nullptr, n, nullptr, address, in_blocks(size_bytes));
    }
    return address;
}

bool Queue::HasIdleBuffer() const {
    return std::any_of(slots_, slots_ + count_,
                       [](const Slot& s) { return s.state == Slot::kFree; });
}

void Queue::FreeAllEvent() { std::for_each(slots_, slots_ + count_, settle); }

void Queue::allocate(LocalBase& tensor) {
    if (!count_) fail("AllocTensor on a queue that InitBuffer has given no memory");
    if (!HasIdleBuffer()) {
        fail(
            "AllocTensor finds none of the queue's %d buffers free, and would wait for ever; call "
            "FreeTensor first, or give InitBuffer more buffers",
            count_);
    }
    while (slots_[next_ % count_].state != Slot::kFree) ++next_;
    Slot& slot = slots_[next_ % count_];
    next_ = (next_ + 1) % count_;
    bool waits = std::exchange(slot.is_releasing, false);
    record_step("alloc_tensor", slot, false, waits ? &slot.released : nullptr, false);
    give(tensor, slot);
}

void Queue::push(const LocalBase& tensor, TPosition source, TPosition target) {
    Slot& slot = slot_of(tensor, "EnQue");
    if (queued_ == kMostSlots) fail("EnQue is called again and again with no DeQue");
    if (depth_ && queued_ >= depth_) {
        report(Severity::kError, "queue-overflow",
               "raise the depth in the queue's type, or call DeQue first",
               "EnQue on a queue that already holds as many tensors as its depth, %d", depth_);
    }
    slot.state = Slot::kQueued;
    slot.filled = pipes_between(source, target, is_transformed_);
    waiting_[queued_++] = &slot;
    record_step("en_que", slot, true, &slot.filled, true);
}

void Queue::pop(LocalBase& tensor) {
    if (!queued_) fail("DeQue on an empty queue; call EnQue first");
    Slot& slot = *waiting_[0];
    std::copy(waiting_ + 1, waiting_ + queued_, waiting_);
    --queued_;
    record_step("de_que", slot, false, &slot.filled, true);
    give(tensor, slot);
}

void Queue::release(const LocalBase& tensor) {
    Slot& slot = slot_of(tensor, "FreeTensor");
    if (std::exchange(slot.state, Slot::kFree) == Slot::kFree) {
        report(Severity::kWarning, "freed-twice", "remove this FreeTensor",
               "FreeTensor on a buffer that is already free");
        settle(slot);
    }
    Pipes forwards = pipes_between(source_, target_, is_transformed_);
    slot.released = {forwards.target, forwards.source};
    slot.is_releasing = true;
    record_step("free_tensor", slot, true, &slot.released, false);
}

void Queue::view(LocalBase& tensor, int64_t offset_bytes, int64_t size_bytes) const {
    // Kernels take tensors from buffers that they then leave unused, so only a use fails.
    if (!count_) return;
    tensor.slot = slots_;
    tensor.region = slots_->region;
    tensor.region.address += offset_bytes;
    if (size_bytes >= 0) tensor.region.size_bytes = size_bytes;
}

bool Pool::InitBuffer(Queue& queue, Field<uint8_t> count, uint32_t size_bytes) {
    next_ = queue.initialise(count, size_bytes, next_);
    if (next_ > stop_) {
        report(Severity::kError, "over-capacity", "give InitBufPool more, or use smaller buffers",
               "the pool's buffers take %ld bytes, and it has %ld", next_ - start_, stop_ - start_);
    }
    return true;
}

bool Pool::InitBufPool(Pool& pool, uint32_t size_bytes) {
    pool.start_ = pool.next_ = next_;
    pool.stop_ = next_ += in_blocks(size_bytes);
    return true;
}

bool Pool::InitBufPool(Pool& pool, uint32_t size_bytes, Pool& shared) {
    pool.start_ = pool.next_ = shared.start_;
    pool.stop_ = shared.start_ + in_blocks(size_bytes);
    return true;
}

void Pool::Reset() {
    for (Slot* slot = state().slots; slot; slot = slot->next_of_core) {
        bool is_inside = memory_of(slot->region.position) == memory_of(position_) &&
                         slot->region.address >= start_ && slot->region.address < stop_;
        if (is_inside) settle(*slot);
    }
    next_ = start_;
}

bool Pipe::InitBuffer(Queue& queue, Field<uint8_t> count, uint32_t size_bytes) {
    int64_t& next = next_in(queue.position());
    // The vector cores of a cube each have their own part of its L1.
    bool shares = core().send_to_cube && memory_of(queue.position()) == Hardware::L1;
    int64_t share = shares * count * in_blocks(size_bytes), before = core().sub_block_index;
    next = queue.initialise(count, size_bytes, next + before * share);
    next += (core().sub_block_count - 1 - before) * share;
    return true;
}

bool Pipe::InitBufPool(Pool& pool, uint32_t size_bytes) {
    pool.start_ = pool.next_ = next_in(pool.position_);
    pool.stop_ = next_in(pool.position_) += in_blocks(size_bytes);
    return true;
}

bool Pipe::InitBufPool(Pool& pool, uint32_t size_bytes, Pool& shared) {
    return shared.InitBufPool(pool, size_bytes, shared);
}

void Pipe::Init() { state().pipe = static_cast<AscendC::TPipe*>(this); }

void Pipe::DestroyWithoutPipeAll() {
    settle_slots();
    AscendC::TPipe* pipe = state().pipe;
    state() = {};
    state().pipe = pipe;
}

void Pipe::Reset() {
    DestroyWithoutPipeAll();
    Record("drain").emit();
}

AscendC::TEventID Pipe::FetchEventID(AscendC::HardEvent event) {
    int id = __builtin_ctz(~unsigned(state().held_events[static_cast<int>(event)]));
    if (id == 8) fail("all 8 event ids of this pair of pipes are held; call ReleaseEventID");
    return id;
}

AscendC::TEventID Pipe::hold_event(AscendC::HardEvent event, AscendC::TEventID id, bool held) {
    uint8_t& bits = state().held_events[static_cast<int>(event)];
    bits = (bits & ~(1 << (id & 7))) | held << (id & 7);
    return id;
}

}  // namespace npu_model

AscendC::TPipe::TPipe() {
    if (!npu_model::is_launching()) npu_model::refuse("a TPipe outside a kernel");
    DestroyWithoutPipeAll();
    Init();
}

AscendC::TPipe::~TPipe() {
    if (npu_model::state().pipe != this) return;
    Reset();
    npu_model::state().pipe = nullptr;
}

AscendC::TPipe* GetTPipePtr() {
    // A TPipe has no state of its own, so a kernel without one can be given this.
    alignas(AscendC::TPipe) static char stand_in[sizeof(AscendC::TPipe)];
    AscendC::TPipe* own = npu_model::state().pipe;
    return own ? own : reinterpret_cast<AscendC::TPipe*>(stand_in);
}
