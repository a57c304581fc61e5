// TPipe and what it hands out: queues, plain buffers, pools and event ids.
#pragma once

#include "npu_model/core/sync.h"

namespace npu_model {

struct Slot;

// A queue or a plain buffer, apart from its template arguments.
class Queue {
public:
    Queue(TPosition source, TPosition target, int depth, bool is_transformed)
        : source_(source), target_(target), depth_(depth), is_transformed_(is_transformed) {}

    TPosition position() const;
    // Gives it `count` slots from `address` on. Returns the address after them.
    int64_t initialise(int count, int64_t size_bytes, int64_t address);

    bool VacantInQue() const { return queued_ < depth_; }
    bool HasTensorInQue() const { return queued_ > 0; }
    int32_t GetTensorCountInQue() const { return queued_; }
    bool HasIdleBuffer() const;
    void FreeAllEvent();
    // For a pool of the author's, which places each slot itself.
    void InitStartBufHandle(AscendC::TBufHandle, uint8_t count, uint32_t) { make_slots(count); }
    void InitBufHandle(const void*, uint32_t slot, AscendC::TBufHandle, uint32_t address,
                       uint32_t size_bytes);

protected:
    void allocate(LocalBase& tensor);
    void push(const LocalBase& tensor, TPosition source, TPosition target);
    void pop(LocalBase& tensor);
    void release(const LocalBase& tensor);
    void view(LocalBase& tensor, int64_t offset_bytes, int64_t size_bytes) const;

private:
    static constexpr int kMostSlots = 64;

    void make_slots(int count);

    TPosition source_, target_;
    int depth_;
    bool is_transformed_;
    Slot* slots_ = nullptr;
    Slot* waiting_[kMostSlots];
    int count_ = 0, next_ = 0, queued_ = 0;
};

// Where the TQue of a position takes its data from, and where it gives it.
constexpr TPosition source_of(TPosition position) {
    switch (position) {
        case TPosition::VECIN:
        case TPosition::A1:
        case TPosition::B1:
        case TPosition::C1:
        case TPosition::TSCM:
            return TPosition::GM;
        case TPosition::A2:
        case TPosition::B2:
        case TPosition::C2:
        case TPosition::C2PIPE2GM:
            return TPosition::A1;
        default:
            return position;
    }
}
constexpr TPosition target_of(TPosition position) {
    if (position == TPosition::VECOUT || position == TPosition::CO2) return TPosition::GM;
    return position == TPosition::CO1 ? TPosition::CO2 : position;
}

// Some memory from which buffers are taken in turn.
class Pool {
public:
    explicit Pool(TPosition position) : position_(position) {}

    bool InitBuffer(Queue& queue, Field<uint8_t> count, uint32_t size_bytes);
    bool InitBuffer(Queue& buffer, uint32_t size_bytes) {
        return InitBuffer(buffer, 1, size_bytes);
    }
    bool InitBufPool(Pool& pool, uint32_t size_bytes);
    bool InitBufPool(Pool& pool, uint32_t size_bytes, Pool& shared);
    void Reset();
    uint32_t GetCurAddr() const { return next_; }
    void SetCurAddr(uint32_t address) { next_ = address; }

private:
    friend class Pipe;

    TPosition position_;
    int64_t start_ = 0, next_ = 0, stop_ = 0;
};

// Its state belongs to the running core, as a core has one TPipe at a time.
class Pipe {
public:
    bool InitBuffer(Queue& queue, Field<uint8_t> count, uint32_t size_bytes);
    bool InitBuffer(Queue& buffer, uint32_t size_bytes) {
        return InitBuffer(buffer, 1, size_bytes);
    }
    bool InitBufPool(Pool& pool, uint32_t size_bytes);
    bool InitBufPool(Pool& pool, uint32_t size_bytes, Pool& shared);
    void Init();
    void Reset();
    void Destroy() { Reset(); }
    void DestroyWithoutPipeAll();

    template <class Own, class = decltype(Own::npu_model_pool)>
    bool InitBufPool(Own& pool, uint32_t size_bytes) {
        return InitBufPool(pool.npu_model_pool, size_bytes);
    }

    AscendC::TEventID FetchEventID(AscendC::HardEvent event);
    template <AscendC::HardEvent kEvent>
    AscendC::TEventID FetchEventID() {
        return FetchEventID(kEvent);
    }
    template <AscendC::HardEvent kEvent>
    AscendC::TEventID AllocEventID() {
        return hold_event(kEvent, FetchEventID(kEvent), true);
    }
    template <AscendC::HardEvent kEvent>
    void ReleaseEventID(AscendC::TEventID id) {
        hold_event(kEvent, id, false);
    }

    template <class... Arguments>
    void InitSpmBuffer(const Arguments&...) {
        refuse("TPipe::InitSpmBuffer");
    }
    template <class... Arguments>
    void WriteSpmBuffer(const Arguments&...) {
        refuse("TPipe::WriteSpmBuffer");
    }
    template <class... Arguments>
    void ReadSpmBuffer(const Arguments&...) {
        refuse("TPipe::ReadSpmBuffer");
    }

private:
    AscendC::TEventID hold_event(AscendC::HardEvent event, AscendC::TEventID id, bool held);
};

LocalRegion rest_of_memory(TPosition position);
// For LocalMemAllocator: a buffer at `next`, which moves on.
LocalRegion take(Hardware memory, TPosition position, uint32_t& next, int64_t size_bytes);

}  // namespace npu_model

namespace AscendC {

struct TQueConfig {
    bool nd2nz = false, nz2nd = false, scmBlockGroup = false;
    uint32_t bufferLen = 0, bufferNumber = 0, consumerSize = 0;
    TPosition consumer[8] = {};
    bool enableStaticEvtId = false, enableLoopQueue = false;
};

template <TPosition kSource, TPosition kTarget, int32_t kDepth, auto kMask = 0>
class TQueBind : public npu_model::Queue {
public:
    TQueBind() : Queue(kSource, kTarget, kDepth, is_transformed(kMask)) {}

    template <class T>
    LocalTensor<T> AllocTensor() {
        LocalTensor<T> tensor;
        allocate(tensor);
        return tensor;
    }
    template <class T>
    void AllocTensor(LocalTensor<T>& tensor) {
        allocate(tensor);
    }
    template <class T>
    bool EnQue(const LocalTensor<T>& tensor) {
        push(tensor, kSource, kTarget);
        return true;
    }
    template <TPosition kFrom, TPosition kTo, class T>
    bool EnQue(const LocalTensor<T>& tensor) {
        push(tensor, kFrom, kTo);
        return true;
    }
    template <class T = uint8_t>
    LocalTensor<T> DeQue() {
        LocalTensor<T> tensor;
        pop(tensor);
        return tensor;
    }
    template <class T>
    void DeQue(LocalTensor<T>& tensor) {
        pop(tensor);
    }
    template <TPosition, TPosition, class T>
    LocalTensor<T> DeQue() {
        return DeQue<T>();
    }
    template <class T>
    void FreeTensor(const LocalTensor<T>& tensor) {
        release(tensor);
    }

private:
    static bool is_transformed(int mask) { return mask & 1; }
    static bool is_transformed(const TQueConfig* config) { return config->nd2nz; }
};

template <TPosition kPosition, int32_t kDepth, auto kMask = 0>
class TQue : public TQueBind<npu_model::source_of(kPosition), npu_model::target_of(kPosition),
                             kDepth, kMask> {};

template <TPosition kSource, int32_t kDepth = 1, auto kMask = 0>
using TSCM = TQueBind<kSource, TPosition::TSCM, kDepth, kMask>;

template <TPosition kPosition = TPosition::LCM>
class TBuf : public TQueBind<kPosition, kPosition, 0> {
public:
    template <class T>
    LocalTensor<T> Get() const {
        LocalTensor<T> tensor;
        this->view(tensor, 0, -1);
        return tensor;
    }
    template <class T>
    LocalTensor<T> Get(uint32_t count) const {
        return GetWithOffset<T>(count, 0);
    }
    template <class T>
    LocalTensor<T> GetWithOffset(uint32_t count, uint32_t offset_bytes) const {
        LocalTensor<T> tensor;
        this->view(tensor, offset_bytes, count * npu_model::kElementBits<T> / 8);
        return tensor;
    }
    // A plain buffer takes these calls too, and they order nothing.
    template <class T>
    LocalTensor<T> AllocTensor() const {
        return Get<T>();
    }
    template <class T>
    LocalTensor<T> DeQue() const {
        return Get<T>();
    }
    template <class T>
    void EnQue(const LocalTensor<T>&) const {}
    template <class T>
    void FreeTensor(const LocalTensor<T>&) const {}
};

template <TPosition kPosition, uint32_t = 4>
class TBufPool : public npu_model::Pool {
public:
    TBufPool() : Pool(kPosition) {}
};

class TPipe : public npu_model::Pipe {
public:
    TPipe();
    ~TPipe();
};

template <Hardware kMemory = Hardware::UB>
class LocalMemAllocator {
public:
    uint32_t GetCurAddr() const { return next_; }

    template <TPosition kPosition, class T>
    LocalTensor<T> Alloc(uint32_t count) {
        int64_t size_bytes = count * npu_model::kElementBits<T> / 8;
        return LocalTensor<T>(npu_model::take(kMemory, kPosition, next_, size_bytes));
    }
    template <TPosition kPosition, class T, uint32_t kCount>
    LocalTensor<T> Alloc() {
        return Alloc<kPosition, T>(kCount);
    }
    template <class T>
    LocalTensor<T> Alloc(uint32_t count) {
        return Alloc<TPosition::MAX, T>(count);
    }
    template <class T, uint32_t kCount>
    LocalTensor<T> Alloc() {
        return Alloc<TPosition::MAX, T>(kCount);
    }

private:
    uint32_t next_ = 0;
};

template <class T, TPosition kPosition>
bool PopStackBuffer(LocalTensor<T>& tensor) {
    tensor = LocalTensor<T>(npu_model::rest_of_memory(kPosition));
    return true;
}

}  // namespace AscendC

// The members of a pool that the author writes.
#define EXTERN_IMPL_BUFPOOL(Name, position, most_buffers)                      \
public:                                                                        \
    void Init() {}                                                             \
    void Reset() { npu_model_pool.Reset(), npu_model_buffers = 0; }            \
    ::AscendC::TBufHandle GetBufHandle(uint8_t) { return &npu_model_buffers; } \
    uint32_t GetCurAddr() const { return npu_model_pool.GetCurAddr(); }        \
    void SetCurAddr(uint32_t address) { npu_model_pool.SetCurAddr(address); }  \
    uint8_t GetCurBufSize() const { return npu_model_buffers; }                \
    void SetCurBufSize(uint8_t count) { npu_model_buffers = count; }           \
    ::npu_model::Pool npu_model_pool{position};                                \
    uint8_t npu_model_buffers = 0;

// Kernels call it with and without the namespace.
AscendC::TPipe* GetTPipePtr();
namespace AscendC {
using ::GetTPipePtr;
}
