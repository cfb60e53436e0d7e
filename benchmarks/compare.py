"""Measures the installed tsbridge beside its peers and floors: compare.py [PART...]. Times are in milliseconds."""

import os
import platform
import random
import sys
import time
from contextlib import ExitStack
from functools import partial

import psutil
from peers import Floor, Huey, Prefect
from rig import JOB, add_history, alternate, command, jobs_file, line_of_steps, process, scratch, timed

from tsbridge.db.models import Job, Run

EMPTY_TYPER = "import typer; app = typer.Typer(); app.command('x')(lambda: None); app([])"
IMPORT_PEEWEE = process(sys.executable, "-c", "import peewee")


def report(work, figures):
    ours = next(iter(figures.values()))
    shown = [
        f"{name} {figure:.4g}" + f" (x{ours / figure:.3g})" * bool(index)
        for index, (name, figure) in enumerate(figures.items())
    ]
    print(f"{work}: {', '.join(shown)}", flush=True)


def idle(site):
    assert site.quiet() == []
    return site


def burst(site, count=1000):
    ids = []
    idle(site)
    took = timed(lambda: (ids.extend(site.api.submit_many([JOB] * count)), site.api.wait_all(ids)))
    assert all(site.api.output(run) == b"ok\n" and site.state(run) == "succeeded" for run in ids)
    return took / count


def chain(site):
    idle(site)
    took = timed(lambda: site.api.wait_all([site.api.run("line")]))
    assert [step.state for step in site.api.get("line").steps] == ["succeeded"] * 50
    return took / 50


def throughput(with_prefect=True):
    with scratch() as site, ExitStack() as stack:
        site.define("line", **line_of_steps(50))
        peers = {"floor": Floor(stack, site), "Huey": Huey(stack, site.dir)}
        peers |= {"Prefect": Prefect(stack, site.dir)} if with_prefect else {}
        report(
            "Burst of 1,000, a job",
            alternate(
                3, tsbridge=partial(burst, site), **{name: partial(peer.burst, 1000) for name, peer in peers.items()}
            ),
        )
        report(
            "Chain of 50, a step",
            alternate(
                5, tsbridge=partial(chain, site), **{name: partial(peer.chain, 50) for name, peer in peers.items()}
            ),
        )


def latency():
    def until_start(submit):
        idle(site)
        asked = time.time()
        return (float(site.api.output(site.wait(submit()).id)) - asked) * 1000

    def after_a_rest():
        time.sleep(chance.uniform(30, 45))  # a fixed rest would fall in step with its polling
        return huey.latency()

    chance = random.Random(1)
    with scratch() as site, ExitStack() as stack:
        huey = Huey(stack, site.dir)
        by_command = partial(until_start, lambda: int(site.cli("submit", "date", "+%s.%N").stdout))
        by_api = partial(until_start, lambda: site.submit(["date", "+%s.%N"]))
        report("Submit to start, idle for 30 to 45 s", alternate(7, tsbridge=by_command, API=by_api, Huey=after_a_rest))
        ours = sum(each.memory_full_info().pss for each in idle(site).processes())
        report(
            "Idle memory, PSS in MiB", {"tsbridge": ours / 2**20, "Huey": huey.process.memory_full_info().pss / 2**20}
        )


def big_history():
    with scratch() as big, scratch() as empty:
        big.apply(jobs_file(200))
        add_history(big, 1_000_000)
        empty.wait(empty.submit("echo ok"))
        typer = process(sys.executable, "-c", EMPTY_TYPER)
        for arguments in (["status"], ["history"], ["show", 1]):
            figures = alternate(
                15, tsbridge=command(big, *arguments), empty=command(idle(empty), *arguments), typer=typer
            )
            report(f"{arguments[0]} on 1,000,000 runs of 200 jobs", figures)
        big.apply(jobs_file(10_000))
        figures = alternate(21, tsbridge=command(big, "tick"), empty=command(empty, "tick"), peewee=IMPORT_PEEWEE)
        report("Tick with nothing due, 10,000 schedules, 1,000,000 runs", figures)
        assert len(big.json("history", "--since", "0s")) == 0


def many_due():
    def tick():
        with scratch() as site:
            site.apply(jobs_file(1000))
            with site.session():
                Job.update(next_due=(asked := time.time())).execute()
            took = command(site, "tick")()
            site.drain()
            assert [run.state for run in site.runs()] == ["succeeded"] * 1000
            first.append((min(run.started_at for run in site.runs()).timestamp() - asked) * 1000)
            return took

    first = []
    report("Tick with 1,000 due", alternate(3, tsbridge=tick, peewee=IMPORT_PEEWEE, first_start=lambda: first[-1]))


def backlog():
    def behind_100_000():
        with scratch() as site:
            (site.dir / "list").write_text("echo ok\n" * 100_000)
            with site.start("submit", "--from", "list", stdout=open(os.devnull, "w")) as submit:
                peaks.append(peak_memory(submit))
            site.api.wait_all(range(1, 201))
            took = timed(lambda: site.api.wait_all(range(201, 1201)))
            with site.session():
                assert Run.select().where(Run.id <= 1200, Run.state == "succeeded").count() == 1200
            with site.start("wait", "--timeout", "2s", stderr=open(os.devnull, "w")) as waiter:
                peaks.append(peak_memory(waiter))
            peaks.extend(each.memory_info().rss for each in site.processes("background"))
            return took / 1000

    def small():
        with scratch() as site:
            return burst(site)

    peaks = []
    report("100,000 pending, a job", alternate(3, tsbridge=behind_100_000, small_burst=small))
    report("100,000 pending, the largest process in MiB", {"tsbridge": max(peaks) / 2**20})


def peak_memory(child):
    peak, watched = 0, psutil.Process(child.pid)
    while child.poll() is None:
        peak = max(peak, watched.memory_info().rss)
        time.sleep(0.01)
    return peak


def worker():
    with scratch() as site:
        site.reach(site.submit("sleep 999", timeout="1h"), "running")
        (minder,) = site.processes("worker")
        time.sleep(3)
        before = sum(minder.num_ctx_switches())
        time.sleep(5)
        memory = minder.memory_full_info()
        print(f"A worker: RSS {memory.rss / 2**20:.1f} MiB, PSS {memory.pss / 2**20:.1f} MiB,", end=" ")
        print(f"woken {sum(minder.num_ctx_switches()) - before} times in 5 s")


PARTS = {part.__name__: part for part in (throughput, latency, big_history, many_due, backlog, worker)}

if __name__ == "__main__":
    print(f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}; (xN) is tsbridge / that")
    for name in sys.argv[1:] or PARTS:
        (PARTS | {"without_prefect": partial(throughput, with_prefect=False)})[name]()
