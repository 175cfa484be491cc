"""The laws and the training speed on whatever device JAX finds, within ten minutes.

    python experiments/device.py [--out FILE.json]

It needs the `dev` extra. The exit status is that of the tests.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from contest import HERE, LIGHT, OURS, SHAPES, contest, table

LAWS = ["tests/nn/test_laws.py", "tests/nn/test_reference.py", "tests/training/test_laws.py"]
DEVICE = "import jax; d = jax.devices()[0]; print(d.platform, d.device_kind, sep=': ')"
WIDE = f"{SHAPES['small']} {LIGHT} core.dtype=bfloat16 --num-envs 4096"  # enough to fill a card


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="also write the figures there")
    args = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the tests' processes share the card
    device = subprocess.check_output([sys.executable, "-c", DEVICE], text=True).strip()
    print(device, flush=True)

    exact = os.environ | {"JAX_DEFAULT_MATMUL_PRECISION": "highest"}
    workers = min(8, len(os.sched_getaffinity(0)))
    pytest = [sys.executable, "-m", "pytest", "-q", f"-n{workers}", *LAWS]
    status = subprocess.run(pytest, cwd=HERE.parent, env=exact, check=False).returncode

    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    cases = SHAPES | {"long, light": f"{SHAPES['long']} {LIGHT}"}
    if not device.startswith("cpu"):
        cases["small, light, bfloat16, 4,096 environments"] = WIDE
        cases |= {
            f"the preset {name}": f"{SHAPES['small']} --preset {name}"
            for name in ("general", "large")
        }
    rows = contest({name: f"{OURS} {flags}" for name, flags in cases.items()}, repeats=3)
    lines = [
        [name, f"{row['steps_per_second']:,.0f}", f"{row['first_update_seconds']:.1f}"]
        for name, row in rows.items()
    ]
    print(table([device, "steps/s", "first update, s"], lines))
    if args.out:
        figures = {"device": device, "laws_hold": status == 0} | rows
        args.out.write_text(json.dumps(figures, indent=1) + "\n")
    return status


if __name__ == "__main__":
    sys.exit(main())
