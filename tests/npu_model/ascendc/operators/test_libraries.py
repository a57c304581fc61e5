"""An operator within a library: shared headers, siblings, template keys and lists of tensors."""

import numpy as np
import pytest

from npu_model import ascendc

FILES = {
    "common/inc/op_kernel/copy.h": """
        template <class T> void Move(AscendC::GlobalTensor<T> to, AscendC::GlobalTensor<T> from,
                                     int count, float shift) {
            for (int i = 0; i < count; ++i) to.SetValue(i, T(from.GetValue(i) + shift));
        }""",
    "common/inc/op_host/weights.h": "float Total(const gert::RuntimeAttrs* attributes);",
    "common/src/op_host/weights.cpp": """
        #include "op_host/weights.h"
        float Total(const gert::RuntimeAttrs* all) {
            return all->GetListInt(0)->GetData()[1] + 10 * *all->GetBool(1) +
                   100 * (std::string(all->GetStr(2)) == "a b") +
                   1000 * all->GetListFloat(3)->GetData()[0] +
                   10000 * ((const int64_t*)all->GetListListInt(4)->Get(1)->GetData())[0];
        }""",
    "math/log/op_kernel/log.h": "#error this is not the vendor's log/log.h",
    "math/base/op_kernel/data.h": "namespace ns { struct Data { int32_t count; float shift; }; }",
    "index/shift/op_kernel/keys.h": """
        #include "ascendc/host_api/tiling/template_argument.h"
        #define LARGE 7
        ASCENDC_TPL_ARGS_DECL(Shift,
            ASCENDC_TPL_UINT_DECL(FACTOR, ASCENDC_TPL_2_BW, ASCENDC_TPL_UI_MIX, 1, 2, 3, LARGE),
            ASCENDC_TPL_DATATYPE_DECL(T, C_DT_FLOAT, C_DT_INT32, ASCENDC_TPL_INPUT(0)));
        ASCENDC_TPL_SEL(ASCENDC_TPL_ARGS_SEL(
            ASCENDC_TPL_UINT_SEL(FACTOR, ASCENDC_TPL_UI_LIST, 2, LARGE),
            ASCENDC_TPL_DATATYPE_SEL(T, C_DT_FLOAT, C_DT_INT32)));""",
    "index/shift/op_kernel/shift.cpp": """
        #include "kernel_operator_list_tensor_intf.h"
        #include "keys.h"
        #include "../base/data.h"
        #include "../inc/copy.h"
        using namespace AscendC;
        template <int FACTOR, typename T> __global__ __aicore__ void
        shift(GM_ADDR xs, GM_ADDR absent, GM_ADDR factor, GM_ADDR calls, GM_ADDR ys,
              GM_ADDR callsOut, GM_ADDR sum, GM_ADDR workspace, GM_ADDR tiling) {
            REGISTER_TILING_DEFAULT(ns::Data);
            GET_TILING_DATA(data, tiling);
            GET_TILING_DATA_MEMBER(ns::Data, shift, amount, tiling);
        #if ORIG_DTYPE_ABSENT != DT_INT32
        #error the absent input has the type of the signature
        #endif
            ListTensorDesc from(xs), to(ys);
            for (int i = 0; i < data.count && i < from.GetSize() && !absent; ++i) {
                uint64_t sizes[8];
                TensorDesc<T> x, y;
                x.SetShapeAddr(sizes), y.SetShapeAddr(sizes);
                from.GetDesc(x, i), to.GetDesc(y, i);
                Move(y.GetDataObj(), x.GetDataObj(), x.GetDataObj().GetSize(), FACTOR * amount);
            }
            GlobalTensor<DTYPE_CALLS> counter, total;
            counter.SetGlobalBuffer((DTYPE_CALLS*)callsOut);
            total.SetGlobalBuffer((DTYPE_SUM*)sum);
            Move(counter, counter, 1, 1), Move(total, total, 1, 1);
        }""",
    "index/shift/op_kernel/shift_apt.cpp": "__global__ void shift() { MicroAPI::MaskReg r; }",
    "index/shift/op_host/shift_def.cpp": """
        #include "log/log.h"
        #include "register/op_def_registry.h"
        namespace ops {
        class Shift : public OpDef {
        public:
            explicit Shift(const char* name) : OpDef(name) {
                Input("x").ParamType(DYNAMIC).DataType({ge::DT_FLOAT, ge::DT_INT32});
                Input("absent").ParamType(OPTIONAL).DataType({ge::DT_FLOAT, ge::DT_INT32});
                Input("factor").DataTypeList({ge::DT_INT64}).ValueDepend(REQUIRED);
                Input("calls").DataTypeList({ge::DT_INT32});
                Output("y").ParamType(DYNAMIC).Follow("x");
                Output("calls").Follow("calls");
                Output("sum").Follow("calls").InitValue({ScalarType::INT32, 5});
                Attr("sizes").ListInt();
                Attr("flag").AttrType(OPTIONAL).Bool(true);
                Attr("mode").AttrType(OPTIONAL).String("a b");
                Attr("scales").AttrType(OPTIONAL).ListFloat({2.0f});
                Attr("nested").AttrType(OPTIONAL).ListListInt({{}, {3}});
                AICore().AddConfig("ascend910b");
            }
        };
        OP_ADD(Shift);
        }""",
    "index/shift/op_host/arch35/shift_tiling.cpp": "#error for another chip",
    "index/shift/op_host/shift_tiling.cpp": """
        #include "op_host/weights.h"
        #include "base/op_kernel/data.h"
        #include "../op_kernel/keys.h"
        ge::graphStatus ForAnotherChip(gert::TilingContext*);
        struct Info { uint32_t cores; };
        static ge::graphStatus Tile(gert::TilingContext* context) {
            if (context->GetCompileInfo<Info>()->cores != 40) return ForAnotherChip(context);
            auto* data = context->GetTilingData<ns::Data>();
            data->count = context->GetIrInputInstanceInfo(0)->GetInstanceNum();
            data->shift = Total(context->GetAttrs());
            int64_t factor = *context->GetRequiredInputTensor(2)->GetData<int64_t>();
            ASCENDC_TPL_SEL_PARAM(context, factor, context->GetInputDesc(0)->GetDataType());
            context->SetNeedAtomic(true);
            return context->SetBlockDim(1);
        }
        IMPL_OP_OPTILING(Shift).Tiling(Tile).TilingParse<Info>([](auto* context) {
            context->template GetCompiledInfo<Info>()->cores = Ops::Base::GetAivCoreNum(context);
            return ge::GRAPH_SUCCESS;
        });""",
}
XS = [
    np.arange(6, dtype=np.int32).reshape(2, 3),
    np.array(9, np.int32),
    *np.int32([[4, 5], [6, 7]]),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("library")
    for name, text in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root / "index/shift"


@pytest.fixture(scope="module")
def source(folder):
    return ascendc.load(folder)


def tensors(factor):
    ys = [ascendc.empty(x.shape, x.dtype) for x in XS]
    ys[3] = ys[2]  # One `empty` may describe several outputs.
    given = {"x": XS, "y": ys, "factor": np.int64([factor]), "calls": np.int32([20])}
    return given | {"sum": ascendc.empty(1, "int32")}


def test_all_that_a_call_gives_reaches_the_kernel(source):
    outputs = source.call(tensors(7), {"sizes": [0, 4]}).outputs
    for y, x in zip(outputs["y"], XS, strict=True):
        np.testing.assert_array_equal(y, x + 7 * 32114)
    assert outputs["calls"] == 21
    assert outputs["sum"] == 6


@pytest.mark.parametrize(
    ("factor", "attributes", "message"),
    [
        (7, {}, r"needs the attribute sizes \(ListInt\)"),
        (4, {"sizes": [0, 1]}, "ASCENDC_TPL_ARGS_DECL does not allow FACTOR = 4"),
        (3, {"sizes": [0, 1]}, "ASCENDC_TPL_SEL builds no shift for the tiling key 13"),
    ],
)
def test_what_is_not_declared_is_refused(source, factor, attributes, message):
    with pytest.raises(ValueError, match=message):
        source.call(tensors(factor), attributes)


def test_the_keys_that_fit_the_arrays_are_listed(source):
    arguments = dict.fromkeys(source.parameters) | {"xs": XS, "tiling": {"count": 1}}
    with pytest.raises(ValueError, match=r"12 \(shift<2, int32_t>\), 14 \(shift<7, int32_t>\)$"):
        source.launch(arguments)


def test_a_standard_header_may_have_the_name_of_a_folder_of_operators(tmp_path):
    files = {
        "common/inc/shared.h": "",
        "random/base/op_kernel/kernel.h": "__global__ void draw(GM_ADDR y) {}",
        "random/draw/op_kernel/draw.cpp": """
            #include <random>
            #include "random/base/op_kernel/kernel.h"
        """,
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert ascendc.load(tmp_path / "random/draw").parameters == ("y",)


@pytest.mark.slow
def test_each_family_has_its_own_kernel_file(folder):
    source = ascendc.load(folder, chip="950PR")
    with pytest.raises(ascendc.NotModelledError, match=r"shift_apt.cpp:1: the register API"):
        source.check_syntax()
