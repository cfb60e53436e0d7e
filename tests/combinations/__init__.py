"""A test of how features combine: a Hypothesis state machine that plays an operator, the commands and the clock.

    files.py      the jobs files that it draws
    machine.py    its moves
    ledger.py     what was asked for, and what really ran
    promises.py   the checks

It knows only `tsbridge.Bridge` and the rig's public methods, so it holds however tsbridge is built inside.
"""
