"""How far apart two colours look, with normal sight and with each kind of colour blindness."""

import numpy as np

# Machado, Oliveira and Fernandes (2009), at full severity. They apply to linear RGB.
SIGHTS = {
    "normal": np.eye(3),
    "protan": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deutan": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritan": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}
# The two steps from linear RGB to Oklab.
_CONES = [[0.4122, 0.5363, 0.0514], [0.2119, 0.6807, 0.1074], [0.0883, 0.2817, 0.6300]]
_AXES = [[0.2105, 0.7936, -0.0041], [1.9780, -2.4286, 0.4506], [0.0259, 0.7828, -0.8087]]


def seen(colour, sight):
    """A colour such as "#009e73" in Oklab, scaled so that black and white are 100 apart."""
    coded = np.array(list(bytes.fromhex(colour[1:]))) / 255
    linear = np.where(coded <= 0.04045, coded / 12.92, ((coded + 0.055) / 1.055) ** 2.4)
    return 100 * (_AXES @ np.cbrt(_CONES @ np.clip(SIGHTS[sight] @ linear, 0, 1)))


def distance(one, other, sight):
    return float(np.linalg.norm(seen(one, sight) - seen(other, sight)))
