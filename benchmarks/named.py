"""Models by name against the files that `convert` writes from them.

Their weights are random, so only configs are fetched. Files stay in --folder, and a later run uses what is there.

Give `--predictor` one that was built for ONNX Runtime, and `--tflite` those for TFLite.
"""

import argparse
import sys
from pathlib import Path

import edgemeter

MODELS = """
timm:resnet18 timm:mobilenetv4_conv_small timm:efficientnet_b0 timm:regnety_004 timm:ghostnet_100 timm:mobileone_s0
timm:convnext_atto timm:deit_tiny_patch16_224 timm:mobilevit_xxs timm:poolformer_s12 timm:gmlp_ti16_224 timm:pvt_v2_b0
torchvision:squeezenet1_1 torchvision:shufflenet_v2_x0_5 torchvision:googlenet torchvision:lraspp_mobilenet_v3_large
hf:sentence-transformers/all-MiniLM-L6-v2 hf:distilbert/distilbert-base-uncased hf:distilbert/distilgpt2
hf:google-t5/t5-small
""".split()  # noqa: SIM905
MAX_GAP, LEAST_CONVERTED = 0.05, 18


def converted(name, path):
    """Why it was refused, if it was."""
    try:
        if not path.exists() and (obstacle := edgemeter.convert(name, path, random_weights=True).check.obstacle):
            path.unlink()
            return f"unchecked: {obstacle}"
    except edgemeter.EdgemeterError as error:
        return error.cause
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--predictor", required=True, help="one that was built for ONNX Runtime")
    parser.add_argument("--tflite", action="append", default=[], help="a predictor to compare the TFLite files on")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks/named"))
    parser.add_argument("models", nargs="*", default=MODELS)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    predictor, gaps, both = edgemeter.Predictor.load(options.predictor), [], 0
    tflite_gaps = {each: [] for each in options.tflite}
    for name in options.models:
        paths = {
            ending: options.folder / f"{name.replace(':', '/').split('/')[-1]}.{ending}"
            for ending in ("onnx", "tflite")
        }
        refusals = {ending: cause for ending, path in paths.items() if (cause := converted(name, path))}
        graph = edgemeter.load(name)
        ours = predictor.predict(graph)
        gaps.append(1.0 if "onnx" in refusals else ours.latency_ms / predictor.predict(paths["onnx"]).latency_ms - 1)
        both += not refusals
        for other, found in tflite_gaps.items() if "tflite" not in refusals else ():
            by_name, by_file = (edgemeter.predict(each, other).latency_ms for each in (graph, paths["tflite"]))
            found.append(abs(by_name / by_file - 1))
        print(f"{name}: {gaps[-1]:+.1%}", refusals or "", *ours.unsupported, flush=True)
    within = sum(abs(gap) <= MAX_GAP for gap in gaps)
    print(f"{within} of {len(gaps)} are within 5% of their ONNX files, and {both} convert to both formats")
    for other, found in tflite_gaps.items():
        near = sum(gap <= MAX_GAP for gap in found)
        print(f"{other}: {near} are within 5% of their TFLite files, and the worst is {max(found):.0%} off")
    sys.exit(within < len(gaps) or both < LEAST_CONVERTED)


if __name__ == "__main__":
    main()
