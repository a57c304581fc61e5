import pytest

from npu_model.ascendc.rewriting import rewrite


def rewritten(text):
    return rewrite(f'# 1 "k.cpp"\n{text}\n')


@pytest.mark.parametrize(
    ("before", "callee"),
    [
        ("", "k"),
        ("if (a<b)", "k"),
        ("else ", "ns::k<T, U<2>>\n  "),
        ("default: ", "::k"),
        ("case 1:", "Box<T>::k"),
        ("return ", "table[n]"),
        ("{ ", "(*pointer)"),
    ],
)
def test_a_launch_takes_its_whole_callee_and_no_more(before, callee):
    text = rewritten(f"{before}{callee}<<<n >> 1, 0, cast<S<T>>(s)>>>\n(x);").text
    head, _, rest = text.partition(" ::npu_model::launcher([&](auto&&... npu_model_values) { ")
    assert head == f'# 1 "k.cpp"\n{before}'
    assert rest == f"{callee}(npu_model_values...); }}, n >> 1, 0, cast<S<T>>(s))\n(x);\n"


def test_strings_and_operators_are_left_alone():
    text = """f("\\"<<<__global__", '"', 1'000, R"x(")<<<)x"); friend S& operator<<<T>(S&, T);"""
    assert rewritten(text).text == f'# 1 "k.cpp"\n{text}\n'


def test_kernels_are_found_with_their_scopes_and_parameters():
    kernels = rewritten(
        """
        __global__ void declared(int);
        namespace a::b { struct S { int x; };
        template <class T = P<int, 2>> __attribute__((x)) __mix__(1, 1) __global__ void
        first(T* x, P<int, 2> p = {1, 2}, unsigned int, [[maybe_unused]] const ns::S) {} }
        extern "C" { __global__ __cube__ void second(void) {} }
        """
    ).kernels
    assert [(k.name, k.is_template, k.kind) for k in kernels] == [
        ("a::b::first", True, "mix_1_1"),
        ("second", False, "cube"),
    ]
    assert [k.parameters for k in kernels] == [("x", "p", "parameter 3", "parameter 4"), ()]


def test_the_kind_of_core_follows_what_each_kernel_reaches():
    kernels = rewritten(
        """
        namespace n { template <class T> struct Product { void Run(); }; }
        template <class T> void n::Product<T>::Run() { Mmad(c, a, b); }
        template <class T> void plain() { TQue<VECIN, 1> queue; }
        using Chosen = n::Product<half>;
        __global__ void v() { plain<int>(); }
        __global__ void c() { Chosen().Run(); }
        __global__ void both() { n::Product<int> p; plain<int>(); }
        """
    ).kernels
    assert [kernel.kind for kernel in kernels] == ["vector", "cube", "mix_1_2"]
