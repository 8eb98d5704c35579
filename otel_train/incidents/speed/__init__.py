"""Makes a run's budget from its ranks' profiles, and puts a price on each cause in it.

`budget.py` comes first, with `imbalance.py`. Each of the other files gives some findings.
"""
