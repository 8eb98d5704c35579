"""One file for each thing that `why` can say.

Each declares `FIND`, which gives findings from a `RunState`, or `ELABORATE`, which adds to another
file's finding. A finding goes by what the state holds or lacks, and never by where it was read.
"""
