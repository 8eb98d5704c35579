"""Finds what went wrong on a rank, and joins what the ranks found into one account.

In each rank, watch.py runs the files in detectors/, which add incidents to the rank's book.

A reader then gathers the ranks' states into the `RunState` of run_state.py. account.py hands that
to each file in findings/, and their findings make up the account that `why`, `top`, the endpoint's
page and the report show. The rules that both halves go by are in core/criteria.py.
"""
