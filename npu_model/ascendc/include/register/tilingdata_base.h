// Tiling data that is declared with BEGIN_TILING_DATA_DEF, as host code sees it. The kernel sees
// plain structs of the same layout, which operators/tiling_data.py writes.
#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

#include "npu_model/core/runtime.h"

namespace npu_model {

// A struct that SetDataPtr has tied to other memory. It is copied there when it or the tiling
// function ends, so that the struct itself can hold nothing but its fields.
struct TiedTiling {
    const void* fields;
    size_t size;
    void* destination;
};
inline std::vector<TiedTiling>& tied_tilings = *new std::vector<TiedTiling>;
// The last struct that was saved, for a check of the kernel's copy of it.
inline const char* saved_tiling_name = "";
inline size_t saved_tiling_size = 0;

inline void release_tiling(const void* fields, size_t size) {
    for (size_t i = tied_tilings.size(); i--;) {
        if (tied_tilings[i].fields != fields || tied_tilings[i].size != size) continue;
        std::memcpy(tied_tilings[i].destination, fields, size);
        tied_tilings.erase(tied_tilings.begin() + i);
    }
}

inline void save_tiling(const char* name, const void* fields, size_t size, void* destination,
                        size_t capacity) {
    if (size > capacity) {
        fail("SaveToBuffer: %s takes %zu bytes, and the buffer has %zu", name, size, capacity);
    }
    std::memcpy(destination, fields, size);
    saved_tiling_name = name, saved_tiling_size = size;
}

}  // namespace npu_model

#define BEGIN_TILING_DATA_DEF(name)                                                      \
    class alignas(8) name {                                                              \
    public:                                                                              \
        name() {}                                                                        \
        explicit name(void* destination) { SetDataPtr(destination); }                    \
        ~name() { ::npu_model::release_tiling(this, sizeof(*this)); }                    \
        size_t GetDataSize() const { return sizeof(*this); }                             \
        void SetDataPtr(void* destination) {                                             \
            ::npu_model::tied_tilings.push_back({this, sizeof(*this), destination});     \
        }                                                                                \
        void SaveToBuffer(void* destination, size_t capacity) const {                    \
            ::npu_model::save_tiling(#name, this, sizeof(*this), destination, capacity); \
        }

#define TILING_DATA_FIELD_DEF(type, name)            \
    type name##_ = {};                               \
    void set_##name(type given) { name##_ = given; } \
    type get_##name() const { return name##_; }

#define TILING_DATA_FIELD_DEF_ARR(type, count, name)                                      \
    type name##_[count] = {};                                                             \
    void set_##name(const type* given) { std::memmove(name##_, given, sizeof(name##_)); } \
    type* get_##name() const { return const_cast<type*>(name##_); }

#define TILING_DATA_FIELD_DEF_STRUCT(type, name) alignas(8) type name = type();

#define END_TILING_DATA_DEF \
    }                       \
    ;

#define REGISTER_TILING_DATA_CLASS(op_type, name)
