// How a kernel reads its tiling. GET_TILING_DATA, the tiling key and the DTYPE_ macros differ from
// launch to launch, so operators/source.py defines them.
#pragma once

#include "npu_model/core/runtime.h"
#include "npu_model/operators/template_codes.h"
#include "npu_model/operators/type_codes.h"

namespace npu_model {

template <class T>
T* tiling_at(const void* address) {
    if (!address) fail("the kernel reads its tiling, which is null");
    return static_cast<T*>(const_cast<void*>(address));
}

template <class T>
T copy_of_tiling(const T* stored) {
    T copy;
    std::memcpy(static_cast<void*>(&copy), stored, sizeof(T));
    return copy;
}

template <class T>
const void* address_of_part(const T& part) {
    if constexpr (std::is_pointer_v<T>) return part;
    return &part;
}

}  // namespace npu_model

#define __tiling_data_ptr__
#define GET_TILING_DATA_PTR_WITH_STRUCT(type, name, address) \
    type* name = ::npu_model::tiling_at<type>(address);
#define GET_TILING_DATA_WITH_STRUCT(type, name, address) \
    type name = ::npu_model::copy_of_tiling(::npu_model::tiling_at<type>(address));
#define GET_TILING_DATA_MEMBER(type, member, name, address) \
    auto name = ::npu_model::tiling_at<type>(address)->member;
#define COPY_TILING_WITH_STRUCT(type, part, name) \
    const type* name = ::npu_model::tiling_at<type>(::npu_model::address_of_part(part));
#define COPY_TILING_WITH_ARRAY(type, count, part, name) \
    const type(*name)[count] = reinterpret_cast<const type(*)[count]>(part);

#define TILING_KEY_IS(key) (TILING_KEY_VAR == (key))
#define TILING_KEY_LIST(first, second) (TILING_KEY_IS(first) || TILING_KEY_IS(second))

// These tell the vendor's build about the kernel. Here operators/survey.py reads them.
#define REGISTER_TILING_DEFAULT(...)
#define REGISTER_TILING_FOR_TILINGKEY(...)
#define REGISTER_NONE_TILING
#define ASCENDC_TPL_ARGS_DECL(...)
#define ASCENDC_TPL_SEL(...)
#define ENABLE_PRINTF()
#define ENABLE_DETERMINISTIC()
