"""Measures the installed tsbridge beside its peers and floors: compare.py [PART...]. Times are in milliseconds."""

import os
import platform
import random
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, suppress
from datetime import date, timedelta
from functools import partial
from pathlib import Path

import psutil
from bench import (
    JOB,
    add_history,
    alternate,
    command,
    jobs_file,
    line_of_after,
    line_of_steps,
    process,
    scratch,
    timed,
)
from peers import Floor, Huey, Prefect, gnu_parallel

import tsbridge
from tests.support.servers import server_of
from tsbridge.db.batches import last_run_id
from tsbridge.db.models import Attempt, Job, Run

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


def check(site, ids, output=b"ok\n"):
    with site.session():
        attempts = Attempt.select(Attempt.state, Attempt.output).where(Attempt.run >= min(ids), Attempt.run <= max(ids))
        assert [(attempt.state, bytes(attempt.output)) for attempt in attempts] == [("succeeded", output)] * len(ids)


def burst(site, count=10_000):
    ids = []
    idle(site)
    took = timed(lambda: (ids.extend(site.api.submit_many([JOB] * count)), site.api.wait_all(ids)))
    check(site, ids)
    return took / count


def burst_of(site, commands):
    idle(site)
    failed = []
    took = timed(lambda: failed.extend(site.api.wait_all(site.api.submit_many(commands))))
    assert failed == []
    return took / len(commands)


def burst_by_command(site, commands, *options):
    (site.dir / "list").write_text("\n".join(commands))
    idle(site)
    return timed(lambda: site.cli("submit", "--from", "list", "--wait", *options, code=None)) / len(commands)


def one_by_one(site, count=1000):
    ids = []
    idle(site)
    took = timed(lambda: (ids.extend(site.api.submit(JOB) for _ in range(count)), site.api.wait_all(ids)))
    check(site, ids)
    return took / count


def chain(site, name, count):
    idle(site)
    took = timed(lambda: site.api.wait_all([site.api.run(name)]))
    assert [step.state for step in site.api.get(name).steps] == ["succeeded"] * count
    return took / count


def items(site, count, watch=lambda: None):
    """`watch` is called twice a second while they run."""

    def work():
        run = site.api.run("each")
        while True:
            try:
                return site.api.wait_all([run], timeout=0.5)
            except tsbridge.WaitTimeout:
                watch()

    site.define("each", steps={"each": {"for_each": f"seq {count}", "command": JOB}})
    with idle(site).session():
        before = last_run_id()
    took = timed(work)
    with site.session():
        ids = [run.id for run in Run.select(Run.id).where(Run.id > before, Run.position.is_null(False))]
    assert len(ids) == count
    check(site, ids)
    return took / count


def new_inbox(site, count):
    inbox = Path(tempfile.mkdtemp(dir=site.dir))
    for number in range(count):
        (inbox / f"{number}.csv").write_text("ok\n")
    return inbox


def load_files(site, count, **keys):
    """From the tick that finds the files until all their runs have ended."""
    site.define("load", 'cat "$TSBRIDGE_FILE"', on_file=f"{new_inbox(site, count)}/*.csv", settle="0s", **keys)
    with idle(site).session():
        before = last_run_id()
    ids = range(before + 1, before + count + 1)
    took = timed(lambda: (site.tick(), site.api.wait_all(ids)))
    check(site, ids)
    return took / count


def fill_days(site, count, **keys):
    """From `backfill` until all its runs have ended."""

    def work():
        ids.extend(each.run for each in site.api.backfill("daily", first, last, again=True))
        site.api.wait_all(ids)

    ids = []
    first = date(2020, 1, 1)
    last = first + timedelta(days=count - 1)
    site.define("daily", JOB, cron="@daily", ends=str(last), **keys)
    site.tick()
    idle(site)
    took = timed(work)
    assert len(ids) == count
    check(site, ids)
    return took / count


def batches():
    with scratch() as site, ExitStack() as stack:
        huey = Huey(stack, site.dir)
        figures = alternate(
            3,
            tsbridge=partial(burst, site),
            command=partial(burst_by_command, site, ["echo ok"] * 10_000),
            Huey=partial(huey.burst, 10_000),
            parallel=partial(gnu_parallel, site.dir, 2000),
        )
        report("10,000 one-offs, a run", figures)
        different = [f"echo {number}" for number in range(3000)]
        figures = alternate(5, tsbridge=partial(burst_of, site, different), Huey=partial(huey.work, different))
        report("3,000 different commands, a run", figures)
        figures = alternate(5, tsbridge=partial(one_by_one, site), Huey=partial(huey.burst, 1000))
        report("1,000 separate submits, a run", figures)


def untuned():
    chance = random.Random(1)
    kinds = {
        "10 kB of output": ["head -c 10000 /dev/zero"] * 5000,
        "One in ten failing": ["exit 1" if n % 10 == 0 else "echo ok" for n in range(5000)],
        "Mixed lengths": chance.choices(["echo ok", "sleep 0.01", "sleep 0.2"], [90, 9.5, 0.5], k=3000),
        "An env_file of 60 values": ["echo ok"] * 5000,
    }
    with scratch() as site, ExitStack() as stack:
        huey = Huey(stack, site.dir)
        (site.dir / "keys").write_text("".join(f"KEY{n}={chance.randbytes(12).hex()}\n" for n in range(60)))
        for kind, commands in kinds.items():
            options = ["--env-file", "keys"] if "env_file" in kind else []
            ours = partial(burst_by_command, site, commands, *options)
            report(f"{kind}, a run", alternate(3, tsbridge=ours, Huey=partial(huey.work, commands)))


def chains(with_prefect=True):
    with scratch() as site, ExitStack() as stack:
        site.define("rules", **line_of_steps(200))
        site.define("after", **line_of_after(200))
        site.define("long", **line_of_after(1000))
        peers = {"Huey": Huey(stack, site.dir)}
        if with_prefect:
            peers["Prefect"] = Prefect(stack, site.dir)
        figures = alternate(
            5,
            tsbridge=partial(chain, site, "rules", 200),
            after=partial(chain, site, "after", 200),
            after_1000=partial(chain, site, "long", 1000),
            **{name: partial(peer.chain, 200) for name, peer in peers.items()},
        )
        report("Chain of 200, a step", figures)


def for_each():
    with scratch() as site, ExitStack() as stack:
        huey = Huey(stack, site.dir)
        figures = alternate(
            3, tsbridge=partial(items, site, 10_000), batch=partial(burst, site), Huey=partial(huey.map, 10_000)
        )
        report("A list of 10,000, an item", figures)


def short_list():
    with scratch() as site, ExitStack() as stack:
        prefect = Prefect(stack, site.dir)
        figures = alternate(3, tsbridge=partial(items, site, 100), Prefect=partial(prefect.map, 100))
        report("A list of 100, an item", figures)


def long_list():
    def measure(count):
        def watch():
            for each in site.processes():
                with suppress(psutil.NoSuchProcess):
                    sizes.append(each.memory_info().rss)

        sizes = []
        with scratch() as site:
            return items(site, count, watch) * count, max(sizes) / 2**20

    short_time, short_peak = measure(10_000)
    long_time, long_peak = measure(100_000)
    report("A list of 100,000, in all", {"tsbridge": long_time, "of 10,000": short_time})
    report("Its largest process in MiB", {"tsbridge": long_peak, "of 10,000": short_peak})


def runs_of_one_job(title, ours, in_huey):
    """Huey uses both its workers, so the first figure is that of `overlap = "allow"`."""
    with scratch() as site, ExitStack() as stack:
        site.define("after", **line_of_after(200))
        huey = Huey(stack, site.dir)
        figures = alternate(
            3,
            tsbridge=partial(ours, site, 1000, overlap="allow"),
            one_at_a_time=partial(ours, site, 1000),
            chain_step=partial(chain, site, "after", 200),
            Huey=partial(in_huey, huey, site),
        )
        report(title, figures)


def files():
    runs_of_one_job("1,000 small files, a file", load_files, lambda huey, site: huey.files(new_inbox(site, 1000)))


def backfills():
    """Huey has no back-fill, so it gets a task for each day."""
    runs_of_one_job("A back-fill of 1,000 days, a run", fill_days, lambda huey, _: huey.map(1000))


def servers():
    for kind in ("postgresql", "mariadb"):
        with server_of(kind) as new_url, scratch(url=new_url()) as site, ExitStack() as stack:
            site.define("after", **line_of_after(200))
            huey = Huey(stack, site.dir)
            report(
                f"{kind}: 10,000 one-offs",
                alternate(3, tsbridge=partial(burst, site), Huey=partial(huey.burst, 10_000)),
            )
            figures = alternate(3, tsbridge=partial(one_by_one, site), Huey=partial(huey.burst, 1000))
            report(f"{kind}: 1,000 separate submits", figures)
            figures = alternate(3, tsbridge=partial(chain, site, "after", 200), Huey=partial(huey.chain, 200))
            report(f"{kind}: chain of 200", figures)


def idle_cost():
    def tick_cpu():
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        site.tick()
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) * 1000

    with scratch() as site, ExitStack() as stack:
        site.apply(jobs_file(200))
        huey = Huey(stack, site.dir).idle_cpu(60)
        site.tick()
        report("Idle CPU, a minute", alternate(21, tsbridge=tick_cpu) | {"Huey": huey})


def mass_endings():
    def cancel():
        with scratch() as site:
            site.api.pause(queue="default")
            site.api.submit_many([JOB] * 100_000, batch="mistake")
            took = timed(lambda: (site.cli("cancel", "--batch", "mistake"), site.cli("wait", code=None)))
            assert not list(site.api.history(state="pending"))
            return took

    def slowest_submit():
        with scratch() as site:
            site.api.pause(queue="default")
            ids = site.api.submit_many([JOB] * 200_000, deadline="20s")
            waits = []
            while site.state(ids[-1]) == "pending":
                waits.append(timed(lambda: site.api.submit(JOB)))
                time.sleep(0.1)
            return max(waits)

    report("cancel of 100,000, until all have ended", alternate(3, tsbridge=cancel))
    report("The slowest submit while 200,000 pass their deadline", alternate(1, tsbridge=slowest_submit))


def latency():
    def until_start(submit):
        idle(site)
        asked = time.time()
        return (float(site.api.output(site.wait(submit()).id)) - asked) * 1000

    def after_a_rest():
        time.sleep(chance.uniform(30, 45))  # a fixed rest would fall in step with its polling
        site.tick()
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
        for arguments in (["status"], ["history"], ["show", 1], ["report", "-o", big.dir / "page"]):
            figures = alternate(
                15, tsbridge=command(big, *arguments), empty=command(idle(empty), *arguments), typer=typer
            )
            report(f"{arguments[0]} on 1,000,000 runs of 200 jobs", figures)
        big.apply(jobs_file(10_000))
        big.tick()
        figures = alternate(21, tsbridge=command(big, "tick"), empty=command(empty, "tick"), peewee=IMPORT_PEEWEE)
        report("Tick with nothing due, 10,000 schedules, 1,000,000 runs", figures)
        assert len(big.json("history", "--since", "0s")) == 0


def many_due():
    def all_due():
        with idle(site).session():
            Job.update(next_due=(asked := time.time())).execute()
        ticks.append(command(site, "tick")())
        site.drain()
        took = (time.time() - asked) * 1000
        runs = list(site.api.history(limit=1000))
        assert [(run.state, run.started_at.timestamp() > asked) for run in runs] == [("succeeded", True)] * 1000
        firsts.append((min(run.started_at for run in runs).timestamp() - asked) * 1000)
        return took / 1000

    ticks, firsts = [], []
    with scratch() as site, ExitStack() as stack:
        site.apply(jobs_file(1000))
        floor = Floor(stack, site)
        report("1,000 named jobs due at once, a job", alternate(3, tsbridge=all_due, floor=partial(floor.burst, 1000)))
    report("Their tick", {"tsbridge": statistics.median(ticks), "first start": statistics.median(firsts)})


def backlog():
    def behind_100_000():
        with scratch() as site:
            (site.dir / "list").write_text("echo ok\n" * 100_000)
            with site.start("submit", "--from", "list", "--batch", "b", stdout=open(os.devnull, "w")) as submit:
                peaks.append(peak_memory(submit))
            site.api.wait_all(range(1, 2001))
            took = timed(lambda: site.api.wait_all(range(2001, 12_001)))
            with site.session():
                assert Run.select().where(Run.id <= 12_000, Run.state == "succeeded").count() == 12_000
            with site.start("wait", "--timeout", "2s", stderr=open(os.devnull, "w")) as waiter:
                peaks.append(peak_memory(waiter))
            peaks.extend(each.memory_info().rss for each in site.processes("background"))
            return took / 10_000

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


PARTS = {
    part.__name__: part
    for part in (
        batches,
        untuned,
        chains,
        for_each,
        short_list,
        long_list,
        files,
        backfills,
        many_due,
        mass_endings,
        idle_cost,
        latency,
        big_history,
        backlog,
        worker,
        servers,
    )
}

if __name__ == "__main__":
    print(f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}; (xN) is tsbridge / that")
    for name in sys.argv[1:] or PARTS:
        part = (PARTS | {"without_prefect": partial(chains, with_prefect=False)})[name]
        with ProcessPoolExecutor(1) as apart:  # Prefect keeps its first server's address for as long as a process lives
            apart.submit(part).result()
