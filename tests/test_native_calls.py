"""The table of C calls that runs without the GIL."""

import ctypes

from otel_train.core.native_calls import Call, CallTable, libc


def test_a_table_passes_four_arguments_keeps_results_and_skips_after_a_failure():
    text, pattern = ctypes.create_string_buffer(16), ctypes.create_string_buffer(b"<%d>")
    write = Call(libc.snprintf, (ctypes.addressof(text), 16, ctypes.addressof(pattern), 42))
    table = CallTable(
        [
            Call(libc.abs, (0,), skips=1),
            write,
            Call(libc.close, (-1,), skips=1),
            Call(libc.abs, (-5,)),
            Call(libc.abs, (-7,)),
        ]
    )
    table.forget_results()
    table.enable(False)
    table.run()
    assert table.results() == [None] * 5
    table.enable(True)
    table.run(4)
    assert table.results() == [None] * 4 + [7]
    table.run()
    assert (table.results(), text.value) == ([0, 4, -1, None, 7], b"<42>")
