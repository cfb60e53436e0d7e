"""Sends a mailing at a set time, or not at all if the host is down until long after it.

python examples/timed_mailing.py 09:00 readers@example.org
"""

import sys
from email.message import EmailMessage

import tsbridge


def schedule_mailing(when: str, to: str) -> int:
    """No retries: an attempt that died half-way may have sent the mail already.

    The key names one mailing, by its time and its address, so that asking for it twice sends it once.
    """
    message = EmailMessage()
    message["To"], message["Subject"] = to, "This week's news"
    message.set_content("Hello!")
    return tsbridge.submit(
        ["sendmail", "-oi", "-t"],
        stdin=message.as_string(),
        at=when,
        deadline="2h",
        key=f"news {when} {to}",
        on_existing=lambda run: print("That mailing is scheduled already."),
    )


if __name__ == "__main__":
    run = tsbridge.get(schedule_mailing(*sys.argv[1:]))
    print(f"Run {run.id} will send it at {run.due_at:%Y-%m-%d %H:%M}; `tsbridge cancel {run.id}` calls it off.")
