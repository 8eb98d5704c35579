"""Steps, tokens and loss under the loops that people write."""

import copy
import dataclasses
import math
from collections import UserDict, namedtuple

import pytest
import torch
from torch import nn
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint

import otel_train
from tests.support.models import (
    Gpt,
    clean,
    gpt_flops,
    ids,
    loss_of,
    model_t,
    needs_torch,
    sgd,
    train,
)


@pytest.fixture
def model():
    return Gpt()


@pytest.fixture
def run(model):
    return otel_train.instrument(model)


def totals(run):
    now = clean(run)
    return now.steps, now.tokens, now.flops / gpt_flops()


def backward(model, weight=1.0):
    loss = loss_of(model(ids())) * weight
    loss.backward()
    return loss.item()


def test_accumulation_with_a_short_last_step(model, run):
    optimizer = sgd(model)
    for size in (4, 4, 2):
        parts = [backward(model, 1 / size) for _ in range(size)]
        optimizer.step()
        optimizer.zero_grad()
        assert clean(run).loss == pytest.approx(sum(parts))
    assert totals(run) == (3, 640, 10)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("kind", [torch.amp.GradScaler, ShardedGradScaler])
def test_a_gradient_scaler_skips_one_step_of_five(model, run, monkeypatch, kind, fused):
    if kind is ShardedGradScaler:
        needs_torch("2.6" if fused else "2.4", "a fused optimizer under ShardedGradScaler")
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    scaler, optimizer = (
        kind("cpu", init_scale=1024.0),
        torch.optim.AdamW(model.parameters(), fused=fused),
    )
    try:
        for step in range(5):
            loss = loss_of(model(ids()))
            scaler.scale(loss).backward()
            if step == 2:
                model.head.bias.grad[0] = math.inf
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            assert (clean(run).loss, clean(run).loss_scale) == (
                loss.item(),
                1024 if step < 3 else 512,
            )
    finally:
        if kind is ShardedGradScaler:
            torch.distributed.destroy_process_group()
    assert (*totals(run), clean(run).skipped_steps, clean(run).nonfinite_steps) == (5, 320, 5, 1, 0)


def test_two_optimizers_make_one_step_and_each_shows_its_rate(model, run):
    matrices = [p for p in model.parameters() if p.dim() == 2]
    others = [p for p in model.parameters() if p.dim() != 2]
    optimizers = torch.optim.SGD(matrices, lr=0.02), torch.optim.AdamW(others, lr=0.003)
    for _ in range(3):
        backward(model)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert (*totals(run), clean(run).learning_rates) == (3, 192, 3, {"0": 0.02, "1": 0.003})


def test_an_optimizer_that_calls_its_parents_step_makes_one_step(model, run):
    class Child(torch.optim.SGD):
        def step(self):
            super().step()

    sgd(model)  # torch hooks a class's step when it makes the first instance
    train(model, 3, optimizer=Child(model.parameters(), lr=0.1))
    assert totals(run) == (3, 192, 3)


def test_an_optimizer_for_each_parameter_inside_backward_makes_one_step(model, run):
    optimizers = {p: torch.optim.SGD([p], lr=0.01) for p in model.parameters()}

    def update(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in optimizers:
        parameter.register_post_accumulate_grad_hook(update)
    losses = [backward(model) for _ in range(3)]
    assert (*totals(run), clean(run).loss) == (3, 192, 3, losses[-1])
    assert clean(run).learning_rates == {"0": 0.01}


@pytest.mark.parametrize("wrap", [nn.Parameter, lambda tensor: tensor])
def test_an_optimizer_of_fp32_copies_ends_steps(model, run, wrap):
    model.bfloat16()
    masters = {p: wrap(p.detach().float()) for p in model.parameters()}
    optimizer = torch.optim.SGD(masters.values(), lr=0.01)
    for _ in range(3):
        loss = backward(model)
        for parameter, master in masters.items():
            master.grad, parameter.grad = parameter.grad.float(), None
        norm = clip_grad_norm_(list(masters.values()), 1.0)
        optimizer.step()
        for parameter, master in masters.items():
            parameter.data.copy_(master)
    assert (*totals(run), clean(run).loss, clean(run).grad_norm) == (3, 192, 3, loss, norm.item())


@pytest.mark.parametrize("other_first", [True, False])
def test_a_second_model_training_beside_ours_changes_nothing(model, run, other_first):
    other = copy.deepcopy(model)
    optimizer, other_optimizer = sgd(model), sgd(other, lr=0.5)

    def train_other():
        backward(other, 100)
        clip_grad_norm_(other.parameters(), 1.0)
        other_optimizer.step()

    for _ in range(3):
        if other_first:
            train_other()
        first = backward(model)
        train_other()
        second = backward(model)
        optimizer.step()
        now = clean(run)
        assert (now.loss, now.grad_norm) == (pytest.approx(first + second), None)
    assert (*totals(run), now.learning_rates) == (3, 384, 6, {"0": 0.01})


@pytest.mark.parametrize("ours", ["generator", "critic"])
def test_each_side_of_a_gan_shows_its_own_loss(ours):
    models = {"generator": nn.Linear(4, 4), "critic": nn.Linear(4, 1)}
    run = otel_train.instrument(models[ours])
    optimizers, losses = {name: sgd(model) for name, model in models.items()}, {}
    for _ in range(3):
        fake = models["generator"](torch.randn(8, 4))
        for name, inputs, sign in (("critic", fake.detach(), 1), ("generator", fake, -1)):
            optimizers[name].zero_grad()
            losses[name] = sign * models["critic"](inputs).mean()
            losses[name].backward()
            optimizers[name].step()
    assert (clean(run).steps, clean(run).loss) == (3, losses[ours].item())


@pytest.mark.parametrize(
    ("delay", "steps"), [(1, 30), (2, 30), (10, 31)], ids=["SAC", "TD3", "late"]
)
def test_optimizers_that_take_turns_end_one_step_in_a_round(delay, steps):
    """An actor that first comes late in the run ends one step, since it might be taking over."""
    agent = nn.ModuleDict({"critic": nn.Linear(4, 1), "actor": nn.Linear(4, 4)})
    optimizers = {"critic": sgd(agent.critic, lr=0.01), "actor": sgd(agent.actor, lr=0.02)}
    run = otel_train.instrument(agent)

    def update(name, loss):
        optimizers[name].zero_grad()
        loss.backward()
        optimizers[name].step()
        return loss.item()

    for number in range(1, 31):
        critic_loss = update("critic", agent.critic(torch.randn(8, 4)).square().mean())
        if number % delay == 0:
            update("actor", -agent.critic(agent.actor(torch.randn(8, 4))).mean())
    now = clean(run)
    assert (now.steps, now.loss, now.learning_rates) == (steps, critic_loss, {"0": 0.01, "1": 0.02})


def test_heads_that_take_turns_on_one_trunk_each_have_a_step():
    net = nn.ModuleDict({name: nn.Linear(4, 4) for name in ("trunk", "tags", "parse")})
    run, optimizers = otel_train.instrument(net), {name: sgd(net[name]) for name in net}
    for number, head in enumerate(["tags", "parse", "parse", "tags"] * 3, 1):
        (loss := net[head](net.trunk(torch.randn(8, 4))).square().mean()).backward()
        optimizers[head].step()
        optimizers["trunk"].step()
        net.zero_grad()
        assert (clean(run).steps, clean(run).loss) == (number, loss.item())


def test_lbfgs_is_one_step_with_the_first_calls_loss(model, run):
    optimizer, batch, losses = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=5), ids(), []

    def closure():
        optimizer.zero_grad()
        losses.append(loss_of(model(batch)))
        losses[-1].backward()
        return losses[-1]

    optimizer.step(closure)
    assert (len(losses), *totals(run), clean(run).loss) == (5, 1, 320, 5, losses[0].item())


def test_several_forwards_in_one_loss_all_count_and_one_left_out_does_not(model, run):
    loss = loss_of(model(ids()) - model(ids()))
    model(ids())
    loss.backward(retain_graph=True)
    loss.backward(torch.tensor(0.5))
    sgd(model).step()
    assert (*totals(run), clean(run).loss) == (1, 128, 2, pytest.approx(1.5 * loss.item()))


def test_training_in_eval_mode_is_training(model, run):
    train(model.eval(), 3)
    assert (*totals(run), clean(run).phase_seconds["eval"]) == (3, 192, 3, 0)


def test_an_output_changed_in_place_still_counts(model, run):
    model(ids()).div_(2).mean().backward()
    sgd(model).step()
    assert totals(run) == (1, 64, 1)


def test_eval_and_copies_of_the_model_count_nothing(model, run):
    average = torch.optim.swa_utils.AveragedModel(model)
    for _ in range(2):
        train(model)
        average.update_parameters(model)
        loss_of(average(ids())).backward()
        for context in (torch.no_grad, torch.inference_mode, torch.enable_grad):
            for mode in (False, True):
                with context():
                    model.train(mode)(ids())
    assert totals(run) == (2, 128, 2)


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputing_the_whole_model_counts_once(model, run, reentrant):
    optimizer, anchor = sgd(model), torch.zeros((), requires_grad=True)
    for _ in range(2):
        loss = loss_of(
            checkpoint(lambda x, a: model(x) + a, ids(), anchor, use_reentrant=reentrant)
        )
        loss.backward()
        optimizer.step()
    assert (*totals(run), clean(run).loss) == (2, 128, 2, loss.item())


def test_a_forward_that_is_called_directly_counts(model, run):
    optimizer = sgd(model)
    for call in (model.forward, model, model.forward, model.forward):
        loss_of(call(ids())).backward()
        optimizer.step()
    assert (*totals(run), clean(run).samples) == (4, 256, 4, 8)


def test_a_forward_that_raises_or_is_interrupted_spoils_no_later_step(model, run):
    for error in (torch.OutOfMemoryError, KeyboardInterrupt):

        def fail(*_, error=error):
            raise error

        hook = model.head.register_forward_pre_hook(fail)
        with pytest.raises(error):
            model(ids())
        hook.remove()
        train(model)
    assert totals(run) == (2, 128, 2)
    assert not torch.overrides._get_current_function_mode_stack()


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    tokens: torch.Tensor
    attention_mask: torch.Tensor
    texts: list


Pair = namedtuple("Pair", "tokens attention_mask texts")


class TakesBatch(Gpt):
    def forward(self, batch):
        return super().forward(batch["tokens"] if hasattr(batch, "keys") else batch.tokens)


@pytest.mark.parametrize("pack", [dict, UserDict, Record, Pair])
def test_a_batch_may_be_packed_in_anything_and_change_its_length(pack):
    model = TakesBatch()
    run = otel_train.instrument(model)
    for length in (32, 8):
        mask = (torch.arange(length) < 5).expand(2, -1)
        batch = pack(tokens=ids(2, length), attention_mask=mask, texts=["a", "b"])
        train(model, 1, lambda batch=batch: (batch,))
    now = clean(run)
    assert (now.tokens, now.padding_tokens, now.samples) == (80, 60, 4)
    assert now.flops == gpt_flops() + gpt_flops(length=8)


def test_padding_and_labels_are_parts_of_the_tokens():
    model, first_40 = model_t(), (torch.arange(64) < 40).view(2, 32)
    with otel_train.instrument(model) as masked:
        train(model, 1, lambda: (ids(), first_40.long()))
    with otel_train.instrument(model) as labelled:
        train(model, 1, lambda: {"input_ids": ids(), "labels": ids().masked_fill(first_40, -100)})
    found = [(n.tokens, n.padding_tokens, n.label_tokens) for n in map(clean, (masked, labelled))]
    assert found == [(64, 24, None), (64, None, 24)]


def test_embeddings_given_in_place_of_ids_are_tokens():
    model = model_t()
    run = otel_train.instrument(model)
    train(model, 1, lambda: {"inputs_embeds": model.get_input_embeddings()(ids())})
    assert (clean(run).tokens, clean(run).token_flops) == (64, 638_976)


def test_a_class_embedding_is_no_token_input():
    class Conditioned(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.conv = nn.Embedding(10, 3), nn.Conv2d(3, 3, 1)

        def forward(self, image, kind):
            return self.conv(image + self.embed(kind)[..., None, None])

    model = Conditioned()
    run = otel_train.instrument(model)
    train(model, 1, lambda: (torch.ones(5, 3, 4, 4), torch.arange(5)))
    assert (clean(run).tokens, clean(run).samples) == (None, 5)


def test_200_forwards_without_a_step_warn_once(caplog):
    model = nn.Linear(1, 1)
    otel_train.instrument(model)
    for count in range(1, 451):
        model(torch.ones(1)).backward()
        assert len(caplog.messages) == (count >= 200)
    assert "run.step()" in caplog.messages[0]


def test_gradients_from_autograd_grad_count_with_a_step_by_hand(model, run):
    for _ in range(2):
        loss = loss_of(model(ids()))
        torch.autograd.grad(loss, list(model.parameters()))
        run.record(loss=loss)
        run.step()
    assert (*totals(run), clean(run).loss) == (2, 128, 2, loss.item())


def test_a_nan_is_counted_and_a_spike_stays_in_the_maximum(model, run):
    optimizer = sgd(model, lr=0)
    losses = []
    for weight in (1, 1000, math.nan):
        losses.append(backward(model, weight))
        optimizer.step()
    now = clean(run)
    assert (now.nonfinite_steps, now.loss, now.loss_max) == (1, None, losses[1])


def test_a_notebook_cell_run_twice_counts_each_step_once():
    for _ in range(2):
        model = Gpt()
        run = otel_train.instrument(model)
        train(model, 2)
    assert otel_train.instrument(model) is run
    train(model, 2)
    assert totals(run) == (4, 256, 4)


def test_the_norm_is_the_first_one_and_covers_sets_clipped_apart(model, run):
    needs_torch("2.6", "get_total_norm")
    backward(model)
    whole = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]).item()
    parameters = list(model.parameters())
    for part in (parameters[:3], parameters[3:], parameters[:3]):
        clip_grad_norm_(part, 1e-4)
    sgd(model).step()
    assert clean(run).grad_norm == pytest.approx(whole)


def test_a_norm_of_the_gradients_counts_without_clipping_and_one_of_the_weights_does_not(
    model, run
):
    needs_torch("2.6", "get_total_norm")
    backward(model)
    torch.nn.utils.get_total_norm(list(model.parameters()))
    norm = torch.nn.utils.get_total_norm([p.grad for p in model.parameters()])
    sgd(model).step()
    assert clean(run).grad_norm == norm.item()


@pytest.mark.parametrize("zeroed_by", ["model", "optimizer"])
def test_a_batch_that_is_thrown_away_takes_its_loss_and_norm_with_it(model, run, zeroed_by):
    optimizer = sgd(model)
    for spike in (1000, 1):
        {"model": model, "optimizer": optimizer}[zeroed_by].zero_grad()
        loss = spike * loss_of(model(ids()))
        loss.backward()
        norm = clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    assert (clean(run).loss, clean(run).grad_norm) == pytest.approx((loss.item(), norm.item()))


def test_gradients_that_are_set_aside_and_put_back_keep_their_loss(model, run):
    optimizer, loss = sgd(model), loss_of(model(ids()))
    loss.backward()
    gradients = [p.grad for p in model.parameters()]
    optimizer.zero_grad()
    for parameter, gradient in zip(model.parameters(), gradients, strict=True):
        parameter.grad = gradient
    optimizer.step()
    assert clean(run).loss == pytest.approx(loss.item())


def test_a_norm_counts_if_any_of_its_parameters_is_ours(model, run):
    before, after = nn.Linear(32, 32), nn.Linear(32, 1)
    loss_of(after(before(model(ids())))).backward()
    norm = clip_grad_norm_(nn.Sequential(before, model, after).parameters(), 1.0)
    sgd(model).step()
    assert clean(run).grad_norm == pytest.approx(norm.item())


def test_a_forward_that_keeps_its_loss_and_returns_nothing_counts():
    class Keeper(Gpt):
        def forward(self, ids):
            self.loss = loss_of(super().forward(ids))

    run = otel_train.instrument(model := Keeper())
    model(ids())
    model.loss.backward()
    sgd(model).step()
    assert (clean(run).tokens, clean(run).flops) == (64, gpt_flops())


def test_without_a_backward_one_line_says_how_to_give_the_loss(model, run, capfd):
    torch.autograd.grad(loss_of(model(ids())), list(model.parameters()))
    sgd(model).step()
    run.close()
    assert (clean(run).steps, clean(run).loss) == (1, None)
    assert capfd.readouterr().err.count("run.record(loss=") == 1


def test_gradient_caching_shows_the_loss_once(model, run):
    optimizer = sgd(model)
    for step in (1, 2):
        batch = ids()
        with torch.no_grad():
            states = model(batch)
        loss = loss_of(states.requires_grad_())
        loss.backward()

        def recompute(_, batch=batch, states=states):
            with torch.enable_grad():
                (model(batch) * states.grad).sum().backward()

        stand_in = loss.detach().requires_grad_()
        stand_in.register_hook(recompute)
        stand_in.backward()
        optimizer.step()
        assert (clean(run).steps, clean(run).loss) == (step, pytest.approx(loss.item()))


def test_a_norm_that_is_only_this_ranks_part_is_absent_and_one_line_says_so(model, run, capfd):
    needs_torch("2.6", "clip_grads_with_norm_")
    from torch.distributed.tensor import Partial

    loss_of(model(ids())).backward()
    part = nn.Parameter(torch.ones(()), requires_grad=False)
    part.placements = [Partial()]
    nn.utils.clip_grads_with_norm_(list(model.parameters()), 1.0, part)
    sgd(model).step()
    run.close()
    assert clean(run).grad_norm is None
    assert capfd.readouterr().err.count("run.record(grad_norm=") == 1


def test_another_models_zero_grad_in_a_closure_drops_no_micro_batch(model, run):
    losses = []

    def micro_batch():
        Gpt().zero_grad()
        losses.append(loss_of(model(ids())))
        losses[-1].backward()

    micro_batch()
    sgd(model).step(micro_batch)
    assert clean(run).loss == pytest.approx(sum(losses).item())


@pytest.mark.parametrize("returns", ["detached", "attached"])
def test_a_backward_inside_a_forward_is_counted_once(returns):
    class TrainsItself(nn.Linear):
        def forward(self, x):
            loss = super().forward(x).square().mean()
            if returns == "detached":
                loss.backward()
                return loss.detach()
            hidden = super().forward(x).detach().requires_grad_()
            hidden.square().mean().backward()
            return loss

    model = TrainsItself(4, 4)
    run, optimizer = otel_train.instrument(model), sgd(model)
    for _ in range(3):
        loss = model(torch.ones(5, 4))
        if loss.requires_grad:
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    now = clean(run)
    assert (now.steps, now.samples, now.loss) == (3, 15, pytest.approx(loss.item()))
