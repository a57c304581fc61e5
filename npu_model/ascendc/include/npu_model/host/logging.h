// The logging and checking macros of host code. Errors go to standard error, from where they reach
// the message about a failed tiling function. The lower levels are off, as they are by default.
#pragma once

#include <cstdio>
#include <initializer_list>
#include <string>

namespace npu_model {

void log_error(const char* file, int line, const char* format, ...);

struct LogWord {
    LogWord(const char* given) : text(given ? given : "null") {}
    LogWord(const std::string& given) : text(given) {}
    template <class T, class = decltype(std::to_string(T()))>
    LogWord(T number) : text(std::to_string(number)) {}
    std::string text;
};

// The words are the argument's name, what came, and what was expected or why it is wrong.
void log_invalid(const char* file, int line, const char* what,
                 std::initializer_list<LogWord> words);

}  // namespace npu_model

#define OP_LOGE(op, ...) ::npu_model::log_error(__FILE__, __LINE__, __VA_ARGS__)
#define OP_LOGE_WITHOUT_REPORT OP_LOGE
#define D_OP_LOGE OP_LOGE
#define OP_LOGW(...) ((void)0)
#define OP_LOGI OP_LOGW
#define OP_LOGD OP_LOGW
#define OP_EVENT OP_LOGW
#define D_OP_LOGW OP_LOGW
#define D_OP_LOGI OP_LOGW
#define D_OP_LOGD OP_LOGW
// It sends a second copy of a message that has been logged.
#define REPORT_INNER_ERR_MSG OP_LOGW
#define REPORT_INNER_ERROR OP_LOGW

enum { DLOG_DEBUG, DLOG_INFO, DLOG_WARN, DLOG_ERROR };
constexpr int OP = 63;
inline int CheckLogLevel(int /*module*/, int level) { return level == DLOG_ERROR; }
inline int AlogCheckDebugLevel(int module, int level) { return CheckLogLevel(module, level); }

#define OP_CHECK_IF(condition, log, ...) \
    do {                                 \
        if (condition) {                 \
            log;                         \
            __VA_ARGS__;                 \
        }                                \
    } while (0)
#define OP_CHECK_NULL_WITH_CONTEXT(context, pointer)                            \
    OP_CHECK_IF((pointer) == nullptr, OP_LOGE(context, "%s is null", #pointer), \
                return ge::GRAPH_FAILED)

#define NPU_MODEL_INVALID(what, op, ...) \
    ::npu_model::log_invalid(__FILE__, __LINE__, what, {__VA_ARGS__})
#define OP_LOGE_FOR_INVALID_ARGUMENT_WITH_REASON(...) NPU_MODEL_INVALID("argument", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_CONFIG(...) NPU_MODEL_INVALID("config", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_CONFIG_WITH_REASON(...) NPU_MODEL_INVALID("config", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_CONFIGS_WITH_REASON(...) NPU_MODEL_INVALID("configs", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_DTYPE(...) NPU_MODEL_INVALID("dtype", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_DTYPE_WITH_REASON(...) NPU_MODEL_INVALID("dtype", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_DTYPES_WITH_REASON(...) NPU_MODEL_INVALID("dtypes", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_FORMAT(...) NPU_MODEL_INVALID("format", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_FORMAT_WITH_REASON(...) NPU_MODEL_INVALID("format", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_FORMATS_WITH_REASON(...) NPU_MODEL_INVALID("formats", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_LISTSIZE(...) NPU_MODEL_INVALID("length", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_LISTSIZE_WITH_REASON(...) NPU_MODEL_INVALID("length", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_SHAPE(...) NPU_MODEL_INVALID("shape", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_SHAPE_WITH_REASON(...) NPU_MODEL_INVALID("shape", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_SHAPES_WITH_REASON(...) NPU_MODEL_INVALID("shapes", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_SHAPEDIM(...) NPU_MODEL_INVALID("rank", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_SHAPEDIM_WITH_REASON(...) NPU_MODEL_INVALID("rank", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_SHAPEDIMS_WITH_REASON(...) NPU_MODEL_INVALID("ranks", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_SHAPESIZE(...) NPU_MODEL_INVALID("size", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_SHAPESIZE_WITH_REASON(...) NPU_MODEL_INVALID("size", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_SHAPESIZES_WITH_REASON(...) NPU_MODEL_INVALID("sizes", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_STRIDE(...) NPU_MODEL_INVALID("stride", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_TENSORNUM(...) NPU_MODEL_INVALID("count", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_TENSORNUMS_WITH_REASON(...) NPU_MODEL_INVALID("counts", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_VALUE(...) NPU_MODEL_INVALID("value", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_VALUE_WITH_REASON(...) NPU_MODEL_INVALID("value", __VA_ARGS__)
#define OP_LOGE_FOR_INVALID_VALUES_WITH_REASON(...) NPU_MODEL_INVALID("values", __VA_ARGS__)
#define OP_LOGE_WITH_INVALID_ATTR(...) NPU_MODEL_INVALID("attribute", __VA_ARGS__)
#define OP_LOGE_WITH_INVALID_ATTR_SIZE(...) NPU_MODEL_INVALID("attribute size", __VA_ARGS__)
#define OP_LOGE_WITH_INVALID_INPUT(...) NPU_MODEL_INVALID("input", __VA_ARGS__)
#define OP_LOGE_WITH_INVALID_INPUT_DTYPE(...) NPU_MODEL_INVALID("input dtype", __VA_ARGS__)
#define OP_LOGE_WITH_INVALID_INPUT_FORMAT(...) NPU_MODEL_INVALID("input format", __VA_ARGS__)
#define OP_LOGE_WITH_INVALID_INPUT_SHAPE(...) NPU_MODEL_INVALID("input shape", __VA_ARGS__)
#define OP_LOGE_WITH_INVALID_INPUT_SHAPESIZE(...) NPU_MODEL_INVALID("input size", __VA_ARGS__)
