"""A test of how features combine: a Hypothesis state machine that plays an operator, the commands and the clock.

    files.py      the jobs files that it draws
    machine.py    its moves
    advice.py     the commands that tsbridge suggests, and how they are pasted
    ledger.py     what was asked for, and what really ran
    works.py      which work each run tried, and what is still undone
    promises.py   the checks

Nearly all checks know only `tsbridge.Bridge` and the rig's public methods, so they hold however tsbridge is built.
"""
