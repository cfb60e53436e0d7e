"""Times every command and API call on a small and on an oversized home: commands.py [postgresql|mariadb]"""

import sys

from bench import JOB, add_history, alternate, command, jobs_file, line_of_steps, scratch, timed

from tests.support.servers import server_of

SIZES = {"small": (10, 1000, 5), "large": (10_000, 1_000_000, 500)}  # jobs, runs, steps in a chain


def measures(site, jobs, runs, steps):
    site.apply(jobs_file(jobs))
    add_history(site, runs, min(jobs, 200))
    site.define("line", **line_of_steps(steps))
    chain = site.api.wait(site.api.run("line")).id
    (site.dir / "list").write_text("true\n" * jobs)
    (site.dir / "crontab").write_text("".join(f"{n % 60} * * * * job{n}\n" for n in range(jobs)))
    site.cli("pause", "--queue", "default")
    file = site.dir / "jobs.toml"
    for arguments in [
        *(
            ["status"],
            ["status", "--json"],
            ["metrics"],
            ["history"],
            ["history", "j1"],
            ["history", "--state", "lost"],
        ),
        *(["history", "j1", "--state", "failed"], ["history", "--since", "1h"], ["history", "--limit", jobs, "--json"]),
        *(["show", "j1"], ["show", chain], ["log", "j1"], ["log", chain], ["graph", "line"], ["next", "j1"], ["env"]),
        *(["alerts"], ["export"], ["check", file], ["apply", file], ["import-crontab", site.dir / "crontab"]),
        *(["add", "new", "--cron", "@yearly", "true"], ["pause", "j2"], ["unpause", "j2"], ["wait", 2], ["run", "j1"]),
        *(["next"], ["history", "--problems"], ["history", "--summary"], ["report", "-o", site.dir / "page"]),
        *(["changes"], ["history", "--open"], ["ack", "j1"], ["cancel", "--job", "j2"], ["queue", "q", "--slots", 2]),
        *(["set", "j3", "--retries", 1], ["export", "j1"], ["silence", "j1", "--for", "1h"]),
        ["backfill", "j1", "--from", "2020-01-01", "--to", "2024-12-31", "--dry-run"],
        *(["retry", 2], ["submit", "true"], ["submit", "--from", site.dir / "list"], ["prune"], ["tick"]),
    ]:
        yield (
            " ".join(getattr(word, "name", "N" if isinstance(word, int) else word) for word in arguments),
            command(site, *arguments),
        )
    yield "doctor", lambda: timed(lambda: site.cli("doctor", code=None))
    for name, call in {
        "submit": lambda: site.api.submit(JOB),
        "submit with a key": lambda: site.api.submit(JOB, key="k"),
        "submit_many of 10,000": lambda: site.api.submit_many([JOB] * 10_000, at="+1h"),
        "run": lambda: site.api.run("j1"),
        "get": lambda: site.api.get(2),
        "output": lambda: site.api.output(2),
        "history": lambda: list(site.api.history()),
        "submit and cancel": lambda: site.api.cancel(site.api.submit(JOB)),
        "define and remove": lambda: (site.api.define("brief", JOB), site.api.remove("brief")),
    }.items():
        yield f"API {name}", lambda call=call: timed(call)


def main(kind="sqlite"):
    table = {}
    with server_of(kind) as new_url:
        for size in SIZES.values():
            with scratch(url=new_url()) as site:
                for name, measure in measures(site, *size):
                    site.quiet()
                    rounds = 21 if name.startswith("API") and "many" not in name else 3
                    table.setdefault(name, []).append(alternate(rounds, ms=measure)["ms"])
    print(f"{'ms':40}{'small':>10}{'large':>10}")
    for name, (small, large) in table.items():
        print(f"{name:40}{small:10.1f}{large:10.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
