"""The operator suite: every operator on every back end, through the compiler and the runtime, against its reference.

A test names its cases with `on`, and gets `run`, which calls both the back end and the references and compares them:

    @on(Add(37), Add(37, scale=0.5))
    def test_add(run, rng):
        run(x=normal(rng, 12, 37), addend=normal(rng, 12, 37))

An operator that takes the loop's state finds it in the fixture `step`. All the selected cases of a file that have
one capacity are compiled into one library. `tests.support.programs.MACHINES` lists where they run, and
`rounding.ROUNDING` says how far each back end may stray.
"""
