"""A real `gorgon serve` process that notes how many steps each one-token request takes, and pings without delay."""

import sys
from pathlib import Path

from gorgon.cli.main import main
from gorgon.runtime.loop import Loop
from gorgon.server import generation

SHORT_PROMPT = [5, 6, 7]


def _watch(path):
    submit = Loop.submit

    def submit_and_count(loop, job, *others):
        sink = job.sink

        def counting_sink(delta):
            path.write_text(str(loop.stepper.steps - steps))
            sink(delta)

        with loop._changed:  # so that no step begins between the count and the job's arrival
            steps = loop.stepper.steps
            if job.tokens == SHORT_PROMPT:
                job.sink = counting_sink
            submit(loop, job, *others)

    Loop.submit = submit_and_count


if __name__ == "__main__":
    _watch(Path(sys.argv.pop(1)))
    generation._KEEP_ALIVE_SECONDS = 0.02
    main()
