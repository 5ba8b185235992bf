"""A module's own loading code has the same effect as under torch."""

import pytest
import torch
from torch import nn

import relume
from tests.support.alone import heard, resume, save
from tests.support.training import frozen


class Blending(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *others):
        state[f"{prefix}weight"] = (state[f"{prefix}weight"] + self.weight.detach()) / 2
        super()._load_from_state_dict(state, prefix, *others)


class Assigning(nn.Linear):
    def load_state_dict(self, state):
        return super().load_state_dict(state, assign=True)


def migrating():
    def rename(module, state, prefix, *_):
        state.update({key.replace("0.", "new."): state.pop(key) for key in list(state)})

    model = nn.ModuleDict({"new": nn.Linear(2, 2)})
    model.register_load_state_dict_pre_hook(rename)
    return model


def doubling():
    def double(module, keys):
        module.bias.data *= 2

    model = nn.Sequential(nn.Linear(2, 2))
    model[0].register_load_state_dict_post_hook(double)
    return model


def plain():
    return nn.Sequential(nn.Linear(2, 2))


CASES = {
    "blending": (plain, lambda: nn.Sequential(Blending(2, 2))),
    "assigning": (lambda: nn.Linear(2, 2), lambda: Assigning(2, 2)),
    "from the meta device": (lambda: nn.Linear(2, 2), lambda: Assigning(2, 2, device="meta")),
    "old names": (plain, migrating),
    "after loading": (plain, doubling),
    "lazy": (plain, lambda: nn.Sequential(nn.LazyLinear(2))),
}


@pytest.mark.parametrize("load", [resume, lambda folder, **objects: relume.open(folder).load_into(**objects)])
@pytest.mark.parametrize("name", CASES)
def test_the_result_is_torchs_and_an_optimizer_follows(tmp_path, name, load):
    saved = CASES[name][0]()
    save(tmp_path, model=saved)
    expected, found = (torch.manual_seed(1) and CASES[name][1]() for _ in range(2))
    optimizer = torch.optim.SGD(found.parameters())
    expected.load_state_dict({key: each.clone() for key, each in saved.state_dict().items()})
    with heard() as texts:
        load(tmp_path, model=found)
    assert frozen(found) == frozen(expected) and not texts
    assert all(one is other for one, other in zip(optimizer.param_groups[0]["params"], found.parameters(), strict=True))


def test_what_its_code_refuses_is_a_mismatch_that_names_the_way_out(tmp_path):
    save(tmp_path, model=nn.Linear(2, 2, bias=False))
    with pytest.raises(relume.MismatchError, match=r'(?s)Missing key.*resume\(skip=\["model/bias"\]\)'):
        resume(tmp_path, model=Assigning(2, 2))


def test_a_module_without_such_code_is_still_strict_beside_one_with_it(tmp_path):
    save(tmp_path, model=nn.Sequential(Blending(2, 2), nn.BatchNorm1d(2)))
    model = nn.Sequential(Blending(2, 2), nn.BatchNorm1d(3))
    before = frozen(model)
    with pytest.raises(relume.MismatchError, match="nothing has been changed"):
        resume(tmp_path, model=model)
    assert frozen(model) == before
