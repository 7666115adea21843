"""Small blocks: what is traced, the report, and the way back when Dynamo cannot go on."""

import copy
import gc
import pickle
import sys
import warnings

import peft
import pytest
import torch
import torch.nn.functional as F
from comparison import layout
from small_models import Block, Model, gradients, inputs
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import normkit
from normkit.patching import frames

pytestmark = pytest.mark.filterwarnings("error:normkit")

TRACED = ["norm(x) * scale", "norm(x + gate * y)", "x + gate * y"]


def assert_warns_once_and_is_right(model, stock, match, lengths=(5, 5)):
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "normkit")
        for tokens in lengths:
            torch.testing.assert_close(gradients(model, tokens), gradients(stock, tokens))
    (message,) = [str(warning.message) for warning in caught if "normkit" in str(warning.message)]
    assert match in message


def test_the_report_tells_what_ran_and_unpatch_undoes_it(calls):
    model = Model()
    before, expected = layout(model), gradients(model)
    report = normkit.patch(model, strict=True)
    torch.testing.assert_close(gradients(model), expected)
    assert str(report).splitlines() == [
        "normkit: 6 sites fused, 0 skipped",
        *("  fused norm(x) * scale: 2", "    blocks.*.first (2)"),
        *("  fused norm(x + gate * y): 2", "    blocks.*.second (2)"),
        *("  fused x + gate * y: 2", "    blocks.*/residual (2)"),
    ]
    assert len(calls) == 6
    normkit.unpatch(model)
    assert layout(model) == before


def test_blocks_share_their_graphs_and_two_serve_every_length(calls):
    model, stock, counters = Model(depth=10), Model(depth=10), torch._dynamo.utils.counters["stats"]
    torch._dynamo.reset()
    normkit.patch(model)
    graphs_before = counters["unique_graphs"]
    for tokens in range(3, 14):
        torch.testing.assert_close(gradients(model, tokens), gradients(stock, tokens), rtol=1e-3, atol=1e-3)
    assert counters["unique_graphs"] - graphs_before <= 2
    assert len(calls) == 11 * 10 * len(TRACED)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))], ids=["copy", "pickle"]
)
def test_a_clone_is_traced_and_independent(clone, calls):
    model = Model()
    normkit.patch(model)
    expected = gradients(model)
    twin = clone(model)
    nn.init.zeros_(model.blocks[0].linear.weight)
    normkit.unpatch(model)
    torch.testing.assert_close(gradients(twin), expected)
    assert len(calls) == 2 * 2 * len(TRACED)


def test_lora_added_after_the_first_step(calls):
    def adapted(model):
        torch.manual_seed(4)
        return peft.inject_adapter_in_model(
            peft.LoraConfig(r=2, target_modules=["linear"], init_lora_weights=False), model
        )

    model = Model()
    normkit.patch(model)
    gradients(model)
    torch.testing.assert_close(gradients(adapted(model)), gradients(adapted(Model())))
    assert len(calls) == 2 * 2 * len(TRACED)


class CheckpointsItself(Block):
    def forward(self, x, scale):
        return checkpoint(lambda x: F.dropout(Block.forward(self, x, scale)).sin(), x, use_reentrant=False)


def test_a_checkpoint_inside_a_block_draws_the_same_dropout_again(calls):
    model = Model(CheckpointsItself)
    expected = gradients(model)
    normkit.patch(model)
    torch.testing.assert_close(gradients(model), expected)
    assert len(calls) == 2 * 2 * len(TRACED)


def test_a_block_is_traced_inside_its_checkpoint_wrapper():
    model = Model()
    expected = gradients(model)
    model.blocks = nn.ModuleList(map(checkpoint_wrapper, model.blocks))
    report = normkit.patch(model)
    torch.testing.assert_close(gradients(model), expected)
    assert sorted(report.kinds) == sorted(TRACED)
    assert "forward" not in vars(model.blocks[0])


def test_a_single_block_and_a_head_outside_the_blocks_are_traced():
    model = Model()
    model.head = Block()
    for root, names in ((model, {"blocks.0", "blocks.1", "head"}), (Block(), {""})):
        normkit.patch(root)
        assert {
            name for name, part in root.named_modules() if isinstance(part, Block) and "forward" in vars(part)
        } == names


class Listing(TorchDispatchMode):
    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(str(func))
        return func(*args, **(kwargs or {}))


def test_a_dispatch_mode_sees_a_block_that_dynamo_skips():
    model, seen = Model(), []
    normkit.patch(model)
    with torch.compiler.set_stance("force_eager"), Listing(seen):
        model(*inputs())
    assert seen.count("aten.addmm.default") == 2


def test_a_block_is_traced_under_a_dispatch_mode_which_sees_its_operators():
    model, seen = Model(), []
    report = normkit.patch(model)
    with Listing(seen):
        model(*inputs())
    assert (seen.count("normkit.row_norm.default"), seen.count("aten.addmm.default")) == (6, 2)
    assert sorted(report.kinds) == sorted(TRACED)


class Untraceable(Block):
    def forward(self, x, scale):
        if x.sum() > 1e9:
            x = -x
        return super().forward(x, scale)


def test_a_block_with_a_graph_break_is_traced_in_pieces():
    model = Model(Untraceable)
    expected, report = gradients(model), normkit.patch(model)
    torch.testing.assert_close(gradients(model), expected)
    assert (report.kinds, report.skipped) == (dict.fromkeys(TRACED, 2), {})


class BreaksInALoop(Block):
    def forward(self, x, scale):
        for _ in range(2):
            x = self.first(x) * (1 + scale) if x.sum() < 1e9 else x
        return x


def test_a_block_that_cannot_be_traced_in_pieces_keeps_its_fused_norms():
    model = Model(BreaksInALoop)
    report = normkit.patch(model)
    assert_warns_once_and_is_right(model, Model(BreaksInALoop), "Dynamo cannot trace it")
    assert (report.kinds, list(report.skipped)) == ({"norm(x)": 2}, ["blocks.0", "blocks.1"])
    assert "graph_breaks" in report.advice


class Opaque(Block):
    @torch.compiler.disable
    def forward(self, x, scale):
        return super().forward(x, scale)


def test_a_block_that_is_closed_to_dynamo_keeps_its_fused_norms():
    model = Model(Opaque)
    expected, report = gradients(model), normkit.patch(model)
    torch.testing.assert_close(gradients(model), expected)
    assert (report.kinds, list(report.skipped)) == ({"norm(x)": 2}, ["blocks.0", "blocks.1"])


class Labelled(Block):
    def forward(self, x, scale):
        return super().forward(x.roll(len(self.label), 1), scale)


def test_a_block_that_is_different_in_every_call_is_given_up_between_two_calls(monkeypatch):
    monkeypatch.setattr(frames, "_MOST_TRACES", 2)
    model, stock = Model(Labelled), Model(Labelled)
    model.checkpoints, report = True, normkit.patch(model)
    with pytest.warns(RuntimeWarning, match="has had to trace forward 2 times"):  # noqa: PT031
        for number in range(4):
            for block in (*model.blocks, *stock.blocks):
                block.label = "i" * number
            torch.testing.assert_close(gradients(model), gradients(stock))
    assert set(report.skipped) == {"blocks.0", "blocks.1"}


def test_a_hook_added_later_is_called():
    model, stock = Model(), Model()
    report = normkit.patch(model)
    gradients(model)
    for each in (model, stock):
        each.blocks[1].linear.register_forward_hook(lambda _, __, out: 2 * out)
    torch.testing.assert_close(gradients(model), gradients(stock))
    assert (report.kinds, report.skipped) == (dict.fromkeys(TRACED, 2), {})


def test_bad_input_gets_the_stock_error_and_costs_the_next_call_nothing():
    model = Model()
    report = normkit.patch(model)
    with pytest.raises(RuntimeError, match="must match the size of tensor") as raised:
        model(torch.randn(2, 5, 8), torch.randn(3, 1, 8))
    assert type(raised.value) is RuntimeError
    gradients(model)
    assert (sorted(report.kinds), report.skipped) == (sorted(TRACED), {})


@pytest.mark.usefixtures("fresh_dynamo")
def test_the_users_own_compile_takes_in_traced_blocks(calls):
    model = Model()
    expected = gradients(model)
    normkit.patch(model)
    torch.testing.assert_close(gradients(torch.compile(model, backend="eager", fullgraph=True)), expected)
    assert sum(call["gate"] is not None for call in calls) == 4


@pytest.mark.usefixtures("fresh_dynamo")
def test_the_users_own_compile_spares_a_model_in_the_same_graph_that_is_not_patched(calls):
    student, teacher = Model(), Model()
    normkit.patch(student)
    normkit.unpatch(student.blocks[1])
    distance = torch.compile(
        lambda *given: student(*given) - teacher(*given), backend="eager", fullgraph=True
    )
    assert distance(*inputs()).abs().max() < 1e-5
    assert len(calls) == len(TRACED)


def test_a_call_takes_no_reference_that_is_not_its_own():
    """A function of torch 2.6 and 2.7 did so from None, and a long run then crashed."""
    norm, x = torch.nn.RMSNorm(8), torch.ones(8)
    normkit.patch(norm)
    norm(x)
    gc.collect()
    before = sys.getrefcount(None)
    for _ in range(500):
        norm(x)
    assert sys.getrefcount(None) > before - 250
