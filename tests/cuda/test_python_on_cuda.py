"""The extension module with device="cuda". The kit has no such module, and leaves this file out."""

import numpy as np
import pytest
from replica_models import tagger

from onnxfit import Model, UserError


def test_a_python_model_survives_a_bad_batch(onnxfit):
    model, data = tagger()
    bad = data | {"input_ids": data["input_ids"] + 13}
    results = []
    for device in ("cpu", "cuda"):
        subject = Model(onnxfit.model_file(model), loss="cross-entropy", device=device)
        subject.fit(data, batch_size=7, steps=3, lr=0.02)
        with pytest.raises(UserError, match="outside the 13 rows"):
            subject.predict(bad)
        results.append(subject.predict(data)["y"])
    np.testing.assert_allclose(*results, rtol=1e-7)
