"""What `apply` tells a deployment tool."""

import json

FILE = '[channels.ops]\nwebhook = "https://example.invalid/%s"\n[jobs.a]\ncommand = "true"\n'


def test_changed_is_true_only_when_something_changes(site):
    def apply(secret, *options):
        printed = site.apply(FILE % secret, "--json", *options).stdout
        assert secret not in printed
        return json.loads(printed)

    assert apply("first-secret", "--dry-run")["changed"] is True
    added = apply("first-secret")
    assert added["changed"] is True
    assert [(each["action"], each["name"]) for each in added["changes"]] == [("added", "ops"), ("added", "a")]
    assert apply("first-secret", "--prune")["changed"] is False
    assert apply("second-secret")["changed"] is True


def test_no_comparison_shows_a_variable_or_an_input(site):
    site.apply('[jobs.a]\ncommand = "true"\n[jobs.b.steps]\none = "true"')
    secrets = 'env = { A = "hunter2" }, stdin = "hunter2"'
    text = f'jobs.a = {{ command = "true", {secrets} }}\njobs.b.steps.two = {{ command = "true", {secrets} }}'
    said = [site.apply(text, "--dry-run"), site.apply(text, "--json"), site.cli("changes")]
    assert all("(hidden)" in each.stdout and "hunter2" not in each.stdout + each.stderr for each in said)


def test_a_bad_file_gives_the_json_that_check_gives(site):
    refused = json.loads(site.apply("[jobs.a]\ncomand = 1", "--json", code=2).stdout)
    assert refused == site.json("check", "jobs.toml", code=2) | {"changed": False}
