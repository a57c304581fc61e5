// The basic calls that compute and copy. Each turns AscendC's fields into a Builder call.
#pragma once

#include "npu_model/core.h"

#include "npu_model/calls/lanes.h"
#include "npu_model/calls/arithmetic.h"
#include "npu_model/calls/cast.h"
#include "npu_model/calls/compare.h"
#include "npu_model/calls/expressions.h"
#include "npu_model/calls/reduce.h"
#include "npu_model/calls/rearrange.h"
#include "npu_model/calls/sort.h"
#include "npu_model/calls/copy.h"
#include "npu_model/calls/copy_pad.h"
#include "npu_model/calls/load.h"
#include "npu_model/calls/mmad.h"
#include "npu_model/calls/fixpipe.h"
