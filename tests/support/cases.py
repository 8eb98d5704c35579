"""For a module whose tests each look at one `case` of a job that they share."""

import pytest


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_except(few, cases):
    """CI runs only the `few`."""
    return [case if case in few else slow(case) for case in cases]


def selected_cases(request):
    """Those of the module's tests that are to run, in their order, so that no other is staged."""
    own = (item for item in request.session.items if item.path == request.path)
    parameters = (item.callspec.params for item in own if hasattr(item, "callspec"))
    return list(dict.fromkeys(given["case"] for given in parameters if "case" in given))
