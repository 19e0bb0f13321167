"""Heavy load at TP=2 beside processes that hog every core. Exits 1 on any incident or failure."""

import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import harness
from streams import Stream, client, request

CLIENTS = 24
PROMPT_WORDS = [10, 10, 10, 100, 100, 400, 2000]
HOG = "import time\nwhile time.monotonic() < {}: pass"  # ends by itself, whatever becomes of us


def main() -> None:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    options = parser.parse_args()
    harness.confine(options.cores)
    seconds = 60 * options.minutes
    with harness.shardwell(options.model, "-tp", 2) as server, client(server.url) as http:
        model, deadline = server.status()["model"], time.monotonic() + seconds

        def ask(seed: int) -> int:
            chance, count = random.Random(seed), 0
            while time.monotonic() < deadline:
                body = request(chance.getrandbits(32), chance.choice(PROMPT_WORDS), max_tokens=32)
                assert len(Stream(body).read(http, model)) == 32
                count += 1
            return count

        hog = [sys.executable, "-c", HOG.format(deadline)]
        hogs = [subprocess.Popen(hog) for _ in range(options.cores)]
        try:
            with ThreadPoolExecutor(CLIENTS) as pool:
                requests = sum(pool.map(ask, range(CLIENTS)))
        finally:
            for process in hogs:
                process.kill()
                process.wait()
        status = server.status()
    figures = {"Requests": requests, "Incidents": status["incidents"], **status["counters"]}
    harness.print_table(["", ""], figures.items())
    harness.save(options, **figures)
    sys.exit(bool(status["incidents"]))


if __name__ == "__main__":
    main()
