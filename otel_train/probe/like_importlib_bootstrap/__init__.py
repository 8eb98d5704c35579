"""Code that stands between the script and a function that we wrap.

A warning names the line of the function's caller, which should still be the script's. `warnings`
passes over a frame only if its path holds the words `importlib` and `_bootstrap`, so this folder's
name has them both.
"""
