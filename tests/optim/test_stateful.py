"""Anything that may happen to an optimizer, in any order, beside torch's."""

import copy

import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from numbakern.optim import FusedAdagrad, FusedAdam, FusedAdamW, FusedSGD
from tests.optim.test_properties import LAYOUT, LAYOUTS

pytestmark = pytest.mark.hypothesis
KINDS = [
    (FusedAdam, {"eps": 1e-3}),
    (FusedAdamW, {"eps": 1e-3, "amsgrad": True}),
    (FusedSGD, {"momentum": 0.9, "dampening": 0.2}),
    (FusedAdagrad, {"eps": 1e-3, "initial_accumulator_value": 0.1}),
]
SHAPES = st.lists(
    st.sampled_from([(), (0, 3), (7,), (6, 6), (2, 3, 4, 5), (90, 100)]), min_size=1, max_size=3
)
NUMBER = st.integers(0, 20)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


class Optimizers(RuleBasedStateMachine):
    """In float64, so that rounding cannot hide a fault or be mistaken for one."""

    def values(self, shape):
        return torch.randn(shape, dtype=torch.float64, generator=self.generator)

    def each(self, number):
        return [(o, params_of(o)[number % len(params_of(o))]) for o in self.pair]

    @initialize(kind=st.sampled_from(KINDS), shapes=SHAPES)
    def start(self, kind, shapes):
        self.generator = torch.Generator().manual_seed(0)
        params, classes = list(map(self.values, shapes)), (kind[0], kind[0]._torch_class)
        self.pair = [
            cls([p.clone() for p in params], lr=0.01, foreach=False, **kind[1]) for cls in classes
        ]

    @rule(missing=st.sets(NUMBER, max_size=2), layout=LAYOUT, steps=st.integers(1, 3))
    def step(self, missing, layout, steps):
        for _ in range(steps):
            for number, twins in enumerate(zip(*map(params_of, self.pair), strict=True)):
                grad = self.values(twins[0].shape)
                for param in twins:
                    param.grad = None if number in missing else LAYOUTS[layout](grad.clone())
            for optimizer in self.pair:
                optimizer.step()

    @rule(shapes=SHAPES)
    def add_group(self, shapes):
        params = list(map(self.values, shapes))
        for optimizer in self.pair:
            optimizer.add_param_group({"params": [p.clone() for p in params], "lr": 0.02})

    @rule(
        number=NUMBER,
        change=st.sampled_from(
            [
                {"lr": 0.03},
                {"lr": 0},
                {"weight_decay": 0.1},
                {"maximize": True},
                {"momentum": 0},
                {"momentum": 0.5},
                {"betas": (0.5, 0.9)},
            ]
        ),
    )
    def change_hyperparameters(self, number, change):
        for optimizer in self.pair:
            optimizer.param_groups[number % len(optimizer.param_groups)].update(change)

    @rule(number=NUMBER, layout=st.sampled_from(["contiguous", "reversed", "gaps"]))
    def replace_data(self, number, layout):
        for _, param in self.each(number):
            param.data = LAYOUTS[layout](param.data * 0.5)

    @rule(number=NUMBER, layout=LAYOUT)
    def replace_moments(self, number, layout):
        for optimizer, param in self.each(number):
            state = optimizer.state.get(param, {})
            state.update(
                {key: LAYOUTS[layout](value * 0.5) for key, value in state.items() if key != "step"}
            )

    @rule(crossed=st.booleans())
    def save_and_load(self, crossed):
        saved = [copy.deepcopy(optimizer.state_dict()) for optimizer in self.pair]
        for optimizer, state_dict in zip(self.pair, saved[::-1] if crossed else saved, strict=True):
            optimizer.load_state_dict(state_dict)

    @rule()
    def deep_copy(self):
        self.pair = copy.deepcopy(self.pair)

    @invariant()
    def agree(self):
        for ours, theirs in zip(*map(params_of, self.pair), strict=True):
            torch.testing.assert_close(ours, theirs, rtol=1e-9, atol=1e-9)
            if state := self.pair[1].state.get(theirs):
                torch.testing.assert_close(self.pair[0].state[ours], state, rtol=1e-9, atol=1e-9)


TestOptimizers = Optimizers.TestCase
