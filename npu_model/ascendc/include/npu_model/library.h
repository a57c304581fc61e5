// The library calls and the Matmul object.
#pragma once

#include "npu_model/core.h"
