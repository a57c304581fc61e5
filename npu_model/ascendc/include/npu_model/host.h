// All that an operator's host code gets from the vendor's headers, but for the library's tiling.
// It is precompiled and put before each source, so those headers' own names can stay empty.
#ifndef NPU_MODEL_HOST_H
#define NPU_MODEL_HOST_H

#include <algorithm>
#include <array>
#include <cfloat>
#include <climits>
#include <functional>
#include <iostream>
#include <map>
#include <memory>
#include <mutex>
#include <numeric>
#include <set>
#include <sstream>
#include <string>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "graph/tensor.h"
#include "register/tilingdata_base.h"
#include "tiling/platform/platform_ascendc.h"
#include "npu_model/host/context.h"
#include "npu_model/host/op_def.h"
#include "npu_model/host/logging.h"
#include "npu_model/host/op_base.h"
#include "npu_model/host/template_keys.h"
#include "npu_model/operators/secure_c.h"

// Host code counts on these, which the vendor's headers bring in.
using std::map;
using std::string;
using std::vector;
#define FMK_FUNC_HOST_VISIBILITY
#define FMK_FUNC_DEV_VISIBILITY
namespace optiling {}
namespace AscendC::tiling {}

#endif
