"""Install packages from conda-forge, without their dependencies: conda_install.py PREFIX SPEC..."""

import asyncio
import sys
from pathlib import Path

from rattler import Gateway, MatchSpec, VirtualPackage, install, solve


async def create(prefix: Path, wanted: list[str]) -> None:
    # Downloads stay beside the virtual environment, in xtask's cache.
    cache = Path(sys.prefix) / "downloads"
    specs = [MatchSpec(spec) for spec in wanted]
    solved = await solve(
        ["conda-forge"], specs, gateway=Gateway(cache_dir=cache), virtual_packages=VirtualPackage.detect()
    )
    records = [record for record in solved if any(spec.matches(record) for spec in specs)]
    await install(records, prefix, cache_dir=cache, show_progress=False)


if __name__ == "__main__":
    asyncio.run(create(Path(sys.argv[1]), sys.argv[2:]))
