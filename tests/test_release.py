"""What a release saved still opens and trains on, and what it exported is still there."""

import json
import pickle
import re
from unittest import mock

import numpy as np
import pytest
import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint import state_dict as distributed

import optiframe
from optiframe.networks import ending
from support import pages, release

pytestmark = pytest.mark.long

RESULTS = {
    folder / name: end
    for folder in release.FOLDERS
    for name, end in release.results(folder).items()
}
FOR_ANY_FRAMEWORK = [
    f"portable{kind}.safetensors" for kind in ("", "-mixed", "-written", "-bfloat16", "-iterates")
]
each_release = pytest.mark.parametrize("folder", release.FOLDERS, ids=lambda folder: folder.name)


def label(path):
    return path.relative_to(release.FOLDER.parent).as_posix()


def assert_ends_as_saved(case, path):
    """The releases' `fit` left its last window open, so their results are from before it closes."""
    left_open = mock.patch.object(ending, "apply_last_window", lambda _, chosen: chosen & False)
    with release.precision(case), left_open:
        run = case.load(path)
        case.train(run, release.AFTER)
        np.testing.assert_allclose(case.result(run), RESULTS[path], rtol=0, atol=case.tolerance)


@pytest.mark.filterwarnings("ignore:weight_decay.exclude has bias")
@pytest.mark.filterwarnings("ignore:.*the pattern '(en|de)coder' matches no parameter")
@pytest.mark.filterwarnings("ignore:the run goes on at its saved rate of 0.03")
@pytest.mark.filterwarnings("ignore:.*did not save its spec.*lr goes on at 0.03, not 0.02")
@pytest.mark.filterwarnings("error::optiframe.errors.OptiframeWarning")
@pytest.mark.parametrize("path", RESULTS, ids=label)
def test_a_saved_run_ends_where_the_release_took_it(path):
    assert_ends_as_saved(release.RUNS[path.name], path)


@pytest.mark.parametrize("path", [x for x in RESULTS if x.name in FOR_ANY_FRAMEWORK], ids=label)
def test_a_portable_file_goes_on_in_any_framework(framework, path):
    case = release.Portable(**vars(release.RUNS[path.name]) | {"needs": framework})
    assert_ends_as_saved(case, path)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_distributed_checkpoint_without_samples_is_read_in_place():
    class InPlace(release.TorchDistributed):
        def load(self, path):
            run = self.start()
            saved = dict(zip(("model", "optim"), distributed.get_state_dict(*run), strict=True))
            planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
            dcp.load(saved, checkpoint_id=path, planner=planner)
            model, state = saved.values()
            distributed.set_state_dict(*run, model_state_dict=model, optim_state_dict=state)
            return run

    assert_ends_as_saved(InPlace(), release.FOLDERS[1] / "torch-distributed")


@each_release
def test_torch_state_of_every_rule_goes_on_whatever_options_the_rule_has_gained(folder):
    """Each has a state dict and a pickle after two steps, and the weights around a third."""
    for name, run in torch.load(folder / "torch-rules.pt", weights_only=True).items():
        loaded = optiframe.to_torch(name, [torch.nn.Parameter(run["before"])])
        loaded.load_state_dict(run["state"])
        for optimizer in (loaded, pickle.loads(run["pickle"].numpy().tobytes())):
            weight = release.step_by_cosine(optimizer)
            torch.testing.assert_close(weight, run["after"], atol=1e-9, rtol=0, msg=name)


@each_release
def test_every_name_takes_the_calls_that_it_took(folder):
    now = release.signatures()
    for name, old in json.loads((folder / "signatures.json").read_text()).items():
        assert name in now
        if old is not None:
            required = {parameter[0] for parameter in old if parameter[2] is None}
            # A parameter that gains a default still takes every call.
            now[name] = [[*p[:2], None] if p[0] in required else p for p in now[name]]
            positional = [parameter for parameter in old if parameter[1].startswith("POSITIONAL")]
            assert now[name][: len(positional)] == positional, name
            assert [parameter for parameter in old if parameter not in now[name]] == [], name
            added = [parameter for parameter in now[name] if parameter not in old]
            assert [p for p in added if p[2] is None and not p[1].startswith("VAR")] == [], name


def distinct_programs():
    """Each program once, and none that today's manual has, since test_docs.py runs those."""

    def code(page):
        return tuple((kind, title, text) for kind, title, _, text in pages.blocks(page))

    saved = [page for folder in release.FOLDERS for page in sorted(folder.glob("programs/*"))]
    first_with = {}
    for page in [*pages.PAGES, *saved]:
        first_with.setdefault(code(page), page)
    return [page for page in saved if first_with[code(page)] == page]


@pytest.mark.parametrize("page", distinct_programs(), ids=label)
def test_the_programs_in_its_manual_run_with_at_most_the_upgrade_steps(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page == release.FOLDER / "programs" / "checkpoints.md":
        # It pairs flax's layers by their numbers, which the changelog's upgrade step now confirms.
        text = re.sub(r"(\.load\(\".*)\)$", r'\1, names="in_order")', page.read_text(), flags=re.M)
        (page := tmp_path / page.name).write_text(text)
    elif page == release.FOLDER / "programs" / "rules.md":
        # Its rule's name has since been taken, for which the changelog's step is `replace=True`.
        text = page.read_text().replace('rule("adabelief")', 'rule("adabelief", replace=True)')
        (page := tmp_path / page.name).write_text(text)
    elif page.name == "performance.md":
        # `paths()` now shows Muon's passes, as the changelog says.
        passes = "3 passes: sum, element-wise, [orthogonalize], update"
        text = page.read_text().replace("multi-tensor: muon is not element-wise", passes)
        (page := tmp_path / page.name).write_text(text)
    pages.run_page(page)
