"""From timings to cost models.

`build`, `fit` and `calibrate` all call `solver.fit(data, prior)`. They differ in the costs that they expect:

- `prior.toml` has the terms of each class of kernel, their expected costs, and which of them move together.
- `recorded.json` has the mean costs on the recorded CPUs, in units of a Machine's rates. `build` starts from it.
- `kin.toml` has the leaner terms for published tables and for llama.cpp, and `kin.json` what the catalogue taught.
- `simulated.json` has the simulated cores' costs, lowered as a table's networks are, so that the two blend.
- `calibrate` starts from its source's coefficients.

`build` and `fit` then add boosted trees on what the sum misses. Peak memory and the scaling to more threads are the
same fit, over other terms.
"""
