"""Tells an outside monitor that the tick is alive. An idle tick calls this, so it loads no database."""

from collections.abc import Mapping

from tsbridge.errors import Unavailable

SECONDS = 10


def beat(settings_table: Mapping[str, object]) -> None:
    """Does nothing unless the settings name a heartbeat."""
    if "heartbeat" not in settings_table and "heartbeat_file" not in settings_table:
        return
    from tsbridge.jobs.channels import secret_url
    from tsbridge.monitor.alerts import web

    try:
        web.get(secret_url(settings_table, "heartbeat"), SECONDS)
    except Unavailable as error:
        raise Unavailable(f"the heartbeat failed: {error}") from None
