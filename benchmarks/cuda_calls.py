"""What we add to a step on CUDA: python -m benchmarks.cuda_calls, on the stand-in.

Run it with tests/cuda/standin/run and the Python of .venv-cuda, which scripts/test-cuda makes.
"""

from __future__ import annotations

from tests.support.processes import run_cases

# Each case's ranks.
CASES = {"plain-32-host": 1, "fsdp2-2-host": 3, "fsdp2-32-host": 3, "fsdp2-32-device": 3}


def main() -> None:
    print("The targets for fsdp2-32 are 200 CUDA calls, and 1,000 of our functions in all.")
    heads = f"{'CUDA calls':>11}{'our functions':>15}{'on autograd':>13}{'polls':>7}"
    print(f"{'layout-layers-limit':20}{heads}  by kind")
    for case, ranks in CASES.items():
        name = f"{case}-profiled"
        found = run_cases("cuda_calls", ranks, [name])[0][name][0]
        calls = {name: count for name, count in found["calls"].items() if count}
        kinds = ", ".join(f"{count:.0f} {name}" for name, count in calls.items())
        ours = f"{sum(found['ours'].values()):15.0f}{found['ours']['autograd']:13.0f}"
        print(f"{case:20}{sum(calls.values()):11.0f}{ours}{found['polls']:7.0f}  {kinds}")


if __name__ == "__main__":
    main()
