"""Several jobs files on one host."""

import tomllib

import pytest

from tsbridge.errors import InvalidInput

SHARED = '[settings]\nkeep_logs = "9d"\n[queues.mail]\nslots = 2\n[channels.ops]\ncommand = "cat"\n'


def file(project, *jobs, rest=""):
    head = f'project = "{project}"\n' if project else ""
    return head + rest + "".join(f'[jobs.{name}]\ncommand = "echo {name}"\n' for name in jobs)


def changes(rig, text, prune=True):
    return [f"{each.action} {each.name or each.section}" for each in rig.api.apply_text(text, prune=prune).changes]


def projects(rig, section):
    return {name: each.get("project") for name, each in tomllib.loads(rig.api.export()).get(section, {}).items()}


def test_each_file_prunes_only_its_own(site):
    files = [file("billing", "a", "b", rest=SHARED), file("shop", "c"), file(None, "d")]
    for text in files:
        site.apply(text, "--prune")
    for text in files:
        assert site.apply(text, "--prune").stdout == ""
    assert site.apply(site.cli("export").stdout, "--prune").stdout == ""
    assert site.apply(file(None, "e"), "--prune").stdout.splitlines() == ["- job d", "+ job e"]
    pruned = site.apply(file("billing", "a"), "--prune").stdout.splitlines()
    assert pruned[1:] == ["- queue mail", "- channel ops", "- job b"] and pruned[0].startswith("~ settings")
    assert "tsbridge set a --project shop" in site.apply(file("shop", "a", "c"), code=2).stderr
    site.cli("set", "a", "--project", "shop")
    assert site.apply(file("shop", "a", "c"), "--prune").stdout == ""


@pytest.mark.parametrize("other", ["shop", None])
@pytest.mark.parametrize("prune", [True, False])
@pytest.mark.parametrize(
    "rest",
    [
        '[jobs.a]\ncommand = "echo a"\n',
        '[jobs.a]\ncommand = "echo a"\nhost = "elsewhere"\n',
        "[queues.mail]\nslots = 3\n",
        '[channels.ops]\ncommand = "tac"\n',
        '[settings]\nkeep_logs = "1d"\n',
    ],
)
def test_no_other_file_replaces_a_definition(rig, other, prune, rest):
    changes(rig, file("billing", "a", rest=SHARED))
    before = rig.api.export()
    assert not rig.api.check_text(file(other, rest=rest), prune=prune).ok
    with pytest.raises(InvalidInput, match="the project billing"):
        changes(rig, file(other, rest=rest), prune)
    assert rig.api.export() == before


def test_what_is_defined_alike_stays_until_the_last_project_drops_it(rig):
    files = [file("billing", "a", rest=SHARED), file("shop", "b", rest=SHARED), file(None, "c", rest=SHARED)]
    for text in files:
        changes(rig, text)
    for text in [*files, rig.api.export()]:
        assert changes(rig, text) == changes(rig, text, prune=False) == []
    assert projects(rig, "queues") == {"mail": ["billing", "shop"]}
    changes(rig, file("billing", "a"))
    assert projects(rig, "channels") == {"ops": "shop"}
    assert changes(rig, file("shop", "b")) == ["changed settings", "removed mail", "removed ops"]


def test_a_project_adopts_what_is_nobodys_and_commands_keep_it(rig):
    changes(rig, file(None, "a", "b", "c", rest=SHARED))
    changes(rig, file("billing", "a", "b", rest=SHARED))
    rig.api.rename("a", "z")
    rig.api.set("z", timeout="1h")
    rig.api.define("b", "false")
    rig.api.set_slots("mail", 5)
    assert projects(rig, "jobs") == {"z": "billing", "b": "billing", "c": None}
    assert projects(rig, "queues") == {"mail": "billing"}
    rig.api.remove("b")
    assert changes(rig, file("shop", "b")) == ["added b"]


def test_a_rename_that_prune_would_miss_is_refused(rig):
    job = '[jobs.%s]\ncron = "@daily"\ncommand = "bill"\n'
    changes(rig, job % "old")
    with pytest.raises(InvalidInput, match="rename old new"):
        changes(rig, file("billing", rest=job % "new"))


@pytest.mark.parametrize(
    "text", ["project = 1", 'project = ""', 'project = "a b"', 'project = "a"\n[queues.q]\nproject = "b"']
)
def test_a_bad_project_is_refused(rig, text):
    with pytest.raises(InvalidInput, match="project"):
        rig.api.apply_text(text)


def test_the_remedy_for_changing_what_is_shared_works(rig):
    old, new = ("[queues.mail]\nslots = " + slots + "\n" for slots in "23")
    job = '[jobs.%s]\ncommand = "%s"\nqueue = "mail"\n'
    billing, shop = file("billing", rest=job % ("a", "a")), file("shop", rest=job % ("b", "b"))
    changes(rig, billing + old)
    changes(rig, shop + old)
    with pytest.raises(InvalidInput, match=r"project shop .* take it out of that project's file"):
        changes(rig, billing + new)
    for text in (shop, billing + new, shop + new):
        changes(rig, text)
    assert projects(rig, "queues") == {"mail": ["billing", "shop"]}
    assert "slots = 3" in rig.api.export()


def test_a_project_alerts_to_its_own_channels_and_to_those_of_nobody(rig):
    def channel(name):
        return f"[channels.{name}]\ncommand = '{rig.channel(name)['command']}'\n"

    changes(rig, file(None, "free", rest=channel("ops")))
    changes(rig, file("billing", "bill", rest=channel("billing")))
    changes(rig, file("shop", "sell", "chosen", rest=channel("shop")))
    changes(rig, file("blog", "post"))
    rig.api.set("chosen", channels=["billing"])
    for name in ("free", "bill", "sell", "chosen", "post"):
        rig.finish(rig.api.run(name), 1)
    rig.api.set("sell", warn_after="1m")
    rig.api.run("sell")
    rig.cycle()
    rig.tick(rig.now + 61)
    heard = {name: [alert["job"] for alert in rig.received(name)] for name in rig.channels}
    assert heard == {
        "ops": ["free", "bill", "sell", "post", "sell"],
        "billing": ["free", "bill", "chosen", "post"],
        "shop": ["free", "sell", "post", "sell"],
    }


def test_an_overdue_alert_does_not_show_the_command_of_another_project(rig):
    rig.api.define("slow", "echo private", project="billing", params={"A": "private"}, warn_after="never")
    rig.api.define("late", "true", project="shop", warn_after="1m")
    rig.api.run("slow")
    rig.api.run("late")
    rig.cycle()
    rig.tick(rig.now + 61)
    (alert,) = rig.alerts()
    assert "slow" in alert["title"] and "private" not in str(alert)
