// Template tiling keys, as host code makes them. A key holds the kernel's template arguments from
// its lowest bit up: an integer as its place among the declared values, anything else as itself.
#pragma once

#include <vector>

#include "npu_model/operators/template_codes.h"

namespace npu_model {

struct TemplateParameter {
    const char* name;
    int bits;
    std::vector<uint64_t> integers;  // as declared, after their mode; empty for any other kind
};

uint64_t template_key(const std::vector<TemplateParameter>& parameters,
                      const std::vector<uint64_t>& arguments);

}  // namespace npu_model

#define ASCENDC_TPL_ARGS_DECL(op_type, ...) \
    static const std::vector<::npu_model::TemplateParameter> g_tilingDeclareParams { __VA_ARGS__ }
#define ASCENDC_TPL_UINT_DECL(name, bits, ...) \
    ::npu_model::TemplateParameter {           \
        #name, bits, { __VA_ARGS__ }           \
    }
#define ASCENDC_TPL_BOOL_DECL(name, ...) \
    ::npu_model::TemplateParameter {     \
        #name, 1, {}                     \
    }
#define ASCENDC_TPL_DTYPE_DECL(name, ...) \
    ::npu_model::TemplateParameter {      \
        #name, 8, {}                      \
    }
#define ASCENDC_TPL_DATATYPE_DECL ASCENDC_TPL_DTYPE_DECL
#define ASCENDC_TPL_FORMAT_DECL ASCENDC_TPL_DTYPE_DECL
#define ASCENDC_TPL_KERNEL_TYPE_DECL ASCENDC_TPL_DTYPE_DECL
// The combinations that are built are checked on the kernel's side.
#define ASCENDC_TPL_SEL(...)

#define GET_TPL_TILING_KEY(...) ::npu_model::template_key(g_tilingDeclareParams, {__VA_ARGS__})
#define ASCENDC_TPL_SEL_PARAM(context, ...) (context)->SetTilingKey(GET_TPL_TILING_KEY(__VA_ARGS__))
