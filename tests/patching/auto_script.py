"""A script that knows nothing of normkit. It prints its losses, and whether its models were patched."""

import json
import os
import sys
from pathlib import Path

sys.modules["torch_npu"] = None  # transformers would import it, and that needs CANN.

import trainers  # noqa: E402

if __name__ == "__main__":
    folder = Path(sys.argv[1]) / os.environ.get("RANK", "0")
    for name in sys.argv[2:]:
        model = trainers.loaded_model(folder)
        options = {"use_cpu": True} if name == "transformers_trainer" else {}
        losses = getattr(trainers, name)(model, folder, **options).tolist()
        # In one piece, since ranks share the stream.
        print("result " + json.dumps([losses, "forward" in vars(model.model.layers[0])]), flush=True)
