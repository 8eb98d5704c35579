def roomy(function):
    """Gives the calls below the function a megabyte for their frames.

    Python 3.11 maps and unmaps a block of frames each time that a call crosses its end, which
    Dynamo's deep recursion does thousands of times a second. A frame just over a power of two
    gets a block of twice its size.
    """
    function.__code__ = function.__code__.replace(co_stacksize=2**17)
    return function
