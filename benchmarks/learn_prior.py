"""Writes what all the recordings teach into the package, as the prior that a build starts from."""

import json

import judged
from recordings import every_recording, prior_from, taught_by

from edgemeter.training.fit.recorded import RECORDED

if __name__ == "__main__":
    priors = {runtime: prior_from(taught_by(runtime, every_recording())) for runtime in judged.FORMATS}
    RECORDED.write_text(json.dumps(priors, separators=(",", ":")) + "\n")
