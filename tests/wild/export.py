"""Exports models with other people's tools, each in its own environment, into BUILD/wild. It skips those that exist."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

BUILD = Path(sys.argv[1]).resolve()
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

YOLO = """
import sys, torch, ultralytics
torch.manual_seed(0)
model = ultralytics.YOLO("yolo11n.yaml")
# Untrained batch norms would let the signal die away.
with torch.no_grad():
    model.model.train()
    for _ in range(100):
        model.model(torch.rand(4, 3, 64, 64))
model.export(format="onnx", imgsz=64, simplify=False)
"""

SCIKIT = """
import numpy as np, skl2onnx
from sklearn import datasets, impute, linear_model, neural_network, pipeline, preprocessing
x, y = datasets.load_wine(return_X_y=True)
x = x.astype(np.float32)
np.savez("wine.npz", x=x, classes=y + 1, amounts=x[:, :1] / 10)
for name, model, labels in [
    ("mlp_classifier", neural_network.MLPClassifier(8, max_iter=5, random_state=0), y + 1),
    ("binary_mlp", neural_network.MLPClassifier(8, max_iter=5, random_state=0), y % 2),
    ("mlp_regressor", neural_network.MLPRegressor(hidden_layer_sizes=8, max_iter=5, random_state=0), x[:, 0] / 10),
    ("logistic", linear_model.LogisticRegression(C=0.01), y + 1),
    ("ridge", linear_model.Ridge(1000), x[:, 0] / 10),
]:
    steps = pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler(), model).fit(x, labels)
    open(name + ".onnx", "wb").write(skl2onnx.to_onnx(steps, x[:1]).SerializeToString())
"""


def optimum(model, task):
    return "wild_optimum", ["-m", "optimum.exporters.onnx", "--model", model, "--task", task, "."]


def genai(precision):
    options = ["-o", ".", "-p", precision, "-e", "cpu", "--extra_options", "hf_token=false"]
    return "wild_exporters", ["-m", "onnxruntime_genai.models.builder", "-m", SMOL, *options]


EXPORTS = {
    "scikit": ("wild_exporters", ["-c", SCIKIT]),
    "yolo": ("wild_exporters", ["-c", YOLO]),
    "reranker": optimum("cross-encoder/ms-marco-MiniLM-L6-v2", "text-classification"),
    "optimised": (
        "wild_optimum",
        ["-m", "onnxruntime.transformers.optimizer", "--input", "../reranker/model.onnx", "--output", "model.onnx"],
    ),
    "squad": optimum("distilbert/distilbert-base-cased-distilled-squad", "question-answering"),
    "distilbert": optimum("distilbert/distilbert-base-uncased", "feature-extraction"),
    "t5": optimum("google-t5/t5-small", "text2text-generation"),
    "t5_cached": optimum("google-t5/t5-small", "text2text-generation-with-past"),
    "whisper": optimum("openai/whisper-tiny", "automatic-speech-recognition"),
    "smol": optimum(SMOL, "text-generation-with-past"),
    "genai": genai("fp32"),
    "genai_int4": genai("int4"),
}

for name, (environment, arguments) in EXPORTS.items():
    folder, partial = BUILD / "wild" / name, BUILD / "wild" / f"{name}.partial"
    if folder.exists():
        continue
    print(f"exporting {name}", file=sys.stderr)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    variables = os.environ | {"YOLO_AUTOINSTALL": "false", "YOLO_OFFLINE": "true", "YOLO_CONFIG_DIR": str(partial)}
    # conda-forge's PyTorch needs its own C++ library, also if another package has loaded the system's first.
    if (library := BUILD / "peer/lib/libstdc++.so.6").exists():
        variables["LD_PRELOAD"] = str(library)
    line = [BUILD / environment / "bin/python", *arguments]
    done = subprocess.run(line, cwd=partial, env=variables, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(done.stdout + done.stderr)
    partial.rename(folder)
