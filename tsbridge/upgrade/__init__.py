"""Converts the data of earlier releases. Format 1 is that of 0.1.0, and so on.

The steps name tables, columns and stored words as they were, so a change to the models changes nothing here.
"""

from tsbridge.upgrade import format1, format2, format3

# Step 2003 is the third towards format 2. Databases store these numbers, so they never change.
# A step either changes only rows, or changes tables and is safe to run again. The newer columns are there already.
STEPS = {
    2001: format1.widen_columns,
    2002: format1.convert_rows,
    2003: format1.drop_columns,
    2004: format1.convert_chains,
    2005: format1.drop_progress,
    2006: format1.learn_usual_times,
    3001: format2.convert_rows,
    3002: format2.drop_columns,
    4001: format3.convert_rows,
    4002: format3.drop_columns,
}
