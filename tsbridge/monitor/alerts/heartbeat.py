"""Tells an outside monitor that the tick is alive. An idle tick calls this, so it loads no database."""

from collections.abc import Mapping

from tsbridge.errors import Unavailable

SECONDS = 10
# Healthchecks answers with 200 also when it has ignored the request.
REFUSALS = {
    b"OK (not found)": "the monitor has no such check; look at the id in the URL",
    b"OK (rate limited)": "the monitor ignored it, as this check gets too many",
}


def beat(settings_table: Mapping[str, object]) -> None:
    """Does nothing unless the settings name a heartbeat."""
    if "heartbeat" not in settings_table and "heartbeat_file" not in settings_table:
        return
    from tsbridge.jobs.channels import secret_url
    from tsbridge.monitor.alerts import web

    try:
        answer = web.get(secret_url(settings_table, "heartbeat"), SECONDS)
    except Unavailable as error:
        raise Unavailable(f"the heartbeat failed: {error}") from None
    if refusal := REFUSALS.get(answer.strip()):
        raise Unavailable(f"the heartbeat failed: {refusal}")
