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
