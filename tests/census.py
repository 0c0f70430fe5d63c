"""Counts what the whole run compiled, and fails it if a kernel or a planner's branch was missed.

Each worker notes every op that it plans, and every launch that a trace fuses. At the end it plans
the ops again under coverage.py, which takes little time since planners are pure.

What Hypothesis draws reaches nothing here, since an edit or another version draws something else.
"""

import importlib
import json
import pkgutil
import tempfile
from collections import Counter
from pathlib import Path

import coverage
import pytest
from hypothesis import Phase, currently_in_test_context, settings
from triton.runtime import JITFunction

import tilegrad
from tilegrad import kernels
from tilegrad.engine import dispatch
from tilegrad.engine.device import compiler
from tilegrad.engine.device.cpu import native
from tilegrad.engine.device.cpu.device import CpuDevice
from tilegrad.engine.device.cuda import CudaDevice
from tilegrad.engine.jit.program import Program
from tilegrad.kernels.bodies import alone
from tilegrad.kernels.plan import Const, Plan, leaves

# Compiling is most of the time that `make test` takes from a cold cache.
MOST_SPECIALISATIONS = 3000

MODULES = [
    importlib.import_module(f"{kernels.__name__}.{found.name}")
    for found in pkgutil.iter_modules(kernels.__path__)
]
KERNELS = {
    f"{module.__name__}.{name}": x
    for module in MODULES
    for name, x in vars(module).items()
    if isinstance(x, JITFunction) and x.fn.__module__ == module.__name__
}
PLANNERS = sorted({str(Path(x.fn.__code__.co_filename).resolve()) for x in KERNELS.values()})


def is_drawn():
    return currently_in_test_context() and Phase.generate in settings().phases


def new_coverage():
    measured = coverage.Coverage(None, branch=True, include=PLANNERS, config_file=False)
    measured.exclude("@triton.jit|@_named")
    measured.exclude("def takes_epilogue")  # a decorator, which runs on import
    measured.set_option("run:disable_warnings", ["no-data-collected"])
    return measured


class Census:
    def __init__(self, config):
        self.config, self.planned, self.drawn, self.missed = config, {}, [], []
        self.found = {"kernels": set(), "builds": set(), "functions": set(), "arcs": set()}
        patch = pytest.MonkeyPatch()
        self.spy(patch, dispatch.LoadedPlan, "__init__", self.note_plan)
        self.spy(patch, Program, "__init__", self.note_program)
        self.spy(patch, compiler.Specialization, "_compile", self.note_compile)
        for device in (CpuDevice, CudaDevice):
            self.spy(patch, device, "load", self.note_load)
        self.spy(patch, native, "kernel_address", lambda _, key, __, *rest: self.note(key, rest))

    @staticmethod
    def spy(patch, owner, name, note):
        real = getattr(owner, name)

        def noting(*args):
            result = real(*args)
            note(*args)
            return result

        patch.setattr(owner, name, noting)

    def note(self, *facts):
        self.found["builds"].add(str(facts))

    def note_compile(self, kernel, arch):
        self.note(kernel.key, arch)
        self.found["kernels"].add((kernel.name, kernel.key))

    def note_load(self, device, plan, part):
        self.found["kernels"] |= {
            (x.name, x.key) for x in map(compiler.Specialization, plan.launches)
        }

    def note_plan(self, loaded, op, *_):
        if is_drawn():
            self.drawn.append(loaded)
        else:
            self.planned[op, tuple(loaded.plan.inputs), loaded.plan.target] = None

    def note_program(self, program, *_):
        if not is_drawn():
            self.note_functions(program.plan)

    def pytest_runtest_teardown(self):
        """A later test that needs a drawn example's plan must make it again, to be counted."""
        drawn, self.drawn = set(self.drawn), []
        for plans in (device.plans for device in {x.device for x in drawn}):
            for key in [key for key, x in plans.items() if x in drawn]:
                del plans[key]

    def note_functions(self, plan):
        for launch in plan.launches:
            for x in leaves((alone, launch.kernel, *launch.args.values())):
                if isinstance(x := x.value if isinstance(x, Const) else x, JITFunction):
                    found = compiler.functions_in(x)
                    self.found["functions"] |= {f"{f.fn.__module__}.{f.__name__}" for f in found}

    def plan_again(self):
        measured = new_coverage()
        with measured.collect():
            for op, inputs, target in self.planned:
                op.plan(plan := Plan(target, inputs), *inputs)
                self.note_functions(plan)
        data = measured.get_data()
        self.found["arcs"] |= {(f, *arc) for f in data.measured_files() for arc in data.arcs(f)}

    def missed_branches(self):
        measured = new_coverage()
        arcs = {
            file: [arc[1:] for arc in self.found["arcs"] if arc[0] == file] for file in PLANNERS
        }
        measured.get_data().add_arcs(arcs)
        with tempfile.NamedTemporaryFile("r") as out:
            measured.json_report(outfile=out.name)
            files = json.load(out)["files"]
        for file, report in files.items():
            for name, found in report["functions"].items():
                if name and (missed := found["missing_lines"] or found["missing_branches"]):
                    yield f"{file}: {name} never reaches {missed}"

    @property
    def saw_every_test(self):
        option = self.config.option
        whole = self.config.args_source != pytest.Config.ArgsSource.ARGS
        failed = getattr(option, "lf", False)  # which comes with the cache plugin
        chosen = option.keyword, option.markexpr, failed, option.part, option.deselect
        fewer = option.ignore, option.sample < 1, option.collectonly
        return whole and not any(chosen + fewer)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node):
        for name, items in getattr(node, "workeroutput", {}).get("census", {}).items():
            self.found[name].update(items)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session):
        if self.saw_every_test:
            self.plan_again()
        if hasattr(self.config, "workeroutput"):
            self.config.workeroutput["census"] = self.found
        elif self.saw_every_test and not session.exitstatus:
            self.missed = [f"{name} never ran" for name in KERNELS.keys() - self.found["functions"]]
            self.missed += self.missed_branches()
            counted = not (self.config.getoption("--full") or tilegrad.is_cuda_available())
            if counted and len(self.found["kernels"]) > MOST_SPECIALISATIONS:
                self.missed.append(
                    f"more than {MOST_SPECIALISATIONS} specialisations were compiled"
                )
            session.exitstatus = int(bool(self.missed))

    def pytest_terminal_summary(self, terminalreporter):
        counts = Counter(name for name, _ in self.found["kernels"])
        most = ", ".join(f"{name} {count}" for name, count in counts.most_common(8))
        builds = f"in {len(self.found['builds'])} builds"  # plain, checked, or for some chip
        terminalreporter.line(f"{counts.total()} kernel specialisations ({most}) {builds}")
        for line in sorted(self.missed):
            terminalreporter.line(f"FAILED census: {line}", red=True)
