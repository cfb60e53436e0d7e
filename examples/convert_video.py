"""Converts a video when someone asks for it, as a web application's handlers would.

tsbridge queue video --slots 2
python examples/convert_video.py talk.mov
"""

import sys
from pathlib import Path

import tsbridge


def request_conversion(source: Path) -> int:
    """Returns at once. Asking again before the conversion has ended gives the same run."""
    source = source.resolve()
    target = source.with_name(f"{source.stem}.web.mp4")
    command = ["ffmpeg", "-nostdin", "-y", "-i", source, target]  # a list, so no shell sees the file's name
    return tsbridge.submit(command, queue="video", key=f"convert {source}", timeout="2h")


def describe(run_id: int) -> str:
    run = tsbridge.get(run_id)
    return {"succeeded": "ready", "running": "converting"}.get(run.state, "failed" if run.ended_at else "waiting")


if __name__ == "__main__":
    run_id = request_conversion(Path(sys.argv[1]))
    tsbridge.wait(run_id)
    print(describe(run_id))
