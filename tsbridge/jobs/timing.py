"""Checks of the keys that make up a schedule."""

from collections.abc import Mapping

from tsbridge.jobs import values

check_cron = values.words
check_every = values.limit
check_moment = values.date_text
check_days = values.date_text


def check_together(written: Mapping[str, object]) -> None:
    values.require("cron" not in written or "every" not in written, "a job has `cron` or `every`, not both")
