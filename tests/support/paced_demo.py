"""Once imported, it makes each forward of the demo's model also sleep, as if a device worked.

A demo that runs until an alert has fired would otherwise keep a core busy for each rank.
"""

import time

from otel_train.demo.model import ByteTransformer

_forward = ByteTransformer.forward


def forward(self, inputs):
    time.sleep(0.1)
    return _forward(self, inputs)


ByteTransformer.forward = forward
