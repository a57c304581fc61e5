// The Matmul object.
#pragma once

#include "kernel_operator.h"
#include "npu_model/library/matmul_engine.h"

namespace AscendC {

template <auto kCopyOut = nullptr, auto kCopyA = nullptr, auto kCopyB = nullptr>
struct MatmulCallBackFunc {
    static constexpr bool kCopiesOut = !std::is_null_pointer_v<decltype(kCopyOut)>;
    static constexpr npu_model::library::CopyIn kCopyInA = kCopyA, kCopyInB = kCopyB;
};

struct DataCopyOutParams {
    uint16_t cBurstNum, burstLen, srcStride;
    uint32_t dstStride;
    uint16_t oriNSize;
    bool enUnitFlag;
    uint64_t quantScalar, cbufWorkspaceAddr;
};

namespace Impl {

constexpr int32_t QUEUE_DEPTH = 1, L1_SIZE = 512 * 1024;

namespace Detail {

// `Self` tells a built-in policy from the author's own, which derives from one.
#define NPU_MODEL_POLICY(name, tiles, unmodelled)                        \
    template <const auto& kConfig, class... Types>                       \
    struct name {                                                        \
        using Self = name;                                               \
        static constexpr auto kTiles = npu_model::library::Tiles::tiles; \
        static constexpr const char* kUnmodelled = unmodelled;           \
    };
NPU_MODEL_POLICY(MatmulPolicy, kAll, nullptr)
NPU_MODEL_POLICY(NBuffer33MatmulPolicy, kAll, nullptr)
NPU_MODEL_POLICY(TrianUpperMatmulPolicy, kUpper, nullptr)
NPU_MODEL_POLICY(TrianLowerMatmulPolicy, kLower, nullptr)
NPU_MODEL_POLICY(MatmulWithScalePolicy, kAll, "MatmulWithScalePolicy")
NPU_MODEL_POLICY(SplitMMatmulPolicy, kAll, "SplitMMatmulPolicy")
NPU_MODEL_POLICY(SplitNMatmulPolicy, kAll, "SplitNMatmulPolicy")
#undef NPU_MODEL_POLICY

}  // namespace Detail
}  // namespace Impl

// Whether it computes on the running core or sends messages is settled by REGIST_MATMUL_OBJ, so
// one class stands for the vendor's Matmul, MatmulImpl and MatmulClient.
template <class A, class B, class C, class Bias = C, const auto& kConfig = CFG_NORM,
          class Callbacks = MatmulCallBackFunc<>,
          template <const auto&, class...> class Policy = Impl::Detail::MatmulPolicy>
class Matmul : public npu_model::library::MatmulEngine {
    using Out = typename C::T;

public:
    Matmul() : MatmulEngine(setup()) {}

#define NPU_MODEL_SETTERS(Tensor)                                                                  \
    void SetTensorA(const Tensor<typename A::T>& a, bool transposed = false) {                     \
        set_factor(true, a, transposed);                                                           \
    }                                                                                              \
    void SetTensorB(const Tensor<typename B::T>& b, bool transposed = false) {                     \
        set_factor(false, b, transposed);                                                          \
    }                                                                                              \
    void SetBias(const Tensor<typename Bias::T>& bias) { set_bias(bias); }                         \
    void SetQuantVector(const Tensor<uint64_t>& scales) { set_scales(scales); }                    \
    template <bool sync = true>                                                                    \
    void GetTensorC(const Tensor<Out>& c, uint8_t atomic = 0, bool sequential = false) {           \
        get_tile(c, sync, atomic, sequential);                                                     \
    }                                                                                              \
    template <bool sync = true>                                                                    \
    void IterateAll(const Tensor<Out>& c, uint8_t atomic = 0, bool sequential = false,             \
                    bool = false, bool fakeMsg = false) {                                          \
        iterate_all(c, sync, atomic, sequential, fakeMsg);                                         \
    }                                                                                              \
    template <bool sync = true, bool waitIterateBatch = false>                                     \
    void IterateBatch(const Tensor<Out>& c, uint32_t a, uint32_t b, bool sequential,               \
                      uint32_t stride_a = 0, uint32_t stride_b = 0, uint32_t stride_c = 0,         \
                      bool accumulates = false, uint8_t atomic = 0) {                              \
        if (stride_c) npu_model::refuse("IterateBatch with a matrixStrideC");                      \
        iterate_batch(                                                                             \
            c, sync, either_form({a, b, stride_a, stride_b, sequential, atomic, accumulates}), 1); \
    }
    NPU_MODEL_SETTERS(GlobalTensor)
    NPU_MODEL_SETTERS(LocalTensor)
#undef NPU_MODEL_SETTERS

    template <bool sync = true>
    bool Iterate(bool accumulates = false) {
        return iterate(sync, accumulates);
    }
    template <bool sync = true, class T>
    bool Iterate(bool accumulates, const LocalTensor<T>& sums) {
        return iterate(sync, accumulates, sums);
    }
    template <bool sync = true>
    void GetTensorC(const GlobalTensor<Out>& gm, const LocalTensor<Out>& ub, uint8_t atomic = 0,
                    bool sequential = false) {
        get_tile(gm, sync, atomic, sequential);
        get_tile(ub, sync, 0, sequential);
    }
    template <bool sync = true>
    GlobalTensor<Out> GetTensorC(uint8_t = 0, bool = false) {
        return in_gm(next_in_workspace());
    }
    void AsyncGetTensorC(const LocalTensor<Out>& c) { get_tile(c, false, 0, true); }

    template <bool sync = true, bool waitIterateBatch = false>
    void IterateNBatch(uint32_t loops, uint32_t a, uint32_t b, bool sequential,
                       uint32_t stride_a = 0, uint32_t stride_b = 0, uint32_t stride_c = 0) {
        if (stride_c) npu_model::refuse("IterateNBatch with a matrixStrideC");
        iterate_batch(workspace_, sync, {a, b, stride_a, stride_b, sequential}, loops);
    }
#define NPU_MODEL_BATCH_GETTERS(name)                                            \
    template <bool sync = true>                                                  \
    GlobalTensor<Out> name(uint32_t a, uint32_t b, bool = false) {               \
        return in_gm(next_batch({}, a > b ? a : b));                             \
    }                                                                            \
    template <bool sync = true>                                                  \
    void name(const LocalTensor<Out>& c, uint32_t a, uint32_t b, bool = false) { \
        next_batch(c, a > b ? a : b);                                            \
    }
    NPU_MODEL_BATCH_GETTERS(GetBatchTensorC)
    NPU_MODEL_BATCH_GETTERS(GetBatchC)
#undef NPU_MODEL_BATCH_GETTERS

    template <class T>
    void SetWorkspace(const GlobalTensor<T>& workspace) {
        workspace_ = workspace.template ReinterpretCast<Out>();
    }
    template <class T>
    void SetWorkspace(const T* address, int64_t) {
        workspace_ = {npu_model::element_type<Out>(), {}, address, true};
    }

    void SetTensorA(typename A::T) { npu_model::refuse("SetTensorA with a scalar"); }
    void SetTensorB(typename B::T) { npu_model::refuse("SetTensorB with a scalar"); }
#define NPU_MODEL_REFUSED(name)               \
    template <class... Arguments>             \
    void name(const Arguments&...) {          \
        npu_model::refuse("Matmul's " #name); \
    }
    NPU_MODEL_REFUSED(SetAntiQuantScalar)
    NPU_MODEL_REFUSED(SetAntiQuantVector)
    NPU_MODEL_REFUSED(SetNBatchOutNum)
    NPU_MODEL_REFUSED(SetSparseIndex)
    NPU_MODEL_REFUSED(SetTensorScaleA)
    NPU_MODEL_REFUSED(SetTensorScaleB)
#undef NPU_MODEL_REFUSED

private:
    template <class M>
    static npu_model::library::MatrixType type_of(npu_model::library::CopyIn copy_in = nullptr) {
        auto type = npu_model::element_type<typename M::T>();
        return {M::pos, M::format, type, M::isTrans, M::layout, M::ibShare, copy_in};
    }

    static npu_model::library::MatmulSetup setup() {
        using Chosen = Policy<kConfig, Matmul, A, B, C, Bias>;
        MatmulApiStaticTiling fixed;
        if constexpr (std::is_same_v<std::decay_t<decltype(kConfig)>, MatmulConfig>) {
            fixed.cfg = kConfig;
        } else {
            fixed = kConfig;
        }
        const char* unmodelled = Chosen::kUnmodelled;
        if (!std::is_same_v<typename Chosen::Self, Chosen>) unmodelled = "a policy of its own";
        if (Callbacks::kCopiesOut) unmodelled = "a DataCopyOut callback";
        if (!std::is_same_v<typename A::T, typename B::T>) unmodelled = "two types for A and B";
        if (npu_model::kElementBits<typename A::T> != 4 &&
            type_of<A>().type == npu_model::ElementType::kOther) {
            unmodelled = "this type of A";
        }
        return {type_of<A>(Callbacks::kCopyInA),
                type_of<B>(Callbacks::kCopyInB),
                type_of<C>(),
                fixed,
                Chosen::kTiles,
                unmodelled};
    }

    static GlobalTensor<Out> in_gm(const npu_model::Operand& place) {
        GlobalTensor<Out> tensor;
        tensor.SetGlobalBuffer(static_cast<Out*>(const_cast<void*>(place.global)));
        return tensor;
    }
};

#define NPU_MODEL_ALIAS(name)                                                             \
    template <class A, class B, class C, class Bias = C, const auto& kConfig = CFG_NORM,  \
              class Callbacks = MatmulCallBackFunc<>,                                     \
              template <const auto&, class...> class Policy = Impl::Detail::MatmulPolicy> \
    using name = Matmul<A, B, C, Bias, kConfig, Callbacks, Policy>;
NPU_MODEL_ALIAS(MatmulImpl)
NPU_MODEL_ALIAS(MatmulClient)
#undef NPU_MODEL_ALIAS

}  // namespace AscendC

namespace matmul {
using namespace AscendC;
}

namespace npu_model::library {

// Objects, each followed by its tiling. A lone object may be given its tiling later, by Init.
inline void register_objects(bool) {}
inline void register_objects(bool cube_only, MatmulEngine& object) {
    register_object(object, cube_only);
}
template <class... Rest>
void register_objects(bool cube_only, MatmulEngine& object, const void* tiling, Rest&&... rest) {
    register_object(object, cube_only);
    object.Init(static_cast<const TCubeTiling*>(tiling));
    register_objects(cube_only, std::forward<Rest>(rest)...);
}

}  // namespace npu_model::library

// The kernel may define ASCENDC_CUBE_ONLY after this header is read, so its text is tested.
#define NPU_MODEL_TEXT(...) #__VA_ARGS__
#define NPU_MODEL_EXPANDED_TEXT(...) NPU_MODEL_TEXT(__VA_ARGS__)
#define NPU_MODEL_IS_CUBE_ONLY \
    (std::strcmp(NPU_MODEL_EXPANDED_TEXT(ASCENDC_CUBE_ONLY), "ASCENDC_CUBE_ONLY") != 0)

#define REGIST_MATMUL_OBJ(pipe, workspace, ...)                                    \
    if (::npu_model::library::registers_as_server(NPU_MODEL_IS_CUBE_ONLY)) return; \
    ::npu_model::library::register_objects(NPU_MODEL_IS_CUBE_ONLY, __VA_ARGS__)
#define REGIST_MATMUL_OBJ_STATIC REGIST_MATMUL_OBJ
#define REGIST_CUBE_OBJ REGIST_MATMUL_OBJ
