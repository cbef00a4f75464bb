from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from gorgon.support.files import TEXT_FILES

REAL_MODELS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
    "gpt2": "openai-community/gpt2",
}


@pytest.fixture(scope="session", params=REAL_MODELS)
def real_folder(request):
    return Path(snapshot_download(REAL_MODELS[request.param], allow_patterns=list(TEXT_FILES)))
