"""A morphism is an ordinary `nn.Module`."""

import copy
import pickle
import threading

import numpy as np
import pytest
import torch
from torch import func, nn
from torch.nn.utils import parametrize, prune
from torch.utils.data import DataLoader

import quivers
from quivers.changepoint import OnlineDetector
from quivers.dsl import loads
from quivers.errors import CheckError, DataError
from quivers.inference import MCMC, SVI, AutoNormalGuide, Minibatch, Predictive

from support.programs import assert_close, model, normal, tensor

X, Y = tensor([1, 2, 3]), tensor([1, 0, 5])
DATA = {"x": X, "y": Y}
LINE = "object N : FinSet; param w = 1.0; sample a <- Normal(0, 1); observe y : N <- Normal(a + w * x, 1)"
NETWORK = "object N : FinSet; sample a <- Normal(0, 1); let m = net(X); observe y : N <- Normal(a + m, 1)"
ROWS = {"X": tensor(np.random.default_rng(0).normal(3, 2, (8, 2))), "y": tensor(np.arange(8) / 4)}
CALLS = """
object N : FinSet
program inner : Unit -> Real
    param w = 1.0
    return w
program outer : Unit -> Real
    param domain = 2.0
    sample v <- inner()
    return v * domain
"""
short_runs = pytest.mark.filterwarnings("ignore::quivers.errors.ConvergenceWarning")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def line(w=1.0, a=0.5, x=X, y=Y):
    return normal(a) + normal(y, a + w * x)


def density(morphism, data=DATA, **values):
    return morphism.log_joint(None, data | {"a": 0.5} | values)


def sampled(morphism, data, chains=1):
    return MCMC(num_warmup=10, num_samples=10, num_chains=chains, seed=0).run(morphism, None, data)


def trainer(morphism, **options):
    guide = AutoNormalGuide(morphism)
    return SVI(morphism, guide, torch.optim.Adam([*morphism.parameters(), *guide.parameters()], lr=0.05), **options)


class Triple(nn.Module):
    def forward(self, value):
        return 3 * value


class Density(nn.Module):
    def __init__(self, morphism):
        super().__init__()
        self.morphism = morphism

    def forward(self, values):
        return self.morphism.log_joint(None, values)


def as_buffer(morphism):
    del morphism.w
    morphism.register_buffer("w", tensor(3))


TO_THREE = {
    "setattr": lambda m: setattr(m, "w", nn.Parameter(tensor(3))),
    "assign": lambda m: m.load_state_dict({"w": torch.tensor(3.0)}, assign=True),
    "parametrize": lambda m: parametrize.register_parametrization(m, "w", Triple()),
    "to_empty": lambda m: m.to("meta").to_empty(device="cpu").load_state_dict({"w": tensor(3)}),
    "float": lambda m: m.float().w.data.fill_(3),
    "buffer": as_buffer,
}


@pytest.mark.parametrize("how", TO_THREE)
def test_a_replaced_param_is_read_by_the_morphism_its_copies_and_its_compositions(how):
    morphism, nothing = model(LINE), model("let c = 1")
    assert_close(density(morphism), line())
    TO_THREE[how](morphism)
    copies = [copy.deepcopy(morphism), *([] if how == "parametrize" else [pickle.loads(pickle.dumps(morphism))])]
    for each in (morphism, *copies, morphism >> nothing, nothing @ morphism):
        assert_close(density(each), line(3))
    assert {*(morphism >> nothing).parameters()} == {*morphism.parameters()}
    assert {*copies[0].parameters()}.isdisjoint(morphism.parameters())


@short_runs
@pytest.mark.parametrize("how", ["setattr", "parametrize"])
def test_a_replaced_param_is_sampled_with_saved_and_trained(how, tmp_path):
    morphism = model(LINE)
    trainer(morphism).step(None, DATA)
    morphism.w.data.fill_(1)
    TO_THREE[how](morphism)
    sampled(morphism, DATA).save(tmp_path / "result.nc")
    assert_close(density(quivers.load_result(tmp_path / "result.nc").model), line(3))
    quivers.fit(morphism, DATA, method="svi", guide="map", seed=0)
    # Ridge regression, with a penalty on the intercept alone.
    assert_close(morphism.w, np.linalg.solve([[4, 6], [6, 14]], [6, 16])[1], 1e-4)


def test_a_pruned_param_and_one_of_the_wrong_shape():
    morphism = model("object N : FinSet 3; param w : N = 1 + N; observe y : N <- Normal(w, 1)")
    prune.l1_unstructured(morphism, "w", 1)
    assert_close(density(morphism), normal(Y, [0, 2, 3]))
    with pytest.raises(CheckError, match="cannot be shared"):
        morphism @ morphism
    prune.remove(morphism, "w")
    morphism.w = nn.Parameter(torch.ones(1))
    with pytest.raises(DataError, match=r"has shape \(1,\)"):
        density(morphism)


def test_the_params_of_called_and_composed_programs_are_attributes():
    morphism = loads(CALLS)["outer"] @ loads(CALLS)["inner"] @ loads(CALLS)["inner"]
    values = {name: tensor(value) for name, value in {"domain_": 2, "v_w": 3, "w": 4, "w_2": 5}.items()}
    assert_close(torch.stack(func.functional_call(morphism, values, (), strict=True)), [6, 4, 5])
    assert_close(torch.stack(morphism()), [2, 1, 1])
    morphism.load_state_dict(values, assign=True)
    assert_close(torch.stack(morphism()), [6, 4, 5])


def test_programs_that_disagree_on_a_shared_param_do_not_compose():
    file = loads(CALLS)
    file["inner"].w = nn.Parameter(tensor(3))
    with pytest.raises(CheckError, match="different tensors"):
        file["inner"] @ file["outer"]


@short_runs
def test_a_replaced_module_is_called_composed_and_saved(tmp_path):
    morphism, other = model(NETWORK, net=nn.Linear(2, 1)), nn.Sequential(nn.Linear(2, 1), nn.Tanh()).double()
    density(morphism, ROWS)
    morphism.net = other
    sampled(morphism, ROWS).save(tmp_path / "result.nc")
    loaded = quivers.load_result(tmp_path / "result.nc", {"net": nn.Sequential(nn.Linear(2, 1), nn.Tanh())}).model
    for each in (morphism, morphism >> model("let c = 1"), copy.deepcopy(morphism), loaded):
        assert_close(density(each, ROWS), line(1, x=other(ROWS["X"])[:, 0], y=ROWS["y"]))


def test_a_param_that_data_size_keeps_its_precision_and_survives_inference_mode():
    morphism = model("object N : FinSet; param w : N = x; observe y : N <- Normal(w * log(x), 1)").float()
    with torch.inference_mode():
        density(morphism)
    density(morphism).backward()
    assert morphism.w.dtype == torch.float32
    assert_close(morphism.w.grad, (Y - X * X.log()) * X.log(), 1e-6)


def test_svi_trains_after_inference_mode():
    morphism = model(NETWORK, net=nn.Sequential(nn.LazyLinear(1)))
    with torch.inference_mode():
        density(morphism, ROWS)
    before = morphism.net[0].weight.clone()
    trainer(morphism).step(None, ROWS)
    assert (morphism.net[0].weight != before).all()


TRANSFORMS = {
    "grad": func.grad,
    "jacrev": func.jacrev,
    "jacfwd": func.jacfwd,
    "hessian": func.hessian,
    "vmap": lambda f: lambda x: func.vmap(f)(torch.stack([x, 2 * x])),
    "vmap of grad": lambda f: lambda x: func.vmap(func.grad(f))(torch.stack([x, 2 * x])),
    "grad of vmap": lambda f: func.grad(lambda x: func.vmap(f)(torch.stack([x, 2 * x])).sum()),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", ["a", "w", "x", "y"])
def test_torch_func(transform, name):
    wrapped = Density(model(LINE))

    def found(value):
        params = {"morphism.w": value} if name == "w" else {}
        return func.functional_call(wrapped, params, (DATA | {"a": 0.5, name: value},))

    at, apply = DATA.get(name, tensor(0.7)), TRANSFORMS[transform]
    for _ in range(2):
        assert_close(apply(found)(at), apply(lambda value: line(**{name: value}))(at))
    assert_close(func.grad(found)(at), func.grad(lambda value: line(**{name: value}))(at))
    assert_close(density(wrapped.morphism), line())


def test_vmap_checks_every_member_and_takes_indices():
    morphism = model("object N : FinSet; object G : FinSet 3; param b : G = G; observe y : N <- Normal(b[g], s)")
    each = func.vmap(lambda g, s, y: morphism.log_joint(None, {"g": g, "s": s, "y": y}))
    g, y = torch.tensor([[0, 1, 1], [2, 2, 0]]), torch.stack([Y, X])
    assert_close(each(g, tensor([1, 2]), y), torch.stack([normal(Y, g[0], 1), normal(X, g[1], 2)]))
    with pytest.raises(DataError, match="-2"):
        each(g, tensor([1, -2]), y)
    with pytest.raises(DataError, match="equally many"):
        each(g, tensor([1, 2]), y.where(y != 5, torch.nan))


def test_vmap_over_gaps_in_different_places():
    morphism = model("object N : FinSet; observe y : N <- Normal(0 then prev(y), 1)")
    series = tensor([[np.nan, 2, 3], [1, np.nan, 5]])
    found = func.vmap(lambda y: morphism.log_joint(None, {"y": y, "y.missing": [0.5]}))(series)
    assert_close(found, torch.stack([normal([0.5, 1.5, 1]), normal([1, -0.5, 4.5])]))


def test_vmap_over_inputs_and_ensembles():
    morphism = loads("program p(u) : Real -> Real\n  param w = 2.0\n  let z = w * u\n  return z").morphism
    assert_close(func.vmap(morphism, randomness="different")(X), 2 * X)
    assert_close(func.vmap(morphism, randomness="different")(X.repeat(2, 1)), 2 * X.repeat(2, 1))
    members = func.vmap(lambda w: func.functional_call(morphism, {"w": w}, (3.0,)), randomness="different")
    assert_close(members(X), 3 * X)


def test_vmap_over_draws():
    morphism = loads("program p(u) : Real -> Real\n  sample z <- Normal(2 * u, u * 1e-12)\n  return z").morphism
    assert_close(func.vmap(morphism, randomness="same")(X), 2 * X)


def test_torch_compile():
    morphism = model(NETWORK, net=nn.Linear(2, 1).double())
    compiled = torch.compile(lambda rows: density(morphism, rows | {"X": 2 * rows["X"]}), backend="eager")
    for rows in (ROWS, {key: values[:5] for key, values in ROWS.items()}):
        both = compiled(rows), line(x=morphism.net(2 * rows["X"])[:, 0], y=rows["y"])
        assert_close(*both)
        assert_close(*(torch.autograd.grad(each, morphism.net.weight)[0] for each in both))
    assert torch.compile(loads(CALLS)["outer"], backend="eager")() == 2


@pytest.mark.parametrize(
    ("text", "given", "truth"),
    [
        (
            "object N, K : FinSet; data X : N * K = [u, v]; observe y : N <- Normal(X @ (K == 1), 1)",
            lambda t: {"u": Y, "v": t, "y": t * t},
            lambda t: normal(t * t, t),
        ),
        (
            "object N, G : FinSet; data m, s : G; observe y : N <- Normal(m[g] * s[g], 1)",
            lambda t: {"m": dict(zip("cab", t, strict=True)), "s": {"b": 1, "c": 2, "a": 3}, "g": [*"aac"], "y": Y},
            lambda t: normal(Y, t[[1, 1, 0]] * tensor([3, 3, 2])),
        ),
        (
            "object N : FinSet; observe y : N <- Normal(dose, 1)",
            lambda t: {"Dose": [t[0], 0.0, t[2]], "y": (t * tensor([2, 1, 1])).where(Y > 0, torch.nan).float()},
            lambda t: normal(2 * t[0], t[0]) + normal(0.0),
        ),
        (
            "object N : FinSet 3; sample z : N <- Normal(0, 1); observe y : N <- Normal(z, s)",
            lambda t: {"z": list(t), "s": t[1], "y": t[:, None].flip(0)},
            lambda t: normal(t) + normal(t.flip(0), t, t[1]),
        ),
    ],
    ids=["stacked", "joined by label", "listed and missing", "latent"],
)
def test_gradients_reach_a_tensor_wherever_it_is_given(text, given, truth):
    morphism, values = model(text), tensor([1, 2, 3]).requires_grad_()
    found, expected = morphism.log_joint(None, given(values)), func.grad(truth)(values)
    assert_close(found, truth(values))
    assert_close(torch.autograd.grad(found, values)[0], expected)
    assert_close(func.jacfwd(lambda t: morphism.log_joint(None, given(t)))(values), expected)


def test_gradients_reach_inputs_and_first_rows():
    text = "object T : FinSet 4\nprogram p(u) : T -> T\n  observe y : T <- Normal(2 * prev(y) + u, 1e-12)\n  return y"
    morphism = loads(text).morphism
    slopes = func.grad(lambda u, y: morphism(list(u), (), {"y": y})[-1], (0, 1))(torch.ones(4), torch.ones(1))
    assert_close(torch.cat(slopes), [0, 4, 2, 1, 8])


def test_hooks_see_each_real_call_once():
    text = "object N : FinSet\nprogram p : N -> N\n  let s = exp(net(X))\n  observe y : N <- Normal(s, s)\n  return y"
    morphism, seen = loads(text, {"net": nn.Linear(2, 1)}).morphism, []
    morphism.net.register_forward_hook(lambda module, inputs, output: seen.append(inputs[0]))
    morphism.register_forward_hook(lambda module, inputs, output: -output.abs())
    morphism.log_joint(None, ROWS)
    assert (morphism(None, (), {"X": ROWS["X"]}) < 0).all()
    assert_close(torch.stack(seen), ROWS["X"].expand(2, 8, 2), 1e-6)
    assert (copy.deepcopy(morphism)(None, (), {"X": ROWS["X"]}) < 0).all()


def test_svi_runs_the_hooks_of_a_param():
    morphism, steps = model(LINE), []
    svi = trainer(morphism)
    svi.step(None, DATA)
    assert svi.backend == "native"
    morphism.w.register_hook(lambda gradient: gradient * 0 + 7)
    morphism.w.register_post_accumulate_grad_hook(lambda w: steps.append(w.grad.item()))
    svi.run(None, DATA, 3)
    assert steps == [7, 7, 7]


def test_a_module_with_only_float32_buffers_updates_them_once_a_call():
    norm = nn.BatchNorm1d(2, affine=False)
    morphism = model("object N, D : FinSet; data X : N * D; observe y : N <- Normal(sum(net(X), D), 1)", net=norm)
    morphism.simulate(None, (), {"X": ROWS["X"]})
    assert_close(norm.running_mean, 0.1 * ROWS["X"].mean(0), 1e-6)


@pytest.mark.parametrize("minibatch", [None, Minibatch("N", 4)])
def test_svi_trains_a_norm_but_draws_without_it(minibatch):
    norm = nn.BatchNorm1d(2, momentum=None)
    svi = trainer(model(NETWORK, net=nn.Sequential(norm, nn.Dropout(), nn.Linear(2, 1))), minibatch=minibatch)
    svi.run(None, ROWS, 10)
    assert_close(norm.running_mean, ROWS["X"].mean(0), 1e-5)
    count = norm.num_batches_tracked.item()
    svi.diagnose(100)
    drawn = svi.sample(2)["m"][0, 0]
    assert norm.training and norm.num_batches_tracked == count
    assert_close(drawn, svi.model.net.eval()(ROWS["X"].float())[:, 0])


@short_runs
def test_nuts_and_prediction_run_modules_in_evaluation_mode():
    net = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout(), nn.Linear(2, 1).eval()).double()
    evaluated, new = copy.deepcopy(net).eval(), ROWS["X"][:1] + 1
    result = sampled(model(NETWORK, net=net), ROWS, chains=2)
    assert torch.equal(result["a"], sampled(model(NETWORK, net=evaluated), ROWS, chains=2)["a"])
    for prediction in (result.predict({"X": new}), Predictive(model(NETWORK, net=net))(None, {"X": new})):
        assert_close(prediction["m"][0, 0], evaluated(new)[0])
    assert [part.training for part in net.modules()] == [True, True, True, False]
    torch.testing.assert_close(net.state_dict(), evaluated.state_dict())


@short_runs
def test_fit_learns_a_parametrized_param_with_its_modules_held_in_evaluation_mode():
    net = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1)).double()
    morphism = model(
        "object N : FinSet; param w = 0; sample a <- Normal(0, 1); observe y : N <- Normal(a + w + net(X), 1)", net=net
    )
    parametrize.register_parametrization(morphism, "w", Triple())
    result = quivers.fit(morphism, ROWS, seed=0, num_chains=2, num_warmup=10, num_samples=10, max_seconds=2)
    assert net.training and not result.model.net[0].num_batches_tracked
    assert_close(result.model.w, (ROWS["y"] - net.eval()(ROWS["X"])[:, 0]).mean(), 0.02)


@short_runs
def test_nuts_has_gradients_within_inference_mode():
    morphism = model(NETWORK, net=nn.Linear(2, 1))
    with torch.inference_mode():
        within = sampled(morphism, ROWS)
    assert torch.equal(within["a"], sampled(morphism, ROWS)["a"])


def test_a_guide_draws_in_evaluation_mode():
    class Guide(nn.Linear):
        def forward(self, data):
            return {"a": torch.distributions.Normal(self.bias[0] + 100 * self.training, 1.0)}

    guide = Guide(1, 1)
    svi = SVI(model(LINE), guide, torch.optim.SGD(guide.parameters(), lr=1e-6))
    assert svi.step(None, DATA) > 1000 and svi.sample(10)["a"].abs().max() < 10 and guide.training


def test_a_detector_reads_a_replaced_param():
    text = "object T : FinSet; param s = {}; sample m <- Normal(0, 1); observe y : T <- Normal(m, s)"
    morphism = model(text.format(1))
    OnlineDetector(morphism).run(Y)
    morphism.s = nn.Parameter(tensor(3))
    assert_close(*(OnlineDetector(each).run(Y).log_predictive for each in (morphism, model(text.format(3)))))


def test_threads_that_overlap_leave_a_module_in_its_mode():
    net, modes = nn.Linear(2, 1), []
    binding = model(NETWORK, net=net).bind(None, ROWS)
    both_inside = threading.Barrier(2, timeout=10)
    first, last = (threading.Thread(target=binding.evaluator.array, args=[binding.model.lets["m"]]) for _ in range(2))

    def wait(module, inputs):
        both_inside.wait()
        if threading.current_thread() is last:
            first.join()
        modes.append(module.training)

    net.register_forward_pre_hook(wait)
    first.start(), last.start(), last.join()
    assert modes == [False, False] and net.training


def test_batches_from_a_data_loader():
    text = "object N, G : FinSet; data m : G; param c = 0.5; observe y : N <- Normal(c + m[g] + net(X), 1)"
    morphism, means = model(text, net=nn.Linear(2, 1).double()), {"a": 1.0, "b": -1.0, "c": 3.0}
    rows = [{"X": x, "y": y.item(), "g": g} for x, y, g in zip(*ROWS.values(), "abcacbb", strict=False)]
    truth = sum(normal(row["y"], 0.5 + means[row["g"]] + morphism.net(row["X"])[0]) for row in rows)
    tuples = DataLoader([tuple(row.values()) for row in rows], batch_size=2)
    for batches in (DataLoader(rows, batch_size=3, shuffle=True), (dict(zip("Xyg", b, strict=True)) for b in tuples)):
        assert_close(sum(morphism.log_joint(None, batch | {"m": means}) for batch in batches), truth)


class Apple(torch.Tensor):
    """Stands in for a tensor on a device without float64. Only a move to the CPU gives an ordinary one."""

    device, is_cpu = torch.device("mps"), False

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.Tensor.double or (function is torch.Tensor.to and torch.float64 in args[1:]):
            raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
        if function is torch.Tensor.numpy and not (kwargs or {}).get("force"):
            raise TypeError("can't convert mps:0 device type tensor to numpy")
        result = super().__torch_function__(function, types, args, kwargs)
        moves = function is torch.Tensor.cpu or (function is torch.Tensor.to and torch.device("cpu") in args[1:])
        return result.as_subclass(torch.Tensor) if moves else result


@short_runs
def test_a_device_without_float64_is_used_on_the_cpu():
    morphism, x = model(LINE), X.float().requires_grad_()
    data = {"x": x.as_subclass(Apple), "y": Y.float().as_subclass(Apple)}
    assert torch.equal(sampled(morphism, data)["a"], sampled(morphism, DATA)["a"])
    morphism.w = nn.Parameter(torch.tensor(3.0).as_subclass(Apple))
    found = density(morphism, data, a=torch.tensor(0.5).as_subclass(Apple))
    found.backward()
    assert type(found) is torch.Tensor
    assert_close(found, line(3))
    assert_close(x.grad, 3 * (Y - 0.5 - 3 * X))
    trainer(morphism).run(None, data, 2)
    assert morphism.w < 3
