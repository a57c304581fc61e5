// Launches: what `<<<>>>` and `__global__` are rewritten to, and the launch that Python asks for.
#pragma once

#include <tuple>

#include "npu_model/core/runtime.h"
#include "npu_model/core/scalars.h"

enum KernelMetaType {
    KERNEL_TYPE_AIV_ONLY,
    KERNEL_TYPE_AIC_ONLY,
    KERNEL_TYPE_MIX_AIV_1_0,
    KERNEL_TYPE_MIX_AIC_1_0,
    KERNEL_TYPE_MIX_AIC_1_1,
    KERNEL_TYPE_MIX_AIC_1_2,
    KERNEL_TYPE_AICORE,
    KERNEL_TYPE_VECTORCORE,
    KERNEL_TYPE_MIX_AICORE,
    KERNEL_TYPE_MIX_VECTOR_CORE,
    KERNEL_TYPE_MAX
};

#define KERNEL_TASK_TYPE_DEFAULT(type) ::npu_model::default_task_type(type);
#define KERNEL_TASK_TYPE(key, type) ::npu_model::task_type(key, type);

namespace npu_model {

// In the order of KINDS in rewriting.py.
enum class Kind { kVector, kCube, kMix11, kMix12 };

// Each starts the launch again if it asks for other cores than those that are running.
void default_task_type(KernelMetaType type);
void task_type(uint64_t tiling_key, KernelMetaType type);

struct Parameter {
    template <class T>
    Parameter(const char* own_name, const T& value) : name(own_name) {
        if constexpr (std::is_pointer_v<T>) pointer = (const void*)value;
    }

    const char* name;
    const void* pointer = nullptr;
};

// The first statement of every kernel.
void enter(const char* kernel, int kind, bool is_inferred, std::initializer_list<Parameter> list);
void launch(int64_t blocks, void (*body)(void*), void* context);

template <class Body>
void launch(int64_t blocks, Body body) {
    launch(blocks, [](void* context) { (*static_cast<Body*>(context))(); }, &body);
}

// While a graph is being captured, work is kept for later.
bool is_capturing();
void capture(void (*work)(void*), void* context);

template <class Work>
void enqueue(Work work) {
    if (!is_capturing()) return work();
    capture([](void* context) { (*static_cast<Work*>(context))(); }, new Work(work));
}

// kernel<<<blocks, x, stream>>>(arguments) becomes launcher(call, blocks, x, stream)(arguments).
template <class Call, class... Unused>
auto launcher(Call call, int64_t blocks, const Unused&...) {
    return [=](auto... arguments) {
        enqueue([=]() mutable { launch(blocks, [&] { call(arguments...); }); });
    };
}

// The launch that Python asks for. Its values are read in turn, in the order that they were sent.
namespace request {

// Which kernel of the launcher's list; -1 if the program's own main is to run.
int kernel();
int64_t blocks();
void* pointer();
void bytes(void* object, size_t size);
double real();
int64_t whole(int bits, bool is_signed);
// Copies a struct to new GM.
void* placed(const void* object, size_t size);
// Passes over the next value if it is a dict, whose fields come after all the parameters.
bool skips_fields();
[[noreturn]] void finish();

template <class T>
T value() {
    if constexpr (std::is_pointer_v<T>) {
        return (T)pointer();
    } else if constexpr (std::is_floating_point_v<T> || is_float16<T>) {
        return static_cast<T>(real());
    } else if constexpr (std::is_enum_v<T>) {
        return static_cast<T>(value<std::underlying_type_t<T>>());
    } else if constexpr (std::is_integral_v<T>) {
        return whole(std::is_same_v<T, bool> ? 1 : 8 * sizeof(T), std::is_signed_v<T>);
    } else {
        T object{};
        bytes(&object, sizeof(T));
        return object;
    }
}

template <class... Parameters>
auto arguments(void (*)(Parameters...)) {
    return std::tuple<std::decay_t<Parameters>...>{
        skips_fields() ? std::decay_t<Parameters>{} : value<std::decay_t<Parameters>>()...};
}

// The struct that a dict stands for: the parameter itself, what it points to, or else `Behind`.
template <class T, class Behind, class Pointed = std::remove_cv_t<std::remove_pointer_t<T>>>
using StructOf = std::conditional_t<std::is_class_v<Pointed>, Pointed, Behind>;

template <class T, class Struct>
void give(T& argument, const Struct& filled) {
    if constexpr (std::is_pointer_v<T>) {
        argument = (T)placed(&filled, sizeof(filled));
    } else {
        argument = filled;
    }
}

template <class... Parameters, class Arguments>
[[noreturn]] void run(void (*kernel)(Parameters...), Arguments& values) {
    launch(blocks(), [&] { std::apply(kernel, values); });
    finish();
}

}  // namespace request
}  // namespace npu_model
