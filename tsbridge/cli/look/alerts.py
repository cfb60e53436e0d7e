"""The command `alerts`."""

from typing import Annotated

import typer

from tsbridge.api.look.alerts import AlertInfo, Alerts, Delivery
from tsbridge.cli import screen
from tsbridge.cli.common import Json, Limit, switch
from tsbridge.text import printable

bridge = Alerts()


def alerts(
    test: Annotated[bool, switch("--test", "Send a test alert through each channel now.")] = False,
    limit: Limit = 20,
    json: Json = False,
) -> None:
    """List alerts, or test the channels. The list shows whether each was delivered.

    Example: tsbridge alerts --test
    """
    found = bridge.test_alerts() if test else bridge.alerts(limit)
    if json:
        screen.print_json([_as_json(alert) for alert in found])
    elif test:
        for alert in found:
            print(f"{alert.channel}: {printable(alert.error or 'sent')}")
    else:
        _print_table(found)
    if test and any(alert.delivery != Delivery.DELIVERED for alert in found):
        raise typer.Exit(1)


def _as_json(alert: AlertInfo) -> dict[str, object]:
    own = screen.fields_of(alert)
    del own["payload"]
    return screen.fields_of(alert.payload) | own


def _print_table(found: list[AlertInfo]) -> None:
    rows = [
        [
            screen.when(alert.created_at),
            alert.channel or "(tick)",
            alert.delivery,
            alert.payload.title.partition(": ")[2],
        ]
        for alert in found
    ]
    errors = {f"{alert.channel}: {printable(alert.error)}" for alert in found if alert.error}
    print("\n".join([*screen.table(["WHEN", "CHANNEL", "DELIVERY", "ALERT"], rows), *sorted(errors)]) or "No alerts.")
