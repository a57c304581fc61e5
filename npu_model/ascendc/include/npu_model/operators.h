// What the kernel of an operator's folder needs.
#pragma once

#include "npu_model/core.h"
