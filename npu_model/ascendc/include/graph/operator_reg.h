// REG_OP declares an operator to the graph engine. The OpDef says the same, so it is passed over.
#pragma once

#include "npu_model/host.h"

namespace npu_model {

struct Prototype {
    Prototype next() const { return {}; }
};

}  // namespace npu_model

#define REG_OP(op_type) NPU_MODEL_REGISTERED = ::npu_model::Prototype()
#define INPUT(...) next()
#define OPTIONAL_INPUT(...) next()
#define DYNAMIC_INPUT(...) next()
#define OUTPUT(...) next()
#define DYNAMIC_OUTPUT(...) next()
#define ATTR(...) next()
#define REQUIRED_ATTR(...) next()
#define DATATYPE(...) next()
#define OP_END_FACTORY_REG(op_type) next();
