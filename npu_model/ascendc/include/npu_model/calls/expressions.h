// Operators between whole tensors, as in `dst = src0 + src1`.
#pragma once

#include "npu_model/calls/compare.h"

namespace npu_model::calls {

// It is recorded when LocalTensor's `operator=` gives it a destination, whose size is the count.
struct Arithmetic {
    using IsTensorExpression = void;

    const char* method;
    Operand a, b;

    template <class Tensor>
    void assign_to(const Tensor& dst) const {
        binary(method, dst, a, b, Lanes(dst.GetSize()));
    }
};

struct Comparison {
    using IsTensorExpression = void;

    AscendC::CMPMODE mode;
    Operand a, b;

    void assign_to(const Operand& dst) const {
        compare(&dst, a, b, mode, Lanes(a.local.size_bytes / element_bytes(a)));
    }
};

}  // namespace npu_model::calls

namespace AscendC {

#define NPU_MODEL_OPERATOR(op, Expression, how)                                                  \
    template <class T>                                                                           \
    npu_model::calls::Expression operator op(const LocalTensor<T>& a, const LocalTensor<T>& b) { \
        return {how, a, b};                                                                      \
    }
NPU_MODEL_OPERATOR(+, Arithmetic, "add")
NPU_MODEL_OPERATOR(-, Arithmetic, "sub")
NPU_MODEL_OPERATOR(*, Arithmetic, "mul")
NPU_MODEL_OPERATOR(/, Arithmetic, "div")
NPU_MODEL_OPERATOR(&, Arithmetic, "and_")
NPU_MODEL_OPERATOR(|, Arithmetic, "or_")
NPU_MODEL_OPERATOR(<, Comparison, CMPMODE::LT)
NPU_MODEL_OPERATOR(>, Comparison, CMPMODE::GT)
NPU_MODEL_OPERATOR(<=, Comparison, CMPMODE::LE)
NPU_MODEL_OPERATOR(>=, Comparison, CMPMODE::GE)
NPU_MODEL_OPERATOR(==, Comparison, CMPMODE::EQ)
NPU_MODEL_OPERATOR(!=, Comparison, CMPMODE::NE)
#undef NPU_MODEL_OPERATOR

}  // namespace AscendC
