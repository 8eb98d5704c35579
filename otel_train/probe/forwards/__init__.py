"""Finds the tokens and FLOPs of each forward of the model, and whether a backward reaches it.

A call is one run of a hooked module. A forward is one batch's way through the model: usually one
call of the model, or else a round of calls of its parts. The files, in the order to read them:

    tracker.py           follows a call from its first hook to its last, and uses all the rest
    calls.py             what is kept of a call and of a forward
    hooked_modules.py    chooses the modules to hook
    module_hooks.py      the hooks themselves, in eager and in compiled code
    plans.py             caches what a call comes to, so that the next one like it costs a look-up
    counting.py          counts the FLOPs of a call that has no plan
    estimate.py          decides how long a count can be trusted
    substitutes.py       counts a call that cannot be watched
    backward_tracker.py  sees which forwards a backward reaches

A call that repeats the last one skips all this, and goes through ../light_steps.py.
"""
