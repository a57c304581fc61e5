// What operators' kernels take from the vendor's framework, the scalar helpers and traits, and
// declarations of whatever is not modelled.
#pragma once

#include "npu_model/operators/constants.h"
#include "npu_model/operators/traits.h"
#include "npu_model/operators/scalar.h"
#include "npu_model/operators/tiling.h"
#include "npu_model/operators/tensor_list.h"
#include "npu_model/operators/unmodelled.h"
