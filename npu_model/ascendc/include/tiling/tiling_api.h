// The host's side of the library calls.
#pragma once

#include "npu_model/library/host_sizes.h"
#include "npu_model/library/host_tilings.h"
#include "npu_model/library/matmul_tiling.h"
#include "npu_model/operators/secure_c.h"
#include "register/tilingdata_base.h"
