"""Float8Linear, and the two passes as functions."""

import copy
import dataclasses
import gc

import pytest
import torch
import torch.nn.functional as F
from support import assert_exact, relative_error, uneven
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from f8sub import Float8MMConfig, Float8Tensor
from f8sub.ops.gemm.choose import GEMM
from f8sub.ops.plans import watching
from f8sub.training import Float8Linear, TrainingRecipe, convert_, linear_backward, linear_forward

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
each_recipe = pytest.mark.parametrize("scaling", ["tensorwise", "rowwise", "mxfp8"])


def converted(dense, recipe):
    model = copy.deepcopy(dense)
    convert_(model, recipe, min_features=0)
    return model


def step(model, x, grad, call=None, input_grad=True):
    """The output, and the gradients of x and of every parameter."""
    x = x.detach().requires_grad_(input_grad)
    model.zero_grad()
    out = (call or model)(x)
    out.backward(grad.to(out.dtype))
    return [out.detach(), x.grad, *(parameter.grad for parameter in model.parameters())]


def case(leading=(3, 11), k=50, n=37, **placement):
    x, grad = (uneven(*leading, width, block=8, **placement) for width in (k, n))
    return nn.Linear(k, n, **placement), x, grad


def assert_all_exact(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        assert_exact(one, other)


@each_recipe
@pytest.mark.parametrize("sizes", [((2, 144), 528, 272), ((3, 43), 100, 75)], ids=["aligned", "ragged"])
def test_results_are_near_the_dense_layers_and_equal_the_references(device, scaling, sizes):
    dense, x, grad = case(*sizes, device=device, dtype=torch.bfloat16)
    actual = step(converted(dense, scaling), x, grad)
    on_reference = step(converted(dense, scaling).cpu(), x.cpu(), grad.cpu())
    for ours, exact, reference, least in zip(actual, step(dense, x, grad), on_reference, [0.01] * 3 + [0], strict=True):
        assert ours.dtype == exact.dtype
        assert least <= relative_error(ours, exact) < (0.09 if least else 2**-8)
        assert relative_error(ours, reference) < 2**-8


@each_recipe
@pytest.mark.parametrize("leading", [(), (1,), (2, 1, 3), (0,), (2, 0)], ids=str)
def test_any_leading_dimensions(scaling, leading):
    dense, x, grad = nn.Linear(50, 37), torch.randn(*leading, 50), torch.randn(*leading, 37)
    for ours, exact in zip(step(converted(dense, scaling), x, grad), step(dense, x, grad), strict=True):
        assert relative_error(ours, exact) < 0.09


def test_strided_operands_and_an_output_that_is_overwritten():
    dense, x, _ = case()
    layer, transposed = converted(dense, "rowwise"), x.transpose(0, 2).contiguous().transpose(0, 2)
    actual = step(layer, transposed, torch.ones(()).expand(3, 11, 37), lambda x: layer(x).mul_(2))
    assert_all_exact(actual, step(layer, x, torch.ones(3, 11, 37), lambda x: layer(x) * 2))


def products_of(run):
    seen = []

    def see(operation, recipe, operands, out):
        if operation is GEMM:
            seen.append((recipe, operands.x.dtype, operands.weight.dtype))

    with watching(see):
        run()
    return seen


@pytest.mark.parametrize(
    ("recipe", "formats"),
    [
        (TrainingRecipe(), (E4M3, E4M3, E5M2)),
        (TrainingRecipe("rowwise"), (E4M3, E4M3, E4M3)),
        (TrainingRecipe(activation_dtype=E5M2, gradient_dtype=E4M3), (E5M2, E4M3, E4M3)),
        (TrainingRecipe("mxfp8", weight_dtype=E5M2), (E4M3, E5M2, E4M3)),
    ],
)
def test_all_three_products_are_float8_in_the_formats_asked_for(recipe, formats):
    (dense, x, grad), (activation, weight, gradient) = case(), formats
    seen = products_of(lambda: step(converted(dense, recipe), x, grad))
    assert [product[1:] for product in seen] == [(activation, weight), (gradient, weight), (gradient, activation)]


def test_fast_accumulation_is_for_forward_alone():
    dense, x, grad = case()
    layer = converted(dense, TrainingRecipe(mm_config=Float8MMConfig(use_fast_accum=True)))
    seen = products_of(lambda: step(layer, x, grad))
    assert [recipe.mm_config.use_fast_accum for recipe, *_ in seen] == [True, False, False]


@each_recipe
@pytest.mark.parametrize("frozen", [{"x"}, {"weight"}, {"bias"}, {"x", "weight"}], ids=sorted)
def test_what_is_frozen_gets_no_product_and_changes_no_other_gradient(scaling, frozen):
    dense, x, grad = case()
    layer, results = converted(dense, scaling), []
    expected = step(layer, x, grad)
    for name, parameter in layer.named_parameters():
        parameter.requires_grad_(name not in frozen)
    seen = products_of(lambda: results.extend(step(layer, x, grad, input_grad="x" not in frozen)))
    assert len(seen) == 3 - len(frozen - {"bias"})
    names = "out", "x", "weight", "bias"
    assert_all_exact(results, [None if name in frozen else value for name, value in zip(names, expected, strict=True)])


def test_eval_mode_is_dense_and_no_grad_is_not():
    dense, x, _ = case()
    layer = converted(dense, "tensorwise")
    expected = layer(x)
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert_exact(layer(x), expected)
    assert_exact(layer.eval()(x), dense(x))


@each_recipe
def test_autocast_gives_its_dtype_and_keeps_float32_gradients(scaling):
    dense, x, grad = case()
    layer = converted(dense, scaling)
    actual = step(layer, x, grad, torch.autocast("cpu", torch.bfloat16)(layer.forward))
    assert [result.dtype for result in actual] == [torch.bfloat16] + [torch.float32] * 3
    assert_all_exact(actual[1:], step(layer, x, grad.bfloat16())[1:])
    with torch.autocast("cpu", torch.bfloat16):
        assert step(layer, x.bfloat16(), grad)[1].dtype == torch.bfloat16


@each_recipe
def test_accumulating_equals_the_sum_of_separate_gradients(device, scaling):
    dense = nn.Linear(528, 272, device=device)
    batches = [(torch.randn(288, 528, device=device), torch.randn(288, 272, device=device)) for _ in range(3)]
    plain, fused = converted(dense, scaling), converted(dense, TrainingRecipe(scaling, use_main_grad=True))
    expected = sum(step(plain, *batch)[2] for batch in batches)
    plain.zero_grad()
    fused.weight.main_grad = total = torch.ones_like(dense.weight)
    for x, grad in batches:
        plain(x).backward(grad)
        checkpoint(fused, x, use_reentrant=False).backward(grad)
    assert_exact(plain.weight.grad, expected)
    assert fused.weight.grad is None
    assert relative_error(total - 1, expected) < (1e-3 if total.is_cuda else 1e-6)  # cuBLAS against our kernel.


@pytest.mark.parametrize("total", [None, torch.zeros(37, 50).half(), torch.zeros(50, 37).t(), torch.zeros(37, 1)])
def test_a_bad_main_grad_is_refused_in_forward(total):
    layer = Float8Linear(50, 37, recipe=TrainingRecipe(use_main_grad=True))
    layer.weight.main_grad = total
    with pytest.raises(ValueError, match=r"needs weight.main_grad, a contiguous float32 tensor of shape \(37, 50\)"):
        layer(torch.randn(2, 50))


@each_recipe
def test_stochastic_rounding_follows_the_seed_and_leaves_forward_alone(scaling):
    dense, x, grad = nn.Linear(100, 75), torch.randn(129, 100), torch.randn(129, 75)
    layer, runs = converted(dense, TrainingRecipe(scaling, stochastic_rounding=True)), []
    for seed in 1, 1, 2:
        torch.manual_seed(seed)
        runs.append(step(layer, x, grad))
    assert_all_exact(runs[0], runs[1])
    assert [torch.equal(*pair) for pair in zip(runs[1], runs[2], strict=True)] == [True, False, False, True]
    assert all(relative_error(*pair) < 0.09 for pair in zip(runs[0], step(dense, x, grad), strict=True))


@each_recipe
def test_only_a_float8_input_is_kept_and_backward_frees_it(scaling):
    layer, kept = Float8Linear(256, 256, dtype=torch.bfloat16, recipe=scaling), []

    def pack(tensor):
        if tensor is not layer.weight:
            kept.append((tensor.nbytes, StorageWeakRef(tensor.untyped_storage())))
        return tensor

    x = torch.randn(512, 256, dtype=torch.bfloat16, requires_grad=True) + 1
    dense_bytes, dense = x.nbytes, StorageWeakRef(x.untyped_storage())
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        out = layer(x)
    del x
    gc.collect()
    assert dense.expired()
    assert 0.5 < sum(size for size, _ in kept) / dense_bytes <= 0.55
    out.sum().backward()
    assert all(storage.expired() for _, storage in kept)


def test_a_weight_that_changed_before_backward_and_a_second_derivative_are_refused():
    layer, x = Float8Linear(8, 8), torch.randn(4, 8, requires_grad=True)
    (grad,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        grad.sum().backward()
    out = layer(x)
    nn.init.zeros_(layer.weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@each_recipe
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_an_overflow_reaches_the_gradients_where_a_loss_scaler_looks(scaling, bad):
    dense, x, grad = case()
    grad[1, 2, 3] = bad
    assert not any(result.isfinite().all() for result in step(converted(dense, scaling), x, grad)[1:])


def mlp(recipe):
    return converted(nn.Sequential(nn.Linear(50, 64), nn.ReLU(), nn.Linear(64, 37, bias=False)), recipe)


@each_recipe
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_changes_no_bit(scaling, use_reentrant):
    model, (_, x, grad) = mlp(scaling), case()
    actual = step(model, x, grad, lambda x: checkpoint(model, x, use_reentrant=use_reentrant))
    assert_all_exact(actual, step(model, x, grad))


@pytest.mark.parametrize(
    ("scaling", "backend"),
    [
        ("tensorwise", "aot_eager"),
        pytest.param("rowwise", "aot_eager", marks=pytest.mark.slow),
        pytest.param("mxfp8", "inductor", marks=pytest.mark.slow),
    ],
)
def test_one_compiled_graph_serves_all_token_counts_with_the_eager_bits(device, scaling, backend):
    torch.compiler.reset()
    model = mlp(scaling).to(device)
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    for tokens, stance in (45, "default"), (70, "fail_on_recompile"), (96, "fail_on_recompile"):
        _, x, grad = case((tokens,), device=device)
        with torch.compiler.set_stance(stance):
            assert_all_exact(step(model, x, grad, compiled), step(model, x, grad))


def test_compiling_with_checkpointing_autocast_and_stochastic_rounding():
    torch.compiler.reset()
    model, (_, x, grad) = mlp(TrainingRecipe("rowwise", stochastic_rounding=True)), case()

    def call(x):
        with torch.autocast("cpu", torch.bfloat16):
            return checkpoint(model, x, use_reentrant=False)

    runs = []
    for function in call, torch.compile(call, backend="aot_eager", fullgraph=True):
        torch.manual_seed(1)
        runs.append(step(model, x, grad, function))
    assert_all_exact(*runs)


@pytest.mark.slow
def test_a_compiled_model_fills_main_grad_and_notices_a_new_recipe():
    torch.compiler.reset()
    model, (_, x, grad) = mlp("tensorwise"), case()
    compiled = torch.compile(model, backend="aot_eager")
    step(model, x, grad, compiled)
    convert_(model, "rowwise", min_features=0)
    expected = step(model, x, grad)
    assert_all_exact(step(model, x, grad, compiled), expected)
    model[0].recipe = dataclasses.replace(model[0].recipe, use_main_grad=True)
    model[0].weight.main_grad = torch.zeros(64, 50)
    assert step(model, x, grad, compiled)[2] is None
    assert_exact(model[0].weight.main_grad, expected[2])


def test_the_profiler_sees_each_phase():
    dense, x, grad = case()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(converted(dense, "rowwise"), x, grad)
    labels = [event.name.removeprefix("f8sub.") for event in profile.events() if event.name.startswith("f8sub.")]
    forward = ["cast_input", "cast_weight", "output"]
    assert labels == [*forward, "cast_gradient", "cast_weight", "input_gradient", "weight_gradient"]


@each_recipe
def test_the_functions_give_the_layers_results(scaling):
    dense, x, grad = case()
    expected = step(converted(dense, scaling), x, grad)
    out, saved = linear_forward(x, dense.weight, dense.bias, scaling)
    assert not out.requires_grad
    assert_all_exact([out, *linear_backward(grad, saved)], expected)
    saved = linear_forward(x, dense.weight, None, scaling, weight_grad=False)[1]
    assert_all_exact(linear_backward(grad, saved), [expected[1], None, None])
    assert linear_backward(grad, saved, input_grad=False) == (None, None, None)


@each_recipe
def test_the_input_gradient_in_float8(device, scaling):
    dense, x, grad = case((2, 144), 528, 272, device=device, dtype=torch.bfloat16)
    saved = linear_forward(x, dense.weight, dense.bias, scaling)[1]
    expected, actual = linear_backward(grad, saved), linear_backward(grad, saved, float8_input_grad=True)
    assert isinstance(actual.input, Float8Tensor) and tuple(actual.input.block_size) == (1, 1, 16)
    assert relative_error(actual.input.dequantize(), expected.input) < (0.055 if scaling == "tensorwise" else 0.03)
    assert_all_exact(actual[1:], expected[1:])


def test_the_functions_refuse_a_weight_that_changed_between_them():
    dense, x, grad = case()
    saved = linear_forward(x, dense.weight)[1]
    nn.init.ones_(dense.weight)
    with pytest.raises(RuntimeError, match="The weight has changed"):
        linear_backward(grad, saved)
    assert linear_backward(grad, saved, input_grad=False).weight.shape == dense.weight.shape


WEIGHT = torch.ones(3, 4)
BAD_CALLS = {
    "got x \\(2, 5\\), weight": lambda: Float8Linear(4, 3)(torch.ones(2, 5)),
    "bias \\(4,\\)": lambda: linear_forward(WEIGHT, WEIGHT, torch.ones(4)),
    "dtypes differ": lambda: Float8Linear(4, 3)(WEIGHT.half()),
    "floating-point": lambda: Float8Linear(4, 3)(WEIGHT.int()),
    "must be a tensor": lambda: linear_forward([1.0], WEIGHT),
    "call dequantize": lambda: linear_forward(WEIGHT, Float8Tensor.from_hp(WEIGHT)),
    "one device": lambda: linear_forward(WEIGHT, WEIGHT.to("meta")),
    "output's shape": lambda: linear_backward(WEIGHT, linear_forward(WEIGHT, WEIGHT)[1]),
    "second result": lambda: linear_backward(WEIGHT, F.linear(WEIGHT, WEIGHT)),
    "TrainingRecipe or one of": lambda: Float8Linear(4, 3, recipe="blockwise"),
    "scaling must be": lambda: TrainingRecipe("mx"),
    "gradient_dtype must be": lambda: TrainingRecipe(gradient_dtype=torch.float16),
    "True or False": lambda: TrainingRecipe(stochastic_rounding=1),
    "mm_config must be": lambda: TrainingRecipe(mm_config="fast"),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_is_named(message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        BAD_CALLS[message]()
