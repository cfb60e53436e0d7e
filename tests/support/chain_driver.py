"""Writes chains briefly, and drives their steps by name in the rig."""

import itertools

from tsbridge.scheduler.chains import driver


def rules(*texts):
    return [dict(zip(("when", "do"), text.split(" -> "), strict=True)) for text in texts]


def line(*names):
    """The rules that run these steps one after another, and end at the first failure."""
    starts = [f"{first} SUCCEEDED -> START {second}" for first, second in itertools.pairwise(names)]
    failed = " OR ".join(f"{name} FAILED" for name in names)
    return rules(f"TRUE -> START {names[0]}", *starts, f"{names[-1]} SUCCEEDED -> END", f"{failed} -> END 1")


def states(run):
    return {step.name: step.state for step in run.steps}


def written(**steps):
    return {name: keys if "job" in keys else {"command": "true", **keys} for name, keys in steps.items()}


class Driver:
    def __init__(self, rig, forgets):
        self.rig = rig
        self.api = rig.api
        self.forgets = forgets

    def define(self, steps, name="chain", slots=4, **keys):
        self.api.set_slots("default", slots)
        self.api.define(name, steps=written(**steps), **keys)

    def run(self, steps, **keys):
        self.define(steps, **keys)
        return self.api.run("chain")

    def _running(self):
        if self.forgets:
            driver.forget_cache()
        return {self.rig.command(run).variables.get("TSBRIDGE_STEP"): run for run in self.rig.running()}

    def running(self):
        return list(self._running())

    def id_of(self, step):
        return self._running()[step]

    def variables(self, step):
        command = self.rig.command(self.id_of(step))
        return command.env | command.variables

    def finish(self, *steps, **result):
        for step in steps:
            self.rig.finish(self.id_of(step), **result)

    def drain(self):
        """Have every step succeed, and return their names in that order."""
        names = []
        while running := self.running():
            names.append(running[0])
            self.finish(running[0])
        return names

    def get(self, run):
        self.rig.cycle()
        return self.api.get(run)

    def result(self, run):
        found = self.get(run)
        return found.state, found.exit_code, found.reason
