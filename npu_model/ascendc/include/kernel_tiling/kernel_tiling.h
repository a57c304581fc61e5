#pragma once

#include "npu_model/library/tilings.h"
