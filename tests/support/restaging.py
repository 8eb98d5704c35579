"""Cases in which a slow rank is to be named, which are judged by measured times.

A burst of other work on the machine can hide the slow rank, so such a case is run again by itself
if it fails, and pytest's summary says so. A fault of ours fails each time. A case that expects no
accusation has one try, since a false accusation that comes only now and then is a fault too.
"""

# For all the cases together, so that a fault of ours that fails many is not waited for.
_RESTAGINGS = 5

# Why the running test has staged its case again. conftest.py moves these into its report.
reasons = []


class Staged:
    """`stage` runs a list of cases, and gives what each of them left, by its name."""

    def __init__(self, stage, cases):
        self._stage, self._left = stage, _RESTAGINGS
        self.results = stage(cases)

    def check_accusation(self, case, assertions):
        results = self.results[case]
        while self._left:
            try:
                return assertions(results)
            except AssertionError as error:
                reasons.append(str(error).partition("\n")[0])
                self._left -= 1
                results = self._stage([case])[case]
        return assertions(results)
