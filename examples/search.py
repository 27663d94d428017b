"""Search a MobileNet-like space with Optuna under a latency budget, then measure the winners.

    pip install optuna
    python examples/search.py --predictor here.predictor --max-ms 8

A real search would train each candidate, or ask a supernet. Here the count of weights, on a logarithmic scale for each
stage, stands in for accuracy.
"""

import argparse
import math

import optuna

import edgemeter

STAGES = ((24, 2), (40, 2), (80, 2), (112, 1), (192, 2))  # channels at width 1, and stride


def block(net, x, channels, stride, kernel, expansion, activation, excite):
    y = net.conv(x, expansion * x.channels, activation=activation)
    y = net.depthwise(y, kernel, stride, activation=activation)
    if excite:
        gate = net.conv(net.global_pool(y), max(y.channels // 4, 8), activation="relu")
        y = net.multiply(y, net.conv(gate, y.channels, activation="sigmoid"))
    y = net.conv(y, channels)
    return net.add(x, y) if x.shape == y.shape else y


def candidate(trial):
    """The network, and its score."""
    net, size = edgemeter.Network(f"trial {trial.number}"), trial.suggest_int("size", 96, 224, step=32)
    x, score = net.conv(net.input(size, size), 16, 3, 2, activation="relu6"), 4 * math.log(size)
    for stage, (usual, stride) in enumerate(STAGES):
        channels = 8 * round(usual * trial.suggest_float(f"width{stage}", 0.5, 1.25) / 8)
        kernel = trial.suggest_categorical(f"kernel{stage}", (3, 5))
        expansion, depth = trial.suggest_int(f"expansion{stage}", 3, 6), trial.suggest_int(f"depth{stage}", 1, 4)
        excite = trial.suggest_categorical(f"excite{stage}", (False, True))
        activation = "hard_swish" if stage > 1 else "relu6"
        for index in range(depth):
            x = net.block(block, x, channels, 1 if index else stride, kernel, expansion, activation, excite)
        score += math.log(depth * expansion * channels * (2 * channels + kernel**2) * (1 + excite))
    net.dense(net.global_pool(net.conv(x, 960, activation="hard_swish")), 1000)
    return net, score


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--predictor", default="local-litert", help="one that `edgemeter build` made on this machine")
    parser.add_argument("--max-ms", type=float, default=8.0)
    parser.add_argument("--trials", type=int, default=300)
    parser.add_argument("--winners", type=int, default=3)
    parser.add_argument("--duration", default="2s", help="of each winner's measurement")
    options = parser.parse_args()
    predictor, within = edgemeter.Predictor.load(options.predictor), []

    def objective(trial):
        net, score = candidate(trial)
        found = predictor.predict(net)
        if found.high_ms <= options.max_ms:  # the top of the interval, so that a winner is unlikely to miss
            within.append((score, net, found))
        return score - 50 * max(math.log(found.high_ms / options.max_ms), 0)

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0)).optimize(
        objective, options.trials
    )
    winners = sorted(within, key=lambda each: -each[0])[: options.winners]
    if not winners:
        raise SystemExit(f"No candidate is within {options.max_ms:g} ms. Raise --max-ms or --trials.")
    print(f"{len(within)} of {options.trials} candidates are within {options.max_ms:g} ms")
    setup = {"runtime": predictor.setup.runtime, "threads": predictor.setup.threads}
    measured = edgemeter.measure_many([net for _, net, _ in winners], duration=options.duration, **setup)
    for (score, net, predicted), real in zip(winners, measured, strict=True):
        if isinstance(real, edgemeter.EdgemeterError):
            raise real
        times = f"predicted {predicted.latency_ms:.2f} ms, measured {real.latency_ms:.2f} ms"
        print(f"{net.name}: score {score:.1f}, {times}, error {predicted.latency_ms / real.latency_ms - 1:+.1%}")


if __name__ == "__main__":
    try:
        main()
    except edgemeter.EdgemeterError as error:
        raise SystemExit(f"error: {error}") from None
