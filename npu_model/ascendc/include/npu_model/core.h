// The language, tensors, queues, synchronisation and the record that every call ends in.
#pragma once

#include "npu_model/core/language.h"
#include "npu_model/core/scalars.h"
#include "npu_model/core/runtime.h"
#include "npu_model/core/field.h"
#include "npu_model/core/record.h"
#include "npu_model/core/tensors.h"
#include "npu_model/core/sync.h"
#include "npu_model/core/queues.h"
#include "npu_model/core/system.h"
#include "npu_model/core/debug.h"
#include "npu_model/core/launch.h"
