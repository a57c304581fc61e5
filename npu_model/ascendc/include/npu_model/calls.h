// The basic calls that compute and copy.
#pragma once

#include "npu_model/core.h"
