// Moves between any two layouts, by gathers through offsets that the vector unit works out.
#pragma once

#include "formula.h"

namespace npu_model::library {

// An element's index along each axis of the destination, as floats.
using Digits = std::vector<Value>;

struct Source {
    Source(Value where) : place(where) {}
    Source(Value where, Value mask, double otherwise)
        : place(where), exists(mask), padding(otherwise) {}

    Value place;                  // in elements
    std::optional<Value> exists;  // a mask; where it is clear, the element is padding
    double padding = 0;
};

// `dst` is dense, of this shape. It may have another type than `src`.
void rearrange(Work& work, const Operand& dst, const Operand& src,
               const std::vector<int64_t>& shape,
               const std::function<Source(const Digits&)>& source_of);

}  // namespace npu_model::library
