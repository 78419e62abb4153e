"""What the Ray examples share: a cluster, and a pool of actors that fits it."""

import argparse
import os
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple


def parse(parser: argparse.ArgumentParser, model: str) -> argparse.Namespace:
    """The parser's options, and those that every example has."""
    parser.add_argument("-m", "--model", default=model, help="a hub name, or a folder that every node has")
    parser.add_argument("--address", help="a running Ray cluster, such as 'auto' (default: start one here)")
    return parser.parse_args()


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Joins a cluster or, without an address, starts a private one. Import ray only within this block."""
    with tempfile.TemporaryDirectory() as scratch:
        if address is None:
            _keep_private(scratch)
        import ray

        ray.init(address or "local", include_dashboard=None if address else False)
        try:
            yield
        finally:
            ray.shutdown()


def _keep_private(scratch: str) -> None:
    """Keeps Ray on the loopback interface, without usage reports or look-ups of other hosts."""
    # Even with usage reports off, Ray asks the cloud metadata addresses which cloud it is on, unless it finds a cluster
    # file in the home folder. So it gets a home that has one; models and packages stay where they are.
    Path(scratch, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    os.environ.update(HOME=scratch, PYTHONUSERBASE=site.getuserbase(), RAY_USAGE_STATS_ENABLED="0")
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too, this selects loopback; Ray reads it on import
    os.environ.setdefault("RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S", "60")  # a busy laptop misses the usual 5


class Pool(NamedTuple):
    """One actor on each GPU, or CPU actors if there is none. Half of the cores are left for reading and writing."""

    actors: int
    device: str
    resources: dict[str, int]

    @classmethod
    def fit(cls) -> "Pool":
        import ray

        gpus, cpus = (int(ray.cluster_resources().get(kind, 0)) for kind in ("GPU", "CPU"))
        actors = gpus or max(1, cpus // 2)
        return cls(actors, "cuda" if gpus else "cpu", {"num_gpus": min(gpus, 1), "num_cpus": cpus // (2 * actors)})

    def write(self, rows, actor: type, options: argparse.Namespace, batch_sizes: dict[str, int]) -> None:
        """Passes a dataset through actors made with `(options, device)`, and writes Parquet to `options.output`."""
        import ray

        rows.map_batches(
            actor,
            fn_constructor_args=(options, self.device),
            compute=ray.data.ActorPoolStrategy(size=self.actors),
            batch_size=batch_sizes[self.device],
            batch_format="pyarrow",
            **self.resources,
        ).write_parquet(options.output, mode="error")
        print(f"Wrote {options.output} with {self.actors} {'GPU' if self.device == 'cuda' else 'CPU'} actor(s)")


def read_parquet(options: argparse.Namespace):
    """The dataset at `options.input`, which must have `options.column`."""
    import ray

    rows = ray.data.read_parquet(options.input)
    if options.column not in rows.columns():
        raise SystemExit(f"{options.input} has no column {options.column!r}; give --column one of {rows.columns()}")
    return rows
