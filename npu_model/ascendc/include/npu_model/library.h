// The library calls. Their templates only take the types away; runtime/library/ builds each from
// basic calls. The Matmul object is in lib/matmul_intf.h.
#pragma once

#include "npu_model/core.h"

// Marks the parameter in which the vendor's Matmul keeps its messages. The model's needs no room.
#define __kfc_workspace__

#include "npu_model/library/lanewise.h"
#include "npu_model/library/normalisation.h"
#include "npu_model/library/quantisation.h"
#include "npu_model/library/rearranging.h"
#include "npu_model/library/reductions.h"
#include "npu_model/library/refused.h"
#include "npu_model/library/selection.h"
#include "npu_model/library/softmax.h"
