"""Pack on a cluster of three hosts, kill one worker midway, and compare the bytes with a local run.

The hosts are network namespaces on this machine, joined by a bridge and sharing its disk. They cannot
reach anything else. One runs the head and the `pack` command, and each of the others runs a worker.
This needs root, Linux's `ip` command, and the `dask` and `ray` extras.
"""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from eval.common import make_corpus_parser

ADDRESSES = {"head": "10.77.0.1", "first": "10.77.0.2", "second": "10.77.0.3"}
HEAD = ADDRESSES["head"]
#: A block is 8 MB of input, so the corpus must be well over so many times that.
BLOCKS_BEFORE_KILL = 10
PYTHON = [sys.executable, "-m"]
RAY = [*PYTHON, "ray.scripts.scripts", "start", "--block", "--disable-usage-stats"]
RAY += ["--object-store-memory=200000000"]
#: For each engine: the address for --scheduler, and the commands of the head and of a worker.
ENGINES = {
    "Dask": (
        f"tcp://{HEAD}:8786",
        [*PYTHON, "dask", "scheduler", "--host", HEAD, "--no-dashboard"],
        [*PYTHON, "dask", "worker", f"tcp://{HEAD}:8786", "--nthreads=1", "--host={address}"],
    ),
    "Ray": (
        f"{HEAD}:6379",
        [*RAY, "--head", f"--node-ip-address={HEAD}", "--num-cpus=0", "--include-dashboard=false"],
        [*RAY, f"--address={HEAD}:6379", "--num-cpus=1", "--node-ip-address={address}"],
    ),
}


def main() -> None:
    parser = make_corpus_parser(__doc__, chunk_size=8192)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        pack = [*PYTHON, "defrag", "pack", os.path.abspath(args.corpus), "--buffer-size=4000"]
        pack += ["--chunk-size", str(args.chunk_size), "--dedupe=near", "--validation=1%"]
        local = [*pack, "--tokenizer", args.tokenizer, "-o", str(folder / "local")]
        subprocess.run(local, check=True, stdout=sys.stderr)
        # The hosts cannot reach the Hub, so they get the tokenizer from its cache.
        os.environ["HF_HUB_OFFLINE"] = "1"
        pack += ["--tokenizer", args.tokenizer, "--workers=2"]
        for engine in args.engines:
            started = time.perf_counter()
            blocks_at_kill = pack_on_cluster(engine, pack, folder / engine)
            seconds = time.perf_counter() - started
            files = [read_data(folder, name) for name in ("local", engine)]
            verdict = "the same bytes" if files[0] == files[1] else "OTHER BYTES"
            print(
                f"{engine}: {len(files[1])} files with {verdict}, in {seconds:.0f} s. A worker was "
                f"killed after {blocks_at_kill} blocks had been tokenized.",
                flush=True,
            )
            if files[0] != files[1]:
                sys.exit(1)


def read_data(folder: Path, name: str) -> dict[str, bytes]:
    """Return the chunks and spans of a packed folder and of its validation folder."""
    return {
        f"{suffix}/{path.name}": path.read_bytes()
        for suffix in ("", "-valid")
        for pattern in ("chunks-*", "spans-*")
        for path in (folder / f"{name}{suffix}").glob(pattern)
    }


def pack_on_cluster(engine: str, pack: list[str], output: Path) -> int:
    """Run `pack`, and kill a host once it is at work. Return how many blocks were done by then."""
    scheduler, head_command, worker_command = ENGINES[engine]
    with tempfile.TemporaryDirectory() as scratch, make_hosts() as namespaces, ExitStack() as stack:
        # Ray's head would ask the clouds' metadata servers where it runs, but for this file.
        Path(scratch, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        Path(scratch, "ray").mkdir()
        hub_cache = os.environ.get("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
        environment = os.environ | {"HOME": scratch, "HF_HOME": hub_cache, "RAY_TMPDIR": scratch}
        environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        environment["RES_OPTIONS"] = "attempts:0"  # There is no name server to wait for.

        def start(host: str, command: list[str]) -> subprocess.Popen[bytes]:
            arguments = [part.replace("{address}", ADDRESSES[host]) for part in command]
            # Each host has its own working folder, which also takes the place of Ray's temporary one.
            own_folder = Path(scratch, host)
            own_folder.mkdir(exist_ok=True)
            mount = ["sh", "-c", 'mount --bind . "$RAY_TMPDIR/ray" && exec "$@"', "sh"]
            in_host = ["ip", "netns", "exec", namespaces[host], *mount, *arguments]
            process = subprocess.Popen(in_host, cwd=own_folder, env=environment, stdout=sys.stderr)
            stack.enter_context(process)
            stack.callback(kill_host, namespaces[host])
            return process

        head = start("head", head_command)
        port = scheduler.rpartition(":")[2]
        wait_until(lambda: f":{port} " in list_sockets(namespaces["head"], "listening"), head)
        start("first", worker_command)
        start("second", worker_command)
        driver = start("head", [*pack, "-o", str(output), "--scheduler", scheduler])

        def count_blocks() -> int:
            names = [name for _, _, files in os.walk(output) for name in files]
            return sum(name.endswith(".arrow") for name in names)

        wait_until(
            lambda: (
                count_blocks() >= BLOCKS_BEFORE_KILL and has_loaded_defrag(namespaces["second"])
            ),
            driver,
        )
        blocks = count_blocks()
        kill_host(namespaces["second"])
        if driver.wait() != 0:
            sys.exit(f"pack failed on {engine}")
        return blocks


@contextmanager
def make_hosts() -> Iterator[dict[str, str]]:
    """Make a network namespace for each host, and one for their bridge. Yield their names."""
    names = {host: f"defrag-{os.getpid()}-{host}" for host in ("bridge", *ADDRESSES)}
    with ExitStack() as stack:
        for name in names.values():
            run_ip(f"netns add {name}")
            stack.callback(run_ip, f"netns delete {name}")
        run_ip(f"-n {names['bridge']} link add switch up type bridge")
        for host, address in ADDRESSES.items():
            link = f"{host} master switch up type veth peer eth0 netns {names[host]}"
            run_ip(f"-n {names['bridge']} link add {link}")
            run_ip(f"-n {names[host]} address add {address}/24 dev eth0")
            run_ip(f"-n {names[host]} link set eth0 up")
            run_ip(f"-n {names[host]} link set lo up")
            # Ray learns its own address from the default route, which here ends at the bridge.
            run_ip(f"-n {names[host]} route add default dev eth0")
        yield names


def run_ip(arguments: str) -> str:
    return subprocess.check_output(["ip", *arguments.split()], text=True)


def list_sockets(namespace: str, state: str) -> str:
    return run_ip(f"netns exec {namespace} ss -tn state {state}")


def has_loaded_defrag(namespace: str) -> bool:
    """Return whether a process of this host has run a task, which loads the tokenizers library."""
    for pid in run_ip(f"netns pids {namespace}").split():
        with suppress(OSError):  # The process may have ended.
            if "/tokenizers/" in Path("/proc", pid, "maps").read_text():
                return True
    return False


def kill_host(namespace: str) -> None:
    """Kill every process of a host, as a power cut would."""
    for pid in run_ip(f"netns pids {namespace}").split():
        with suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)


def wait_until(condition: Callable[[], bool], process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + 150
    while not condition():
        if process.poll() is not None or time.monotonic() > deadline:
            sys.exit(f"{process.args!r} ended or hung before it was ready")
        time.sleep(0.1)


if __name__ == "__main__":
    main()
