"""python examples/ask_with_onnx.py EXPORTED_FOLDER IMAGE QUESTION

Needs onnxruntime, tokenizers and Pillow, and neither torch nor hf_mcan. It runs the folder's own runner.py.
"""

import sys

folder, image, question = sys.argv[1:]
sys.path.insert(0, folder)

from runner import Runner  # noqa: E402

[best] = Runner(folder)(image, question, top_k=1)
print(f"{best['score']:.4f}  {best['answer']}")
