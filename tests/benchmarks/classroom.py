"""A class on one server, against a lone visitor. Exits with 1 if a target is missed.

python tests/benchmarks/classroom.py [--lesson 10] [--seconds 300]

Chromium opens the page once, to list the files that a browser fetches. Each visitor fetches them all.
"""

import argparse
import asyncio
import gc
import random
import shutil
import sys
import time
from contextlib import suppress
from pathlib import Path
from statistics import median, quantiles
from urllib.parse import urlsplit

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))
from servers import CHROMIUM, TILESCOPE, chromium, running_server
from visitors import Visitor, moves

ARRIVAL_SECONDS = MOVE_SECONDS = 10
LONE_LOADS, LONE_MOVES, LONE_PAUSE_SECONDS = 5, 60, 0.1
MOST_BYTES, MOST_LOAD_RATIO, MOST_SLIDER_RATIO = 2e9, 30, 5
TOKEN = "a-token-for-the-benchmark"
LESSONS = sorted(path.stem for path in (Path(__file__).parents[2] / "notebooks" / "learn").glob("[0-9]*.py"))


def page_of(lesson):
    """Its path and query."""
    if lesson == "workbench":
        return "/", ""
    return "/learn/", f"page={LESSONS[int(lesson) - 1] if lesson.isdecimal() else lesson}"


def assets_of(link, page):
    with chromium(next(filter(None, map(shutil.which, CHROMIUM)))) as browser:
        tab, paths = browser.new_page(), []
        tab.on("request", lambda request: paths.append(urlsplit(request.url).path))
        tab.goto(link.partition("/?")[0].rstrip("/") + f"{page[0]}?{page[1]}&{urlsplit(link).query}")
        tab.wait_for_selector(".ts-view .card", timeout=300_000)
    return [path for path in paths if path.startswith("/assets/")]


async def visit(link, page, assets, seed, times):
    """Opens the page at times[0], and moves a control at each later one. Returns the seconds of each."""
    rng, taken = random.Random(seed), []
    async with Visitor(link) as visitor:
        for moment in times:
            await asyncio.sleep(moment - time.monotonic())
            move = rng.choice(moves(visitor)) if taken else None
            start = time.monotonic()
            await (visitor.use(*move) if move else visitor.open(*page, assets))
            await visitor.finish()
            taken.append(time.monotonic() - start)
            assert not any(map(visitor.find, ("failure", "message", "trouble"))), visitor.words()
            assert not move or visitor.find(move[0])["value"] == move[1], move
            visitor.received.clear()
        await asyncio.sleep(times[-1] - times[-2] if len(times) > 1 else 0)  # stays, as others still measure
    return taken


async def alone(link, page, assets):
    """On a server that is warm, which makes the class's targets harder."""
    loads = [(await visit(link, page, assets, 0, [0]))[0] for _ in range(LONE_LOADS)]
    start = time.monotonic() + 1
    times = [start + LONE_PAUSE_SECONDS * move for move in range(LONE_MOVES)]
    return median(loads), (await visit(link, page, assets, 0, [0, *times]))[1:]


async def together(link, page, assets, visitors, seconds, server):
    peak = 0

    async def watch_memory():
        nonlocal peak
        while True:
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(each.memory_info().rss for each in (server, *server.children(True))))
            await asyncio.sleep(2)

    watching, rng, start = asyncio.create_task(watch_memory()), random.Random(0), time.monotonic()
    visits = []
    for seed in range(1, visitors + 1):
        arrival = start + rng.uniform(0, ARRIVAL_SECONDS)
        times = [arrival + offset for offset in range(0, seconds + 1, MOVE_SECONDS)]
        visits.append(visit(link, page, assets, seed, times))
    results = await asyncio.gather(*visits, return_exceptions=True)
    watching.cancel()
    return results, peak


def percentile_95(times):
    return quantiles(times, n=20, method="inclusive")[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lesson", default="10", help="a number, homework, an exhibit's name, or workbench")
    parser.add_argument("--seconds", type=int, default=300, help="for which each visitor moves controls")
    parser.add_argument("--visitors", type=int, default=60)
    parser.add_argument("--no-token", action="store_true", help="a plain server, which expects no class")
    options = parser.parse_args()
    page, query = page_of(options.lesson), "" if options.no_token else f"?token={TOKEN}"
    command = [*TILESCOPE, "--port", "0", "--no-browser", *([] if options.no_token else ["--token", TOKEN])]

    with running_server(command) as (_, address):
        assets = assets_of(address + query, page)
        gc.disable()  # a pause of this process is not the server's
        lone_load, lone_moves = asyncio.run(alone(address + query, page, assets))
    with running_server(command) as (process, address):
        server = psutil.Process(process.pid)
        class_run = together(address + query, page, assets, options.visitors, options.seconds, server)
        results, peak = asyncio.run(class_run)

    errors = [result for result in results if isinstance(result, BaseException)]
    served = [result for result in results if not isinstance(result, BaseException)]
    for error in errors[:5]:
        print(f"{type(error).__name__}: {error}")
    slowest_load, answers = (
        max(taken[0] for taken in served),
        [each for taken in served for each in taken[1:]],
    )
    lone_slider, slider = percentile_95(lone_moves), percentile_95(answers)
    print(f"{page[0]}?{page[1]}: {options.visitors} visitors, {len(assets)} files each, {len(answers)} moves")
    rows = {
        f"errors: {len(errors)}": not errors,
        f"server and workers: {peak / 1e6:.0f} MB": peak < MOST_BYTES,
        f"slowest load: {slowest_load:.2f} s, alone {lone_load:.2f} s, {slowest_load / lone_load:.1f}x": (
            slowest_load <= MOST_LOAD_RATIO * lone_load
        ),
        f"slider, 95th percentile: {slider * 1e3:.1f} ms, alone {lone_slider * 1e3:.1f} ms, "
        f"{slider / lone_slider:.1f}x": slider <= MOST_SLIDER_RATIO * lone_slider,
    }
    for words, met in rows.items():
        print(f"  {'met   ' if met else 'MISSED'} {words}")
    return int(not all(rows.values()))


if __name__ == "__main__":
    sys.exit(main())
