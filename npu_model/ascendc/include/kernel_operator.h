// AscendC for npu-model. Calls compute addresses and are recorded; values come from the executor.
#ifndef NPU_MODEL_KERNEL_OPERATOR_H
#define NPU_MODEL_KERNEL_OPERATOR_H

#include "npu_model/core.h"
#include "npu_model/calls.h"
#include "npu_model/library.h"
#include "npu_model/operators.h"

#endif
