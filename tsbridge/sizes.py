"""Limits on how many rows, runs or files are handled at once. They keep transactions short and memory flat.

Read them as `sizes.NAME` at the time of use: tests set them all to 2 or 3, so that a few runs behave like a pile.
"""

# Statements
IDS_AT_ONCE = 2000  # in one query
NAMES_AT_ONCE = 500  # in one query
ROWS_AT_ONCE = 1000  # that are inserted together, or read as one page of the history
TRIES_AT_ONCE = 20  # of the same work, that are read as one page
FIRST_ROWS = 4  # of a search that its first rows nearly always decide
UPDATES_AT_ONCE = 100  # that are joined into one statement

# Transactions, for which the database's other writers must wait
RUNS_IN_BULK = 10_000  # that a single statement changes
RUNS_ONE_BY_ONE = 200  # of one pile, that a cycle blocks, stops or drops
RETRIES_AT_ONCE = 250
PRUNED_AT_ONCE = 200
FILES_AT_ONCE = 2000
FIRST_DUE_JOBS = 50  # in a tick's first cycle, which is small so that work starts at once
DUE_JOBS_AT_ONCE = 2000

# The scheduler
READY_PAGE = 40  # ready runs that are read at once
CHAINS_AT_ONCE = 100  # that begin before the cycle looks at anything else
RUNS_ON_A_TICKET = 100
FOREGROUND_CYCLES = 10  # of a tick or a hook; what is left after these is for the background process
CACHED_CHAINS = 1000

# What may pile up
WAITING_DUE_TIMES = 100  # of one job, which is also the most that catch up
CHAINS_OF_A_JOB = 100  # under way at once, beyond the host's slots
ITEMS_FOR_A_SLOT = 200  # that have their rows before their turn: two full tickets
ITEMS_AHEAD = 2000  # the same, for all slots together
