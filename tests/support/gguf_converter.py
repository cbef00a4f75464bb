"""Runs llama.cpp's convert_hf_to_gguf.py on tiny checkpoints, whose tokenizer it would not recognise.

It has a `gguf` package of its own, so it gets a process of its own, and one start serves many conversions.
"""

import json
import os
import subprocess
import sys
from pathlib import Path


def convert(source, jobs):
    """Each job is a list of the converter's arguments."""
    arguments = json.dumps([[str(argument) for argument in job] for job in jobs])
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-P", __file__, str(source), arguments]
    result = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert result.returncode == 0, result.stderr[-3000:]


def _main(source, jobs):
    sys.path[:0] = [source, str(Path(source) / "gguf-py")]
    import conversion
    import convert_hf_to_gguf

    def set_vocab(model):
        model._set_vocab_gpt2()
        model.gguf_writer.add_token_merges(["Ā Ā"])  # it must have one

    def with_tiny_vocabulary(architecture, mmproj):
        model_class = conversion.get_model_class(architecture, mmproj=mmproj)
        if model_class.model_arch.name != "BERT":  # an encoder's kind of vocabulary is part of what is tested
            model_class.set_vocab = set_vocab
        model_class.get_vocab_base_pre = lambda model, tokenizer: "gpt-2"
        return model_class

    convert_hf_to_gguf.get_model_class = with_tiny_vocabulary
    for job in jobs:
        sys.argv = ["convert_hf_to_gguf.py", *job]
        convert_hf_to_gguf.main()


if __name__ == "__main__":
    _main(sys.argv[1], json.loads(sys.argv[2]))
